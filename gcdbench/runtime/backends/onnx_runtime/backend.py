"""Exports a pass to ONNX Runtime once the workload amortizes the export."""

from collections import Counter
from collections.abc import Callable, Hashable
from functools import partial

import torch
from torch import Tensor, nn

from gcdbench.runtime.backends.base import CompilingBackend, EagerBackend, ModelPass
from gcdbench.runtime.backends.onnx_runtime.export import export_graph
from gcdbench.runtime.backends.onnx_runtime.incremental import IncrementalExecutor
from gcdbench.runtime.backends.onnx_runtime.session import ParallelSession
from gcdbench.runtime.devices import CPU
from gcdbench.runtime.eager import MODEL_LOCK
from gcdbench.runtime.inspection import LayerProfile
from gcdbench.runtime.verification import Tolerance

# Costs are counted in FLOPs and never timed, so that a rerun switches backends at the same query
# and is bitwise identical.
EXPORT_FLOPS, EXPORT_FLOPS_PER_WEIGHT = 8e9, 7e3  # the workload that amortizes an export
CALL_FLOPS = 2e8  # the dispatch overhead of an eager call
FLOPS_PER_ACTIVATION = 200  # narrow networks are bound by memory, not by arithmetic
HASHED_ELEMENT_COUNT = 256


class OnnxPass:
    """An exported module, as a function of tensors.

    Attributes:
        is_incremental: Whether it may cache recent images and reuse their activations.
        splits_batches: False until it is verified, so that verification runs one whole batch.
    """

    def __init__(self, module: nn.Module, *examples: Tensor) -> None:
        self.session = ParallelSession(export_graph(module, examples))
        self.incremental_executor = IncrementalExecutor(self.session)
        self.is_incremental = self.splits_batches = False

    def __call__(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        arrays = [tensor.contiguous().numpy() for tensor in inputs]
        if self.is_incremental and self.incremental_executor.stages:
            return tuple(map(torch.from_numpy, self.incremental_executor.run(*arrays)))
        return tuple(map(torch.from_numpy, self.session.run(*arrays, split=self.splits_batches)))


class OnnxBackend(CompilingBackend[OnnxPass]):
    """Runs float32 convolutional networks on a CPU."""

    tolerance = Tolerance(logits=1e-4, derivatives=2e-2)

    @staticmethod
    def supports_model(profile: LayerProfile) -> bool:
        return profile.count_flops(nn.Conv2d) > profile.count_flops(nn.Linear)

    def __init__(self, eager: EagerBackend, profile: LayerProfile, serving: bool) -> None:
        super().__init__(eager)
        # Between the requests to a served model, its owner may change any weight.
        self.hashed_element_count = None if serving else HASHED_ELEMENT_COUNT
        self.flops_per_image = max(
            profile.count_flops(nn.Conv2d), FLOPS_PER_ACTIVATION * profile.count_activations()
        )
        weight_count = sum(parameter.numel() for parameter in self.network.parameters())
        self.break_even_flops = EXPORT_FLOPS + EXPORT_FLOPS_PER_WEIGHT * weight_count
        self._trusts_hint = True
        """False once the model has changed: only completed work then justifies an export."""
        self.reset_workload()

    def run(self, model_pass: ModelPass, *inputs: Tensor) -> tuple[Tensor, ...]:
        inputs = tuple(tensor.detach().to(CPU, self.eager.batcher.dtype) for tensor in inputs)
        with MODEL_LOCK:
            if onnx_pass := self._select_pass(model_pass, inputs):
                self.eager.batcher.evaluation_count += len(inputs[0])
        return onnx_pass(*inputs) if onnx_pass else self.eager.run(model_pass, *inputs)

    def hint_workload(self, image_count: int) -> None:
        self._hinted_image_count = image_count

    def reset_workload(self) -> None:
        super().reset_workload()
        self._hinted_image_count = 0
        self._completed_flops: Counter[Hashable] = Counter()
        self._amortized_keys: set[Hashable] = set()
        for onnx_pass in filter(None, self.compiled.values()):
            onnx_pass.incremental_executor.clear_cache()

    def list_compilers(self, model_pass: ModelPass) -> list[Callable[..., OnnxPass]]:
        return [partial(OnnxPass, model_pass.build_module())]

    def _select_pass(self, model_pass: ModelPass, inputs: tuple[Tensor, ...]) -> OnnxPass | None:
        if self.invalidate_if_changed():
            self._trusts_hint = False
            self.reset_workload()
        key = model_pass.key, inputs[0].shape[1:]
        if not self._record_work(key, len(inputs[0])):
            return None
        if inputs[0].dtype != torch.float32:
            self.fallback_reason = f"its dtype is {inputs[0].dtype}, not torch.float32"
        elif onnx_pass := self.get_compiled(key, model_pass, inputs):
            onnx_pass.splits_batches = True
            # A served model gets no hint, and so never caches its clients' images.
            onnx_pass.is_incremental = self._hinted_image_count > 0
            return onnx_pass
        self.warn_fallback()
        return None

    def _record_work(self, key: Hashable, image_count: int) -> bool:
        """Count one call, and return whether the workload of `key` amortizes an export."""
        if key not in self._amortized_keys:
            flops = self.flops_per_image
            self._completed_flops[key] += int(image_count * flops + min(CALL_FLOPS, 3 * flops))
            hinted_flops = self._hinted_image_count * flops if self._trusts_hint else 0
            if max(self._completed_flops[key], hinted_flops) >= self.break_even_flops:
                self._amortized_keys.add(key)
        return key in self._amortized_keys
