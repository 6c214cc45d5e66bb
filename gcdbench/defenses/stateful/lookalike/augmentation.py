"""Random augmentations that imitate an attacker's queries, as training data for Lookalike."""

import torch
import torch.nn.functional as F
from torch import Tensor

from gcdbench.data.filters import compute_local_contrast

MAX_SHIFT = 0.2  # as a fraction of the side
MAX_ROTATION = 0.3  # in radians
MAX_LOG_SCALE = 0.3


class Augmenter:
    """Generates random variants of images [N,C,H,W], on the CPU."""

    def __init__(self, seed: int) -> None:
        self.generator = torch.Generator().manual_seed(seed)

    def augment_images(self, images: Tensor) -> Tensor:
        """Apply an affine transform and a color jitter, each of random strength."""
        return self._jitter_colors(self._apply_affine_transform(images)).clamp_(0, 1)

    def add_texture(self, images: Tensor, eps: float) -> Tensor:
        """Add a gray or colored texture of ℓ∞ norm `eps`, with a random bandwidth."""
        N, _, H, W = images.shape
        color_noise = 2 * self._sample_normal(*images.shape) * (self._sample_scalars(N) < 0.3)
        spectrum = torch.fft.fft2(self._sample_normal(N, 1, H, W) + color_noise)
        texture = torch.fft.ifft2(spectrum * self._sample_frequency_filter(N, H, W)).real
        texture_std = texture.std((1, 2, 3), keepdim=True).add(1e-20)
        texture *= (0.7 + 2 * self._sample_scalars(N)) / texture_std
        # Some textures are limited by the local contrast, so that flat regions stay unchanged.
        local_amplitude = compute_local_contrast(images).clamp_max(eps)
        amplitude = torch.where(self._sample_scalars(N) < 0.3, local_amplitude, eps)
        amplitude = amplitude * self._sample_mask(N, H, W).where(self._sample_scalars(N) < 0.4, 1)
        return images.addcmul(amplitude, texture.clamp_(-1, 1)).clamp_(0, 1)

    def _apply_affine_transform(self, images: Tensor) -> Tensor:
        N, _, H, W = images.shape
        flip_sample, angle, log_scale, shift_x, shift_y = 2 * self._sample_uniform(5, N) - 1
        flip_sign = flip_sample.sign()
        strength = (1.4 * self._sample_uniform(N) - 0.4).clamp_min(0)
        scale = (MAX_LOG_SCALE * strength * log_scale).exp()
        rotation = torch.polar(scale, MAX_ROTATION * strength * angle)
        # Shifts are whole pixels, so that images without rotation or scaling stay sharp.
        x = (MAX_SHIFT * W * shift_x).round() * 2 / W
        y = (MAX_SHIFT * H * shift_y).round() * 2 / H
        cos, sin = rotation.real, rotation.imag
        theta = torch.stack([flip_sign * cos, -sin, x, flip_sign * sin, cos, y], 1)
        grid = F.affine_grid(theta.view(-1, 2, 3), list(images.shape), False)
        return F.grid_sample(images, grid, "bicubic", "reflection", False)

    def _jitter_colors(self, images: Tensor) -> Tensor:
        N, C = images.shape[:2]
        strength, mean = 2 * self._sample_scalars(N), images.mean((2, 3), keepdim=True)
        mixing_matrix = torch.eye(C) + 0.08 * strength[:, 0] * self._sample_normal(N, C, C)
        mixed_images = torch.einsum("ndc,nchw->ndhw", mixing_matrix, images - mean)
        contrast = (0.15 * strength * self._sample_normal(N, 1, 1, 1)).exp()
        illumination = self._sample_normal(N, 1, 4, 4) + 0.5 * self._sample_normal(N, C, 4, 4)
        illumination = F.interpolate(illumination, images.shape[2:], mode="bicubic")
        offset = 0.04 * strength * (illumination + self._sample_normal(N, C, 1, 1))
        return mean + contrast * mixed_images + offset

    def _sample_frequency_filter(self, N: int, H: int, W: int) -> Tensor:
        """Return [N,1,H,W] frequency weights: a spot or a ring of random position and width."""
        frequency_y, frequency_x = torch.fft.fftfreq(H)[:, None], torch.fft.fftfreq(W)
        # Oversample the axes and the highest frequency, where strided networks are least robust.
        u, v = (0.7 * self._sample_uniform(2, N, 1, 1, 1) - 0.08).clamp(0, 0.5)
        u = u * self._sample_normal(N, 1, 1, 1).sign()
        min_bandwidth = 0.3 / max(H, W)
        bandwidth = min_bandwidth * (0.3 / min_bandwidth) ** self._sample_scalars(N)
        spot_distance = torch.hypot(
            (frequency_y - u + 0.5) % 1 - 0.5, (frequency_x - v + 0.5) % 1 - 0.5
        )
        ring_distance = 2 * (torch.hypot(frequency_y, frequency_x) - torch.hypot(u, v))
        distance = spot_distance.where(self._sample_scalars(N) < 0.5, ring_distance)
        return torch.exp(-0.5 * (distance / bandwidth) ** 2)

    def _sample_mask(self, N: int, H: int, W: int) -> Tensor:
        """Return a soft circular mask [N,1,H,W], usually near the center of the image."""
        rows, columns = torch.linspace(0, 1, H)[:, None], torch.linspace(0, 1, W)
        center_y, center_x = 0.5 + 0.12 * self._sample_normal(2, N, 1, 1, 1)
        radius = 0.1 + 0.2 * self._sample_scalars(N)
        distance = torch.hypot(rows - center_y, columns - center_x) / radius
        return torch.exp(-0.5 * distance**2).mul(1.5).clamp_max(1)

    def _sample_scalars(self, image_count: int) -> Tensor:
        """Return one uniform value per image, [N,1,1,1]."""
        return self._sample_uniform(image_count, 1, 1, 1)

    def _sample_uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self.generator)

    def _sample_normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator)
