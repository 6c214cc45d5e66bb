"""Counter-Samples: gradient descent on each query's own loss."""

from typing import Annotated, ClassVar

from pydantic import Field
from torch import Tensor

from gcdbench.defenses.base import Defense
from gcdbench.randomness import Streams
from gcdbench.runtime.classifier import Classifier
from gcdbench.runtime.compilation import allow_compilation
from gcdbench.runtime.jacobian import Jacobian
from gcdbench.settings import NonNegative


class CounterSamples(Defense):
    """Adds noise to a query, moves it towards its predicted class, and serves the result's scores.

    It costs `steps` + 1 forward and `steps` backward passes. The noise and the gradients are in
    units of pixels in [0,1], before any normalization, and the result is not clipped.

    Args:
        sigma: The standard deviation of the Gaussian noise.
        rate: The step size, which multiplies the raw gradient of the cross-entropy.
        steps: The number of gradient steps.

    References:
        Bokobza, Counter-Samples. https://github.com/RoeyBokobza/Counter-Samples
    """

    sigma: NonNegative = 0.01
    rate: NonNegative = 0.03
    steps: Annotated[int, Field(ge=0)] = 10

    random: ClassVar[bool] = True

    def check(self, model: Classifier) -> None:
        model.require_module("CounterSamples needs gradients")

    def serve(self, model: Classifier, images: Tensor, rng: Streams) -> Tensor:
        points = images.add(rng.normal(*images.shape[1:]), alpha=self.sigma)
        for _ in range(self.steps):
            points.sub_(model.differentiate(compute_loss_gradient, points)[1], alpha=self.rate)
        return model(points).softmax(1)


@allow_compilation
def compute_loss_gradient(J: Jacobian) -> Tensor:
    """Return the input gradient [N,C,H,W] of the cross-entropy of the predicted class."""
    top_class = J.z.argmax(1, keepdim=True)
    p = J.z.softmax(1).scatter(1, top_class, 0)
    return J.vjp(p.scatter(1, top_class, -p.sum(1, keepdim=True)))  # p_top - 1, without rounding
