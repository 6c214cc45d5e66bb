"""iRND: Gaussian noise on the input."""

from typing import ClassVar

from torch import Tensor

from gcdbench.defenses.base import Defense
from gcdbench.randomness import Streams
from gcdbench.runtime.classifier import Classifier
from gcdbench.settings import NonNegative


class InputNoise(Defense):
    """Adds Gaussian noise to each image and clips it to [0,1] (iRND).

    Args:
        sigma: The standard deviation of the noise.

    References:
        Qin et al., "Random Noise Defense Against Query-Based Black-Box Attacks", NeurIPS 2021.
    """

    sigma: NonNegative = 0.01

    random: ClassVar[bool] = True

    def serve(self, model: Classifier, images: Tensor, rng: Streams) -> Tensor:
        noisy_images = images.add(rng.normal(*images.shape[1:]), alpha=self.sigma)
        return model(noisy_images.clamp_(0, 1)).softmax(1)
