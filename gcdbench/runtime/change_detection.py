"""Detects whether a model has changed, fast enough to check before every call."""

import gc
from collections.abc import Iterable
from operator import is_
from typing import Any

import torch
from torch import Tensor, nn
from xxhash import xxh3_64_intdigest

HOOK_TABLES = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"


def get_hook_tables(modules: Iterable[nn.Module]) -> list[dict[int, Any]]:
    """Return the live dictionaries of global hooks and of the hooks of `modules`."""
    global_tables = [getattr(torch.nn.modules.module, f"_global{name}") for name in HOOK_TABLES]
    return global_tables + [getattr(module, name) for module in modules for name in HOOK_TABLES]


class IdentitySnapshot:
    """The identities of the objects in some containers."""

    def __init__(self, containers: Iterable[Any]) -> None:
        self.containers = list(containers)
        self.referents = gc.get_referents(*self.containers)  # ten times as fast as a Python loop

    def has_changed(self) -> bool:
        referents = gc.get_referents(*self.containers)
        return len(referents) != len(self.referents) or not all(map(is_, referents, self.referents))


class ModelChangeDetector:
    """A snapshot of a model's submodules, attributes, hooks and tensors.

    A write through `.data` or NumPy does not increment a tensor's version, so the first
    `hashed_element_count` elements of each CPU tensor are hashed too; all of them if it is `None`.
    """

    def __init__(self, network: nn.Module, hashed_element_count: int | None) -> None:
        modules = list(network.modules())
        attribute_dicts = [vars(module) for module in modules]
        nested_containers = [
            _get_container(value) for attributes in attribute_dicts for value in attributes.values()
        ]
        class_dicts = gc.get_referents(*map(vars, {type(module) for module in modules}))
        containers = [
            *modules,
            *class_dicts,
            *attribute_dicts,
            *nested_containers,
            *get_hook_tables([]),
        ]
        self._identities = IdentitySnapshot(item for item in containers if item is not None)
        self._tensors = [item for item in self._identities.referents if isinstance(item, Tensor)]
        self._versioned_tensors = [tensor for tensor in self._tensors if not tensor.is_inference()]
        self._hashed_views = [
            _view_memory(tensor)[:hashed_element_count] for tensor in self._tensors if tensor.is_cpu
        ]
        self._pointers_and_versions = self._get_pointers_and_versions()
        self._digests = self._compute_digests()

    def has_changed(self) -> bool:
        # The digests come last: the views are dangling if a tensor's storage was replaced.
        return (
            self._identities.has_changed()
            or self._get_pointers_and_versions() != self._pointers_and_versions
            or self._compute_digests() != self._digests
        )

    def _get_pointers_and_versions(self) -> list[int]:
        versions = [tensor._version for tensor in self._versioned_tensors]
        return [*map(Tensor.data_ptr, self._tensors), *versions]

    def _compute_digests(self) -> list[int]:
        return list(map(xxh3_64_intdigest, self._hashed_views))


def _get_container(value: Any) -> Any:
    """Return the dict or list behind an attribute, such as a parameter table or a config."""
    if isinstance(value, dict | list):
        return value
    return None if isinstance(value, Tensor) else getattr(value, "__dict__", None)


def _view_memory(tensor: Tensor) -> memoryview:
    """Return a flat view of the memory that `tensor` spans, for any strides."""
    dimensions = zip(tensor.shape, tensor.stride(), strict=True)
    extent = 1 + sum((size - 1) * stride for size, stride in dimensions) if tensor.numel() else 0
    return tensor.detach().as_strided([extent], [1]).numpy().data
