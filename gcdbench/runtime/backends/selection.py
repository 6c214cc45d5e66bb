"""Selects the backend for a model and its device."""

from torch import nn

from gcdbench.runtime import cuda_graphs
from gcdbench.runtime.backends.base import Backend, EagerBackend
from gcdbench.runtime.backends.cuda import CudaBackend
from gcdbench.runtime.backends.onnx_runtime.backend import OnnxBackend
from gcdbench.runtime.inspection import ModelInspection


def select_backend(eager: EagerBackend, inspection: ModelInspection, serving: bool) -> Backend:
    """Return the fastest backend that can reproduce the eager model."""
    profile, batcher = inspection.layer_profile, eager.batcher
    is_compilable = isinstance(profile.network, nn.Module) and not (
        inspection.is_random or inspection.is_batch_dependent or batcher.fixed_size
    )
    if is_compilable and cuda_graphs.can_capture(batcher.device):
        return CudaBackend(eager, profile)
    if is_compilable and batcher.device.type == "cpu" and OnnxBackend.supports_model(profile):
        return OnnxBackend(eager, profile, serving)
    return eager
