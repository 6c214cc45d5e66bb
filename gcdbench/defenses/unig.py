"""UniG: unifies the feature gradients of a query and of stored images."""

from typing import Annotated, Any, ClassVar

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from gcdbench.data.images import ImageSet
from gcdbench.defenses.base import Defense
from gcdbench.errors import InputError
from gcdbench.randomness import Streams
from gcdbench.runtime.classifier import Classifier
from gcdbench.settings import NonNegative

STORED_IMAGES_PER_QUERY, OFFSET_COUNT = 5, 100
INITIAL_STD, WEIGHT_DECAY = 0.5, 5e-4


class UniG(Defense):
    """Scales the pooled features by random factors, tuned so that a batch has similar gradients.

    This is the authors' single-query form: a query's batch is itself and 5 consecutive stored
    images. `fit` stores the features of up to 104 images. The authors' optimizer also carries
    momentum from one query to the next; that is omitted, as it would make the defense stateful.

    Args:
        delta: The maximum deviation of a factor from 1. The authors use 0.1 on ImageNet.
        rate: The step size. The authors use 1 on ImageNet.
        steps: The number of gradient steps. With 0 it is unclipped multiplicative noise.
        features: The stored images' inputs [M,D] to the last linear layer, which `fit` sets.
        logits: Their logits [M,K], which `fit` sets.
        labels: Their true labels [M], which `fit` sets.
        first_image: The first of them [1,C,H,W], which identifies the model. `fit` sets it.

    References:
        Wu, Chen, Fang and Huang, UniG, 2022. https://arxiv.org/abs/2208.06228
    """

    delta: NonNegative = 0.5
    rate: NonNegative = 10.0
    steps: Annotated[int, Field(ge=0)] = 1
    features: Tensor | None = None
    logits: Tensor | None = None
    labels: Tensor | None = None
    first_image: Tensor | None = None

    random: ClassVar[bool] = True
    learned: ClassVar[tuple[str, ...]] = ("features", "logits", "labels", "first_image")

    def learn(self, model: Classifier, held_out: ImageSet) -> dict[str, Any]:
        if len(held_out) < STORED_IMAGES_PER_QUERY:
            raise InputError(
                f"UniG needs at least {STORED_IMAGES_PER_QUERY} held-out images; got "
                f"{len(held_out)}."
            )
        indices = np.arange(min(len(held_out), OFFSET_COUNT + STORED_IMAGES_PER_QUERY - 1))
        images = held_out.load(indices)
        logits, features = _read_pooled_features(model, images)
        tensors = features, logits, held_out.labels[: len(indices)], images[:1]
        return {name: x.cpu().clone() for name, x in zip(self.learned, tensors, strict=True)}

    def check(self, model: Classifier) -> None:
        super().check(model)
        assert self.features is not None
        assert self.first_image is not None
        if not _is_fitted_on(model, self.first_image, self.features[:1]):
            raise InputError(
                "This UniG was fitted on another model, or on images of another shape (it expects "
                f"{tuple(self.first_image.shape[1:])}). Fit it again."
            )
        logits, head_outputs = model.read_layer(self.first_image, model.get_head_name())
        p, head_p = logits.softmax(1), head_outputs.flatten(1).double().softmax(1)
        # atol ignores probabilities that a model which returns them rounds to 0.
        if p.shape == head_p.shape and not p.allclose(head_p, rtol=0.1, atol=1e-7):
            raise InputError(
                "UniG needs the last linear layer to give the logits, but this model changes them "
                "afterwards. Fold that into the layer, or defend the model without it."
            )

    def serve(self, model: Classifier, images: Tensor, rng: Streams) -> Tensor:
        logits, features = _read_pooled_features(model, images)
        stored_tensors = [getattr(self, name) for name in ("features", "logits", "labels")]
        offsets = rng.integers(len(stored_tensors[0]) - STORED_IMAGES_PER_QUERY + 1, 1)
        rows = offsets + torch.arange(STORED_IMAGES_PER_QUERY, device=model.device)
        query_tensors = features, logits, logits.argmax(1)
        # Axis 1 is now each query's own batch.
        features, logits, labels = (
            torch.cat([query[:, None], table[rows]], 1)
            for query, table in zip(query_tensors, stored_tensors, strict=True)
        )
        A = 1 + INITIAL_STD * rng.normal(*features.shape[1:]).double()
        W = model.get_head_weight().double()
        A = self._optimize_factors(A, features, logits, labels, W)
        return (logits[:, 0] + ((A - 1) * features)[:, 0] @ W.T).softmax(1)

    def _optimize_factors(
        self, A: Tensor, features: Tensor, logits: Tensor, labels: Tensor, W: Tensor
    ) -> Tensor:
        """Return the factors A [N,B,D] after `steps` steps, for the head's weight W [K,D]."""
        one_hot = torch.zeros_like(logits).scatter_(2, labels[..., None], 1)
        for step in range(self.steps):
            with torch.enable_grad():
                A.requires_grad_()
                p = (logits + ((A - 1) * features) @ W.T).softmax(2)
                # The cross-entropy's gradient in the features. Normalizing cancels the factor 1/B.
                G = A * ((p - one_hot) @ W)
                if step == 0:
                    value_range = (G.amax((1, 2)) - G.amin((1, 2))).detach().clamp_min(1e-100)
                objective = (G.diff(dim=1).norm(dim=2).sum(1) / value_range).sum()
                (gradient,) = torch.autograd.grad(objective, A)
            A = A.detach()
            A = A - self.rate * (gradient + WEIGHT_DECAY * A)
            A = A.clamp(1 - self.delta, 1 + self.delta)
        return A


def _is_fitted_on(model: Classifier, image: Tensor, expected: Tensor) -> bool:
    if image.shape[1:] != model.examples.shape[1:]:
        return False
    features = _read_pooled_features(model, image)[1].cpu()
    return features.shape == expected.shape and (
        model.random or bool((features - expected).norm() <= 0.1 * expected.norm())
    )


def _read_pooled_features(model: Classifier, images: Tensor) -> tuple[Tensor, Tensor]:
    """Return the logits [N,K] and the input [N,D] of the last linear layer, in float64."""
    logits, features = model.read_layer(images, f"{model.get_head_name()}:input")
    if features.shape[1:].numel() != features.shape[-1]:
        raise InputError(
            "UniG needs pooled features [N,D], but the model's last linear layer takes "
            f"{list(features.shape)}."
        )
    return logits, features.flatten(1).double()
