"""Approximation Decision Boundary Approach (ADBA)."""

from collections import deque
from functools import cache
from typing import ClassVar, Literal

import torch
from torch import Tensor

from gcdbench.attacks.base import NormAttack
from gcdbench.attacks.losses import Answer
from gcdbench.attacks.state import State, expand_per_image

A, B, D, E = 0.0313329277, 3.0659694404, 0.1340385026, 0.1675564697  # the authors' fit
MIN_ROUNDS, MAX_ROUNDS = 5, 8  # at smaller radii, before a comparison ends in a tie
RADIUS_TOLERANCE = 2e-4
MEDIAN_RESOLUTION = 600  # the median's relative error is at most the reciprocal
MAX_MEDIAN_CELLS = 512  # the smallest power of two that is at least half of the resolution


class ADBAState(State):
    """A round is two steps: one query for each candidate. All radii are [N] in float64."""

    signs: Tensor
    """[N,C,H,W] the best direction."""
    radius: Tensor
    """A radius at which `signs` is adversarial; initially 1."""
    pair_index: Tensor
    """[N] the row of `get_block_pairs` under test."""
    round_index: Tensor
    """[N] the number of completed rounds for this pair. Round 0 queries at `radius`."""
    first_signs: Tensor
    """[N,C,H,W] `signs` with the first block flipped."""
    second_signs: Tensor
    """[N,C,H,W] `signs` with the second block flipped."""
    first_is_adversarial: Tensor
    """[N] the result for `first_signs` in this round."""
    low: Tensor
    """The last radius at which neither candidate was adversarial, or 0."""
    high: Tensor
    """The last radius at which a candidate was adversarial, or `radius`."""
    query_radius: Tensor


class ADBA(NormAttack):
    """ADBA-md: compares two sign directions without locating the boundary along either.

    The radius is narrowed only until exactly one of the two is adversarial. Untargeted only.
    Intended for deterministic labels.

    Args:
        norm: Only "linf" is supported.
        eps: The perturbation budget, for pixels in [0,1].

    Raises:
        InputError: If a setting is unknown or invalid.

    References:
        Wang et al., 2025.
    """

    norm: Literal["linf"] = "linf"

    state_type: ClassVar[type[State]] = ADBAState
    can_target: ClassVar[bool] = False
    uses_loss: ClassVar[bool] = False
    labels_only: ClassVar[bool] = True
    probes_outside: ClassVar[bool] = True

    def start(self, s: ADBAState) -> None:
        s.signs, s.first_signs, s.second_signs = (torch.ones_like(s.clean) for _ in range(3))
        s.low = s.clean.new_zeros(len(s.clean), dtype=torch.float64)
        s.radius, s.high, s.query_radius = (torch.ones_like(s.low) for _ in range(3))
        s.pair_index, s.round_index = (torch.zeros_like(s.low, dtype=torch.long) for _ in range(2))
        s.first_is_adversarial = torch.zeros_like(s.low, dtype=torch.bool)

    def ask(self, s: ADBAState) -> Tensor:
        if s.t % 2 == 0:
            s.first_signs, s.second_signs = _flip_block_pair(s.signs, s.pair_index)
        signs = s.second_signs if s.t % 2 else s.first_signs
        return s.clean.addcmul(expand_per_image(s.query_radius.float()), signs).clamp_(0, 1)

    def tell(self, s: ADBAState, answer: Answer) -> None:
        if s.t % 2 == 0:
            s.first_is_adversarial = answer.fooled
        else:
            _finish_round(s, s.first_is_adversarial, answer.fooled)


def _flip_block_pair(signs: Tensor, pair_index: Tensor) -> tuple[Tensor, Tensor]:
    """Return the two [N,C,H,W] candidates, each with one block of the pair flipped."""
    input_size = signs.shape[1:].numel()
    pairs = get_block_pairs(input_size, signs.device)
    bounds = pairs.index_select(0, pair_index % len(pairs))
    is_before = torch.arange(input_size, device=signs.device) < bounds[:, :, None]
    block_masks = is_before.diff(dim=1).view(-1, 2, *signs.shape[1:])
    first_signs, second_signs = torch.addcmul(
        signs[:, None], signs[:, None], block_masks, value=-2
    ).unbind(1)
    return first_signs, second_signs


def _finish_round(
    s: ADBAState, first_is_adversarial: Tensor, second_is_adversarial: Tensor
) -> None:
    """Narrow [low, high] with the two [N] results, and advance where the comparison has ended."""
    any_is_adversarial = first_is_adversarial | second_is_adversarial
    s.low = s.low.where(any_is_adversarial, s.query_radius)
    s.high = s.query_radius.where(any_is_adversarial, s.high)
    has_converged = (s.round_index >= MIN_ROUNDS) & (s.high - s.low <= RADIUS_TOLERANCE)
    is_tie = has_converged | (s.round_index == MAX_ROUNDS)
    is_accepted = (first_is_adversarial ^ second_is_adversarial) | is_tie
    is_finished = is_accepted | (~any_is_adversarial & (s.round_index == 0))

    best_signs = s.second_signs.where(
        expand_per_image(second_is_adversarial & ~first_is_adversarial), s.first_signs
    )
    s.signs = best_signs.where(expand_per_image(is_accepted), s.signs)
    s.radius = s.high.where(is_finished, s.radius)
    s.pair_index = s.pair_index + is_finished
    s.round_index = (s.round_index + 1).masked_fill_(is_finished, 0)
    s.low = s.low.masked_fill(is_finished, 0)
    s.query_radius = s.radius.where(is_finished, estimate_median_radius(s.low, s.high, s.radius))


@cache
def get_block_pairs(input_size: int, device: torch.device) -> Tensor:
    """Return the [P,3] start, middle and stop of recursively halved ranges, breadth first."""
    pairs, queue = [], deque([(0, input_size)])
    while queue:
        start, stop = queue.popleft()
        middle = (start + stop + 1) // 2
        pairs.append((start, middle, stop))
        queue.extend(
            (low, high) for low, high in ((start, middle), (middle, stop)) if high - low > 1
        )
    return torch.tensor(pairs, device=device)


def estimate_median_radius(low: Tensor, high: Tensor, radius: Tensor) -> Tensor:
    """Estimate the median boundary radius within an interval.

    The authors bisect the fitted distribution of the relative reduction from `radius` until the
    interval is within the resolution, and take the last midpoint. That is the center of the cell
    that contains the median, on a grid of 2ⁿ cells, so one pass over that grid finds it.

    Args:
        low: [N] the lower ends of the intervals.
        high: [N] the upper ends.
        radius: [N] the radii of the best directions.

    Returns:
        [N] radii; `radius` where the interval is already within the resolution.
    """
    min_reduction, max_reduction = 1 - high / radius, 1 - low / radius
    interval_width = max_reduction - min_reduction
    bisection_count = (interval_width * MEDIAN_RESOLUTION).log2().ceil()
    cell_width = interval_width / (bisection_count - 1).exp2()
    cell_indices = torch.arange(MAX_MEDIAN_CELLS, device=low.device)
    cumulative_masses = _integrate_density(
        min_reduction[:, None] + cell_width[:, None] * cell_indices
    )
    median_mass = (cumulative_masses[:, 0] + _integrate_density(max_reduction)) / 2
    cell_count = (cumulative_masses < median_mass[:, None]).sum(1, dtype=torch.float64)
    reduction = min_reduction + cell_width * (cell_count - 0.5)
    return ((1 - reduction) * radius).where(bisection_count > 0, radius)


def _integrate_density(reduction: Tensor) -> Tensor:
    """Evaluate the antiderivative of the fitted density A (x + D)^−B + E."""
    return (reduction + D).pow_(1 - B).mul_(A / (1 - B)).add_(reduction, alpha=E)
