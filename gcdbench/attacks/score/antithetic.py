"""The base class of attacks that estimate gradients from antithetic pairs of probes."""

from abc import abstractmethod
from typing import Any

from torch import Tensor

from gcdbench.attacks.base import NormAttack
from gcdbench.attacks.losses import Answer
from gcdbench.attacks.state import State, expand_per_image
from gcdbench.attacks.threat import normalize_l2
from gcdbench.settings import Positive


class AntitheticState(State):
    x: Tensor
    """[N,C,H,W] the current point, which is the center of the probes."""
    noise: Tensor
    """The noise u of the current pair."""
    first_L: Tensor
    first_is_rejected: Tensor


class AntitheticSamplingAttack(NormAttack):
    """Queries the probes for noise u and −u in consecutive steps, and takes projected steps.

    Args:
        eta: The step size.
        sigma: The scale of the probes' offset from the current point.

    Raises:
        InputError: If a setting is unknown or invalid.
    """

    eta: Positive = 0.01
    sigma: Positive = 0.01

    @abstractmethod
    def sample_noise(self, s: Any) -> Tensor:
        """Sample the noise u of the next pair.

        Args:
            s: The state of the batch.

        Returns:
            A tensor with N rows.
        """

    @abstractmethod
    def compute_probe_direction(self, s: Any, u: Tensor) -> Tensor:
        """Map noise to a probe direction.

        Args:
            s: The state of the batch.
            u: `s.noise` for the first probe of a pair, and its negative for the second.

        Returns:
            [N,C,H,W] directions, which `ask` scales by `sigma`.
        """

    @abstractmethod
    def update_estimate(self, s: Any, loss_difference: Tensor) -> None:
        """Update the gradient estimate from a complete pair.

        Args:
            s: The state of the batch.
            loss_difference: [N,1,1,1] the first probe's loss minus the second's, or 0 if either
                query was rejected.
        """

    def get_current_point(self, s: AntitheticState) -> Tensor:
        return s.x

    def ask(self, s: AntitheticState) -> Tensor:
        if s.t % 2 == 0:
            s.noise = self.sample_noise(s)
        direction = self.compute_probe_direction(s, -s.noise if s.t % 2 else s.noise)
        return self.threat.project(s.clean, s.x.add(direction, alpha=self.sigma))

    def tell(self, s: AntitheticState, answer: Answer) -> None:
        if s.t % 2 == 0:
            s.first_L, s.first_is_rejected = answer.L, answer.refused
        else:
            loss_difference = (s.first_L - answer.L).masked_fill(
                s.first_is_rejected | answer.refused, 0
            )
            self.update_estimate(s, expand_per_image(loss_difference))

    def take_ascent_step(self, s: AntitheticState, gradient: Tensor) -> None:
        """Move `s.x` by a projected steepest-ascent step along the [N,C,H,W] `gradient`."""
        step = gradient.sign() if self.norm == "linf" else normalize_l2(gradient)
        s.x = self.threat.project(s.clean, s.x.add(step.float(), alpha=self.eta))
