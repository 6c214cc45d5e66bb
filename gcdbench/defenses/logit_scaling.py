"""RLS: a random scale on the logits."""

from typing import ClassVar, Self

from pydantic import model_validator
from torch import Tensor

from gcdbench.defenses.base import LogitDefense
from gcdbench.randomness import Streams
from gcdbench.settings import Positive


class RandomLogitScaling(LogitDefense):
    """Multiplies the logits of each query by a uniform random factor (RLS).

    Args:
        low: The minimum factor.
        high: The maximum factor.

    Raises:
        InputError: If `low` exceeds `high`.

    References:
        Dashtbani et al., "Random Logit Scaling: Defending Deep Neural Networks Against Black-Box
        Score-Based Adversarial Example Attacks", TMLR 2026.
    """

    low: Positive = 0.5
    high: Positive = 10.0

    random: ClassVar[bool] = True
    preserves_label: ClassVar[bool] = True

    @model_validator(mode="after")
    def _validate_range(self) -> Self:
        if self.low > self.high:
            raise ValueError(f"low={self.low:g} must be at most high={self.high:g}")
        return self

    def reshape(self, logits: Tensor, rng: Streams) -> Tensor:
        return (logits * (self.low + (self.high - self.low) * rng.uniform(1))).softmax(1)
