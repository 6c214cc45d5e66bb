"""Bands: a score-based l2 attack that is robust to noise."""

from typing import ClassVar

import torch
from torch import Tensor

from gcdbench.attacks.band_strategy import BandState, BandStrategy
from gcdbench.attacks.losses import REFUSED_LOSS, Answer
from gcdbench.attacks.ranking import RankingState
from gcdbench.attacks.state import State


class BandsState(BandState, RankingState):
    texture_loss: Tensor
    """[N] the highest loss of an initial texture."""


class Bands(BandStrategy):
    """An l2 evolution strategy over frequency bands, whose reward is the rank of the served loss.

    Args:
        sigma: The l2 norm of a probe, as a multiple of `eps`. A larger probe has more signal
            relative to a defense's noise, quantization or periodic distortion of the scores.
        eta: The minimum learning rate.
        norm: Only "l2" is supported.
        eps: The perturbation budget, for pixels in [0,1].
        loss: The loss to maximize; see `Attack`.

    Raises:
        InputError: If a setting is unknown or invalid.

    References:
        This project's own attack.
    """

    state_type: ClassVar[type[State]] = BandsState
    texture_count: ClassVar[int] = 6
    initial_reward_variance: ClassVar[float] = 0.4

    def start(self, s: BandsState) -> None:
        super().start(s)
        s.texture_loss = torch.full_like(s.scale, REFUSED_LOSS, dtype=torch.float64)
        s.clear_recent_losses()

    def select_texture(self, s: BandsState, answer: Answer) -> Tensor:
        previous_loss, s.texture_loss = s.texture_loss, s.texture_loss.maximum(answer.L)
        return s.texture_loss > previous_loss

    def compute_reward(self, s: BandsState, answer: Answer) -> Tensor:
        return s.rank_loss(answer).float() / 3**0.5
