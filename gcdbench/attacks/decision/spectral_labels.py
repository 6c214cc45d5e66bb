"""SpectralLabels: decision-based gradient estimation with smooth probes."""

from typing import ClassVar

from torch import Tensor

from gcdbench.attacks.decision.stairs import compute_staircase_factor
from gcdbench.attacks.losses import Answer
from gcdbench.attacks.spectral_search import SpectralSearch, SpectralSearchState
from gcdbench.attacks.state import State
from gcdbench.settings import Positive

MIN_RADIUS_RATIO = 0.25  # to `eps`
MIN_STAIRCASE_STEP = 0.008  # in the logarithm of the radius


class SpectralLabels(SpectralSearch):
    """Estimates the normal of the decision boundary from the labels of smooth probes.

    A staircase procedure adapts the query radius so that half of the labels are adversarial.

    Args:
        probe_scale: The root mean square of a probe, as a multiple of the radius.
        bandwidth_rate: The number of basis vectors that each step adds to the probes' spectrum.
        norm: Only "linf" is supported.
        eps: The perturbation budget, for pixels in [0,1].

    Raises:
        InputError: If a setting is unknown or invalid.

    References:
        This project's own attack. QEBA (Li et al., 2020) also probes a low-frequency subspace.
    """

    probe_scale: Positive = 0.6
    bandwidth_rate: Positive = 0.3

    state_type: ClassVar[type[State]] = SpectralSearchState
    uses_loss: ClassVar[bool] = False
    labels_only: ClassVar[bool] = True

    def start(self, s: SpectralSearchState) -> None:
        super().start(s)
        s.radius *= 2

    def compute_reward(self, s: SpectralSearchState, answer: Answer) -> Tensor:
        reward = 2 * answer.fooled.float() - 1
        radius = s.radius * compute_staircase_factor(reward, s.t, MIN_STAIRCASE_STEP)
        s.radius = radius.clamp_(MIN_RADIUS_RATIO * self.eps, 1)
        return reward
