"""Verifies a compiled function against its eager reference."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gcdbench.runtime.batching import BatchFunction
from gcdbench.runtime.outputs import are_scores_close


class Tolerance(NamedTuple):
    """The maximum errors, relative to the largest magnitude in the expected output.

    Attributes:
        logits: For the first output.
        derivatives: For the other outputs. It is larger, since rounding can flip a ReLU's sign.
    """

    logits: float
    derivatives: float


def verify_against_eager[Compiled: BatchFunction](
    compile_function: Callable[..., Compiled],
    eager: BatchFunction,
    inputs: Sequence[Tensor],
    tolerance: Tolerance,
) -> Compiled:
    """Compile on the first row of `inputs`, and compare with `eager` on a batch of two others.

    The other values reveal inputs that were compiled in as constants. `eager` evaluates each row
    separately, which reveals a dependence between rows.

    Returns:
        The result of `compile_function`.

    Raises:
        ArithmeticError: If an output differs by more than `tolerance`.
    """
    compiled_function = compile_function(*(tensor[:1].clone() for tensor in inputs))
    test_inputs = [torch.cat([tensor[-1:], tensor[:1].flip(-1)]) for tensor in inputs]
    # Outputs are cloned, as a model may reuse its output buffer.
    row_outputs = [
        [output.clone() for output in eager(*(tensor[[row]] for tensor in test_inputs))]
        for row in (0, 1)
    ]
    expected = [torch.cat(pair) for pair in zip(*row_outputs, strict=True)]
    verify_outputs(compiled_function(*test_inputs), expected, tolerance)
    return compiled_function


def verify_outputs(
    actual: Sequence[Tensor], expected: Sequence[Tensor], tolerance: Tolerance
) -> None:
    """Raise `ArithmeticError` unless `actual` is within `tolerance` of `expected`."""
    for index, (output, reference) in enumerate(zip(actual, expected, strict=True)):
        output, reference = output.cpu().double(), reference.cpu().double()
        if output.shape != reference.shape:
            raise ArithmeticError(
                f"compiled output {index} has shape {list(output.shape)}; expected "
                f"{list(reference.shape)}"
            )
        max_error, scale = (output - reference).abs().max(), reference.abs().max()
        relative_tolerance = tolerance.derivatives if index else tolerance.logits
        is_close = (
            max_error <= relative_tolerance * scale
            if index
            else are_scores_close(output, reference, relative_tolerance)
        )
        if not is_close:
            raise ArithmeticError(
                f"compiled output {index} differs from the eager output by {max_error / scale:.1e} "
                f"of its maximum; the tolerance is {relative_tolerance:.1e}"
            )
