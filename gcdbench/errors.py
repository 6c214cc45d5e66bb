"""The exception for invalid input, and helpers for error messages."""

from collections.abc import Iterable
from difflib import get_close_matches

MAX_SUMMARY_LENGTH = 400


class InputError(ValueError):
    """Invalid input. The message names the cause and the fix, and is printed without traceback."""


def suggest_name(name: str, known_names: Iterable[str]) -> str:
    """Return a sentence that suggests the closest of `known_names` to a misspelled `name`."""
    matches = get_close_matches(name, list(known_names), n=1, cutoff=0)
    return f"Did you mean {matches[0]!r}?" if matches else ""


def summarize_error(error: Exception) -> str:
    """Return the message of `error` on one line, without the traceback that TorchScript adds."""
    message = str(error).rpartition("RuntimeError: ")[2]
    return " ".join(message.split())[:MAX_SUMMARY_LENGTH].rstrip(".")


def require_supported(condition: object) -> None:
    """Raise `ValueError` unless an operator's arguments meet a `condition` of the fast path."""
    if not condition:
        raise ValueError("unsupported arguments")
