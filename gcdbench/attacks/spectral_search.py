"""The base class of SpectralNES and SpectralLabels."""

from abc import abstractmethod
from math import ceil, sqrt
from typing import Any, ClassVar, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from gcdbench.attacks.base import NormAttack
from gcdbench.attacks.losses import Answer
from gcdbench.attacks.spectral_basis import SpectralBasis, get_spectral_basis
from gcdbench.attacks.state import State, expand_per_image
from gcdbench.settings import Positive

CANDIDATE_INTERVAL = 12  # steps between queries of the candidate
INITIAL_BANDWIDTH = 8  # the rank at which the first probe's variance is half of its maximum
DETAIL_WEIGHT = 0.6  # the norm of a probe's contrast term, relative to its additive term
DETAIL_BANDWIDTH_RATIO = 0.3  # the same for their bandwidths
INITIAL_ESTIMATE_NORM = 3  # a probe with a reward of 1 adds at most 1
SATURATION_LEVEL = 0.5  # of the estimate's root mean square; smaller values get a partial step


class SpectralSearchState(State):
    basis: SpectralBasis
    gradient: Tensor
    """[N,C,H,W] the estimate of the gradient, up to a positive factor."""
    radius: Tensor
    """[N] the factor on the sum of the current direction and the probe."""
    probe: Tensor
    """[N,C,H,W] the last probe, with an l2 norm of at most 1."""
    detail: Tensor
    """[N,C,H,W] the clean image minus its local mean, with a root mean square of 1 or 0."""


class SpectralSearch(NormAttack):
    """Estimates the gradient from Gaussian probes whose spectrum widens with each step.

    Each answer adds a little to the estimate, so noise averages out. A probe is a smooth pattern
    plus a smooth change of the local contrast. It is added to the direction of the estimate, and is
    orthogonal to it. The initial estimate reduces the contrast.

    Args:
        probe_scale: The root mean square of a probe, as a multiple of the radius.
        bandwidth_rate: The number of basis vectors that each step adds to the probes' spectrum.
        norm: Only "linf" is supported.

    Raises:
        InputError: If a setting is unknown or invalid.
    """

    norm: Literal["linf"] = "linf"
    probe_scale: Positive
    bandwidth_rate: Positive

    version: ClassVar[int] = 2
    probes_outside: ClassVar[bool] = True

    @abstractmethod
    def compute_reward(self, s: Any, answer: Answer) -> Tensor:
        """Compute the weight of the last probe in the estimate.

        Args:
            s: The state of the batch.
            answer: The response to the points of the last `ask`.

        Returns:
            [N] rewards with a mean near 0.
        """

    def start(self, s: Any) -> None:
        s.basis = get_spectral_basis(s.clean.shape[1:], s.clean.device)
        s.radius = s.clean.new_full((len(s.clean),), self.eps)
        detail = F.normalize(compute_detail(s.clean), dim=(1, 2, 3), eps=1e-3)
        s.detail = sqrt(detail[0].numel()) * detail
        s.gradient = -INITIAL_ESTIMATE_NORM * detail

    def ask(self, s: Any) -> Tensor:
        if is_candidate_step(s):
            return self.build_vertex(s, s.gradient)
        bandwidth = INITIAL_BANDWIDTH + self.bandwidth_rate * s.t
        probe = sample_smooth_pattern(s, bandwidth).addcmul_(
            sample_smooth_pattern(s, DETAIL_BANDWIDTH_RATIO * bandwidth),
            s.detail,
            value=DETAIL_WEIGHT,
        )
        probe = F.normalize(probe, dim=(1, 2, 3))
        direction = F.normalize(s.gradient, dim=(1, 2, 3))
        s.probe = probe.addcmul_(direction, -(direction * probe).sum((1, 2, 3), keepdim=True))
        sqrt_size = sqrt(s.clean[0].numel())
        offset = direction.mul_(sqrt_size / SATURATION_LEVEL).clamp_(-1, 1)
        offset.add_(s.probe, alpha=self.probe_scale * sqrt_size)
        return s.clean.addcmul(expand_per_image(s.radius), offset).clamp_(0, 1)

    def tell(self, s: Any, answer: Answer) -> None:
        if not is_candidate_step(s):
            reward = torch.where(answer.refused, 0, self.compute_reward(s, answer)).float()
            s.gradient.addcmul_(expand_per_image(reward), s.probe)

    def build_vertex(self, s: State, direction: Tensor) -> Tensor:
        """Return the [N,C,H,W] points of the ε-ball that are farthest along `direction`."""
        return s.clean.add(direction.sign(), alpha=self.eps).clamp_(0, 1)


def is_candidate_step(s: State) -> bool:
    return (s.t + 1) % CANDIDATE_INTERVAL == 0


def sample_smooth_pattern(s: SpectralSearchState, bandwidth: float) -> Tensor:
    """Sample [N,C,H,W] Gaussian noise of unit mean energy, mostly in ranks below `bandwidth`."""
    deviations = (1 + (s.basis.ranks / bandwidth).square_().square_()).rsqrt_()
    coefficients = s.rng.normal(*deviations.shape).mul_(deviations / deviations.norm())
    return s.basis.synthesize_images(coefficients)


def compute_detail(images: Tensor) -> Tensor:
    """Subtract from [N,C,H,W] `images` their mean over windows of about 1/8 of the side."""
    radius = ceil(min(images.shape[2:]) / 16)
    padded_images = F.pad(images, [radius] * 4, mode="replicate")
    return images - F.avg_pool2d(padded_images, 2 * radius + 1, stride=1)
