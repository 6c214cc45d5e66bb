"""Sets a context variable for the duration of a block."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar


@contextmanager
def set_context_variable[Value](variable: ContextVar[Value], value: Value) -> Iterator[None]:
    """Equals `with variable.set(value)`, which the Python 3.12 of GPU images lacks."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
