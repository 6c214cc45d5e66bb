"""Copies a model and prepares it for inference: plain, scripted, compiled or exported."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from gcdbench.errors import InputError
from gcdbench.runtime.torchscript import is_scripted

Network = nn.Module | Callable[[Tensor], Any]


def list_modules(network: Network) -> list[nn.Module]:
    return list(network.modules()) if isinstance(network, nn.Module) else []


def get_first_weight(network: Network) -> Tensor | None:
    """Return the first floating-point tensor, which determines the model's device and dtype."""
    if not isinstance(network, nn.Module):
        return None
    tensors = chain(network.parameters(), network.buffers(), _iterate_constants(network))
    return next((tensor for tensor in tensors if tensor.is_floating_point()), None)


def _iterate_constants(network: nn.Module) -> Iterator[Tensor]:
    """Yield a frozen TorchScript module's weights, which are constants of its graph."""
    if is_scripted(network):
        graph: Any = network.graph
        constants = (node.output().toIValue() for node in graph.findAllNodes("prim::Constant"))
        yield from (tensor for tensor in constants if isinstance(tensor, Tensor) and tensor.ndim)


@torch.inference_mode(False)
@torch.no_grad()  # or the weights of a scripted copy would have a grad_fn
def copy_model[NetworkType: Network](network: NetworkType) -> NetworkType:
    if not isinstance(network, nn.Module):
        return network
    # A model may retain tensors of its last pass, and deepcopy rejects non-leaf tensors.
    attributes = (value for layer in network.modules() for value in vars(layer).values())
    memo = {
        id(value): value.detach().clone()
        for value in attributes
        if isinstance(value, Tensor) and not value.is_leaf
    }
    return deepcopy(network, memo)


@torch.inference_mode(False)
def prepare_for_inference[NetworkType: Network](
    network: NetworkType, device: torch.device | None = None
) -> NetworkType:
    """Set eval mode, freeze the weights and move `network` to `device`, all in place."""
    if not isinstance(network, nn.Module):
        return network
    set_eval_mode(network)
    for weight in network.parameters():
        weight.requires_grad_(False)
    if device is None:
        return network
    if device.type == "mps" and getattr(get_first_weight(network), "dtype", None) == torch.float64:
        raise InputError("device=mps has no float64. Use a float32 model, or device=cpu.")
    return network.to(device)


def set_eval_mode(network: nn.Module) -> None:
    try:
        network.eval()
    except NotImplementedError:  # an exported submodule has no modes; still set the others
        for child in network.children():
            set_eval_mode(child)


@contextmanager
def eval_mode(network: Network) -> Iterator[None]:
    """Set eval mode, and restore each submodule's training flag on exit."""
    training_flags = {
        layer: layer.training for layer in list_modules(network) if hasattr(layer, "training")
    }
    if isinstance(network, nn.Module):
        set_eval_mode(network)
    try:
        yield
    finally:
        for layer, was_training in training_flags.items():
            layer.training = was_training
