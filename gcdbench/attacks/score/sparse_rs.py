"""Sparse-RS, in its l0 form."""

from bisect import bisect_left
from typing import Annotated, ClassVar

import torch
from pydantic import Field
from torch import Tensor

from gcdbench.attacks.base import Attack
from gcdbench.attacks.losses import Answer, LossName
from gcdbench.attacks.state import State
from gcdbench.attacks.threat import ThreatModel
from gcdbench.settings import Count, Positive

# The last progress value, out of 10,000, to which each divisor but the final one applies.
PROGRESS_BOUNDS = (0, 50, 200, 500, 1000, 2000, 4000, 6000, 8000)
DIVISORS = (1, 2, 4, 5, 6, 8, 10, 12, 15, 20)
UNTARGETED_ALPHA, TARGETED_ALPHA = 0.3, 0.1


class SparseRSState(State):
    pixels: Tensor
    """[N,1,k] the flat indices of the replaced pixels."""
    colors: Tensor
    """[N,C,k] their values, each 0 or 1."""
    L: Tensor
    """[N] the loss that was served when `pixels` and `colors` were accepted."""
    proposal_pixels: Tensor
    proposal_colors: Tensor


class SparseRS(Attack):
    """A sparse (l0) attack: random search that swaps a decreasing fraction of `k` pixels.

    Each replaced pixel takes a corner of the color cube.

    Args:
        k: The maximum number of replaced pixels.
        alpha: The initial fraction of the `k` pixels that a step swaps. None selects the authors'
            0.3, or 0.1 in a targeted run.
        schedule_length: The number of queries over which that fraction decreases. The authors and
            the config `sparse_rs_l0` set it to the query budget.
        loss: The loss to maximize; see `Attack`. In a targeted run the default is "cross_entropy".

    Raises:
        InputError: If a setting is unknown or invalid.

    References:
        Croce et al., 2022, https://arxiv.org/abs/2006.12834.
    """

    k: Count = 4
    alpha: Annotated[Positive, Field(le=1)] | None = None
    schedule_length: Count = 1000

    state_type: ClassVar[type[State]] = SparseRSState
    holds_queried_point: ClassVar[bool] = True

    @property
    def threat(self) -> ThreatModel:
        return ThreatModel("l0", self.k)

    def get_default_loss(self, targeted: bool) -> LossName | None:
        return "cross_entropy" if targeted else None

    def start(self, s: SparseRSState) -> None:
        channel_count, pixel_count = s.clean.flatten(2).shape[1:]
        k = min(self.k, pixel_count)
        s.pixels = s.rng.uniform(1, pixel_count).topk(k).indices
        s.colors = s.rng.integers(2, channel_count, k).float()
        s.L = s.clean.new_full((len(s.clean),), -torch.inf, dtype=torch.float64)

    def ask(self, s: SparseRSState) -> Tensor:
        s.proposal_pixels, s.proposal_colors = self._swap_pixels(s) if s.t else (s.pixels, s.colors)
        return replace_pixels(s.clean, s.proposal_pixels, s.proposal_colors)

    def tell(self, s: SparseRSState, answer: Answer) -> None:
        L = answer.L
        is_accepted = ((L > s.L) | answer.fooled) & ~answer.refused
        s.pixels = torch.where(is_accepted[:, None, None], s.proposal_pixels, s.pixels)
        s.colors = torch.where(is_accepted[:, None, None], s.proposal_colors, s.colors)
        s.L = torch.where(is_accepted, L, s.L)

    def get_current_point(self, s: SparseRSState) -> Tensor:
        return replace_pixels(s.clean, s.pixels, s.colors)

    def _swap_pixels(self, s: SparseRSState) -> tuple[Tensor, Tensor]:
        """Return `s.pixels` and `s.colors`, with a random subset replaced by other pixels."""
        channel_count, k = s.colors.shape[1:]
        alpha = self.alpha or (TARGETED_ALPHA if s.briefing.targeted else UNTARGETED_ALPHA)
        divisor = DIVISORS[bisect_left(PROGRESS_BOUNDS, 10_000 * s.t // self.schedule_length)]
        swap_count = max(1, int(k * alpha / divisor))
        positions = s.rng.uniform(1, k).topk(swap_count).indices
        # A restored pixel is selected again only if the image has too few others.
        priorities = s.rng.uniform(1, s.clean.shape[2:].numel()).scatter_(2, s.pixels, -2)
        priorities.scatter_(2, s.pixels.gather(2, positions), -1)
        added_pixels = priorities.topk(swap_count).indices
        added_colors = s.rng.integers(2, channel_count, swap_count).float()
        if swap_count == 1:
            added_colors = _redraw_unchanged_colors(s, added_pixels, added_colors)
        return (
            s.pixels.scatter(2, positions, added_pixels),
            s.colors.scatter(2, positions.expand_as(added_colors), added_colors),
        )


def _redraw_unchanged_colors(s: State, pixels: Tensor, colors: Tensor) -> Tensor:
    """Replace each of [N,C,1] `colors` that equals its clean pixel by another random corner."""
    channel_count = colors.shape[1]
    clean_colors = s.clean.flatten(2).gather(2, pixels.expand_as(colors))
    is_unchanged = (colors == clean_colors).all(1, keepdim=True)
    nonzero_bits = 1 + s.rng.integers(2**channel_count - 1, 1, 1)
    flip_mask = nonzero_bits >> torch.arange(channel_count, device=colors.device)[:, None] & 1
    return torch.where(is_unchanged & flip_mask.bool(), 1 - colors, colors)


def replace_pixels(images: Tensor, pixels: Tensor, colors: Tensor) -> Tensor:
    """Return [N,C,H,W] `images` with [N,C,k] `colors` at the flat indices `pixels` [N,1,k]."""
    return images.flatten(2).scatter(2, pixels.expand_as(colors), colors).view_as(images)
