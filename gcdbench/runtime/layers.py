"""Finds a model's layers by name, and reads or replaces their tensors during a forward pass."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from gcdbench.errors import InputError, suggest_name
from gcdbench.runtime.inspection import LayerProfile
from gcdbench.runtime.logits import LogitsModule
from gcdbench.runtime.modules import Network

INPUT_SUFFIX = ":input"


class Activation(NamedTuple):
    """The output of a layer, or its first argument.

    Attributes:
        shape: Without the batch dimension.
    """

    layer: nn.Module
    is_input: bool
    shape: torch.Size

    def register_hook(self, hook: Callable[[Tensor], Tensor]) -> RemovableHandle:
        """Pass the tensor through `hook` in every forward pass."""
        if self.is_input:
            return self.layer.register_forward_pre_hook(lambda _, args: (hook(args[0]), *args[1:]))
        return self.layer.register_forward_hook(lambda _layer, _args, output: hook(output))


def list_named_layers(network: Network) -> dict[str, nn.Module]:
    """Return the submodules by name, without the prefixes of `torch.compile` and input wrappers."""
    named_modules = network.named_modules() if isinstance(network, nn.Module) else ()
    paths_and_modules = (
        (f"{name}.".replace("_orig_mod.", ""), module) for name, module in named_modules
    )
    return {path.removeprefix("wrapped.")[:-1]: module for path, module in paths_and_modules}


def find_activation(name: str, layers: dict[str, nn.Module], profile: LayerProfile) -> Activation:
    """Resolve a key of `layers`, optionally followed by `INPUT_SUFFIX`, or raise `InputError`."""
    layer_name, is_input = name.removesuffix(INPUT_SUFFIX), name.endswith(INPUT_SUFFIX)
    if layer_name not in layers:
        top_level_names = ", ".join(key for key in layers if key and "." not in key)
        raise InputError(
            f"The model has no layer {layer_name!r}. {suggest_name(layer_name, layers)} "
            f"Its top-level layers are: {top_level_names or 'none'}."
        )
    shapes = (profile.input_shapes if is_input else profile.shapes).get(layers[layer_name], [])
    if len(shapes) != 1:
        verb, past_tense = ("take", "took") if is_input else ("return", "returned")
        raise InputError(
            f"Layer {layer_name!r} must run once per forward pass and {verb} one tensor; it "
            f"{past_tense} a tensor {len(shapes)} times."
        )
    if shapes[0][:1] != (profile.image_count,):
        raise InputError(
            f"Layer {name!r} has the shape {list(shapes[0])} for a batch of {profile.image_count}. "
            "Choose a layer whose first dimension is the batch."
        )
    return Activation(layers[layer_name], is_input, shapes[0][1:])


def concatenate_features(features: Sequence[Tensor]) -> Tensor:
    return torch.cat([x if x.ndim == 2 else x.reshape(len(x), -1) for x in features], 1)


class LayerReader(nn.Module):
    """Returns the logits and each activation, or the concatenated results of their `functions`."""

    def __init__(
        self,
        logits_module: LogitsModule,
        activations: Sequence[Activation],
        functions: Sequence[Callable[[Tensor], Tensor]] = (),
    ) -> None:
        super().__init__()
        self.logits_module, self.activations, self.functions = logits_module, activations, functions

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        features: list[Any] = [None] * len(self.activations)

        def record_activation(index: int, tensor: Tensor) -> Tensor:
            result = self.functions[index](tensor) if self.functions else tensor
            is_alias = torch._C._is_alias_of(result, tensor)  # type: ignore[attr-defined]
            is_alias |= result is tensor
            features[index] = result.clone() if is_alias else result  # the model may overwrite it
            return tensor

        with ExitStack() as hooks:
            for index, activation in enumerate(self.activations):
                hooks.enter_context(activation.register_hook(partial(record_activation, index)))
            (logits,) = self.logits_module(images)
        return (logits, concatenate_features(features)) if self.functions else (logits, *features)


class LayerReplacer(nn.Module):
    """Replaces an activation with `function(activation, *extra_inputs)`, and returns the logits."""

    def __init__(
        self, logits_module: LogitsModule, activation: Activation, function: Callable[..., Tensor]
    ) -> None:
        super().__init__()
        self.logits_module, self.activation, self.function = logits_module, activation, function

    def forward(self, images: Tensor, *extra_inputs: Tensor) -> tuple[Tensor]:
        def replace_activation(tensor: Tensor) -> Tensor:
            result = self.function(tensor, *extra_inputs)
            return result if result.dtype == images.dtype else result.to(images.dtype)

        with self.activation.register_hook(replace_activation):
            return self.logits_module(images)
