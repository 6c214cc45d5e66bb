"""Lookalike: an experimental stateful defense on the model's activations."""

import logging
from typing import Annotated, Any, ClassVar

import torch
from pydantic import Field

from gcdbench.data.images import ImageSet
from gcdbench.defenses.base import Gate, NoDefense
from gcdbench.defenses.stateful.lookalike.features import extract_probe_features, select_layers
from gcdbench.defenses.stateful.lookalike.fitting import deduplicate_images, fit_gates
from gcdbench.defenses.stateful.lookalike.gates import Outline, Recognition
from gcdbench.errors import InputError
from gcdbench.runtime.classifier import Classifier
from gcdbench.settings import Count, Positive, Seed

log = logging.getLogger(__name__)

MIN_HELD_OUT_IMAGES = 40


class Lookalike(NoDefense):
    """Experimental: rejects queries that are anomalous or similar to earlier ones.

    Do not deploy it. Transfer attacks break it, and it rejects many benign images under a
    distribution shift. It must be fitted on held-out images, which takes five passes for each.
    Queries that its second gate rejects are stored in the history too.

    Args:
        refusals: The target false-positive rate with a full history, in percent.
        capacity: The number of queries in a history. `fit` limits it to the number of images.
        eps: The ℓ∞ norm of the textures that the detector is trained on.
        layers: The number of layers that supply features. With 0 it uses pixels, which is weaker.
        seed: The seed of `fit`.
        outline: The first gate, which `fit` sets.
        recognition: The second gate, which `fit` sets.

    References:
        It is unpublished. docs/defenses.md describes its tests and the attacks that break it.
    """

    refusals: Annotated[Positive, Field(le=20)] = 0.8
    capacity: Count = 5000
    eps: Annotated[Positive, Field(le=1)] = 8 / 255
    layers: Annotated[int, Field(ge=0)] = 10
    seed: Seed = 0
    outline: Outline | None = None
    recognition: Recognition | None = None

    preserves_label: ClassVar[bool] = False  # a rejected query has no label
    learned: ClassVar[tuple[str, ...]] = ("outline", "recognition")

    @property
    def gates(self) -> tuple[Gate, ...]:
        return (self.outline, self.recognition) if self.outline and self.recognition else ()

    def learn(self, model: Classifier, held_out: ImageSet) -> dict[str, Any]:
        layer_names = select_layers(model, self.layers)
        if self.layers and not layer_names:
            log.warning(
                "Lookalike (experimental): this model exposes no hidden layers, so it will use "
                "pixels alone, which is easy to evade. Give the plain nn.Module if you have it."
            )
        held_out = deduplicate_images(model, held_out)
        if len(held_out) < MIN_HELD_OUT_IMAGES:
            raise InputError(
                f"Lookalike needs at least {MIN_HELD_OUT_IMAGES} distinct held-out images, and "
                f"preferably thousands; got {len(held_out)}."
            )
        capacity, false_positive_rate = min(self.capacity, len(held_out)), self.refusals / 100
        outline, recognition = fit_gates(
            model, held_out, layer_names, capacity, false_positive_rate, self.eps, self.seed
        )
        if outline.radius < self.eps:
            log.warning(
                "Lookalike (experimental): the held-out images are so similar that its thumbnail "
                "radius, %.3g, is below eps=%.3g. Some queries in the ε-ball of an earlier query "
                "will pass its first gate.",
                outline.radius,
                self.eps,
            )
        return {"outline": outline, "recognition": recognition, "capacity": capacity}

    def check(self, model: Classifier) -> None:
        super().check(model)
        assert self.recognition
        if not _is_fitted_on(self.recognition, model):
            raise InputError(
                "This Lookalike was fitted on another model, or on images of another shape "
                f"(it expects {self.recognition.shape}). Fit it again."
            )


def _is_fitted_on(gate: Recognition, model: Classifier) -> bool:
    if gate.shape != model.examples.shape[1:] or not model.layers.keys() >= set(gate.layers):
        return False
    features = extract_probe_features(model, gate.layers)
    if features.shape != gate.probed.shape:
        return False
    return model.random or torch.allclose(features, gate.probed, rtol=0.05, atol=0.05)
