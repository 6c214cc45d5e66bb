"""Splits a graph's first layers into stages with bounded receptive fields."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import Any, NamedTuple

import numpy as np

from gcdbench.runtime.backends.onnx_runtime.graph import (
    CHANNELS_FIRST,
    CHANNELS_LAST,
    Node,
    OnnxGraph,
)

SLIDING_WINDOW_OPS = {"Conv", "MaxPool", "AveragePool"}
POINTWISE_OPS = {"Add", "Sub", "Mul", "Div", "Relu", "LeakyRelu", "PRelu", "Clip", "Erf", "Tanh"}
POINTWISE_OPS |= {"Sigmoid", "HardSigmoid", "HardSwish"}


class ReceptiveField(NamedTuple):
    """On either axis, output i reads inputs from i × stride − before to i × stride + after."""

    stride: int = 1
    before: int = 0
    after: int = 0


@dataclass
class Stage:
    graph: OnnxGraph
    receptive_field: ReceptiveField

    @cached_property
    def shapes(self) -> list[tuple[int, ...]]:
        """The shapes of its input and its output."""
        return [self.graph.shapes[name] for name in (*self.graph.inputs, *self.graph.outputs)]

    @cached_property
    def session(self) -> Any:
        nodes = [
            Node("Transpose", ["crop"], ["channels_first"], {"perm": CHANNELS_FIRST}),
            # An identity that converts a residual branch to the blocked layout as well.
            Node("MaxPool", ["channels_first"], self.graph.inputs, {"kernel_shape": [1, 1]}),
            *self.graph.nodes,
            Node("Transpose", self.graph.outputs, ["result"], {"perm": CHANNELS_LAST}),
        ]
        channels_last_graph = replace(self.graph, nodes=nodes, inputs=["crop"], outputs=["result"])
        return channels_last_graph.create_session(1, crop=("height", "width", self.shapes[0][0]))

    def __call__(self, crop: np.ndarray) -> np.ndarray:
        """Run on a crop [H,W,C] of any size. Channels last makes cropping a faster copy."""
        return self.session.run(None, {"crop": crop[None]})[0][0]

    def compute_crop(self, changed_range: slice, axis: int) -> tuple[slice, slice, slice]:
        """Return the input crop, its valid outputs, and their position in the full output.

        The crop's other outputs read padding instead of the omitted inputs.
        """
        stride, before, after = self.receptive_field
        input_size, output_size = (shape[axis] for shape in self.shapes)
        last_output = min(output_size - 1, (changed_range.stop - 1 + before) // stride)
        first_output = min(last_output, max(0, -((after - changed_range.start) // stride)))
        # Crop by multiples of the stride, so that every layer rounds its size as on the full map.
        leading_strides = max(0, (first_output * stride - before) // stride)
        trailing_strides = max(0, (input_size - 1 - last_output * stride - after) // stride)
        return (
            slice(leading_strides * stride, input_size - trailing_strides * stride),
            slice(first_output - leading_strides, last_output + 1 - leading_strides),
            slice(first_output, last_output + 1),
        )


def count_conv_flops(graph: OnnxGraph) -> int:
    """Return the FLOPs per image in the convolutions."""
    return sum(
        2 * prod(graph.shapes.get(node.outputs[0], ())) * graph.weights[node.inputs[1]][0].size
        for node in graph.nodes
        if node.op_type == "Conv" and node.inputs[1] in graph.weights
    )


def split_local_stages(graph: OnnxGraph) -> Iterator[Stage]:
    """Yield stages that each end at a cut point of the graph, such as a block's output."""
    consumers: dict[str, list[Node]] = {}
    for node in graph.nodes:
        for name in node.inputs:
            consumers.setdefault(name, []).append(node)
    start_name = graph.inputs[0]
    receptive_fields = {start_name: ReceptiveField()}
    pending_use_counts = {start_name: len(consumers.get(start_name, ()))}
    for node in graph.nodes:
        if not receptive_fields.keys() & node.inputs:
            continue
        end_name = node.outputs[0]
        receptive_field = _compute_receptive_field(graph, node, receptive_fields)
        if receptive_field is None or end_name in graph.outputs or end_name not in consumers:
            return
        for name in filter(pending_use_counts.__contains__, node.inputs):
            pending_use_counts[name] -= 1
        is_cut_point = not any(pending_use_counts.values())
        receptive_fields[end_name], pending_use_counts[end_name] = (
            receptive_field,
            len(consumers[end_name]),
        )
        # Never split before an activation or pooling, which ONNX Runtime fuses with its input.
        consumer_types = {consumer.op_type for consumer in consumers[end_name]}
        if (
            is_cut_point
            and receptive_field != ReceptiveField()
            and consumer_types - {"Relu", "Clip", "MaxPool", "Sigmoid", "Mul"}
        ):
            yield Stage(graph.extract_subgraph([start_name], [end_name]), receptive_field)
            start_name, receptive_fields = end_name, {end_name: ReceptiveField()}


def _compute_receptive_field(
    graph: OnnxGraph, node: Node, receptive_fields: dict[str, ReceptiveField]
) -> ReceptiveField | None:
    """Return the receptive field of the node's output; `None` if it is not local."""
    shape, attributes = graph.shapes.get(node.outputs[0], ()), node.attributes
    feature_map_names = [name for name in node.inputs if name in receptive_fields]
    constants = [
        graph.weights.get(name) for name in node.inputs if name and name not in receptive_fields
    ]
    if len(shape) != 3 or len(node.outputs) > 1 or any(array is None for array in constants):
        return None
    strides, before_extents, after_extents = zip(
        *(receptive_fields[name] for name in feature_map_names), strict=True
    )
    stride, before, after = strides[0], max(before_extents), max(after_extents)
    if node.op_type in SLIDING_WINDOW_OPS and feature_map_names == node.inputs[:1]:
        sizes = [attributes.get(key, [1]) for key in ("kernel_shape", "strides", "dilations")]
        sizes.append(attributes.get("pads", [0]))
        if any(len(set(size)) > 1 for size in sizes) or b"SAME" in attributes.get("auto_pad", b""):
            return None
        kernel, step, dilation, pad = (size[0] for size in sizes)
        right_extent = dilation * (kernel - 1) - pad
        return ReceptiveField(
            stride * step, before + stride * pad, after + stride * max(0, right_extent)
        )
    is_aligned = len(set(strides)) == 1 and all(
        graph.shapes[name][1:] == shape[1:] for name in feature_map_names
    )
    is_spatially_uniform = all(
        constant is not None and prod(constant.shape[-2:]) == 1 for constant in constants
    )
    is_channel_concat = node.op_type == "Concat" and attributes == {"axis": 1}
    is_per_channel = is_channel_concat or node.op_type == "BatchNormalization"
    if is_aligned and (is_per_channel or (is_spatially_uniform and node.op_type in POINTWISE_OPS)):
        return ReceptiveField(stride, before, after)
    return None
