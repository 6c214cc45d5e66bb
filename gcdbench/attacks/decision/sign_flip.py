"""Sign Flip Attack."""

from typing import Literal

import torch.nn.functional as F
from torch import Tensor

from gcdbench.attacks.decision.boundary import (
    BoundaryAttack,
    bisect_boundary,
    find_adversarial_noise,
    query_is_adversarial,
)
from gcdbench.attacks.generator import Queries
from gcdbench.attacks.state import State
from gcdbench.settings import Count, Positive

ADAPTATION_INTERVAL = 10  # iterations between updates of the two step sizes
KEEP_PROBABILITY_RANGE = 0.99, 0.9999


class SignFlip(BoundaryAttack):
    """Alternates between shrinking an adversarial perturbation and flipping a few of its signs.

    Untargeted only.

    Args:
        alpha: The initial step size of the shrinking.
        cell: The side of a grid cell. None selects the authors' value: 1 for images up to 64×64,
            and 2 for larger ones.
        norm: Only "linf" is supported.
        eps: The perturbation budget, for pixels in [0,1].

    Raises:
        InputError: If a setting is unknown or invalid.

    References:
        Chen et al., 2020.
    """

    norm: Literal["linf"] = "linf"
    alpha: Positive = 0.004
    cell: Count | None = None

    def search(self, s: State) -> Queries[None]:
        initial_delta = (yield from find_adversarial_noise(s)) - s.clean
        radius = float(initial_delta.abs().max())
        radius = yield from bisect_boundary(
            lambda bound: s.clean + initial_delta.clamp(-bound, bound), radius, radius / 1000
        )
        delta, alpha = initial_delta.clamp(-radius, radius), self.alpha
        keep_probability = s.clean.new_full(self._get_grid_shape(s), 0.999)
        while True:
            shrink_count = flip_count = 0
            for _ in range(ADAPTATION_INTERVAL):
                shrunk_radius = max(float(delta.abs().max()) - alpha, 0)
                noise = upsample_grid(s, s.rng.signs(*keep_probability.shape[1:]))
                shrunk_delta = delta.add(noise, alpha=alpha).clamp_(-shrunk_radius, shrunk_radius)
                if (yield from query_is_adversarial(s.clean + shrunk_delta)):
                    delta, shrink_count = shrunk_delta, shrink_count + 1
                keep_mask = s.rng.uniform(*keep_probability.shape[1:]) < keep_probability
                signs = keep_mask.float().mul_(2).sub_(1)
                flipped_delta = delta * upsample_grid(s, signs).sign()
                if (yield from query_is_adversarial(s.clean + flipped_delta)):
                    delta, flip_count = flipped_delta, flip_count + 1
                    keep_probability.sub_(1e-4 * signs).clamp_(*KEEP_PROBABILITY_RANGE)
            alpha = min(alpha * 1.5 ** get_adaptation_sign(shrink_count), 1)
            keep_probability.sub_(1e-3 * get_adaptation_sign(flip_count))
            keep_probability.clamp_(*KEEP_PROBABILITY_RANGE)

    def _get_grid_shape(self, s: State) -> tuple[int, ...]:
        _, channel_count, height, width = s.clean.shape
        cell_side = self.cell or (1 if height * width <= 64**2 else 2)
        return 1, channel_count, max(1, height // cell_side), max(1, width // cell_side)


def upsample_grid(s: State, grid: Tensor) -> Tensor:
    if grid.shape == s.clean.shape:
        return grid
    return F.interpolate(grid, s.clean.shape[2:], mode="bilinear")


def get_adaptation_sign(accepted_count: int) -> int:
    """Return +1 to increase a step size, −1 to decrease it, or 0, from its acceptance rate."""
    acceptance_rate = accepted_count / ADAPTATION_INTERVAL
    return (acceptance_rate > 0.7) - (acceptance_rate < 0.3)
