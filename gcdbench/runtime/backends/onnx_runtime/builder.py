"""Accumulates the nodes and weights of an ONNX graph."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gcdbench.runtime.backends.onnx_runtime.graph import Node


@dataclass(frozen=True)
class Value:
    """A tensor that depends on the graph's inputs, with its shape at batch size 1."""

    name: str
    shape: torch.Size
    dtype: torch.dtype


def get_storage_address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def get_view_key(tensor: Tensor) -> Hashable:
    """Return a key that is equal for views of one storage that have the same elements."""
    dimensions = zip(tensor.shape, tensor.stride(), strict=True)
    strides = tuple(stride for size, stride in dimensions if size > 1)
    return tensor.storage_offset(), tensor.shape, strides, tensor.dtype


class GraphBuilder:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.weights: dict[str, np.ndarray] = {}
        self._weight_names: dict[int, dict[Hashable, str]] = defaultdict(dict)
        """By storage address and view key. These weights share the memory of their tensors."""

    def add_node(self, op_type: str, *inputs: Any, **attributes: Any) -> str:
        """Append a node and return the name of its output. See `resolve_name` for `inputs`."""
        input_names, output_name = list(map(self.resolve_name, inputs)), f"value{len(self.nodes)}"
        self.nodes.append(Node(op_type, input_names, [output_name], attributes))
        return output_name

    def resolve_name(self, operand: Any) -> str:
        """Return the name of a value or a constant. Python's numbers become float32 or int64."""
        if isinstance(operand, Value):
            return operand.name
        if operand is None or isinstance(operand, str):
            return operand or ""
        if not isinstance(operand, Tensor):
            dtype = torch.float32 if isinstance(operand, float) else torch.int64
            operand = torch.tensor(operand, dtype=dtype)
        names_by_view, key = self._weight_names[get_storage_address(operand)], get_view_key(operand)
        if key not in names_by_view:
            names_by_view[key] = f"weight{len(self.weights)}"
            self.weights[names_by_view[key]] = operand.numpy(force=True)
        return names_by_view[key]

    def copy_weights(self, tensor: Tensor) -> None:
        """Copy the weights that share the storage of `tensor`, which is about to be modified."""
        for name in self._weight_names.pop(get_storage_address(tensor), {}).values():
            self.weights[name] = self.weights[name].copy()

    def cast(self, operand: Any, dtype: torch.dtype) -> str:
        """Convert a `Value`, a tensor or a number to `dtype`."""
        from onnx.helper import np_dtype_to_tensor_dtype

        if not isinstance(operand, Value):
            return self.resolve_name(torch.as_tensor(operand, dtype=dtype))
        if operand.dtype == dtype:
            return operand.name
        numpy_dtype = torch.empty(0, dtype=dtype).numpy().dtype
        return self.add_node("Cast", operand, to=np_dtype_to_tensor_dtype(numpy_dtype))

    def reshape(self, operand: Any, shape: torch.Size) -> str:
        """Reshape to `shape`, whose first dimension scales with the batch size."""
        return self.add_node("Reshape", operand, [-1, *shape[1:]])

    def expand_batch(self, operand: Value | Tensor, reference: Value) -> str:
        """Repeat a constant `operand` for each row of `reference`, where ONNX cannot broadcast."""
        if isinstance(operand, Value):
            return operand.name
        row_count = self.add_node("Shape", reference, end=1)
        shape = self.add_node("Concat", row_count, [1] * (operand.ndim - 1), axis=0)
        return self.add_node("Expand", operand, shape)
