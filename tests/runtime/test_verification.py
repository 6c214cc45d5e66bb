"""The one verification of compiled functions against the eager reference."""

import pytest
import torch
from toy_models import create_generator

from gcdbench.runtime.verification import Tolerance, verify_against_eager

INPUTS = (1 + torch.rand(3, 5, generator=create_generator()),)
TOLERANCE = Tolerance(logits=1e-4, derivatives=2e-2)


def run_eagerly(x):
    return 2 * x, 3 * x


def test_verify_against_eager_within_tolerance_returns_compiled_function():
    def run_compiled(x):
        return 2.00001 * x, 3.03 * x

    assert (
        verify_against_eager(lambda _: run_compiled, run_eagerly, INPUTS, TOLERANCE) is run_compiled
    )


@pytest.mark.parametrize(
    ("compile_function", "message"),
    [
        (lambda _: lambda x: (2.02 * x, 3 * x), r"output 0 .* 1\.0e-02 .* is 1\.0e-04"),
        (lambda _: lambda x: (2 * x, 3.3 * x), r"output 1 .* 1\.0e-01 .* is 2\.0e-02"),
        (lambda _: lambda x: (2 * x, x * torch.nan), "output 1"),
        (lambda _: lambda x: run_eagerly(x[:1]), r"shape \[1, 5\]; expected \[2, 5\]"),
        (lambda example: lambda x: run_eagerly(example.expand_as(x)), "output 0"),
    ],
    ids=["logits", "derivatives", "NaN", "fixed batch size", "input as a constant"],
)
def test_verify_against_eager_mismatch_raises_with_values(compile_function, message):
    with pytest.raises(ArithmeticError, match=message):
        verify_against_eager(compile_function, run_eagerly, INPUTS, TOLERANCE)


def test_verify_against_eager_dependence_between_rows_raises():
    def center_rows(x):
        return (x + x.mean(0),)

    with pytest.raises(ArithmeticError, match="output 0"):
        verify_against_eager(lambda _: center_rows, center_rows, INPUTS, TOLERANCE)
