"""SpectralRefine: SpectralNES, followed by a greedy search around its estimate."""

from math import sqrt
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from gcdbench.attacks.losses import Answer
from gcdbench.attacks.score.spectral_nes import SpectralNES, SpectralNESState
from gcdbench.attacks.score.weave import sample_window_mask
from gcdbench.attacks.spectral_search import sample_smooth_pattern
from gcdbench.attacks.state import State, expand_per_image
from gcdbench.settings import Count, Positive

WINDOW_SIDE = 7 / 32  # as a fraction of the image side
NOISE_BANDWIDTH = 600
NOISE_NORM = 0.5  # relative to the l2 norm of the gradient estimate


class SpectralRefineState(SpectralNESState):
    x: Tensor
    """[N,C,H,W] the best point of the greedy phase."""
    L: Tensor
    """[N] its loss."""
    proposal: Tensor
    """[N,C,H,W] the last point queried in that phase."""


class SpectralRefine(SpectralNES):
    """Estimates the gradient, then resamples one window per step from the signs of a noisy copy.

    Intended for deterministic defenses that quantize the input, such as JPEG compression. Their
    rounding errors change the loss unpredictably, and the greedy phase keeps the favorable ones.

    Args:
        estimation_steps: The number of queries before the greedy phase.
        probe_scale: As in `SpectralNES`.
        bandwidth_rate: As in `SpectralNES`.
        norm: Only "linf" is supported.
        eps: The perturbation budget, for pixels in [0,1].
        loss: The loss to maximize; see `Attack`.

    Raises:
        InputError: If a setting is unknown or invalid.

    References:
        This project's own attack.
    """

    estimation_steps: Count = 480
    probe_scale: Positive = 1.3

    state_type: ClassVar[type[State]] = SpectralRefineState

    def start(self, s: Any) -> None:
        super().start(s)
        s.x, s.L = s.clean, torch.full_like(s.radius, -torch.inf, dtype=torch.float64)

    def ask(self, s: Any) -> Tensor:
        if s.t < self.estimation_steps:
            return super().ask(s)
        if s.t == self.estimation_steps:
            s.proposal = self.build_vertex(s, s.gradient)
        else:
            direction = F.normalize(s.gradient, dim=(1, 2, 3))
            direction.add_(sample_smooth_pattern(s, NOISE_BANDWIDTH), alpha=NOISE_NORM)
            radius = max(1, WINDOW_SIDE * sqrt(s.clean.shape[2:].numel()) / 2)
            s.proposal = s.x.lerp(self.build_vertex(s, direction), sample_window_mask(s, radius))
        return s.proposal

    def tell(self, s: Any, answer: Answer) -> None:
        if s.t < self.estimation_steps:
            super().tell(s, answer)
        else:
            s.x = torch.where(expand_per_image(s.L < answer.L), s.proposal, s.x)
            s.L = s.L.maximum(answer.L)
