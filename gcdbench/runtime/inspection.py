"""Infers a model's output format, layers, randomness and batch dependence from a few passes."""

import pickle
import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from gcdbench.errors import InputError, summarize_error
from gcdbench.runtime.batching import SHAPE_ERRORS, Batcher
from gcdbench.runtime.modules import Network, get_first_weight, list_modules
from gcdbench.runtime.output_selection import select_output
from gcdbench.runtime.outputs import (
    Outputs,
    OutputSpec,
    are_scores_close,
    reshape_to_rows,
    validate_logits,
)
from gcdbench.runtime.torchscript import is_scripted

GENERATOR_TYPES = torch.Generator, np.random.Generator, np.random.RandomState, random.Random


class LayerProfile:
    """The output shapes of a model's submodules in one forward pass.

    Attributes:
        shapes: The output shapes of each submodule that ran, in order of first return.
        input_shapes: The shapes of their first arguments.
    """

    def __init__(self, network: Network) -> None:
        self.network, self.image_count = network, 1
        self.shapes: dict[nn.Module, list[torch.Size]] = {}
        self.input_shapes: dict[nn.Module, list[torch.Size]] = {}

    @contextmanager
    def record_layers(self, image_count: int) -> Iterator[list[tuple[Tensor, Tensor]]]:
        """Record one forward pass. Yields a list of each linear layer's input and output."""
        self.shapes, self.input_shapes, self.image_count = {}, {}, image_count
        linear_calls = []

        def record_output(module: nn.Module, inputs: Any, output: Any) -> None:
            if inputs and isinstance(inputs[0], Tensor):
                self.input_shapes.setdefault(module, []).append(inputs[0].shape)
            if isinstance(output, Tensor):
                self.shapes.setdefault(module, []).append(output.shape)
                if isinstance(module, nn.Linear) and inputs and output.ndim <= 2:
                    linear_calls.append((inputs[0], output))

        with ExitStack() as hook_stack:
            for module in list_modules(self.network):
                if not is_scripted(module):  # which rejects hooks
                    hook_stack.enter_context(module.register_forward_hook(record_output))
            yield linear_calls

    def count_flops(self, layer_type: type[nn.Conv2d | nn.Linear]) -> float:
        """Return the FLOPs per image in the layers of `layer_type`."""
        layers = [module for module in self.shapes if isinstance(module, layer_type)]
        multiplication_count = sum(
            shape.numel() * layer.weight[0].numel()
            for layer in layers
            for shape in self.shapes[layer]
        )
        return 2 * multiplication_count / self.image_count

    def count_activations(self) -> float:
        """Return the number of output elements of all leaf modules, per image."""
        leaf_modules = (module for module in self.shapes if not list(module.children()))
        element_count = sum(shape.numel() for leaf in leaf_modules for shape in self.shapes[leaf])
        return element_count / self.image_count

    def find_head(self, output_count: int) -> nn.Module | None:
        """Return the last linear layer with `output_count` outputs."""
        linear_types = nn.Linear, torch.ao.nn.quantized.Linear
        head_layers = [
            module
            for module in self.shapes
            if isinstance(module, linear_types) and module.out_features == output_count
        ]
        return head_layers[-1] if head_layers else None

    def find_head_weight(self, output_count: int) -> Callable[[], Tensor] | None:
        """Return a getter for the weight of the layer that `find_head` returns."""
        head: Any = self.find_head(output_count)
        if head is None:
            return None
        return lambda: head.weight if isinstance(head, nn.Linear) else head.weight().dequantize()


class HeadWeightFinder(TorchDispatchMode):
    """Finds the head among the operators of a model without visible layers, such as TorchScript."""

    def __init__(self, output_count: int) -> None:
        super().__init__()
        self.output_count = output_count
        self.weight: Tensor | None = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        aten = torch.ops.aten
        if func in (aten.addmm.default, aten.mm.default, aten.matmul.default, aten.linear.default):
            weight = args[1] if func is aten.linear.default else args[-1].transpose(0, -1)
            if weight.ndim == 2 and len(weight) == self.output_count:
                self.weight = weight
        return func(*args, **kwargs or {})

    def find_head_weight(self, network: nn.Module) -> Callable[[], Tensor] | None:
        """Return a getter for the weight; `None` for a computed one, which would become stale."""
        weight, parameters = self.weight, dict(network.named_parameters())
        if weight is None:
            return None
        if not parameters:  # a frozen TorchScript module
            return lambda: weight
        name = next((name for name, value in parameters.items() if value.is_set_to(weight)), None)
        return None if name is None else partial(attrgetter(name), network)


@dataclass(frozen=True)
class ModelInspection:
    """The result of `inspect_model`.

    Attributes:
        is_random: Whether repeated calls may return different scores.
        is_batch_dependent: Whether an image's scores depended on the other images of its batch.
    """

    output_spec: OutputSpec
    layer_profile: LayerProfile
    example_logits: Tensor
    is_random: bool
    is_batch_dependent: bool


def inspect_model(
    network: Network,
    batcher: Batcher,
    images: Tensor,
    outputs: Outputs | None,
    class_count: int | None,
    min_class_count: int,
) -> ModelInspection:
    """Run the model on `images`, and repeat one of them unless its randomness is already known.

    The model's attributes `outputs`, `deterministic` and `can_reject` are trusted if it has them.
    `OutputSpec.infer` describes `class_count` and `min_class_count`.
    """
    declared_outputs = getattr(network, "outputs", None)
    spec = OutputSpec.parse(
        outputs or (declared_outputs if isinstance(declared_outputs, str) else None)
    )
    spec = replace(spec, can_reject=getattr(network, "can_reject", None) is True)
    profile = LayerProfile(network)

    def run_profiled(batch: Tensor) -> tuple[Tensor]:
        nonlocal spec
        with profile.record_layers(image_count := len(batch)) as linear_calls:
            output = network(batch)
        if spec.name is None:
            name = select_output(output, image_count, spec.kind == "probabilities", linear_calls)
            spec = replace(spec, name=name)
        return (reshape_to_rows(spec.extract_scores(output), image_count),)

    def compute_scores(batch: Tensor) -> Tensor:
        return batcher.run("logits", run_profiled, batch)[0]

    initial_rng_states = _get_global_rng_states(batcher.device)
    try:
        scores = compute_scores(images)
    except InputError:
        raise
    except SHAPE_ERRORS as error:
        raise InputError(_describe_input_error(network, batcher.device, images, error)) from error
    spec = spec.infer(scores, class_count, min_class_count)
    logits = validate_logits(spec.convert_to_logits(scores).double())
    is_batch_dependent = False
    if isinstance(is_deterministic := getattr(network, "deterministic", None), bool):
        is_random = not is_deterministic
    elif initial_rng_states != _get_global_rng_states(batcher.device) or _may_hide_noise(network):
        is_random = True
    else:
        is_random, is_batch_dependent = _repeat_image(compute_scores, batcher, images, scores)
    if is_batch_dependent:
        scores = torch.cat([compute_scores(image) for image in images.split(1)])
        logits = validate_logits(spec.convert_to_logits(scores).double())
    return ModelInspection(spec, profile, logits, is_random, is_batch_dependent)


def _repeat_image(
    compute_scores: Callable[[Tensor], Tensor], batcher: Batcher, images: Tensor, scores: Tensor
) -> tuple[bool, bool]:
    """Evaluate one image separately. Return whether the model is random, and batch-dependent."""
    # The image with the lowest maximum, and preferably not the first: a batch-dependent model
    # often scales by the batch's maximum or by its first image.
    index = len(images) - 1 - int(images.flip(0).flatten(1).amax(1).argmin())
    single_scores = compute_scores(images[[index]])
    # A GPU selects different kernels for each batch size.
    tolerance = 1e-4 if batcher.device.type == "cpu" else 2e-3
    tolerance = max(tolerance, 10 * torch.finfo(batcher.dtype).eps)
    if are_scores_close(single_scores, scores[[index]], tolerance):
        return False, False
    if len(images) == 1 or not torch.equal(single_scores, compute_scores(images[[index]])):
        return True, False
    if batcher.fixed_size:
        raise InputError(
            "The model mixes the images of a batch and takes none alone (its batch size is "
            f"{batcher.fixed_size}), so an image's scores are undefined. Give its normalization "
            "layers running statistics."
        )
    return False, True


def _describe_input_error(
    network: Network, device: torch.device, images: Tensor, error: Exception
) -> str:
    shape_text = "×".join(map(str, images.shape[1:]))
    device_hint = " If it is on a GPU, give device." if get_first_weight(network) is None else ""
    return (
        f"The model does not take {shape_text} images: {summarize_error(error)}. It gets "
        f"[N,C,H,W] on {device}. If it expects channels last, wrap the model so "
        "that it starts with x.permute(0, 2, 3, 1), and keep the images channels first. If it "
        f"takes one batch size only, give that as batch_size.{device_hint}"
    )


def _may_hide_noise(network: Network) -> bool:
    """Return whether the model may draw noise without a global generator.

    A module may own a generator, and a function may call a service that adds noise.
    """
    modules = list_modules(network)
    attributes = (value for module in modules for value in vars(module).values())
    return not modules or any(isinstance(value, GENERATOR_TYPES) for value in attributes)


def _get_global_rng_states(device: torch.device) -> list[bytes]:
    torch_states = [torch.get_rng_state()]
    if device.type != "cpu":
        torch_states.append(torch.get_device_module(device).get_rng_state(device))
    python_states = pickle.dumps([np.random.get_state(), random.getstate()])
    return [python_states, *(state.numpy().tobytes() for state in torch_states)]
