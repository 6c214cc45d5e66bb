"""The Jacobian of a convolutional ReLU network, written as forward passes that can be exported.

It is built from the operators that the model calls, independently of its module structure. An
operator without a rule raises `NotImplementedError`, and the model then falls back to autograd.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from gcdbench.runtime.jacobian import Jacobian, JacobianFunction
from gcdbench.runtime.linearize_rules import RULES, TapeNode
from gcdbench.runtime.logits import LogitsModule

# `__get__` reads an attribute, which is metadata unless it is a tensor.
METADATA_OPS = "size", "dim", "ndimension", "numel", "__len__", "is_floating_point", "__get__"
# Supported where they return their argument, or convert a constant, as in `mean.to(images)`.
CONVERSION_OPS = "to", "float", "type", "type_as", "contiguous"


class TapeMode(TorchFunctionMode):
    """Records every operator whose input depends on the images."""

    def __init__(self, images: Tensor) -> None:
        super().__init__()
        self.input_node = TapeNode(images, [])
        self.nodes: list[TapeNode] = []
        # Each entry references its tensor, so that the id cannot be reused.
        self.nodes_by_id = {id(images): (images, self.input_node)}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, func.__name__
        if not any(id(argument) in self.nodes_by_id for argument in tree_leaves((args, kwargs))):
            return func(*args, **kwargs)
        if name in METADATA_OPS:
            result = func(*args, **kwargs)
            if name != "__get__" or not isinstance(result, Tensor):
                return result
        if name in CONVERSION_OPS:
            result = func(*args, **kwargs)
            if result is args[0] or id(args[0]) not in self.nodes_by_id:
                return result
        # Gradients are disabled under no_grad, and inside a custom autograd.Function.
        if name.strip("_") not in RULES or not torch.is_grad_enabled():
            raise NotImplementedError(f"no rule for {name}")
        return self._record_operator(name, args, dict(kwargs))

    def _record_operator(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        in_place = kwargs.pop("inplace", False) or (name.endswith("_") and name[0] != "_")
        rule_args = [
            self.nodes_by_id[id(argument)][1] if id(argument) in self.nodes_by_id else argument
            for argument in args
        ]
        if any(id(argument) in self.nodes_by_id for argument in kwargs.values()):
            raise NotImplementedError(f"no rule for {name} with keywords")
        try:
            with torch.no_grad():
                node = RULES[name.strip("_")](*rule_args, **kwargs)
        except (TypeError, ValueError):
            raise NotImplementedError(f"no rule for {name} with these arguments") from None
        if node is rule_args[0]:
            return args[0]
        self.nodes.append(node)
        result = args[0] if in_place else node.y
        self.nodes_by_id[id(result)] = result, node
        return result

    def build_jacobian(self, output: Tensor) -> Jacobian:
        output_node = self.nodes_by_id[id(output)][1]

        def backpropagate(cotangent: Tensor) -> dict[TapeNode, Tensor]:
            cotangents = {output_node: cotangent}
            for node in (
                tape_node for tape_node in reversed(self.nodes) if tape_node in cotangents
            ):
                contribution = node.vjp(cotangents[node])
                for source in node.sources:
                    cotangents[source] = (
                        cotangents[source] + contribution if source in cotangents else contribution
                    )
            return cotangents

        def compute_gram_product(cotangent: Tensor) -> Tensor:
            cotangents = backpropagate(cotangent)
            tangents = {self.input_node: cotangents[self.input_node]}
            for node in (tape_node for tape_node in self.nodes if tape_node in cotangents):
                first_tangent, *other_tangents = (tangents[source] for source in node.sources)
                tangents[node] = node.jvp(sum(other_tangents, first_tangent))
            return tangents[output_node]

        return Jacobian(
            output_node.y,
            lambda cotangent: backpropagate(cotangent)[self.input_node],
            compute_gram_product,
        )


class LinearizedModule(nn.Module):
    """Computes `run_with_jacobian` without autograd."""

    def __init__(self, logits_module: LogitsModule, function: JacobianFunction) -> None:
        super().__init__()
        self.logits_module, self.function = logits_module, function

    def forward(self, images: Tensor, *extra_inputs: Tensor) -> tuple[Tensor, ...]:
        if images.dtype.itemsize < 4:
            raise NotImplementedError("half precision needs the scaling of the autograd pass")
        with torch.enable_grad(), TapeMode(images) as tape:
            (z,) = self.logits_module(images)
        jacobian = tape.build_jacobian(z)
        return jacobian.z, self.function(jacobian, *extra_inputs)
