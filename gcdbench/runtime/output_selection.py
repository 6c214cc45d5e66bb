"""Selects the class scores among a model's outputs, or raises if the choice is ambiguous."""

from collections.abc import Mapping, Sequence
from dataclasses import is_dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gcdbench.errors import InputError

LinearCalls = Sequence[tuple[Tensor, Tensor]]
"""The input and the output of each linear layer in a forward pass."""

ALL_SCORES_HINT = (
    "Make the model return a score for every class, [N,K], with 0 for those not listed"
)


def flatten_outputs(output: Any) -> dict[str, Any]:
    """Return the leaves of nested containers by path: keys and indices joined with dots."""
    children = _get_children(output)
    if children is None:
        return {"": output}
    return {
        f"{key}.{path}" if path else str(key): leaf
        for key, child in children.items()
        for path, leaf in flatten_outputs(child).items()
    }


def _get_children(output: Any) -> Mapping[Any, Any] | None:
    if isinstance(output, Tensor):
        return None
    if isinstance(output, Mapping):
        return output
    if isinstance(output, tuple):
        return dict(zip(getattr(output, "_fields", range(len(output))), output, strict=True))
    if isinstance(output, list):  # either several outputs, or one row per image
        has_several_outputs = any(getattr(item, "ndim", 0) > 1 for item in output)
        return dict(enumerate(output)) if has_several_outputs else None
    if is_dataclass(output) or isinstance(output, SimpleNamespace):
        return vars(output)
    return {"logits": output.logits} if hasattr(output, "logits") else None


def convert_to_tensor(value: Any) -> Tensor | None:
    """Return `value` as a tensor, or `None` if it is not numeric."""
    if isinstance(value, Tensor):
        return value.dequantize() if value.is_quantized else value
    try:
        if isinstance(value, list) and value and isinstance(value[0], Tensor):
            return torch.stack(value)
        return torch.tensor(np.ascontiguousarray(value))
    except (TypeError, ValueError, RuntimeError):
        return None


def select_output(
    output: Any, image_count: int, expects_probabilities: bool, linear_calls: LinearCalls
) -> str:
    """Return the path of the output of which every other is an input or a function."""
    outputs = flatten_outputs(output)
    logits_paths = [path for path in outputs if path.rpartition(".")[2] == "logits"]
    if len(outputs) == 1 or (len(logits_paths) == 1 and not expects_probabilities):
        return (logits_paths or list(outputs))[0]
    converted_outputs = {path: convert_to_tensor(value) for path, value in outputs.items()}
    tensors = {path: tensor for path, tensor in converted_outputs.items() if tensor is not None}
    matrices = {
        path: _convert_to_matrix(tensor, image_count)
        for path, tensor in tensors.items()
        if _has_row_per_image(tensor, image_count)
    }
    _reject_top_k_outputs(matrices)
    flat_calls = [
        (_convert_to_matrix(x, 1), _convert_to_matrix(y, 1))
        for x, y in (linear_calls if len(matrices) > 1 else ())
    ]
    for path, matrix in matrices.items():
        if expects_probabilities and not 0 <= matrix.min() <= matrix.max() <= 1:
            continue
        logits = matrix.log() if expects_probabilities else matrix
        other_matrices = (
            other_matrix for other_path, other_matrix in matrices.items() if other_path != path
        )
        if all(
            _is_related_to_logits(other_matrix, logits, flat_calls)
            for other_matrix in other_matrices
        ):
            return path
    shapes_text = ", ".join(f"{path}: {list(tensor.shape)}" for path, tensor in tensors.items())
    kind = "probabilities" if expects_probabilities else "logits"
    example_declaration = f"{kind}:{[*outputs, *matrices][-1]}"
    raise InputError(
        f"The model returns several outputs ({shapes_text}), and it is ambiguous which holds the "
        f"class scores. Name it, as in outputs='{example_declaration}' "
        f"(model.outputs={example_declaration})."
    )


def _has_row_per_image(tensor: Tensor, image_count: int) -> bool:
    """Return whether there is one row per image, ignoring dimensions of size 1."""
    if tensor.ndim == 0 or not tensor.numel():
        return False
    if image_count == 1:
        return tensor.squeeze().ndim <= 1
    return len(tensor) == image_count and tensor.squeeze().ndim <= 2


def _convert_to_matrix(tensor: Tensor, row_count: int) -> Tensor:
    matrix = tensor.cpu().reshape(row_count, -1)
    return matrix.double() if matrix.is_floating_point() else matrix.long()


def _reject_top_k_outputs(matrices: dict[str, Tensor]) -> None:
    index_shapes = {matrix.shape for matrix in matrices.values() if not matrix.is_floating_point()}
    score_shapes = [matrix.shape for matrix in matrices.values() if matrix.is_floating_point()]
    if score_shapes and index_shapes.issuperset(score_shapes):
        raise InputError(
            f"The model returns its top classes and their scores. {ALL_SCORES_HINT}, as "
            "torch.zeros(N, K).scatter(1, classes, scores) does; then outputs='probabilities'."
        )


def _is_related_to_logits(output: Tensor, logits: Tensor, linear_calls: LinearCalls) -> bool:
    """Return whether `output` is a function of `logits`, or the input of their layer."""
    if not logits.is_floating_point():
        return False
    p = logits.softmax(1)
    top_1_outputs = p.amax(1, keepdim=True), logits.argmax(1, keepdim=True)
    if any(
        _are_values_close(output, value)
        for value in (logits, p, p.log(), logits.sigmoid(), *top_1_outputs)
    ):
        return True
    return any(
        _are_values_close(x, output) and _are_values_close(y, logits) for x, y in linear_calls
    )


def _are_values_close(actual: Tensor, expected: Tensor) -> bool:
    actual, expected = actual.flatten().double(), expected.flatten().double()
    return actual.shape == expected.shape and torch.allclose(actual, expected, rtol=1e-2, atol=1e-6)
