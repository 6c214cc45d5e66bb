"""The declaration that lets a defense's function be compiled, and its verification."""

from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from functools import wraps
from types import MethodType
from typing import Any, NamedTuple, NoReturn, cast

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gcdbench.context_variables import set_context_variable
from gcdbench.errors import InputError
from gcdbench.runtime.batching import SHAPE_ERRORS, BatchFunction
from gcdbench.runtime.cuda_graphs import enable_replay, run_graphed
from gcdbench.runtime.jacobian import Jacobian

HOST_READ_OPS = {"item", "tolist", "numpy", "__array__", "nonzero", "equal", "allclose"}
HOST_READ_OPS |= {"__bool__", "__int__", "__index__", "__float__"}
REPEAT_TOLERANCE = 1e-6
BATCH_TOLERANCE = 0.1  # kernels round differently for each batch size


class CompilableCall(NamedTuple):
    """A computation that a backend may compile, with the inputs of one call.

    Attributes:
        functions: The declared functions that `run` calls.
    """

    functions: tuple[Callable[..., Tensor], ...]
    run: BatchFunction
    inputs: list[Tensor]


_recorded_calls: ContextVar[list[CompilableCall] | None] = ContextVar("calls", default=None)
_is_verifying = ContextVar("is_verifying", default=False)


def allow_compilation[Function: Callable[..., Tensor]](function: Function) -> Function:
    """Declare that a function may be recorded once and replayed without its Python code.

    Given to `Classifier.replace_layer`, `pool_layers` or `differentiate`, it is compiled into the
    model's pass. Called directly, it is replayed as one CUDA graph. `check_defense` and every run
    verify the declaration. A function that cannot be compiled runs eagerly.

    Args:
        function: A method of a defense or a module-level function. It maps tensors [N,...] to one
            tensor [N,...], each row independently. It depends only on them and on the defense's
            settings, does not modify them, and does not read their values in Python.

    Returns:
        An equivalent function.
    """

    @wraps(function)
    def call_function(*args: Any, **kwargs: Any) -> Tensor:
        if _is_verifying.get():
            return _call_with_checks(function, args, kwargs)
        is_method = bool(args) and not isinstance(args[0], Tensor | Jacobian)
        tensors = args[is_method:]
        if kwargs or not tensors or not all(map(_is_graph_input, tensors)):
            return function(*args, **kwargs)
        declared = MethodType(call_function, args[0]) if is_method else call_function
        record_call((declared,), lambda *inputs: (declared(*inputs),), tensors)
        key = declared, *((tensor.shape[1:], tensor.dtype) for tensor in tensors)
        bound_function = MethodType(function, args[0]) if is_method else function
        return run_graphed(key, inline_function(bound_function), *tensors)

    vars(call_function)["allows_compilation"] = True
    return cast(Function, call_function)


def is_compilable(function: object) -> bool:
    return getattr(function, "allows_compilation", False)


def inline_function(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Wrap a part of a larger compiled computation, so that it starts no CUDA graph of its own."""

    def call_inline(*args: Any) -> Tensor:
        with set_context_variable(_recorded_calls, None), enable_replay(False):
            return function(*args)

    return call_inline


def record_call(
    functions: tuple[Callable[..., Tensor], ...], run: BatchFunction, inputs: Sequence[Tensor]
) -> None:
    """Report a computation to `verify_compilable_calls`, if that is running."""
    if functions and (calls := _recorded_calls.get()) is not None:
        calls.append(CompilableCall(functions, run, [tensor.detach().clone() for tensor in inputs]))


def verify_compilable_calls(serve_batch: Callable[[int], object]) -> None:
    """Verify each `allow_compilation` declaration that a defense relies on.

    Args:
        serve_batch: Runs the defense on batch 0 or 1, which differ in their images and noise.

    Raises:
        InputError: If replaying a recording of a declared function could give a wrong result.
    """
    if not (first_calls := _collect_calls(serve_batch, 0)):
        return
    first_calls = list({call.functions: call for call in first_calls}.values())
    first_outputs = [_run_call(call) for call in first_calls]
    known_functions: dict[Hashable, set[Hashable]] = {}
    for function in (function for call in first_calls for function in call.functions):
        known_functions.setdefault(function.__qualname__, set()).add(function)
    for call in _collect_calls(serve_batch, 1):
        for function in call.functions:
            if function not in known_functions.get(function.__qualname__, {function}):
                _reject([function], "it is created anew for each batch. Define it once")
    for call, expected in zip(first_calls, first_outputs, strict=True):
        if not _are_close(_run_call(call), expected, REPEAT_TOLERANCE):
            _reject(
                call.functions,
                "its result changed for the same arguments. Pass noise and whatever else varies "
                "as tensor arguments",
            )
        try:
            row_outputs = _run_call(call, slice(-1, None))
        except InputError:
            raise
        except (*SHAPE_ERRORS, IndexError):
            row_outputs = ()
        if not _are_close(row_outputs, [output[-1:] for output in expected], BATCH_TOLERANCE):
            _reject(call.functions, "its result for a row depends on the batch. Keep rows apart")


def _is_graph_input(value: object) -> bool:
    is_batch = isinstance(value, Tensor) and value.ndim > 0
    return is_batch and not (cast(Tensor, value).requires_grad and torch.is_grad_enabled())


def _collect_calls(serve_batch: Callable[[int], object], batch_index: int) -> list[CompilableCall]:
    calls: list[CompilableCall] = []
    with set_context_variable(_recorded_calls, calls):
        serve_batch(batch_index)
    return calls


def _run_call(call: CompilableCall, rows: slice = slice(None)) -> tuple[Tensor, ...]:
    if len({len(tensor) for tensor in call.inputs}) > 1:
        _reject(call.functions, "its arguments differ in length. Give each one row per image")
    with set_context_variable(_is_verifying, True), torch.inference_mode(False), torch.no_grad():
        return call.run(*(tensor[rows].clone() for tensor in call.inputs))


def _call_with_checks(function: Callable[..., Tensor], args: Any, kwargs: Any) -> Tensor:
    versions = [(tensor, tensor._version) for tensor in args if isinstance(tensor, Tensor)]
    with HostReadDetector(function):
        result = function(*args, **kwargs)
    if not isinstance(result, Tensor):
        _reject([function], f"it returned a {type(result).__name__}. Return one tensor")
    if any(tensor._version != version for tensor, version in versions):
        _reject([function], "it modifies an argument in place. Return a new tensor")
    return result


class HostReadDetector(TorchFunctionMode):
    """Rejects a function that reads a tensor's values in Python, which a replay would skip."""

    def __init__(self, function: Callable[..., Tensor]) -> None:
        super().__init__()
        self.function = function

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if (name := getattr(func, "__name__", "")) in HOST_READ_OPS:
            _reject([self.function], f"it reads a tensor's values ({name}). Use torch.where")
        return func(*args, **kwargs or {})


def _are_close(actual: Sequence[Tensor], expected: Sequence[Tensor], tolerance: float) -> bool:
    """Compare the mean errors: rounding may flip a few elements of a discontinuous function."""
    pairs = [
        (x.double().nan_to_num(0, 0, 0), y.double().nan_to_num(0, 0, 0))
        for x, y in zip(actual, expected, strict=False)
    ]
    return len(actual) == len(expected) and all(
        x.shape == y.shape and (x - y).abs().sum() <= tolerance * y.abs().sum() for x, y in pairs
    )


def _reject(functions: Sequence[Callable[..., Tensor]], cause_and_fix: str) -> NoReturn:
    names = " or ".join(dict.fromkeys(function.__qualname__ for function in functions))
    raise InputError(
        f"{names} is declared with @allow_compilation, but {cause_and_fix}, or remove the "
        "declaration."
    )
