"""Combines reads from a GPU into one transfer, since each read synchronizes with the device."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

from gcdbench.context_variables import set_context_variable
from gcdbench.errors import InputError

_pending_reads: ContextVar[list["DeferredRead"] | None] = ContextVar("pending_reads", default=None)


class DeferredRead:
    """A pending copy of a tensor to the CPU. Getting its value completes all pending reads.

    With an `error_message`, the tensor is a condition, and raises `InputError` if read as false.
    """

    def __init__(self, tensor: Tensor, error_message: str | None = None) -> None:
        self.tensor, self.error_message = tensor, error_message
        if tensor.is_cpu or (pending_reads := _pending_reads.get()) is None:
            self._complete_read(tensor.cpu())
        else:
            pending_reads.append(self)

    def get(self) -> Tensor:
        if not self.tensor.is_cpu:
            _flush_reads()
        return self.tensor

    def _complete_read(self, tensor: Tensor) -> None:
        self.tensor = tensor
        if self.error_message and not tensor:
            raise InputError(self.error_message)


def read_to_cpu(tensor: Tensor) -> Tensor:
    """Copy `tensor` to the CPU now, in one transfer with all pending reads."""
    return DeferredRead(tensor).get()


def require_condition(condition: Tensor, error_message: str) -> None:
    """Raise `InputError` unless `condition`: immediately, or with the next deferred read."""
    DeferredRead(condition, error_message)


@contextmanager
def defer_reads() -> Iterator[None]:
    """Defer reads and checks until one of their values is needed, or until exit."""
    with set_context_variable(_pending_reads, []):
        yield
        _flush_reads()


def _flush_reads() -> None:
    if pending_reads := _pending_reads.get():
        reads, pending_reads[:] = pending_reads[:], []
        tensors = [deferred_read.tensor for deferred_read in reads]
        # The tensors are transferred in their promoted dtype.
        flat_tensor = torch.cat([tensor.flatten() for tensor in tensors]).cpu()
        cpu_tensors = flat_tensor.split([tensor.numel() for tensor in tensors])
        for deferred_read, cpu_tensor, device_tensor in zip(
            reads, cpu_tensors, tensors, strict=True
        ):
            deferred_read._complete_read(
                cpu_tensor.view(device_tensor.shape).to(device_tensor.dtype)
            )
