"""LabelBands: a decision-based l2 attack that is robust to noise."""

from typing import ClassVar

import torch
from torch import Tensor

from gcdbench.attacks.band_strategy import BandState, BandStrategy
from gcdbench.attacks.losses import Answer
from gcdbench.attacks.state import State
from gcdbench.settings import Positive

ADVERSARIAL_FRACTION = 0.25  # of the probes, which the scale is adapted to maintain
INITIAL_SCALE, MIN_SCALE, MAX_SCALE = 2.0, 0.3, 60.0
TEXTURE_SHRINK_FACTOR, TEXTURE_GROWTH_FACTOR = 0.75, 1.2
MIN_LOG_SCALE_STEP = 0.012


class LabelBands(BandStrategy):
    """An l2 evolution strategy over frequency bands, whose reward is an adversarial label.

    A staircase procedure scales the queries so that they stay near the decision boundary.

    Args:
        sigma: The l2 norm of a probe, relative to that of the scaled perturbation.
        eta: The minimum learning rate.
        norm: Only "l2" is supported.
        eps: The perturbation budget, for pixels in [0,1].

    Raises:
        InputError: If a setting is unknown or invalid.

    References:
        This project's own attack.
    """

    sigma: Positive = 0.7

    state_type: ClassVar[type[State]] = BandState
    uses_loss: ClassVar[bool] = False
    labels_only: ClassVar[bool] = True
    texture_count: ClassVar[int] = 18
    initial_reward_variance: ClassVar[float] = 0.2

    def start(self, s: BandState) -> None:
        super().start(s)
        s.scale *= INITIAL_SCALE

    def select_texture(self, s: BandState, answer: Answer) -> Tensor:
        """Select each adversarial texture and shrink the scale, which grows until the first."""
        failure_factor = torch.where(s.direction.flatten(1).any(1), 1, TEXTURE_GROWTH_FACTOR)
        factor = torch.where(answer.fooled, TEXTURE_SHRINK_FACTOR, failure_factor)
        s.scale = (s.scale * factor).clamp_(1, MAX_SCALE)
        return answer.fooled

    def compute_reward(self, s: BandState, answer: Answer) -> Tensor:
        reward = (answer.fooled.float() - ADVERSARIAL_FRACTION) * ~answer.refused
        log_scale_step = max(MIN_LOG_SCALE_STEP, 1 / (1 + s.t / 6))
        s.scale = (s.scale * (-log_scale_step * reward).exp()).clamp_(MIN_SCALE, MAX_SCALE)
        return reward
