"""The base class of Bands and LabelBands."""

from abc import abstractmethod
from functools import cache
from typing import Any, ClassVar, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from gcdbench.attacks.base import NormAttack
from gcdbench.attacks.dct import invert_dct
from gcdbench.attacks.losses import Answer
from gcdbench.attacks.spatial_prior import get_center_weights
from gcdbench.attacks.state import State, expand_per_image
from gcdbench.attacks.textures import sample_initial_texture
from gcdbench.attacks.threat import normalize_l2
from gcdbench.settings import NonNegative, Positive

FREQUENCY_BOUNDS = (1 / 16, 1 / 8, 1 / 4, 1 / 2, 0.85)  # radial; 1 is the Nyquist frequency
RING_COUNT = len(FREQUENCY_BOUNDS) + 1
DIRECTION_QUERY_INTERVAL = 10  # steps between queries of the direction itself, in the ε-ball
VARIANCE_EXPONENT = 4  # a band's probability is proportional to this power of its reward variance
MIN_VARIANCE = 0.01
PRIOR_SAMPLE_COUNT, MAX_SAMPLE_COUNT = 4, 25  # the range of a band's moving average's length
TEXTURE_SAMPLE_COUNT = 40  # the initial texture has the weight of this many probes
ENERGY_GRID_SIZE = 8
MIN_RELATIVE_ENERGY = 0.1


class BandState(State):
    """The B bands are the frequency rings of the luminance, then those of the chrominance."""

    direction: Tensor
    """[N,C,H,W] the perturbation's direction, with an l2 norm of 1, or 0 at first."""
    scale: Tensor
    """[N] the factor on the perturbation of each query but those of `direction` itself."""
    probe: Tensor
    """[N,C,H,W] the last probe or texture, with an l2 norm of 1."""
    pixel_weights: Tensor
    """[N,1,H,W] the relative amplitude of the probes at each pixel."""
    band_index: Tensor
    """[N,1] the band of the last probe."""
    band_probabilities: Tensor
    """[N,B] the distribution from which `band_index` was drawn."""
    sample_counts: Tensor
    """[N,B] the number of answered probes in each band."""
    reward_means: Tensor
    reward_variances: Tensor


class BandStrategy(NormAttack):
    """An evolution strategy on the l2 sphere, which learns where the model is sensitive.

    Each probe is Gaussian noise in one DCT frequency band of the luminance or the chrominance,
    and moves the direction in proportion to its reward. A band is sampled more often the more its
    rewards vary. Probes concentrate on the image center, and where the direction has energy.

    Args:
        sigma: The l2 norm of a probe, as a multiple of `eps`.
        eta: The minimum learning rate. The rate starts higher, and decreases as 1/√step.
        norm: Only "l2" is supported.
        eps: The perturbation budget, for pixels in [0,1].

    Raises:
        InputError: If a setting is unknown or invalid.
    """

    norm: Literal["l2"] = "l2"
    eps: NonNegative = 1.0
    sigma: Positive = 0.5
    eta: Positive = 0.05

    probes_outside: ClassVar[bool] = True
    texture_count: ClassVar[int]
    """The number of full-image textures that are queried first, to initialize the direction."""
    initial_reward_variance: ClassVar[float]

    @abstractmethod
    def select_texture(self, s: Any, answer: Answer) -> Tensor:
        """Decide whether the last texture replaces the direction.

        Args:
            s: The state of the batch.
            answer: The response to the points of the last `ask`.

        Returns:
            A boolean [N] mask.
        """

    @abstractmethod
    def compute_reward(self, s: Any, answer: Answer) -> Tensor:
        """Compute the reward of the last probe.

        Args:
            s: The state of the batch.
            answer: The response to the points of the last `ask`.

        Returns:
            [N] float32 rewards in [-1,1], with a mean near 0.
        """

    def start(self, s: Any) -> None:
        s.direction, s.scale = torch.zeros_like(s.clean), s.clean.new_ones(len(s.clean))
        s.pixel_weights = _compute_pixel_weights(s.direction)
        s.sample_counts = s.clean.new_zeros(len(s.clean), 2 * RING_COUNT)
        s.reward_means = torch.zeros_like(s.sample_counts)
        s.reward_variances = torch.full_like(s.sample_counts, self.initial_reward_variance)

    def ask(self, s: Any) -> Tensor:
        scale = expand_per_image(s.scale)
        if s.t < self.texture_count:
            texture = sample_initial_texture(s) * s.pixel_weights
            s.probe = self._clip_direction(s, normalize_l2(texture))
            offset = scale.clamp_min(1) * s.probe
        elif is_direction_step(s):
            s.pixel_weights, offset = _compute_pixel_weights(s.direction), s.direction
        else:
            s.probe = _sample_probe(s)
            offset = (scale.clamp_min(1) * s.direction).addcmul_(scale, s.probe, value=self.sigma)
        return s.clean.add(offset, alpha=self.eps).clamp_(0, 1)

    def tell(self, s: Any, answer: Answer) -> None:
        if s.t < self.texture_count:
            is_selected = expand_per_image(self.select_texture(s, answer))
            s.direction = torch.where(is_selected, s.probe, s.direction)
        elif not is_direction_step(s):
            advantage = _standardize_reward(s, self.compute_reward(s, answer), ~answer.refused)
            rate = max(self.eta, (s.t + TEXTURE_SAMPLE_COUNT) ** -0.5)
            direction = s.direction.addcmul(expand_per_image(advantage), s.probe, value=rate)
            s.direction = self._clip_direction(s, normalize_l2(direction))

    def _clip_direction(self, s: BandState, direction: Tensor) -> Tensor:
        """Remove the part of a unit `direction` that leaves [0,1], and restore its norm."""
        return normalize_l2(s.clean.add(direction, alpha=self.eps).clamp_(0, 1).sub_(s.clean))


def is_direction_step(s: State) -> bool:
    return (s.t + 1) % DIRECTION_QUERY_INTERVAL == 0


def _compute_pixel_weights(direction: Tensor) -> Tensor:
    """Return [N,1,H,W] weights from the center prior and the local energy of `direction`."""
    height, width = direction.shape[2:]
    center_weights = get_center_weights(height, width, direction.device)
    energy = (direction / center_weights).square().mean(1, keepdim=True)
    energy = F.adaptive_avg_pool2d(energy, ENERGY_GRID_SIZE)
    energy = energy / energy.mean((2, 3), keepdim=True).clamp_min(1e-30) + MIN_RELATIVE_ENERGY
    return center_weights * F.interpolate(energy.sqrt(), (height, width), mode="bilinear")


def _sample_probe(s: BandState) -> Tensor:
    """Draw a band, and return [N,C,H,W] unit noise in it that is orthogonal to the direction."""
    channel_count, height, width = s.clean.shape[1:]
    ring_indices, band_sizes = _get_bands(channel_count, height, width, s.clean.device)
    cumulative_weights = (band_sizes.sqrt() * s.reward_variances**VARIANCE_EXPONENT).cumsum(1)
    cumulative_probabilities = cumulative_weights / cumulative_weights[:, -1:]
    s.band_index = (cumulative_probabilities <= s.rng.uniform(1)).sum(1, keepdim=True)
    s.band_probabilities = F.pad(cumulative_probabilities, (1, 0)).diff()
    band_index = s.band_index[:, :, None, None]
    noise = s.rng.normal(channel_count, height, width)
    luminance = noise.mean(1, keepdim=True)
    coefficients = torch.where(band_index < RING_COUNT, luminance, noise - luminance)
    coefficients *= ring_indices == band_index % RING_COUNT
    probe = invert_dct(coefficients, height, width).mul_(s.pixel_weights)
    return normalize_l2(probe - s.direction * (probe * s.direction).sum((1, 2, 3), keepdim=True))


def _standardize_reward(s: BandState, reward: Tensor, is_answered: Tensor) -> Tensor:
    """Update the last band's moments, and return the [N] advantages; 0 for a rejected query.

    The baseline is the band's own mean, since noise in a band may raise the loss with either sign.
    """
    weight = is_answered[:, None].float()
    deviation = (reward[:, None] - s.reward_means.gather(1, s.band_index)) * weight
    s.sample_counts.scatter_add_(1, s.band_index, weight)
    sample_count = s.sample_counts.gather(1, s.band_index) + PRIOR_SAMPLE_COUNT
    rate = weight / sample_count.clamp_max(MAX_SAMPLE_COUNT)
    variance_error = deviation**2 + MIN_VARIANCE - s.reward_variances.gather(1, s.band_index)
    s.reward_means.scatter_add_(1, s.band_index, rate * deviation)
    s.reward_variances.scatter_add_(1, s.band_index, rate * variance_error)
    return deviation[:, 0] / (s.band_probabilities * s.reward_variances).sum(1).sqrt()


@cache
@torch.inference_mode(False)
def _get_bands(
    channel_count: int, height: int, width: int, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Return the [H,W] ring index of each DCT coefficient, and the [B] dimensions of the bands."""
    frequencies = torch.hypot(torch.arange(height)[:, None] / height, torch.arange(width) / width)
    ring_indices = torch.bucketize(frequencies, torch.tensor(FREQUENCY_BOUNDS), right=True)
    ring_sizes = ring_indices.flatten().bincount(minlength=RING_COUNT).float()
    band_sizes = torch.cat([ring_sizes, (channel_count - 1) * ring_sizes])
    return ring_indices.to(device), band_sizes.to(device)
