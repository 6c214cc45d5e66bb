"""Surrogates: the attacker's own models for the classes of the target model."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gcdbench.engine.trial import Surrogates
from gcdbench.errors import InputError
from gcdbench.runtime.classifier import Classifier
from gcdbench.runtime.context import EvaluationContext
from gcdbench.runtime.modules import copy_model, prepare_for_inference


class ResizeWrapper(nn.Module):
    """Resizes images to the input `size` of `network`. None leaves them unchanged."""

    def __init__(self, network: nn.Module, size: tuple[int, int] | None) -> None:
        super().__init__()
        self.network, self.size = network, size

    def forward(self, images: Tensor) -> Any:
        if self.size and images.shape[2:] != self.size:
            images = F.interpolate(images, self.size, mode="bilinear")
        return self.network(images)


def validate_surrogates(
    networks: Iterable[nn.Module], target_context: EvaluationContext
) -> Surrogates:
    """Return a differentiable function from images to logits for a copy of each network.

    Raises:
        InputError: A network is not a module, has another class count, or equals the target model.
    """
    return tuple(_prepare_surrogate(network, target_context) for network in networks)


@torch.inference_mode(False)
def _prepare_surrogate(
    network: nn.Module, target_context: EvaluationContext
) -> Callable[[Tensor], Tensor]:
    if not isinstance(network, nn.Module):
        raise InputError(f"A surrogate must be an nn.Module, not {type(network)}.")
    network = prepare_for_inference(copy_model(network), target_context.model.device)
    examples = target_context.model.examples
    model = Classifier(network, examples, fast=False)
    if model.classes != target_context.model.classes:
        raise InputError(
            f"A surrogate has {model.classes} classes and the model "
            f"{target_context.model.classes}. It must have the same classes, in the same order."
        )
    surrogate_logits, target_logits = model(examples).cpu(), target_context.logits(len(examples))
    if torch.allclose(surrogate_logits.log_softmax(1), target_logits.log_softmax(1), atol=1e-3):
        raise InputError("A surrogate scores images just as the model does. Use another surrogate.")
    return lambda images: model.logits(images.to(model.dtype, copy=True))[0]
