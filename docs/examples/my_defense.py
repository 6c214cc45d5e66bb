"""Blends the model's scores with a random distribution, but keeps its label."""

from typing import Annotated, ClassVar

from pydantic import Field
from torch import Tensor

from gcdbench.defenses import LogitDefense
from gcdbench.randomness import Streams


class Blend(LogitDefense):
    weight: Annotated[float, Field(ge=0, le=1)] = 0.3
    """The weight of the random distribution."""

    random: ClassVar[bool] = True

    def reshape(self, logits: Tensor, rng: Streams) -> Tensor:
        noise = rng.normal(logits.shape[1]).double().softmax(1)
        mixed = logits.softmax(1).lerp(noise, self.weight)
        # Assign the mixed scores by rank, so that the model's class order is preserved.
        return mixed.scatter(1, logits.argsort(1), mixed.sort(1).values)
