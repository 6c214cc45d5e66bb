"""The only access to `torch.jit`, whose parts PyTorch is removing. Each may be missing."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pkgutil import resolve_name
from typing import Any

from torch import nn


def _find_attribute(name: str) -> Any:
    try:
        return resolve_name(name)
    except (ImportError, AttributeError):
        return None


_SCRIPT_MODULE_TYPE = _find_attribute("torch.jit:ScriptModule") or ()
_OPTIMIZED_EXECUTION = _find_attribute("torch.jit:optimized_execution") or nullcontext
SCRIPT_ERROR: type[Exception] = _find_attribute("torch.jit:Error") or RuntimeError
"""The type of an exception that a scripted module raises itself."""


def is_scripted(module: nn.Module) -> bool:
    return isinstance(module, _SCRIPT_MODULE_TYPE)


def disable_script_optimization() -> AbstractContextManager[Any]:
    """Return a context without TorchScript's fused kernels, which have no second derivative."""
    return _OPTIMIZED_EXECUTION(False)


def find_script_loader() -> Callable[..., nn.Module] | None:
    """Return `torch.jit.load`, which later releases hide; `None` if it has been removed."""
    return _find_attribute("torch.jit:load") or _find_attribute("torch.jit._serialization:load")
