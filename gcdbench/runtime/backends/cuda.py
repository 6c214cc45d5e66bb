"""Runs passes as CUDA graphs, since launching kernels takes longer than running them.

A graph reads the weights in place, or transformed copies that are refreshed for each window. So it
follows any change to their values.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from gcdbench.runtime import cuda_graphs
from gcdbench.runtime.backends.base import CompilingBackend, EagerBackend, ModelPass
from gcdbench.runtime.backends.conv_fusion import fuse_convolutions
from gcdbench.runtime.cuda_graphs import GraphCache
from gcdbench.runtime.devices import get_tf32_operations
from gcdbench.runtime.inspection import LayerProfile
from gcdbench.runtime.weight_cache import WeightCache

SATURATION_FLOPS = 2e10  # a pass with fewer FLOPs takes a GPU no less time
MAX_BUCKET_MULTIPLE = 64
WARMUP_CALLS = 2
FALLBACK_WARNING_CALLS = 1000


class CudaBackend(CompilingBackend[GraphCache]):
    """Captures a pass after `WARMUP_CALLS` eager calls, if replay is enabled."""

    hashed_element_count = 0

    def __init__(self, eager: EagerBackend, profile: LayerProfile) -> None:
        super().__init__(eager)
        self.tolerance = cuda_graphs.get_tolerance(eager.batcher.dtype)
        flop_count = 1 + profile.count_flops(nn.Conv2d) + profile.count_flops(nn.Linear)
        exponent = max(0, int(SATURATION_FLOPS / flop_count).bit_length() - 1)
        self.bucket_multiple = min(MAX_BUCKET_MULTIPLE, 2**exponent)
        self._weight_cache = WeightCache(self.network)
        self._eager_call_counts: Counter[Hashable] = Counter()
        self._compile_thresholds: dict[Hashable, int] = {}
        self._stable_window_count = 0
        """The number of windows opened since the last change, compilation or reset."""

    def run(self, model_pass: ModelPass, *inputs: Tensor) -> tuple[Tensor, ...]:
        if not cuda_graphs.is_replay_enabled():
            return self.eager.run(model_pass, *inputs)
        return self.eager.run_function(
            model_pass.key, partial(self._replay_pass, model_pass), *inputs
        )

    def reset_workload(self) -> None:
        super().reset_workload()
        self._stable_window_count = 0

    @contextmanager
    def open_window(self) -> Iterator[None]:
        self._stable_window_count += 1
        self._check_model_changes()
        yield

    def list_compilers(self, model_pass: ModelPass) -> list[Callable[..., GraphCache]]:
        # Tensor cores are faster with channels last, and the other kernels with channels first.
        is_reduced_precision = (
            "convolutions" in get_tf32_operations() or self.eager.batcher.dtype != torch.float32
        )
        memory_format = torch.channels_last if is_reduced_precision else torch.contiguous_format
        fused_function = fuse_convolutions(
            model_pass.build_module(), memory_format, self._weight_cache
        )
        return [
            partial(GraphCache.capture, function, self.bucket_multiple)
            for function in (fused_function, model_pass.eager)
        ]

    def _replay_pass(self, model_pass: ModelPass, *inputs: Tensor) -> tuple[Tensor, ...]:
        # A defense might modify the model around its own calls. Once a whole window has shown
        # that it does not, the check on entering a window suffices.
        if self._stable_window_count < 2:
            self._check_model_changes()
        key = model_pass.key, inputs[0].shape[1:], get_tf32_operations()
        if self._eager_call_counts[key] >= self._compile_thresholds.get(key, WARMUP_CALLS):
            if key not in self.compiled:
                self._stable_window_count = 0
            if graph_cache := self.get_compiled(key, model_pass, inputs):
                return graph_cache(*inputs)
        self._eager_call_counts[key] += 1
        if self._eager_call_counts[key] == FALLBACK_WARNING_CALLS:
            self.warn_fallback()
        return model_pass.eager(*inputs)

    def _check_model_changes(self) -> None:
        if self.invalidate_if_changed():
            # Exponential backoff, so that a model that keeps changing is rarely captured.
            self._compile_thresholds = {
                key: 2 * call_count for key, call_count in self._eager_call_counts.items()
            }
            self._stable_window_count = 0
            self._weight_cache = WeightCache(self.network)
        self._weight_cache.refresh_outputs(self.eager.batcher.device)
