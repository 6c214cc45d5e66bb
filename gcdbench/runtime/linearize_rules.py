"""Differentiation rules: each operator's output, Jacobian-vector and vector-Jacobian product.

A rule has its operator's name and arguments, with a `TapeNode` for each that depends on the images.
It raises on unsupported arguments, and the model then falls back to autograd.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.modules.utils import _pair
from torch.nn.utils.fusion import fuse_conv_bn_weights

from gcdbench.errors import require_supported
from gcdbench.runtime.frozen_weights import TensorFunction
from gcdbench.runtime.weight_cache import transform_weights


def identity(values: Tensor) -> Tensor:
    return values


@dataclass(eq=False)
class TapeNode:
    y: Tensor
    sources: list["TapeNode"]
    """The output `y` is a function of the sum of their outputs."""
    jvp: TensorFunction = identity
    vjp: TensorFunction = identity
    conv_args: tuple[Any, ...] = ()
    """A convolution's arguments after its input, so that a batch norm can be folded in."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.y.shape[1:]


def conv2d(
    x: TapeNode,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> TapeNode:
    stride, padding, dilation = map(_pair, (stride, padding, dilation))
    geometry = stride, padding, dilation, groups
    extents = [
        spacing * (kernel_size - 1)
        for spacing, kernel_size in zip(dilation, weight.shape[2:], strict=True)
    ]

    def vjp(cotangent: Tensor) -> Tensor:
        if stride == (1, 1) and groups == 1:  # conv2d is faster than conv_transpose2d
            transposed_padding = [
                extent - pad_size for extent, pad_size in zip(extents, padding, strict=True)
            ]
            (transposed_weight,) = transform_weights(_transpose_kernel, weight)
            return F.conv2d(cotangent, transposed_weight, None, 1, transposed_padding, dilation, 1)
        output_padding = [
            (x.shape[1 + axis] + 2 * padding[axis] - extents[axis] - 1) % stride[axis]
            for axis in (0, 1)
        ]
        return F.conv_transpose2d(
            cotangent, weight, None, stride, padding, output_padding, groups, dilation
        )

    def jvp(tangent: Tensor) -> Tensor:
        return F.conv2d(tangent, weight, None, *geometry)

    return TapeNode(
        F.conv2d(x.y, weight, bias, *geometry), [x], jvp, vjp, (weight, bias, *geometry)
    )


def _transpose_kernel(weight: Tensor) -> tuple[Tensor]:
    return (weight.transpose(0, 1).flip(2, 3),)


def batch_norm(
    x: TapeNode, mean: Tensor, var: Tensor, weight: Any, bias: Any, **kwargs: Any
) -> TapeNode:
    require_supported(not kwargs["training"] and x.conv_args)
    kernel, shift, *geometry = x.conv_args
    norm_args = mean, var, kwargs["eps"], weight, bias
    kernel, shift = transform_weights(fuse_conv_bn_weights, kernel, shift, *norm_args)
    return conv2d(x.sources[0], kernel, shift, *geometry)


def relu(x: TapeNode) -> TapeNode:
    y = x.y.relu()
    if len(x.shape) == 3 and y.is_cpu:
        # y > 0, as a clipped convolution: a comparison would leave ONNX Runtime's blocked layout.
        large_weight = torch.full((x.shape[0], 1, 1, 1), 2.0**100)
        active_mask = F.hardtanh(F.conv2d(y, large_weight, groups=x.shape[0]), 0.0, 1.0)
    else:
        active_mask = y.sign()
    return TapeNode(
        y, [x], lambda tangent: tangent * active_mask, lambda cotangent: cotangent * active_mask
    )


def linear(x: TapeNode, weight: Tensor, bias: Tensor | None = None) -> TapeNode:
    return TapeNode(
        F.linear(x.y, weight, bias),
        [x],
        lambda tangent: F.linear(tangent, weight),
        lambda cotangent: cotangent @ weight,
    )


def max_pool2d(
    x: TapeNode, *geometry: Any, return_indices: bool = False, **kwargs: Any
) -> TapeNode:
    max_indices = F.max_pool2d_with_indices(x.y, *geometry, **kwargs)[1].flatten(2)

    def jvp(tangent: Tensor) -> Tensor:
        return tangent.flatten(2).gather(2, max_indices).reshape(-1, *node.shape)

    def vjp(cotangent: Tensor) -> Tensor:
        scattered_cotangent = (
            torch.zeros_like(x.y).flatten(2).scatter_add(2, max_indices, cotangent.flatten(2))
        )
        return scattered_cotangent.reshape(-1, *x.shape)

    node = TapeNode(F.max_pool2d(x.y, *geometry, **kwargs), [x], jvp, vjp)
    return node


def adaptive_avg_pool2d(x: TapeNode, size: Any) -> TapeNode:
    require_supported(_pair(size) == (1, 1))
    inverse_area = 1 / (x.shape[1] * x.shape[2])

    def pool_globally(tangent: Tensor) -> Tensor:
        return F.adaptive_avg_pool2d(tangent, 1)

    return TapeNode(
        pool_globally(x.y),
        [x],
        pool_globally,
        lambda cotangent: (cotangent * inverse_area).expand(-1, *x.shape),
    )


def avg_pool2d(x: TapeNode, size: Any) -> TapeNode:
    kernel_size = size if isinstance(size, Sequence) else (size, size)
    require_supported(tuple(kernel_size) == x.shape[1:])
    return adaptive_avg_pool2d(x, 1)


def mean(x: TapeNode, dim: Sequence[int], keepdim: bool = False) -> TapeNode:
    require_supported(len(x.shape) == 3 and sorted(axis % 4 for axis in dim) == [2, 3])
    pooled_node = adaptive_avg_pool2d(x, 1)
    if keepdim:
        return pooled_node
    return TapeNode(
        pooled_node.y.flatten(1),
        [x],
        lambda tangent: pooled_node.jvp(tangent).flatten(1),
        lambda cotangent: pooled_node.vjp(cotangent[..., None, None]),
    )


def getitem(x: TapeNode, index: Any) -> TapeNode:
    require_supported(
        isinstance(index, tuple) and all(isinstance(axis_index, slice) for axis_index in index)
    )
    require_supported(index[0] == slice(None))

    def vjp(cotangent: Tensor) -> Tensor:
        for axis, (axis_slice, size) in enumerate(zip(index[1:], x.shape, strict=False), 1):
            if axis_slice != slice(None):
                selection_matrix = torch.eye(size, dtype=cotangent.dtype, device=cotangent.device)[
                    axis_slice
                ]
                cotangent = (cotangent.transpose(axis, -1) @ selection_matrix).transpose(axis, -1)
        return cotangent

    return TapeNode(x.y[index], [x], lambda tangent: tangent[index], vjp)


def pad(
    x: TapeNode, pad: Sequence[int], mode: str = "constant", value: float | None = None
) -> TapeNode:
    require_supported(mode == "constant" and len(pad) <= 2 * len(x.shape))
    negative_pad = [-size for size in pad]
    return TapeNode(
        F.pad(x.y, pad, mode, value),
        [x],
        lambda tangent: F.pad(tangent, pad),
        lambda cotangent: F.pad(cotangent, negative_pad),
    )


def flatten(x: TapeNode, start_dim: int, end_dim: int = -1) -> TapeNode:
    require_supported((start_dim, end_dim) == (1, -1))
    return TapeNode(
        x.y.flatten(1),
        [x],
        lambda tangent: tangent.flatten(1),
        lambda cotangent: cotangent.reshape(-1, *x.shape),
    )


def reshape(x: TapeNode, *shape: Any) -> TapeNode:
    require_supported(x.y.reshape(*shape).shape == x.y.flatten(1).shape)
    return flatten(x, 1)


def dropout(x: TapeNode, p: float, training: bool) -> TapeNode:
    require_supported(not training)
    return x


def add(x: TapeNode, other: Any) -> TapeNode:
    if not isinstance(other, TapeNode):
        return _require_same_shape(TapeNode(x.y + other, [x]))
    return _require_same_shape(TapeNode(x.y + other.y, [x, other]))


def mul(x: TapeNode, factor: Any) -> TapeNode:
    return _require_same_shape(
        TapeNode(
            x.y * factor,
            [x],
            lambda tangent: tangent * factor,
            lambda cotangent: cotangent * factor,
        )
    )


def div(x: TapeNode, divisor: Any) -> TapeNode:
    return _require_same_shape(
        TapeNode(
            x.y / divisor,
            [x],
            lambda tangent: tangent / divisor,
            lambda cotangent: cotangent / divisor,
        )
    )


def _require_same_shape(node: TapeNode) -> TapeNode:
    require_supported(all(source.shape == node.shape for source in node.sources))
    return node


_NAMED_RULES = conv2d, batch_norm, relu, linear, max_pool2d, adaptive_avg_pool2d, flatten, reshape
RULES: dict[str, Callable[..., TapeNode]] = {
    **{
        rule.__name__: rule
        for rule in (*_NAMED_RULES, avg_pool2d, mean, getitem, pad, dropout, add, mul, div)
    },
    "sub": lambda x, constant: add(x, -constant),
    "view": reshape,
    "clone": lambda x: TapeNode(x.y.clone(), [x]),
}
