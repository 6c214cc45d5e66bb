"""Rewrites 3×3 convolutions with Winograd's algorithm (Lavin and Gray, 2016).

ONNX Runtime's direct convolution runs at the CPU's peak throughput, so only fewer multiplications
can be faster. Winograd needs 36 for a 4×4 output tile, and direct convolution 144.
"""

from dataclasses import replace
from math import ceil
from typing import Any

import numpy as np

from gcdbench.runtime.backends.onnx_runtime.graph import (
    CHANNELS_FIRST,
    CHANNELS_LAST,
    Node,
    OnnxGraph,
)

MIN_CHANNELS = 64  # in narrower layers, the transforms cost more than they save
MIN_MULTIPLICATIONS = (
    2**20
)  # pixels × channels × outputs, below which the longer export is not amortized
MAX_KERNEL_COUNT = 2**18  # channels × outputs
INTERPOLATION_POINTS = 1, 0, -1, 2, -0.5


def compute_transforms(tile_size: int) -> list[np.ndarray]:
    """Return the one-dimensional transforms of a kernel, an input tile and an output tile.

    A polynomial product is evaluated at `INTERPOLATION_POINTS` and infinity, and interpolated.
    """

    def build_evaluation_matrix(term_count: int) -> np.ndarray:
        finite_rows = np.vander(INTERPOLATION_POINTS[: tile_size + 1], term_count, True)
        return np.vstack([finite_rows, np.eye(term_count)[-1]])

    matrices = (
        build_evaluation_matrix(3),
        np.linalg.inv(build_evaluation_matrix(tile_size + 2)).T,
        build_evaluation_matrix(tile_size).T,
    )
    return [matrix.astype(np.float32) for matrix in matrices]


def rewrite_convolutions(graph: OnnxGraph) -> OnnxGraph:
    rewriter, excluded_outputs = WinogradRewriter(graph), _find_max_pool_inputs(graph)
    for node in graph.nodes:
        if _should_rewrite(graph, node) and node.outputs[0] not in excluded_outputs:
            rewriter.rewrite_convolution(node)
        elif not rewriter.try_rewrite_scaling(node):
            rewriter.nodes.append(node)
    rewritten_graph = replace(graph, nodes=rewriter.nodes, weights=rewriter.weights)
    return rewritten_graph.extract_subgraph(graph.inputs, graph.outputs)


def _find_max_pool_inputs(graph: OnnxGraph) -> set[str]:
    """Return the values that determine the max-pool indices, which route derivatives.

    They tie in a constant region, and Winograd's position-dependent rounding would break the ties.
    """
    index_outputs = [
        name for node in graph.nodes if node.op_type == "MaxPool" for name in node.outputs[1:]
    ]
    return {node.outputs[0] for node in graph.extract_subgraph(graph.inputs, index_outputs).nodes}


def _should_rewrite(graph: OnnxGraph, node: Node) -> bool:
    if node.op_type != "Conv" or node.inputs[1] not in graph.weights:
        return False
    out_channels, in_channels, *kernel_size = graph.weights[node.inputs[1]].shape
    _, *size = graph.shapes.get(node.inputs[0], (0, 0))
    attributes = node.attributes
    is_dense = {*attributes["strides"], *attributes["dilations"], attributes["group"]} == {1}
    is_supported = kernel_size == [3, 3] and is_dense and attributes.get("pads") == [1] * 4
    is_wide = (
        min(in_channels, out_channels) >= MIN_CHANNELS
        and in_channels * out_channels <= MAX_KERNEL_COUNT
    )
    is_large = min(size) > 2 and np.prod(size) * in_channels * out_channels >= MIN_MULTIPLICATIONS
    return is_supported and is_wide and is_large


class WinogradRewriter:
    """Emits channels-last layers. ONNX Runtime cancels the transposes between them."""

    def __init__(self, graph: OnnxGraph) -> None:
        self.graph, self.weights = graph, dict(graph.weights)
        self.nodes: list[Node] = []
        self.channels_last_values: set[str] = set()
        self.transformed_kernels: dict[tuple[str, int], list[str]] = {}

    def rewrite_convolution(self, node: Node) -> None:
        x, kernel_name, *bias = node.inputs
        in_channels, height, width = self.graph.shapes[x]
        # A single tile would use each weight once, and so be bound by memory.
        tile_size = 4 if max(height, width) > 4 else 2
        kernel_transform, input_transform, output_transform = compute_transforms(tile_size)
        input_indices, output_indices = _compute_tile_indices(height, width, tile_size)
        out_channels, point_count = len(self.weights[kernel_name]), input_transform.size
        if (kernel_name, tile_size) not in self.transformed_kernels:
            taps = self.weights[kernel_name].transpose(2, 3, 1, 0).reshape(9, -1)
            transformed_taps = np.kron(kernel_transform, kernel_transform) @ taps
            point_matrices = transformed_taps.reshape(point_count, in_channels, out_channels)
            self.transformed_kernels[kernel_name, tile_size] = list(
                map(self.resolve_name, point_matrices)
            )

        x = self.add_node("Transpose", x, perm=CHANNELS_LAST)
        x = self.add_node("Reshape", x, [0, -1, in_channels])
        x = self.add_node("Pad", x, [0, 0, 0, 0, 1, 0])
        x = self.add_node("Gather", x, input_indices, axis=1)
        x = self.add_transform(input_transform, x, in_channels)
        # One MatMul per point, since ONNX Runtime prepacks only two-dimensional weights.
        split_names = [f"{x}.{point}" for point in range(point_count)]
        self.nodes.append(Node("Split", [x], split_names, {"axis": 1}))
        pairs = zip(split_names, self.transformed_kernels[kernel_name, tile_size], strict=True)
        first_product, *other_products = (self.add_node("MatMul", *pair) for pair in pairs)
        if bias:  # the point 1 has coefficient 1 in every output pixel
            first_product = self.add_node("Add", first_product, *bias)
        y = self.add_node("Concat", first_product, *other_products, axis=1)
        y = self.add_transform(output_transform, y, out_channels)
        y = self.add_node("Gather", y, output_indices, axis=1)
        self.nodes.append(Node("Transpose", [y], node.outputs, {"perm": CHANNELS_FIRST}))
        self.channels_last_values.update(node.outputs)

    def add_transform(self, matrix: np.ndarray, x: str, channel_count: int) -> str:
        """Apply `matrix` along both tile axes of `x` [N, tile pixels × tiles, channels]."""
        output_size, input_size = matrix.shape
        for shape in [0, input_size, -1], [0, output_size, input_size, -1]:
            x = self.add_node("MatMul", matrix, self.add_node("Reshape", x, shape))
        return self.add_node("Reshape", x, [0, -1, channel_count])

    def try_rewrite_scaling(self, node: Node) -> bool:
        """Replace a channel-scaling convolution after a rewritten layer by a faster Mul."""
        if not self.channels_last_values.intersection(node.inputs):
            return False
        if node.op_type in ("Relu", "Add"):
            self.channels_last_values.update(node.outputs)
        if node.op_type != "Conv" or len(node.inputs) != 2:
            return False
        x, kernel_name = node.inputs
        shape, weight = self.graph.shapes.get(x), self.weights.get(kernel_name, np.empty(0))
        if not shape or shape != self.graph.shapes.get(node.outputs[0]):
            return False
        if weight.shape != (shape[0], 1, 1, 1) or any(node.attributes.get("pads", ())):
            return False
        factors_name = self.resolve_name(weight.swapaxes(0, 1))
        self.nodes.append(Node("Mul", [x, factors_name], node.outputs, {}))
        return True

    def add_node(self, op_type: str, *inputs: Any, **attributes: Any) -> str:
        output_name = f"winograd.{len(self.nodes)}"
        self.nodes.append(
            Node(op_type, list(map(self.resolve_name, inputs)), [output_name], attributes)
        )
        return output_name

    def resolve_name(self, value: Any) -> str:
        if isinstance(value, str):
            return value
        name = f"winograd.weight{len(self.weights)}"
        self.weights[name] = np.ascontiguousarray(value)
        return name


def _compute_tile_indices(height: int, width: int, tile_size: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the gather indices from pixels to input tiles, and from output tiles to pixels.

    The pixel index `height * width` is the zero padding.
    """
    row_count, column_count = ceil(height / tile_size), ceil(width / tile_size)
    pixel_indices = np.full(
        (row_count * tile_size + 2, column_count * tile_size + 2), height * width
    )
    pixel_indices[1 : height + 1, 1 : width + 1] = np.arange(height * width).reshape(height, width)
    windows = np.lib.stride_tricks.sliding_window_view(
        pixel_indices, (tile_size + 2, tile_size + 2)
    )
    tiles = windows[::tile_size, ::tile_size]
    output_indices = np.arange(tile_size**2 * row_count * column_count).reshape(
        -1, tile_size, row_count, column_count
    )
    indices_by_pixel = output_indices.transpose(2, 0, 3, 1).reshape(
        row_count * tile_size, column_count * tile_size
    )
    return tiles.transpose(2, 3, 0, 1).ravel(), indices_by_pixel[:height, :width]
