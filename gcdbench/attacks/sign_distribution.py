"""The base class of Tiles and Stairs."""

from abc import abstractmethod
from math import ceil, sqrt
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from gcdbench.attacks.base import NormAttack
from gcdbench.attacks.losses import Answer
from gcdbench.attacks.state import State, expand_per_image
from gcdbench.settings import Positive

MAX_LOG_ODDS = 5.5  # keeps the probability of each sign above zero
MODE_QUERY_INTERVAL = 12  # steps between queries of the mode, which outperforms most samples


class SignDistributionState(State):
    log_odds: Tensor
    """[N,C,h,w] θ: the log-odds that a tile's sign is +1."""
    score_gradient: Tensor
    """[N,C,h,w] z − p: the gradient of the last sample's log-probability with respect to θ."""


class SignDistributionAttack(NormAttack):
    """Learns a Bernoulli distribution over sign patterns on a coarse grid of tiles.

    This is population-based incremental learning with one sample per step. Each answer makes a
    small update, so noise averages out and an outlier cannot stall the attack.

    Args:
        norm: Only "linf" is supported.
        tile: The tile side for a 32×32 image. It scales with the image side to the power 2/3.
        eta: The learning rate.

    Raises:
        InputError: If a setting is unknown or invalid.

    References:
        Baluja, 1994.
    """

    norm: Literal["linf"] = "linf"
    tile: Positive = 2.0
    eta: Positive = 0.8

    @abstractmethod
    def compute_tile_perturbation(self, s: Any, signs: Tensor) -> Tensor:
        """Compute the perturbation with which a sampled pattern is queried.

        Args:
            s: The state of the batch.
            signs: [N,C,h,w] sampled values of ±1.

        Returns:
            [N,C,h,w] the perturbation of each tile.
        """

    @abstractmethod
    def compute_reward(self, s: Any, answer: Answer) -> Tensor:
        """Compute the advantage of the last sampled pattern.

        Args:
            s: The state of the batch.
            answer: The response to the points of the last `ask`.

        Returns:
            [N] rewards with a mean near 0 and a standard deviation near 1.
        """

    def start(self, s: Any) -> None:
        batch_size, channel_count, height, width = s.clean.shape
        tile_side = max(1, round(self.tile * (sqrt(height * width) / 32) ** (2 / 3)))
        grid_shape = ceil(height / tile_side), ceil(width / tile_side)
        s.log_odds = s.clean.new_zeros(batch_size, channel_count, *grid_shape)

    def ask(self, s: Any) -> Tensor:
        if is_mode_step(s):
            return self.build_point(s, self.eps * s.log_odds.sign())
        p = s.log_odds.sigmoid()
        z = (s.rng.uniform(*p.shape[1:]) < p).float()
        s.score_gradient = z - p
        return self.build_point(s, self.compute_tile_perturbation(s, 2 * z - 1))

    def tell(self, s: Any, answer: Answer) -> None:
        if not is_mode_step(s):
            reward = torch.where(answer.refused, 0, self.compute_reward(s, answer)).float()
            s.log_odds.addcmul_(expand_per_image(reward), s.score_gradient, value=self.eta)
            s.log_odds.clamp_(-MAX_LOG_ODDS, MAX_LOG_ODDS)

    def build_point(self, s: Any, tile_perturbation: Tensor) -> Tensor:
        """Return the [N,C,H,W] query points for a [N,C,h,w] perturbation."""
        return (s.clean + upsample_tiles(s, tile_perturbation)).clamp_(0, 1)


def is_mode_step(s: State) -> bool:
    return (s.t + 1) % MODE_QUERY_INTERVAL == 0


def upsample_tiles(s: State, tiles: Tensor) -> Tensor:
    return F.interpolate(tiles, s.clean.shape[2:], mode="nearest")
