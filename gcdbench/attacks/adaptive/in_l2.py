"""InL2: converts an l∞ attack into an l2 attack."""

from math import sqrt
from typing import Any, ClassVar, Self

import torch
from pydantic import model_validator
from torch import Tensor

from gcdbench.attacks.base import Attack
from gcdbench.attacks.losses import Answer
from gcdbench.attacks.spatial_prior import get_center_weights
from gcdbench.attacks.state import State, expand_per_image
from gcdbench.attacks.threat import ThreatModel, normalize_l2
from gcdbench.attacks.wrapper import BaseWrapper, WrapperState, replace_eps
from gcdbench.settings import NonNegative


class InL2State(WrapperState):
    attack: Attack
    """The wrapped attack, with the l∞ budget for this image size."""


class InL2(BaseWrapper):
    """Runs an l∞ attack in the largest cube within the l2 ε-ball, and reshapes its queries.

    Each perturbation is weighted toward the image center, and scaled so that a vertex of the cube
    has an l2 norm of `eps`. That also uses the budget of the values that are clipped to [0,1].
    The queries of an attack that evades a stateful defense are kept, since it chose them to pass.

    Args:
        attack: The wrapped l∞ attack. Its own `eps` is ignored.
        eps: The l2 perturbation budget, for pixels in [0,1].
        loss: The loss to maximize; see `Attack`.

    Raises:
        InputError: If a setting is unknown or invalid, or if `attack` has another norm.

    References:
        This project's own attack.
    """

    eps: NonNegative = 1.0

    state_type: ClassVar[type[State]] = InL2State

    @model_validator(mode="after")
    def _check_inner_norm(self) -> Self:
        if (norm := self.attack.threat.norm) != "linf":
            raise ValueError(f"attack must have norm=linf, got norm={norm}")
        return self

    @property
    def threat(self) -> ThreatModel:
        return ThreatModel("l2", self.eps)

    def get_probe_magnitude(self, input_size: int) -> float:
        return self._build_inner_attack(input_size).get_probe_magnitude(input_size)

    def start(self, s: Any) -> None:
        s.attack = self._build_inner_attack(s.clean[0].numel())
        s.inner = s.attack.create_state(s.clean, s.labels_or_targets, s.rng, s.briefing)

    def ask(self, s: InL2State) -> Tensor:
        inner_points = s.attack.ask(s.inner)
        points = inner_points if self.needs == "refusals" else _reshape_points(s, inner_points)
        # The projection removes rounding errors, so that a point in the cube is in the ε-ball.
        is_inside = expand_per_image(s.attack.threat.contains(s.clean, inner_points))
        return torch.where(is_inside, self.threat.project(s.clean, points), points.clamp(0, 1))

    def tell(self, s: InL2State, answer: Answer) -> None:
        s.attack.tell(s.inner, answer)
        s.inner.t += 1

    def _build_inner_attack(self, input_size: int) -> Attack:
        return replace_eps(self.attack, min(1, self.eps / sqrt(input_size)))


def _reshape_points(s: State, points: Tensor) -> Tensor:
    perturbation = points - s.clean
    center_weights = get_center_weights(*s.clean.shape[2:], s.clean.device)
    weights = normalize_l2(center_weights * (perturbation != 0))
    return s.clean.addcmul(perturbation, weights, value=sqrt(s.clean[0].numel()))
