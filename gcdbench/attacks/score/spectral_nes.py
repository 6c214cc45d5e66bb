"""SpectralNES: gradient estimation with smooth probes, for noisy or quantized scores."""

from typing import ClassVar

from torch import Tensor

from gcdbench.attacks.losses import Answer
from gcdbench.attacks.ranking import RankingState
from gcdbench.attacks.spectral_search import SpectralSearch, SpectralSearchState
from gcdbench.attacks.state import State
from gcdbench.settings import Positive


class SpectralNESState(SpectralSearchState, RankingState):
    pass


class SpectralNES(SpectralSearch):
    """Weights large smooth probes by the ranks of their losses.

    Args:
        probe_scale: The root mean square of a probe, as a multiple of `eps`.
        bandwidth_rate: The number of basis vectors that each step adds to the probes' spectrum.
        norm: Only "linf" is supported.
        eps: The perturbation budget, for pixels in [0,1].
        loss: The loss to maximize; see `Attack`.

    Raises:
        InputError: If a setting is unknown or invalid.

    References:
        This project's own attack, based on natural evolution strategies (Ilyas et al., 2018).
    """

    probe_scale: Positive = 1.0
    bandwidth_rate: Positive = 0.5

    state_type: ClassVar[type[State]] = SpectralNESState

    def start(self, s: SpectralNESState) -> None:
        super().start(s)
        s.clear_recent_losses()

    def compute_reward(self, s: SpectralNESState, answer: Answer) -> Tensor:
        return s.rank_loss(answer)
