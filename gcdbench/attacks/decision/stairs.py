"""Stairs: a decision-based attack that is robust to noise."""

from typing import Annotated, ClassVar

from pydantic import Field
from torch import Tensor

from gcdbench.attacks.losses import Answer
from gcdbench.attacks.sign_distribution import SignDistributionAttack, SignDistributionState
from gcdbench.attacks.state import State, expand_per_image
from gcdbench.settings import Positive


class StairsState(SignDistributionState):
    radius: Tensor
    """[N] the l∞ radius at which sampled patterns are queried."""


class Stairs(SignDistributionAttack):
    """Learns a distribution over sign patterns from labels.

    A staircase procedure adapts the query radius, down to `eps`, so that a fixed fraction of the
    labels is adversarial.

    Args:
        wrong_share: The target fraction of adversarial labels.
        eta: The learning rate.
        tile: The tile side for a 32×32 image. It scales with the image side to the power 2/3.
        norm: Only "linf" is supported.
        eps: The perturbation budget, for pixels in [0,1].

    Raises:
        InputError: If a setting is unknown or invalid.

    References:
        This project's own attack, based on population-based incremental learning (Baluja, 1994).
    """

    eta: Positive = 0.7
    wrong_share: Annotated[Positive, Field(lt=1)] = 0.25

    state_type: ClassVar[type[State]] = StairsState
    uses_loss: ClassVar[bool] = False
    labels_only: ClassVar[bool] = True
    probes_outside: ClassVar[bool] = True

    def start(self, s: StairsState) -> None:
        super().start(s)
        s.radius = s.clean.new_full((len(s.clean),), min(2 * self.eps, 1))

    def compute_tile_perturbation(self, s: StairsState, signs: Tensor) -> Tensor:
        return expand_per_image(s.radius) * signs

    def compute_reward(self, s: StairsState, answer: Answer) -> Tensor:
        reward = 2 * (answer.fooled.float() - self.wrong_share)
        s.radius = (s.radius * compute_staircase_factor(reward, s.t, 0.02)).clamp_(self.eps, 1)
        return reward


def compute_staircase_factor(reward: Tensor, step_index: int, min_step: float) -> Tensor:
    """Return the [N] factor on the radius, which is below 1 for a positive `reward`."""
    return (-max(min_step, 0.3 / (1 + step_index / 4)) * reward).exp()
