"""Layer implementations with an efficient double backward pass for frozen weights.

PyTorch's implementations compute unused weight gradients in that pass, or do not support it.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.grad import conv2d_input
from torch.overrides import TorchFunctionMode

TensorFunction = Callable[[Tensor], Tensor]


class LinearMap(torch.autograd.Function):
    """A constant linear map. Its backward pass is the transpose, and vice versa."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, apply: TensorFunction, transpose: TensorFunction) -> Tensor:
        ctx.maps = transpose, apply
        return apply(x)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor, None, None]:
        return LinearMap.apply(cotangent, *ctx.maps), None, None


def frozen_conv2d(x: Tensor, weight: Tensor, bias: Tensor | None, *geometry: Any) -> Tensor:
    shape, weight = x.shape, weight.detach()
    y = LinearMap.apply(
        x,
        lambda tangent: F.conv2d(tangent, weight, None, *geometry),
        lambda cotangent: conv2d_input(shape, weight, cotangent, *geometry),
    )
    return y if bias is None else y.add_(bias[:, None, None])


def frozen_token_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Compute `F.linear` of [N,T,C] as a 1×1 convolution, which some CPUs run twice as fast."""
    pixels = x.contiguous()[:, :, None].permute(0, 3, 1, 2)
    y = frozen_conv2d(pixels, weight[..., None, None], bias)
    return y.permute(0, 2, 3, 1)[:, :, 0].contiguous()


def frozen_batch_norm(
    x: Tensor, mean: Any, var: Any, weight: Any, bias: Any, **kwargs: Any
) -> Tensor:
    """Compute `F.batch_norm` as an affine map, if it uses running statistics."""
    if kwargs["training"] or weight is None or bias is None or x.ndim != 4 or x.dtype != var.dtype:
        return F.batch_norm(x, mean, var, weight, bias, **kwargs)
    scale = weight / (var + kwargs["eps"]).sqrt()
    shift = bias - mean * scale
    return x * scale[:, None, None] + shift[:, None, None]


def hardsigmoid(x: Tensor, inplace: bool = False) -> Tensor:
    y = F.relu6(x + 3) / 6
    return x.copy_(y) if inplace else y


class FrozenWeightsMode(TorchFunctionMode):
    """Dispatches the supported operators to the implementations in this module."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is F.batch_norm and args[0].dtype in (torch.float32, torch.float64):
            return frozen_batch_norm(*args, **kwargs)
        if func is F.hardsigmoid:
            return hardsigmoid(*args, **kwargs or {})
        if func is F.conv2d and len(args) == 7 and _has_frozen_weight(4, *args):
            return frozen_conv2d(*args)
        is_token_linear = func is F.linear and len(args) == 3 and _has_frozen_weight(3, *args)
        if is_token_linear and args[0].is_cpu and args[0].dtype == torch.float32:
            return frozen_token_linear(*args)
        return func(*args, **kwargs or {})


def _has_frozen_weight(ndim: int, x: Tensor, weight: Tensor, *args: Any) -> bool:
    """False for a layer that computes its weight from the input, or has a string padding mode."""
    is_supported = x.ndim == ndim and not any(isinstance(argument, str) for argument in args)
    return is_supported and weight.grad_fn is None and not torch.is_autocast_enabled(x.device.type)
