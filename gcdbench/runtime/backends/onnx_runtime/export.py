"""Exports a module to ONNX by recording the ATen operators of one eager pass.

That takes milliseconds, where `torch.onnx.export` takes seconds. Operators on weights and other
constants are only executed, so a model may branch on their values, but not on those of its inputs.
The pass runs at batch size 1, and the graph assumes that the batch is the outermost dimension of
whatever is reshaped. The caller must verify it on a larger batch.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from gcdbench.runtime.backends.onnx_runtime.builder import (
    GraphBuilder,
    Value,
    get_storage_address,
    get_view_key,
)
from gcdbench.runtime.backends.onnx_runtime.graph import OnnxGraph
from gcdbench.runtime.backends.onnx_runtime.operators import TRANSLATORS, Call

SHAPE_ONLY_OPERATORS = {
    *(f"{fill}_like" for fill in ("empty", "zeros", "ones", "full")),
    *(f"new_{fill}" for fill in ("empty", "zeros", "ones", "full")),
}
VALUE_READERS = {
    *("item", "tolist", "numpy", "__array__", "__dlpack__", "__reduce_ex__"),
    *("__bool__", "__int__", "__index__", "__float__"),
    *("data_ptr", "storage", "untyped_storage"),
    *("tensor", "new_tensor", "as_tensor", "asarray"),
}
"""Functions that can read a tensor's values without calling an operator."""


def export_graph(module: nn.Module, examples: tuple[Tensor, ...]) -> OnnxGraph:
    """Record `module` on `examples`, which have one row each.

    Raises:
        NotImplementedError: If the module reads the values of a tensor that depends on its inputs,
            or calls an operator that has no translator.
    """
    recorder, input_shapes = OperatorRecorder(), {}
    for index, example in enumerate(examples):
        recorder.bind_tensor(example, f"input{index}")
        input_shapes[f"input{index}"] = tuple(example.shape[1:])
    with torch.no_grad(), ValueReadDetector(recorder), recorder:
        results = module(*examples)
    if recorder.failure_reason:
        raise NotImplementedError(recorder.failure_reason)
    builder, input_names = recorder.builder, list(input_shapes)
    output_names = [
        builder.add_node("Identity", recorder.resolve_operand(y)) for y in tree_leaves(results)
    ]
    graph = OnnxGraph(builder.nodes, input_names, output_names, builder.weights, input_shapes)
    return fold_batch_norms(graph.extract_subgraph(input_names, output_names)).infer_shapes()


class OperatorRecorder(TorchDispatchMode):
    """Translates every operator that has an argument which depends on the inputs.

    Attributes:
        failure_reason: Why the pass cannot be exported. The model might catch an exception.
        is_translating: Whether the running code is this class's, and not the model's.
    """

    def __init__(self) -> None:
        super().__init__()
        self.builder, self.failure_reason, self.is_translating = GraphBuilder(), "", False
        self._names_by_storage: dict[int, dict[Hashable, str]] = {}
        """The values that depend on the inputs, by storage address and view key."""
        self._storages: list[Any] = []  # referenced, so that no address is reused

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first operator would import Dynamo, which takes seconds

    def depends_on_inputs(self, tree: Any) -> bool:
        tensors = (leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor))
        return any(get_storage_address(tensor) in self._names_by_storage for tensor in tensors)

    def bind_tensor(self, tensor: Tensor, name: str | None) -> None:
        """Mark the storage of `tensor` as dependent on the inputs, and name this view of it."""
        if tensor.numel():
            self._storages.append(tensor.untyped_storage())
            names = self._names_by_storage.setdefault(get_storage_address(tensor), {})
            if name:
                names.setdefault(get_view_key(tensor), name)

    def resolve_operand(self, tensor: Tensor) -> Value | Tensor:
        """Return the `Value` of `tensor`, or `tensor` itself if it is a constant."""
        if (names := self._names_by_storage.get(get_storage_address(tensor))) is None:
            return tensor
        if (name := names.get(get_view_key(tensor))) is None:
            raise NotImplementedError("it reads a tensor that was modified through a view")
        return Value(name, tensor.shape, tensor.dtype)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.failure_reason:
            return func(*args, **kwargs)
        if torch.is_inference_mode_enabled():  # in which composite operators arrive undecomposed
            with self:
                if (results := func.decompose(*args, **kwargs)) is not NotImplemented:
                    return results
        name, modified_tensors = (
            func.overloadpacket.__name__,
            _find_modified_tensors(func, args, kwargs),
        )
        operands = None
        with self._record_failure(name):
            operands = self._prepare_operands(func, modified_tensors, args, kwargs)
        results = func(*args, **kwargs)
        if operands and name not in SHAPE_ONLY_OPERATORS:
            with self._record_failure(name):
                for tensor in modified_tensors:  # invalidates the other views of its storage
                    self._names_by_storage[get_storage_address(tensor)] = {}
                self._translate_operator(func, tree_leaves(results), *operands)
        return results

    def _prepare_operands(self, func: Any, modified_tensors: list[Tensor], *arguments: Any) -> Any:
        """Return the arguments for a translator, or `None` if all of them are constants."""
        for tensor in modified_tensors:
            self.builder.copy_weights(tensor)
        if not self.depends_on_inputs(arguments):
            if torch.Tag.nondeterministic_seeded in func.tags:
                raise NotImplementedError("it draws random numbers")
            return None
        operands = tree_map_only(Tensor, self.resolve_operand, arguments)
        return tree_map_only(Tensor, Tensor.clone, operands) if modified_tensors else operands

    def _translate_operator(self, func: Any, results: list[Any], args: Any, kwargs: Any) -> None:
        name = func.overloadpacket.__name__.removesuffix("_")
        if not all(isinstance(result, Tensor) for result in results):
            raise NotImplementedError("it reads values that depend on its input in Python")
        if all(
            get_view_key(y) in self._names_by_storage.get(get_storage_address(y), ())
            for y in results
        ):
            return  # an alias of a known value
        if func.namespace != "aten" or name not in TRANSLATORS:
            raise NotImplementedError(f"the operator {name} cannot be exported")
        output_names = TRANSLATORS[name](Call(self.builder, func, results[0]), *args, **kwargs)
        remaining_names = iter([output_names] if isinstance(output_names, str) else output_names)
        for result in results:
            self.bind_tensor(result, next(remaining_names, None))

    @contextmanager
    def _record_failure(self, operator_name: str) -> Iterator[None]:
        self.is_translating = True
        try:
            yield
        except NotImplementedError as error:
            self.failure_reason = str(error)
        except Exception as error:  # such as a TypeError for an argument that a translator lacks
            self.failure_reason = f"this call of {operator_name} cannot be exported ({error})"
        finally:
            self.is_translating = False


class ValueReadDetector(TorchFunctionMode):
    """Fails the recording if Python reads values that depend on the inputs."""

    def __init__(self, recorder: OperatorRecorder) -> None:
        super().__init__()
        self.recorder = recorder

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        recorder, result = self.recorder, func(*args, **kwargs or {})
        if (
            getattr(func, "__name__", None) in VALUE_READERS
            and not (recorder.is_translating or recorder.failure_reason)
            and recorder.depends_on_inputs((args, kwargs))
            and not recorder.depends_on_inputs(result)
        ):
            recorder.failure_reason = "it reads values that depend on its input in Python"
        return result


def _find_modified_tensors(func: Any, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    """Return the arguments whose elements the operator `func` writes."""
    if not func._schema.is_mutable or torch.Tag.inplace_view in func.tags:
        return []
    parameters = func._schema.arguments
    arguments_by_name = (
        dict(zip((parameter.name for parameter in parameters), args, strict=False)) | kwargs
    )
    written_arguments = [
        arguments_by_name.get(parameter.name)
        for parameter in parameters
        if parameter.alias_info and parameter.alias_info.is_write
    ]
    return [leaf for leaf in tree_leaves(written_arguments) if isinstance(leaf, Tensor)]


def fold_batch_norms(graph: OnnxGraph) -> OnnxGraph:
    """Merge each batch norm into the preceding convolution, if nothing else reads its output."""
    use_counts = Counter(name for node in graph.nodes for name in node.inputs)
    convolutions = {node.outputs[0]: node for node in graph.nodes if node.op_type == "Conv"}
    nodes, weights = [], dict(graph.weights)
    for node in graph.nodes:
        convolution = convolutions.get(node.inputs[0])
        if (
            node.op_type == "BatchNormalization"
            and convolution
            and use_counts[node.inputs[0]] == 1
            and weights.keys() >= {*node.inputs[1:], *convolution.inputs[1:]}
        ):
            scale, shift, mean, variance = (weights[name] for name in node.inputs[1:])
            kernel, *bias = (weights[name] for name in convolution.inputs[1:])
            scale = scale / np.sqrt(variance + node.attributes["epsilon"])
            weight_names = [f"{node.outputs[0]}.{parameter}" for parameter in ("kernel", "bias")]
            weights[weight_names[0]] = kernel * scale.reshape(-1, *[1] * (kernel.ndim - 1))
            weights[weight_names[1]] = (sum(bias) - mean) * scale + shift
            node = convolution._replace(
                inputs=[convolution.inputs[0], *weight_names], outputs=node.outputs
            )
        nodes.append(node)
    folded_graph = replace(graph, nodes=nodes, weights=weights)
    return folded_graph.extract_subgraph(graph.inputs, graph.outputs)
