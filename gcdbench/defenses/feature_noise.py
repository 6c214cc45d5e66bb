"""RFD: Gaussian noise on the output of a hidden layer."""

from collections.abc import Callable
from math import sqrt
from typing import Annotated, Any, ClassVar

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from gcdbench.data.images import ImageSet
from gcdbench.defenses.base import Defense
from gcdbench.errors import InputError
from gcdbench.randomness import StreamId, Streams
from gcdbench.runtime.classifier import Classifier
from gcdbench.runtime.compilation import allow_compilation
from gcdbench.settings import NonNegative, Positive

MIN_SIGMA, MAX_SIGMA = 2.0**-14, 2.0**14
COARSE_SAMPLE_COUNT, FINE_SAMPLE_COUNT = 128, 5000
MIN_COARSE_DROP = 15  # percentage points
BISECTION_STEPS = 6


class FeatureNoise(Defense):
    """Adds Gaussian noise to the output of a hidden layer (RFD).

    It must be fitted unless both `layer` and `sigma` are given.

    Args:
        layer: The module's name in `named_modules()`. If None, `fit` selects the last module that
            outputs a feature map.
        sigma: The standard deviation of the noise. If None, `fit` finds the one that costs `drop`.
        drop: The target accuracy drop of a fitted `sigma`, in percentage points.

    References:
        Hung-Quang et al., "Understanding the Robustness of Randomized Feature Defense Against
        Query-Based Adversarial Attacks", ICLR 2024.
    """

    layer: str | None = None
    sigma: NonNegative | None = None
    drop: Annotated[Positive, Field(le=20)] = 1.0

    random: ClassVar[bool] = True
    learned: ClassVar[tuple[str, ...]] = ("layer", "sigma")

    def check(self, model: Classifier) -> None:
        super().check(model)
        model.get_feature_shape(str(self.layer))

    def serve(self, model: Classifier, images: Tensor, rng: Streams) -> Tensor:
        assert self.layer is not None
        assert self.sigma is not None
        noise = rng.normal(*model.get_feature_shape(self.layer)).mul_(self.sigma)
        return model.replace_layer(images, self.layer, add_noise, noise).softmax(1)

    def learn(self, model: Classifier, held_out: ImageSet) -> dict[str, Any]:
        layer = _find_last_feature_layer(model) if self.layer is None else self.layer
        sigma = self._fit_sigma(layer, model, held_out) if self.sigma is None else self.sigma
        return {"layer": layer, "sigma": sigma}

    def _fit_sigma(self, layer: str, model: Classifier, held_out_images: ImageSet) -> float:
        """Bisect on a small sample for an upper bound, then on a large one for `drop`."""

        def measure_accuracy(sigma: float, sample_count: int) -> float:
            """Return a percentage. All values of `sigma` scale the same noise."""
            defense, correct_count = FeatureNoise(layer=layer, sigma=sigma), 0
            for sample_ids in torch.arange(sample_count).split(model.slot_count):
                rng = Streams.from_seed(0, StreamId.CLEAN, sample_ids.tolist(), model.device)
                indices = np.asarray(sample_ids % len(held_out_images))
                scores = defense.serve(model, held_out_images.load(indices).to(model.device), rng)
                is_correct = scores.argmax(1).cpu() == held_out_images.labels[indices]
                correct_count += int(is_correct.sum())
            return 100 * correct_count / sample_count

        def build_drop_test(drop: float, sample_count: int) -> Callable[[float], bool]:
            clean_accuracy = measure_accuracy(0, sample_count)
            return lambda sigma: clean_accuracy - measure_accuracy(sigma, sample_count) >= drop

        coarse_drop = max(MIN_COARSE_DROP, self.drop)
        exceeds_coarse_drop = build_drop_test(coarse_drop, COARSE_SAMPLE_COUNT)
        if not exceeds_coarse_drop(MAX_SIGMA):
            raise InputError(
                f"No noise on layer={layer!r} lowers the accuracy by {coarse_drop:g} points, so "
                "sigma cannot be fitted. Check that the model classifies these images correctly, "
                "or give another layer, or a sigma."
            )
        upper_bound = _bisect_log_interval(exceeds_coarse_drop, MIN_SIGMA, MAX_SIGMA)
        exceeds_drop = build_drop_test(self.drop, FINE_SAMPLE_COUNT)
        sigma = _bisect_log_interval(exceeds_drop, upper_bound / 40, 1.5 * upper_bound)
        return float(f"{sigma:.2g}")


@allow_compilation
def add_noise(output: Tensor, noise: Tensor) -> Tensor:
    return output + noise


def _bisect_log_interval(is_too_large: Callable[[float], bool], low: float, high: float) -> float:
    for _ in range(BISECTION_STEPS):
        middle = sqrt(low * high)
        low, high = (low, middle) if is_too_large(middle) else (middle, high)
    return sqrt(low * high)


def _find_last_feature_layer(model: Classifier) -> str:
    """Prefer a feature map: its noise has many dimensions, and only pooling and the head follow."""
    names_by_layer = {layer: name for name, layer in model.layers.items()}
    hidden_shapes = {
        names_by_layer[layer]: shapes[0]
        for layer, shapes in model.layer_shapes.items()
        if len(shapes) == 1 and shapes[0][1:] != (model.classes,)
    }
    if not hidden_shapes:
        raise InputError(
            "Feature noise needs a hidden layer, and this model exposes none. Give the plain "
            "nn.Module, or use noise on the input or the logits (defense=irnd or ornd)."
        )
    feature_map_names = [name for name, shape in hidden_shapes.items() if shape[2:].numel() > 1]
    return (feature_map_names or list(hidden_shapes))[-1]
