"""BruSLeAttack."""

from typing import Annotated, ClassVar

import torch
from pydantic import Field
from torch import Tensor

from gcdbench.attacks.base import Attack
from gcdbench.attacks.losses import Answer
from gcdbench.attacks.score.sparse_rs import replace_pixels
from gcdbench.attacks.state import State
from gcdbench.attacks.threat import ThreatModel
from gcdbench.settings import Count, Positive

INITIAL_SAMPLE_COUNT = 10


class BruSLeState(State):
    """A set of pixels is a [N,k] tensor of flat indices."""

    synthetic_image: Tensor
    """[N,C,HW] the binary image x′ that supplies the replacement values."""
    dissimilarity: Tensor
    """[N,HW] M: the distance of each clean pixel from x′."""
    trial_counts: Tensor
    """[N,HW] n: the number of times that each pixel was selected or removed."""
    failed_removal_counts: Tensor
    """[N,HW] f: the number of times that removing the pixel did not increase the loss."""
    best_pixels: Tensor
    """The set with the highest loss."""
    L: Tensor
    """[N] the loss of `best_pixels`."""
    proposal: Tensor
    """The last set queried."""
    removed_pixels: Tensor
    """[N,b] the elements of `best_pixels` that are not in `proposal`."""


class BruSLe(Attack):
    """A sparse (l0) attack: Bayesian search for a set of pixels to replace.

    Args:
        k: The maximum number of replaced pixels.
        lambda_init: The fraction of the set that the first steps replace.
        loss: The loss to maximize; see `Attack`.

    Raises:
        InputError: If a setting is unknown or invalid.

    References:
        Vo et al., 2024.
    """

    k: Count = 4
    lambda_init: Annotated[Positive, Field(le=1)] = 0.01

    state_type: ClassVar[type[State]] = BruSLeState
    holds_queried_point: ClassVar[bool] = True

    @property
    def threat(self) -> ThreatModel:
        return ThreatModel("l0", self.k)

    def count_steps(self, query_count: int) -> int:
        return max(0, query_count - INITIAL_SAMPLE_COUNT)

    def start(self, s: BruSLeState) -> None:
        s.synthetic_image = s.rng.integers(2, *s.clean.shape[1:]).float().flatten(2)
        s.dissimilarity = (s.clean.flatten(2) - s.synthetic_image).abs().mean(1)
        s.trial_counts = torch.zeros_like(s.dissimilarity)
        s.failed_removal_counts = torch.zeros_like(s.dissimilarity)
        k = min(self.k, s.dissimilarity.shape[1])
        s.best_pixels = torch.arange(k, device=s.clean.device).repeat(len(s.clean), 1)
        s.L = torch.full_like(s.dissimilarity[:, 0], -torch.inf, dtype=torch.float64)

    def ask(self, s: BruSLeState) -> Tensor:
        if s.t < INITIAL_SAMPLE_COUNT:
            s.proposal = sample_without_replacement(
                s, torch.ones_like(s.dissimilarity), s.best_pixels.shape[1]
            )
            s.removed_pixels = s.best_pixels[:, :0]
        else:
            s.proposal, s.removed_pixels = self._swap_pixels(s)
        if s.t == 0:
            s.best_pixels = s.proposal
        return self._build_point(s, s.proposal)

    def get_current_point(self, s: BruSLeState) -> Tensor:
        return self._build_point(s, s.best_pixels)

    def _build_point(self, s: BruSLeState, pixels: Tensor) -> Tensor:
        colors = s.synthetic_image.gather(2, pixels[:, None].expand(-1, s.clean.shape[1], -1))
        return replace_pixels(s.clean, pixels[:, None], colors)

    def _swap_pixels(self, s: BruSLeState) -> tuple[Tensor, Tensor]:
        """Return the next pixel set and the pixels removed from the best set."""
        k, pixel_count = s.best_pixels.shape[1], s.dissimilarity.shape[1]
        swap_fraction = self.lambda_init * ((s.t + 1) ** -0.24 + 0.997 ** (s.t + 1)) / 2
        b = min(max(1, int(k * swap_fraction)), pixel_count - k)
        theta = (s.failed_removal_counts + 0.01) / (s.trial_counts + 0.01)
        ranked_pixels = s.best_pixels.gather(
            1, sample_without_replacement(s, theta.gather(1, s.best_pixels), k)
        )
        added_pixels = sample_without_replacement(
            s, (theta * s.dissimilarity).scatter_(1, s.best_pixels, -1), b
        )
        return torch.cat([ranked_pixels[:, : k - b], added_pixels], 1), ranked_pixels[:, k - b :]

    def tell(self, s: BruSLeState, answer: Answer) -> None:
        L = answer.L
        is_answered = ~answer.refused[:, None]
        is_accepted = (L > s.L)[:, None] & is_answered
        s.failed_removal_counts.scatter_add_(
            1, s.removed_pixels, (is_answered & ~is_accepted).float().expand_as(s.removed_pixels)
        )
        tested_pixels = torch.cat([s.removed_pixels, s.proposal], 1)
        s.trial_counts.scatter_add_(1, tested_pixels, is_answered.float().expand_as(tested_pixels))
        s.best_pixels = torch.where(is_accepted, s.proposal, s.best_pixels)
        s.L = torch.maximum(L, s.L)


def sample_without_replacement(s: State, weights: Tensor, sample_count: int) -> Tensor:
    """Sample [N,sample_count] indices in proportion to [N,M] `weights`, in the order drawn."""
    exponential_samples = -s.rng.uniform(weights.shape[1]).clamp_min_(1e-30).log_()
    return (weights / exponential_samples).topk(sample_count).indices
