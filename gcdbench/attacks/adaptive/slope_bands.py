"""SlopeBands: an l2 attack on defenses that transform the margin deterministically."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from gcdbench.attacks.band_strategy import DIRECTION_QUERY_INTERVAL, is_direction_step
from gcdbench.attacks.losses import Answer
from gcdbench.attacks.score.bands import Bands, BandsState
from gcdbench.attacks.state import State
from gcdbench.settings import Positive

MAGNITUDE_AVERAGE_RATE = 0.15
REWARD_SCALE = 1.5  # the rewards saturate near this multiple of the mean absolute loss change


class SlopeBandsState(BandsState):
    center: Tensor
    """[N,C,H,W] the direction when it was last queried. The probes are added to it."""
    center_loss: Tensor
    """[N] its served loss, or NaN if the query was rejected."""
    slope_sign: Tensor
    """[N] the sign of the served loss's slope with respect to the true loss, or 0 if unknown."""
    mean_magnitude: Tensor
    """[N] the moving average of the probes' absolute changes of the served loss."""


class SlopeBands(Bands):
    """Bands with small probes, whose rewards are corrected for the served loss's local slope.

    The true loss increases with the perturbation's norm, so one query with a slightly larger norm
    gives the sign of that slope. This undoes a transformation of the margin that is monotone over
    the range that the probes span.

    Args:
        sigma: The l2 norm of a probe, as a multiple of `eps`.
        radial_step: The relative increase of the norm in the query that measures the slope.
        eta: The minimum learning rate.
        norm: Only "l2" is supported.
        eps: The perturbation budget, for pixels in [0,1].
        loss: The loss to maximize; see `Attack`.

    Raises:
        InputError: If a setting is unknown or invalid.

    References:
        This project's own attack.
    """

    sigma: Positive = 0.06
    radial_step: Positive = 0.025

    state_type: ClassVar[type[State]] = SlopeBandsState
    texture_count: ClassVar[int] = DIRECTION_QUERY_INTERVAL - 1

    def get_probe_magnitude(self, input_size: int) -> float:
        return self.sigma * self.eps / input_size**0.5

    def start(self, s: Any) -> None:
        super().start(s)
        s.mean_magnitude = torch.zeros_like(s.texture_loss)

    def ask(self, s: Any) -> Tensor:
        points = super().ask(s)
        if s.t < self.texture_count or is_direction_step(s):
            s.center = s.direction
            return points
        offset = self.radial_step * s.center if _is_slope_step(s) else self.sigma * s.probe
        return s.clean.add(s.center + offset, alpha=self.eps).clamp_(0, 1)

    def tell(self, s: Any, answer: Answer) -> None:
        if is_direction_step(s):
            s.center_loss = answer.L.masked_fill(answer.refused, torch.nan)
        elif _is_slope_step(s):
            s.slope_sign = _compute_loss_change(s, answer).sign()
        else:
            super().tell(s, answer)

    def compute_reward(self, s: Any, answer: Answer) -> Tensor:
        loss_change = _compute_loss_change(s, answer)
        s.mean_magnitude = s.mean_magnitude.lerp(loss_change.abs(), MAGNITUDE_AVERAGE_RATE)
        relative_change = loss_change / (REWARD_SCALE * s.mean_magnitude).clamp_min(1e-300)
        return (s.slope_sign * relative_change.tanh()).float()


def _is_slope_step(s: State) -> bool:
    return s.t > 0 and s.t % DIRECTION_QUERY_INTERVAL == 0


def _compute_loss_change(s: SlopeBandsState, answer: Answer) -> Tensor:
    """Return the [N] served loss minus that of the center, or 0 if either query was rejected."""
    return (answer.L - s.center_loss).masked_fill(answer.refused, 0).nan_to_num()
