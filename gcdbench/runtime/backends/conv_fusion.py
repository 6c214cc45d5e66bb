"""Runs a convolution, its batch norm, a residual sum and a ReLU as one cuDNN kernel.

Separate kernels would each read and write all activations. A convolution is therefore deferred
until its result is needed, and absorbs the operations that follow it in the meantime.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.modules.utils import _pair
from torch.nn.utils.fusion import fuse_conv_bn_weights
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from gcdbench.runtime.batching import BatchFunction
from gcdbench.runtime.weight_cache import WeightCache, transform_weights

METADATA_OPS = "shape", "size", "dim", "ndim", "dtype", "device", "is_cpu", "is_cuda"


@dataclass(frozen=True)
class DeferredConvolution:
    x: Tensor
    weight: Tensor
    bias: Tensor | None
    geometry: tuple[Any, ...]
    """The stride, padding and dilation."""
    addend: Tensor | None = None

    def compute_output_shape(self) -> list[int]:
        axis_geometries = zip(self.x.shape[2:], self.weight.shape[2:], *self.geometry, strict=True)
        sizes = ((n + 2 * p - d * (k - 1) - 1) // s + 1 for n, k, s, p, d in axis_geometries)
        return [len(self.x), len(self.weight), *sizes]

    def get_input_versions(self) -> list[int]:
        return [tensor._version for tensor in (self.x, self.addend) if tensor is not None]

    def run(self, memory_format: torch.memory_format, relu: bool) -> Tensor:
        x = self.x.contiguous(memory_format=memory_format)
        (weight,) = transform_weights(_copy_in_format, self.weight, memory_format)
        conv_args: Any = self.bias, *self.geometry, 1
        if not relu:
            y = F.conv2d(x, weight, *conv_args)
            return y if self.addend is None else y.add_(self.addend)
        if self.addend is None:
            return torch.cudnn_convolution_relu(x, weight, *conv_args)
        addend = self.addend.contiguous(memory_format=memory_format)
        return torch.cudnn_convolution_add_relu(x, weight, addend, 1, *conv_args)


class ConvFusionMode(TorchFunctionMode):
    def __init__(self, memory_format: torch.memory_format) -> None:
        super().__init__()
        self.memory_format = memory_format
        self.pending_convolutions = WeakIdKeyDictionary()
        """Maps a placeholder tensor to its deferred convolution and that one's input versions."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, func.__name__
        if name == "__get__":
            name = getattr(getattr(func, "__self__", None), "__name__", name)
        if name in METADATA_OPS:
            return func(*args, **kwargs)
        if args and args[0] in self.pending_convolutions:
            in_place = kwargs.get("inplace") or name in ("relu_", "add_", "__iadd__")
            result = self._try_fuse_operation(name.strip("_"), in_place, *args, **kwargs)
            if result is not None:
                return result
        self.materialize_placeholders(args, kwargs)
        if func is F.conv2d and len(args) == 7 and _is_fusable(*args):
            geometry = tuple(map(_pair, args[3:6]))
            return self._defer_convolution(DeferredConvolution(args[0], args[1], args[2], geometry))
        return func(*args, **kwargs)

    def materialize_placeholders(self, *values: Any) -> None:
        """Compute every placeholder among `values`, which may be nested."""
        for y in tree_leaves(values):
            if y in self.pending_convolutions:
                self._fill_placeholder(
                    y, self._get_pending_convolution(y).run(self.memory_format, relu=False)
                )

    def _try_fuse_operation(
        self, name: str, in_place: bool, y: Tensor, /, *args: Any, **kwargs: Any
    ) -> Tensor | None:
        """Return the result of operation `name` on placeholder `y`, or `None` if it cannot fuse."""
        convolution = self._get_pending_convolution(y)
        if name == "relu":
            result = convolution.run(self.memory_format, relu=True)
            return self._fill_placeholder(y, result) if in_place else result
        if convolution.addend is not None:
            return None
        if name == "batch_norm" and not kwargs["training"] and kwargs["bias"] is not None:
            norm_args = *args, kwargs["eps"], kwargs["weight"], kwargs["bias"]
            weight, bias = transform_weights(
                fuse_conv_bn_weights, convolution.weight, convolution.bias, *norm_args
            )
            return self._defer_convolution(replace(convolution, weight=weight, bias=bias))
        if name in ("add", "iadd") and not kwargs and _is_residual(y, *args):
            self.materialize_placeholders(args)
            return self._defer_convolution(
                replace(convolution, addend=args[0]), y if in_place else None
            )
        return None

    def _defer_convolution(
        self, convolution: DeferredConvolution, y: Tensor | None = None
    ) -> Tensor:
        if y is None:
            y = convolution.x.new_empty(()).expand(convolution.compute_output_shape())
        self.pending_convolutions[y] = convolution, convolution.get_input_versions()
        return y

    def _get_pending_convolution(self, y: Tensor) -> DeferredConvolution:
        convolution, versions = self.pending_convolutions[y]
        if convolution.get_input_versions() != versions:
            raise NotImplementedError("a convolution's input is overwritten before it is used")
        return convolution

    def _fill_placeholder(self, y: Tensor, result: Tensor) -> Tensor:
        del self.pending_convolutions[y]
        return y.set_(result)  # type: ignore[call-overload]


def _copy_in_format(weight: Tensor, memory_format: torch.memory_format) -> tuple[Tensor]:
    return (weight.clone(memory_format=memory_format),)


def _is_fusable(
    x: Tensor, weight: Tensor, bias: Any, stride: Any, padding: Any, dilation: Any, groups: int
) -> bool:
    is_supported_input = x.ndim == 4 and x.dtype in (torch.float32, torch.float16)
    return is_supported_input and not isinstance(padding, str) and groups == 1


def _is_residual(y: Tensor, addend: Any) -> bool:
    is_other_tensor = isinstance(addend, Tensor) and addend is not y
    return is_other_tensor and (addend.shape, addend.dtype) == (y.shape, y.dtype)


def fuse_convolutions(
    function: BatchFunction, memory_format: torch.memory_format, weight_cache: WeightCache
) -> BatchFunction:
    """Wrap `function` so that it runs under `ConvFusionMode`."""

    def run_fused(*inputs: Tensor) -> tuple[Tensor, ...]:
        with weight_cache.activate():
            with ConvFusionMode(memory_format) as mode:
                outputs = function(*inputs)
            mode.materialize_placeholders(outputs)
        return outputs

    return run_fused
