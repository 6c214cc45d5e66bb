"""Resend: the baseline without a perturbation."""

from typing import ClassVar

from torch import Tensor

from gcdbench.attacks.base import NormAttack
from gcdbench.attacks.state import State


class Resend(NormAttack):
    """Repeats the clean image, to measure the success rate that a defense's noise alone causes.

    Args:
        norm: The norm of the ε-ball, "linf" or "l2".
        eps: The perturbation budget, for pixels in [0,1].

    Raises:
        InputError: If a setting is unknown or invalid.

    References:
        This project's own baseline.
    """

    uses_loss: ClassVar[bool] = False

    @property
    def repeats(self) -> int:
        return 100  # lets the oracle reuse forward passes; does not affect the results

    def ask(self, s: State) -> Tensor:
        return s.clean
