"""Translates ATen operators to ONNX nodes.

A translator takes a `Call` and its operator's arguments, with a `Value` for each tensor that
depends on the inputs. It returns the name of each result, and raises on unsupported arguments.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, pairwise
from math import pi, sqrt
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gcdbench.errors import require_supported
from gcdbench.runtime.backends.onnx_runtime.builder import GraphBuilder, Value

BASIS_THICKNESS = 16  # must exceed a reflection padding

Translator = Callable[..., str | list[str]]
TRANSLATORS: dict[str, Translator] = {}
"""By operator name, without the overload and the underscore of an in-place variant."""


class Call(NamedTuple):
    """One recorded call of `operator`. `result` is its first result in eager PyTorch."""

    graph: GraphBuilder
    operator: Callable[..., Any]
    result: Tensor

    def emit_node(self, op_type: str, *inputs: Any, **attributes: Any) -> str:
        return self.graph.add_node(op_type, *inputs, **attributes)

    def cast(self, operand: Any) -> str:
        """Convert `operand` to the dtype of the result."""
        return self.graph.cast(operand, self.result.dtype)


def register_translator[Function: Translator](*names: str) -> Callable[[Function], Function]:
    def add_translator(translator: Function) -> Function:
        TRANSLATORS.update(dict.fromkeys(names, translator))
        return translator

    return add_translator


def _is_feature_map(x: Value) -> bool:
    """Whether ONNX Runtime may hold `x` in its blocked layout.

    Only convolutions, pooling and a few elementwise nodes keep that layout, so they are preferred.
    """
    return len(x.shape) == 4 and x.dtype == torch.float32


# Elementwise operators


def translate_elementwise(op_type: str, call: Call, *operands: Any) -> str:
    return call.emit_node(op_type, *map(call.cast, operands))


def translate_sum_or_difference(op_type: str, call: Call, x: Any, y: Any, alpha: float = 1) -> str:
    scaled_operand = (
        call.cast(y) if alpha == 1 else call.emit_node("Mul", call.cast(y), call.cast(alpha))
    )
    return call.emit_node(op_type, call.cast(x), scaled_operand)


def translate_comparison(op_type: str, call: Call, *operands: Any) -> str:
    examples = (
        torch.empty([1] * len(operand.shape), dtype=operand.dtype)
        if isinstance(operand, Value)
        else operand
        for operand in operands
    )
    dtype = torch.result_type(*examples)
    mask = call.emit_node(op_type, *(call.graph.cast(operand, dtype) for operand in operands))
    return call.cast(Value(mask, call.result.shape, torch.bool))


@register_translator("clamp", "clamp_min")
def translate_clamp(call: Call, x: Value, lower: Any = None, upper: Any = None) -> str:
    bounds = (None if bound is None else call.cast(bound) for bound in (lower, upper))
    return call.emit_node("Clip", call.cast(x), *bounds)


@register_translator("gelu")
def translate_gelu(call: Call, x: Value, approximate: str = "none") -> str:
    if approximate == "none":
        gate = call.emit_node("Erf", call.emit_node("Div", x, sqrt(2)))
    else:
        cubic_term = call.emit_node(
            "Mul", call.emit_node("Mul", x, call.emit_node("Mul", x, x)), 0.044715
        )
        gate = call.emit_node(
            "Tanh", call.emit_node("Mul", call.emit_node("Add", x, cubic_term), sqrt(2 / pi))
        )
    return call.emit_node("Mul", call.emit_node("Mul", x, call.emit_node("Add", gate, 1.0)), 0.5)


@register_translator("elu")
def translate_elu(
    call: Call, x: Value, alpha: float = 1, scale: float = 1, input_scale: float = 1
) -> str:
    require_supported(input_scale == 1)
    return call.emit_node("Selu", x, alpha=float(alpha), gamma=float(scale))


@register_translator("addcmul")
def translate_addcmul(call: Call, x: Any, first_factor: Any, second_factor: Any) -> str:
    return call.emit_node(
        "Add", call.cast(x), translate_elementwise("Mul", call, first_factor, second_factor)
    )


@register_translator("where")
def translate_where(call: Call, mask: Any, x: Any, y: Any) -> str:
    return call.emit_node("Where", mask, call.cast(x), call.cast(y))


@register_translator("copy")
def translate_copy(call: Call, destination: Any, source: Value, non_blocking: bool = False) -> str:
    return call.emit_node("Expand", call.cast(source), list(call.result.shape))


# Layers


@register_translator("convolution")
def translate_convolution(call: Call, x: Value, weight: Any, bias: Any, *geometry: Any) -> str:
    *sizes, is_transposed, output_padding, group_count = geometry
    rank = len(weight.shape) - 2
    strides, padding, dilations = (_expand_sizes(size, rank) for size in sizes)
    return call.emit_node(
        "ConvTranspose" if is_transposed else "Conv",
        *([x, weight] if bias is None else [x, weight, bias]),
        kernel_shape=list(weight.shape[2:]),
        strides=strides,
        pads=padding * 2,
        dilations=dilations,
        group=group_count,
        **{"output_padding": _expand_sizes(output_padding, rank)} if is_transposed else {},
    )


@register_translator("native_batch_norm")
def translate_batch_norm(call: Call, x: Value, weight: Any, bias: Any, *arguments: Any) -> str:
    mean, variance, is_training, _momentum, epsilon = arguments
    weight, bias = _fill_affine_parameters(weight, bias, x.shape[1:2])
    if is_training:  # at batch size 1, this is instance norm
        require_supported(mean is None)
        return call.emit_node("InstanceNormalization", x, weight, bias, epsilon=epsilon)
    return call.emit_node("BatchNormalization", x, weight, bias, mean, variance, epsilon=epsilon)


@register_translator("native_layer_norm")
def translate_layer_norm(
    call: Call, x: Value, shape: list[int], weight: Any, bias: Any, epsilon: float
) -> str:
    parameters = _fill_affine_parameters(weight, bias, shape)
    return call.emit_node("LayerNormalization", x, *parameters, axis=-len(shape), epsilon=epsilon)


@register_translator("native_group_norm")
def translate_group_norm(call: Call, x: Value, weight: Any, bias: Any, *arguments: Any) -> str:
    *_, group_count, epsilon = arguments
    groups = call.emit_node("Reshape", x, [0, group_count, -1])
    identity_parameters = _fill_affine_parameters(None, None, [group_count])
    y = call.emit_node("InstanceNormalization", groups, *identity_parameters, epsilon=epsilon)
    shape = -1, *[1] * (len(x.shape) - 2)
    scale, shift = (
        parameter.view(shape) for parameter in _fill_affine_parameters(weight, bias, x.shape[1:2])
    )
    return call.emit_node(
        "Add", call.emit_node("Mul", call.graph.reshape(y, x.shape), scale), shift
    )


@register_translator("addmm")
def translate_addmm(call: Call, bias: Any, x: Any, matrix: Any) -> str:
    if isinstance(matrix, Tensor):  # a transposed view of a weight, which this does not copy
        return call.emit_node("Gemm", x, matrix.T, bias, transB=1)
    return call.emit_node("Gemm", x, matrix, bias)


@register_translator("bmm")
def translate_bmm(call: Call, *operands: Any) -> str:
    """A constant that `matmul` has expanded to this batch size is broadcast instead."""
    matrices = (
        matrix[:1] if isinstance(matrix, Tensor) and matrix.stride(0) == 0 else matrix
        for matrix in operands
    )
    return call.emit_node("MatMul", *matrices)


@register_translator("_scaled_dot_product_flash_attention_for_cpu")
def translate_attention(
    call: Call, query: Any, key: Any, value: Any, *, attn_mask: Any = None, scale: Any = None
) -> str:
    scaled_query = call.emit_node("Mul", query, query.shape[-1] ** -0.5 if scale is None else scale)
    scores = call.emit_node(
        "MatMul", scaled_query, call.emit_node("Transpose", key, perm=[0, 1, 3, 2])
    )
    if attn_mask is not None:
        scores = call.emit_node("Add", scores, attn_mask)
    return call.emit_node("MatMul", call.emit_node("Softmax", scores, axis=-1), value)


@register_translator("max_pool2d_with_indices")
def translate_max_pool(
    call: Call,
    x: Value,
    kernel: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    ceil_mode: bool = False,
) -> list[str]:
    attributes = _get_pool_attributes(kernel, stride, padding, ceil_mode)
    attributes["dilations"] = _expand_sizes(dilation, 2)
    # Two nodes, since one that returns indices is slow. An unused node is removed.
    maxima = call.emit_node("MaxPool", x, **attributes)
    indices = call.emit_node("MaxPool", x, **attributes) + ".indices"
    call.graph.nodes[-1].outputs.append(indices)
    # ONNX's indices are into the whole tensor, and PyTorch's into one channel.
    return [maxima, call.emit_node("Mod", indices, x.shape[2] * x.shape[3])]


@register_translator("avg_pool2d")
def translate_average_pool(
    call: Call,
    x: Value,
    kernel: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> str:
    attributes = _get_pool_attributes(kernel, stride, padding, ceil_mode)
    # Without padding, only the overhang of ceil_mode could be counted, and PyTorch excludes it.
    counts_padding = count_include_pad and any(padding)
    return call.emit_node("AveragePool", x, count_include_pad=int(counts_padding), **attributes)


@register_translator("_adaptive_avg_pool2d", "reflection_pad2d", "replication_pad2d")
@register_translator("upsample_nearest2d", "upsample_bilinear2d", "upsample_bicubic2d")
@register_translator(
    "_upsample_nearest_exact2d", "_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"
)
def translate_resampling(call: Call, x: Value, *arguments: Any) -> str:
    """Emit a weighted mean along each axis, with the weights that the operator itself applies."""
    height, width = x.shape[-2:]
    # Each channel is a unit vector along one axis, and constant along the other.
    row_basis = torch.eye(height)[None, :, :, None].expand(-1, -1, -1, BASIS_THICKNESS)
    column_basis = torch.eye(width)[None, :, None, :].expand(-1, -1, BASIS_THICKNESS, -1)
    row_weights = call.operator(row_basis, *arguments)[0, :, :, 0].T.contiguous()
    column_weights = call.operator(column_basis, *arguments)[0, :, 0].contiguous()
    return call.emit_node("MatMul", row_weights, call.emit_node("MatMul", x, column_weights))


def _expand_sizes(sizes: Sequence[int], rank: int) -> list[int]:
    return list(sizes) * (rank // len(sizes))


def _get_pool_attributes(
    kernel: Sequence[int], stride: Sequence[int], padding: Sequence[int], ceil_mode: bool
) -> dict[str, Any]:
    return {
        "kernel_shape": _expand_sizes(kernel, 2),
        "strides": _expand_sizes(stride or kernel, 2),
        "pads": _expand_sizes(padding, 4),
        "ceil_mode": int(ceil_mode),
    }


def _fill_affine_parameters(weight: Any, bias: Any, shape: Sequence[int]) -> tuple[Any, Any]:
    return (
        torch.ones(shape) if weight is None else weight,
        torch.zeros(shape) if bias is None else bias,
    )


# Reductions


def translate_reduction(
    op_type: str, call: Call, x: Value, axes: Any = None, keepdim: bool = False, dtype: Any = None
) -> str:
    require_supported(axes)
    axes = sorted(axis % len(x.shape) for axis in axes)
    if op_type == "ReduceMean" and axes == [2, 3] and _is_feature_map(x):
        pooled_name = call.emit_node("GlobalAveragePool", x)
        return pooled_name if keepdim else call.emit_node("Flatten", pooled_name)
    if op_type == "ReduceSum":
        return call.emit_node(op_type, call.cast(x), axes, keepdims=int(keepdim))
    return call.emit_node(op_type, call.cast(x), axes=axes, keepdims=int(keepdim))


@register_translator("linalg_vector_norm")
def translate_norm(call: Call, x: Value, order: float = 2, *arguments: Any) -> str:
    require_supported(order in (1, 2))
    return translate_reduction(f"ReduceL{order:.0f}", call, x, *arguments)


def translate_extremum(
    op_suffix: str, call: Call, x: Value, axis: int, keepdim: bool = False
) -> list[str]:
    return [
        call.emit_node(f"Reduce{op_suffix}", x, axes=[axis], keepdims=int(keepdim)),
        call.emit_node(f"Arg{op_suffix}", x, axis=axis, keepdims=int(keepdim)),
    ]


@register_translator("topk")
def translate_topk(call: Call, x: Value, count: int, axis: int = -1) -> list[str]:
    values_name = call.emit_node("TopK", x, [count], axis=axis)
    call.graph.nodes[-1].outputs.append(f"{values_name}.indices")
    return call.graph.nodes[-1].outputs


# Shapes and indexing


@register_translator("view", "_unsafe_view", "_reshape_alias", "squeeze", "unsqueeze")
def translate_reshape(call: Call, x: Value, *arguments: Any) -> str:
    require_supported(x.dtype == call.result.dtype)
    return call.graph.reshape(x, call.result.shape)


@register_translator("permute")
def translate_permute(call: Call, x: Value, axes: Sequence[int]) -> str:
    return call.emit_node("Transpose", x, perm=[axis % len(axes) for axis in axes])


@register_translator("transpose", "t")
def translate_transpose(call: Call, x: Value, first_axis: int = 0, second_axis: int = -1) -> str:
    axes = list(range(len(x.shape)))
    axes[first_axis], axes[second_axis] = axes[second_axis], axes[first_axis]
    return translate_permute(call, x, axes)


@register_translator("expand")
def translate_expand(call: Call, x: Value, *arguments: Any, implicit: bool = False) -> str:
    shape = call.result.shape
    is_batch_first = shape[0] == x.shape[0] and len(shape) == len(x.shape)
    return call.emit_node("Expand", x, [1 if is_batch_first else shape[0], *shape[1:]])


@register_translator("slice")
def translate_slice(
    call: Call, x: Value, axis: int = 0, start: Any = None, stop: Any = None, step: int = 1
) -> str:
    start, stop, step = slice(start, stop, step).indices(x.shape[axis])
    is_subsampling = step > 1 and (start, stop) == (0, x.shape[axis])
    if is_subsampling and _is_feature_map(x) and axis in (2, 3):
        strides = [step, 1] if axis == 2 else [1, step]
        return call.emit_node("MaxPool", x, kernel_shape=[1, 1], strides=strides)
    return call.emit_node("Slice", x, [start], [stop], [axis], [step])


@register_translator("split", "split_with_sizes")
def translate_split(call: Call, x: Value, sizes: int | list[int], axis: int = 0) -> list[str]:
    bounds = (
        range(0, x.shape[axis] + sizes, sizes)
        if isinstance(sizes, int)
        else accumulate(sizes, initial=0)
    )
    return [translate_slice(call, x, axis, start, stop) for start, stop in pairwise(bounds)]


@register_translator("select", "index_select")
def translate_select(call: Call, x: Value, axis: int, index: int | Tensor) -> str:
    return call.emit_node("Gather", x, index, axis=axis)


@register_translator("unbind")
def translate_unbind(call: Call, x: Value, axis: int = 0) -> list[str]:
    return [translate_select(call, x, axis, index) for index in range(x.shape[axis])]


@register_translator("index")
def translate_index(call: Call, x: Any, indices: list[Any]) -> str:
    ((axis, index),) = ((axis, index) for axis, index in enumerate(indices) if index is not None)
    require_supported(
        (isinstance(x, Tensor) or isinstance(index, Tensor)) and index.dtype == torch.int64
    )
    return translate_select(call, x, axis, index)


@register_translator("flip")
def translate_flip(call: Call, x: Value, axes: list[int]) -> str:
    ends = [-x.shape[axis] - 1 for axis in axes]
    return call.emit_node("Slice", x, [-1] * len(axes), ends, axes, [-1] * len(axes))


@register_translator("cat")
def translate_cat(call: Call, tensors: list[Any], axis: int = 0) -> str:
    require_supported(all(tensor.dtype == call.result.dtype for tensor in tensors))
    reference = next(tensor for tensor in tensors if isinstance(tensor, Value))
    input_names = (call.graph.expand_batch(tensor, reference) for tensor in tensors)
    return call.emit_node("Concat", *input_names, axis=axis % call.result.ndim)


@register_translator("stack")
def translate_stack(call: Call, tensors: list[Value], axis: int = 0) -> str:
    input_names = (call.emit_node("Unsqueeze", call.cast(tensor), [axis]) for tensor in tensors)
    return call.emit_node("Concat", *input_names, axis=axis)


@register_translator("constant_pad_nd")
def translate_pad(call: Call, x: Value, sizes: list[int], value: float = 0) -> str:
    sizes = [*sizes, *[0] * (2 * len(x.shape) - len(sizes))]  # pairs, from the last axis
    pads_only_channels = _is_feature_map(x) and not any(sizes[:4] + sizes[6:])
    if pads_only_channels and value == 0:
        selection_kernel = call.operator(torch.eye(x.shape[1]), [0, 0, *sizes[4:6]])[
            ..., None, None
        ]
        return translate_convolution(call, x, selection_kernel, None, [1], [0], [1], False, [0], 1)
    return call.emit_node("Pad", x, sizes[-2::-2] + sizes[::-2], call.cast(value))


@register_translator("gather")
def translate_gather(call: Call, x: Value, axis: int, index: Any) -> str:
    return call.emit_node("GatherElements", x, call.graph.expand_batch(index, x), axis=axis)


def translate_scatter(
    reduction: str, call: Call, x: Any, axis: int, index: Value, source: Any
) -> str:
    if not isinstance(source, Value):
        source = call.emit_node("Expand", call.cast(source), call.emit_node("Shape", index))
    x = call.graph.expand_batch(x, index)
    return call.emit_node("ScatterElements", x, index, source, axis=axis, reduction=reduction)


_ELEMENTWISE_OP_TYPES = {
    **{name: name.title() for name in ("abs", "div", "erf", "exp", "log", "mul", "neg", "pow")},
    **{name: name.title() for name in ("reciprocal", "relu", "round", "sigmoid", "sign", "sqrt")},
    "mm": "MatMul",
    "tanh": "Tanh",
    "hardswish": "HardSwish",
    "maximum": "Max",
    "minimum": "Min",
}
_COMPARISON_OP_TYPES = {
    "eq": "Equal",
    "gt": "Greater",
    "ge": "GreaterOrEqual",
    "lt": "Less",
    "le": "LessOrEqual",
}
_REDUCTION_OP_TYPES = {
    "mean": "ReduceMean",
    "sum": "ReduceSum",
    "amax": "ReduceMax",
    "amin": "ReduceMin",
    "logsumexp": "ReduceLogSumExp",
}
_TRANSLATOR_FAMILIES: list[tuple[Translator, dict[str, str]]] = [
    (translate_elementwise, _ELEMENTWISE_OP_TYPES),
    (translate_comparison, _COMPARISON_OP_TYPES),
    (translate_reduction, _REDUCTION_OP_TYPES),
    (translate_sum_or_difference, {"add": "Add", "sub": "Sub"}),
    (translate_extremum, {"max": "Max", "min": "Min"}),
    (translate_scatter, {"scatter": "none", "scatter_add": "add"}),
]
for _translator, _variants in _TRANSLATOR_FAMILIES:
    TRANSLATORS |= {name: partial(_translator, variant) for name, variant in _variants.items()}

TRANSLATORS |= {
    "clone": lambda call, x, **options: x.name,
    "_to_copy": lambda call, x, **options: call.cast(x),
    "rsub": lambda call, x, y: translate_elementwise("Sub", call, y, x),
    "rsqrt": lambda call, x: call.emit_node("Reciprocal", call.emit_node("Sqrt", x)),
    "clamp_max": lambda call, x, upper: translate_clamp(call, x, None, upper),
    "hardtanh": lambda call, x, lower=-1, upper=1: translate_clamp(call, x, lower, upper),
    "masked_fill": lambda call, x, mask, value: translate_where(call, mask, value, x),
    "silu": lambda call, x: call.emit_node("Mul", x, call.emit_node("Sigmoid", x)),
    "mish": lambda call, x: call.emit_node(
        "Mul", x, call.emit_node("Tanh", call.emit_node("Softplus", x))
    ),
    "hardsigmoid": lambda call, x: call.emit_node("HardSigmoid", x, alpha=1 / 6),
    "leaky_relu": lambda call, x, slope=0.01: call.emit_node("LeakyRelu", x, alpha=float(slope)),
    "_prelu_kernel": lambda call, x, slope: call.emit_node("PRelu", x, slope),
    "_softmax": lambda call, x, axis, _: call.emit_node("Softmax", x, axis=axis),
    "_log_softmax": lambda call, x, axis, _: call.emit_node("LogSoftmax", x, axis=axis),
    "argmax": lambda call, *arguments: translate_extremum("Max", call, *arguments)[1],
    "argmin": lambda call, *arguments: translate_extremum("Min", call, *arguments)[1],
    "repeat": lambda call, x, counts: call.emit_node("Tile", x, counts),
}
