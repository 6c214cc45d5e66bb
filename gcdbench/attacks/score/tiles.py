"""Tiles: a score-based attack that is robust to noise."""

from typing import ClassVar

import torch
from pydantic import NonNegativeInt
from torch import Tensor

from gcdbench.attacks.base import derive_declaration
from gcdbench.attacks.losses import Answer
from gcdbench.attacks.ranking import RankingState
from gcdbench.attacks.sign_distribution import (
    SignDistributionAttack,
    SignDistributionState,
    upsample_tiles,
)
from gcdbench.attacks.state import State, expand_per_image
from gcdbench.attacks.textures import sample_initial_texture
from gcdbench.settings import Positive

INITIAL_TEXTURE_LOG_ODDS = 2.0  # that a tile keeps the phase of the best initial texture


class TilesState(SignDistributionState, RankingState):
    texture: Tensor
    """The factor on the tiles' signs: [N,1,1,1] ones, or the best [N,C,H,W] initial texture."""
    texture_L: Tensor
    candidate_texture: Tensor
    """[N,C,H,W] the last texture queried."""


class Tiles(SignDistributionAttack):
    """Learns a distribution over sign patterns from the ranks of the served losses.

    Args:
        spread: The factor on a sample's offset from the mean pattern. Above 1, samples leave the
            ε-ball, and their signal is larger relative to the defense's noise or quantization.
        opening: The number of textures to query first. If positive, the tiles carry the best
            texture instead of a constant.
        tile: The tile side for a 32×32 image. It scales with the image side to the power 2/3.
        eta: The learning rate.
        norm: Only "linf" is supported.
        eps: The perturbation budget, for pixels in [0,1].
        loss: The loss to maximize; see `Attack`.

    Raises:
        InputError: If a setting is unknown or invalid.

    References:
        This project's own attack, based on population-based incremental learning (Baluja, 1994).
    """

    spread: Positive = 1.0
    opening: NonNegativeInt = 0

    state_type: ClassVar[type[State]] = TilesState
    probes_outside: ClassVar[bool] = derive_declaration(lambda attack: attack.spread > 1)

    def start(self, s: TilesState) -> None:
        super().start(s)
        s.clear_recent_losses()
        s.texture = torch.ones_like(s.clean[:, :1, :1, :1])
        s.texture_L = s.recent_losses[:, 0].clone()
        s.log_odds += INITIAL_TEXTURE_LOG_ODDS if self.opening else 0

    def ask(self, s: TilesState) -> Tensor:
        if s.t >= self.opening:
            return super().ask(s)
        s.candidate_texture = sample_initial_texture(s)
        return s.clean.add(s.candidate_texture, alpha=self.eps).clamp_(0, 1)

    def tell(self, s: TilesState, answer: Answer) -> None:
        if s.t >= self.opening:
            super().tell(s, answer)
        else:
            is_improvement = expand_per_image(s.texture_L < answer.L)
            s.texture = torch.where(is_improvement, s.candidate_texture, s.texture)
            s.texture_L = s.texture_L.maximum(answer.L)

    def build_point(self, s: TilesState, tile_perturbation: Tensor) -> Tensor:
        return s.clean.addcmul(s.texture, upsample_tiles(s, tile_perturbation)).clamp_(0, 1)

    def compute_tile_perturbation(self, s: TilesState, signs: Tensor) -> Tensor:
        return self.eps * signs.add(s.score_gradient, alpha=2 * (self.spread - 1))

    def compute_reward(self, s: TilesState, answer: Answer) -> Tensor:
        return s.rank_loss(answer)
