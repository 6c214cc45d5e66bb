"""oRND: Gaussian noise on the logits."""

from typing import ClassVar

from torch import Tensor

from gcdbench.defenses.base import LogitDefense
from gcdbench.randomness import Streams
from gcdbench.settings import NonNegative


class OutputNoise(LogitDefense):
    """Adds Gaussian noise to all logits (oRND, the GCD paper's form of Boundary Defense).

    Args:
        sigma: The standard deviation of the noise.

    References:
        Aithal and Li, "Boundary Defense Against Black-box Adversarial Attacks", ICPR 2022.
    """

    sigma: NonNegative = 1.0

    random: ClassVar[bool] = True

    def reshape(self, logits: Tensor, rng: Streams) -> Tensor:
        return (logits + self.sigma * rng.normal(logits.shape[1])).softmax(1)
