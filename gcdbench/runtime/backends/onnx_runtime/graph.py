"""An ONNX graph that can be split, rewritten and run by ONNX Runtime."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

# ONNX Runtime's telemetry thread would keep a forked worker from exiting.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

OPSET, IR_VERSION = 17, 8
CHANNELS_LAST, CHANNELS_FIRST = (0, 2, 3, 1), (0, 3, 1, 2)
MAX_INLINE_ELEMENTS = 2**10  # larger weights are passed as arrays, which avoids copies


class Node(NamedTuple):
    op_type: str
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, Any]


@dataclass(frozen=True)
class OnnxGraph:
    nodes: list[Node]
    """In topological order."""
    inputs: list[str]
    outputs: list[str]
    weights: dict[str, np.ndarray]
    shapes: dict[str, tuple[int, ...]]
    """The static shapes, without the batch dimension."""

    def extract_subgraph(self, inputs: list[str], outputs: list[str]) -> "OnnxGraph":
        """Return the nodes and weights that compute `outputs` from `inputs`."""
        required_names, nodes = set(outputs), []
        for node in reversed(self.nodes):
            if required_names.intersection(node.outputs).difference(inputs):
                required_names.update(node.inputs)
                nodes.append(node)
        weights = {name: array for name, array in self.weights.items() if name in required_names}
        return replace(self, nodes=nodes[::-1], inputs=inputs, outputs=outputs, weights=weights)

    def infer_shapes(self) -> "OnnxGraph":
        """Return the graph with the shape of every value, given those of its inputs."""
        from onnx.shape_inference import infer_shapes

        inferred_graph = infer_shapes(self._build_model(1, self.shapes), data_prop=True).graph
        dimensions = {
            value_info.name: value_info.type.tensor_type.shape.dim[1:]
            for value_info in inferred_graph.value_info
        }
        shapes = {name: tuple(size.dim_value for size in dims) for name, dims in dimensions.items()}
        static_shapes = {name: shape for name, shape in shapes.items() if all(shape)}
        return replace(self, shapes=self.shapes | static_shapes)

    def create_session(self, thread_count: int, **shapes: tuple[int | str, ...]) -> Any:
        """Return a float32 session. `shapes` overrides input shapes; a string is a dynamic size."""
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = thread_count, 4
        options.add_session_config_entry("session.force_spinning_stop", "1")
        external_weights = {
            name: onnxruntime.OrtValue.ortvalue_from_numpy(np.ascontiguousarray(weight))
            for name, weight in self.weights.items()
            if weight.size > MAX_INLINE_ELEMENTS
        }
        options.add_external_initializers(list(external_weights), list(external_weights.values()))
        serialized_model = self._build_model("batch", {**self.shapes, **shapes}).SerializeToString()
        return onnxruntime.InferenceSession(serialized_model, options, ["CPUExecutionProvider"])

    def _build_model(self, batch_size: int | str, shapes: Mapping[str, tuple[Any, ...]]) -> Any:
        """Return a `ModelProto` that holds only the shapes of the large weights."""
        from onnx import TensorProto, helper, numpy_helper

        input_infos = [
            helper.make_tensor_value_info(name, TensorProto.FLOAT, (batch_size, *shapes[name]))
            for name in self.inputs
        ]
        model = helper.make_model(
            helper.make_graph(
                [helper.make_node(*node[:3], **node.attributes) for node in self.nodes],
                "model",
                input_infos,
                [helper.make_empty_tensor_value_info(name) for name in self.outputs],
            ),
            opset_imports=[helper.make_opsetid("", OPSET)],
            ir_version=IR_VERSION,
        )
        for name, weight in self.weights.items():
            if weight.size <= MAX_INLINE_ELEMENTS:
                model.graph.initializer.append(numpy_helper.from_array(weight, name))
                continue
            data_type = helper.np_dtype_to_tensor_dtype(weight.dtype)
            initializer = model.graph.initializer.add(
                name=name, dims=weight.shape, data_type=data_type
            )
            initializer.data_location = TensorProto.EXTERNAL
            initializer.external_data.add(key="location", value="memory")
        return model
