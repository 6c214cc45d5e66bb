"""Caches what depends on a model's weights alone, such as a convolution with its batch norm."""

from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from gcdbench.context_variables import set_context_variable
from gcdbench.runtime import cuda_graphs

WeightTransform = Callable[..., tuple[Tensor, ...]]
"""Maps weights and hashable settings to new tensors, which nothing modifies."""

_active_cache: ContextVar["WeightCache | None"] = ContextVar("weight_cache", default=None)


class WeightCache:
    """Holds transformed weights, so that a CUDA graph need not recompute them in every replay."""

    def __init__(self, network: nn.Module) -> None:
        # Each entry references its tensor, so that the id cannot be reused.
        self._weights_by_id = {id(x): x for x in (*network.parameters(), *network.buffers())}
        self._entries: dict[Hashable, tuple[WeightTransform, tuple[Tensor, ...]]] = {}
        self._refresh_graph: cuda_graphs.CapturedGraph | None = None

    def activate(self) -> AbstractContextManager[None]:
        """Let `transform_weights` use this cache."""
        return set_context_variable(_active_cache, self)

    def get_outputs(self, transform: WeightTransform, *args: Any) -> tuple[Tensor, ...]:
        """Return `transform(*args)`, from the cache if every tensor in `args` is a weight."""
        if any(isinstance(x, Tensor) and id(x) not in self._weights_by_id for x in args):
            return transform(*args)
        key = transform, *(id(x) if isinstance(x, Tensor) else x for x in args)
        if key not in self._entries:
            outputs = transform(*args)
            self._entries[key], self._refresh_graph = (partial(transform, *args), outputs), None
            self._weights_by_id |= {id(output): output for output in outputs}
        return self._entries[key][1]

    def refresh_outputs(self, device: torch.device) -> None:
        """Recompute all entries in place, since a write through `.data` cannot be detected."""
        if self._entries:
            with torch.inference_mode(False), torch.no_grad():
                self._refresh_graph = self._refresh_graph or cuda_graphs.capture_graph(
                    self._recompute_outputs, device
                )
                self._refresh_graph.replay()

    def _recompute_outputs(self) -> tuple[Tensor, ...]:
        for compute_outputs, outputs in self._entries.values():
            for output, new_output in zip(outputs, compute_outputs(), strict=True):
                output.copy_(new_output)
        return ()


def transform_weights(transform: WeightTransform, *args: Any) -> tuple[Tensor, ...]:
    """Return `transform(*args)`, from the active `WeightCache` if there is one."""
    cache = _active_cache.get()
    return cache.get_outputs(transform, *args) if cache else transform(*args)
