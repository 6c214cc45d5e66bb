"""The process-wide state under which a model runs in eager PyTorch."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from threading import RLock
from typing import Any

import torch
from torch import nn

from gcdbench.runtime.devices import use_deterministic_kernels
from gcdbench.runtime.modules import Network
from gcdbench.runtime.torchscript import disable_script_optimization

# Protects a model's hooks and the kernel settings, which all threads share.
MODEL_LOCK = RLock()


@contextmanager
def eager_mode(network: Network, device: torch.device, exact: bool = True) -> Iterator[None]:
    """Disable gradients, and the compilation of `network`, which has no second derivative."""
    with torch.no_grad(), ExitStack() as exit_stack:
        if isinstance(network, nn.Module):  # a function may call a server in this process
            exit_stack.enter_context(MODEL_LOCK)
            exit_stack.enter_context(disable_script_optimization())
            if _is_compiler_loaded():
                exit_stack.enter_context(torch.compiler.set_stance("force_eager"))
        if device.type == "cuda":
            exit_stack.enter_context(use_deterministic_kernels(exact))
        yield


def disable_compilation(function: Callable[..., Any]) -> Callable[..., Any]:
    """Exclude `function` from any `torch.compile` of its caller."""
    return torch.compiler.disable(function) if _is_compiler_loaded() else function


def _is_compiler_loaded() -> bool:
    """Importing Dynamo takes seconds, and nothing can have been compiled without it."""
    return "torch._dynamo" in sys.modules


@cache
def prepare_for_forks() -> None:
    """Register fork handlers: a child inherits locks and thread pools, but not their threads."""

    def reset_child() -> None:
        MODEL_LOCK.release()
        torch.set_num_threads(1)  # or OpenMP would deadlock waiting for the parent's threads

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(
            before=MODEL_LOCK.acquire,
            after_in_parent=MODEL_LOCK.release,
            after_in_child=reset_child,
        )
