"""Splits a batch into micro-batches that the model accepts and that fit in memory."""

import logging
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from math import inf
from time import perf_counter

import torch
from torch import Tensor, nn

from gcdbench.errors import InputError
from gcdbench.runtime.modules import Network

log = logging.getLogger(__name__)

BatchFunction = Callable[..., tuple[Tensor, ...]]
"""Maps tensors to a tuple of tensors. The first dimension of each is the batch."""

SHAPE_ERRORS = RuntimeError, AssertionError, ValueError
COMMON_BATCH_SIZES = 2, 4, 8, 16, 32, 64
CPU_MICRO_BATCH_PIXELS = 2**16  # larger eager batches exceed the CPU cache
GPU_MICRO_BATCH_PIXELS = 2**19  # bounds the memory that a CUDA graph retains
MIN_MODULE_MICRO_BATCH_SIZE = 4
MIN_FUNCTION_MICRO_BATCH_SIZE = 64  # lets an endpoint send concurrent requests
MAX_SLOT_ELEMENTS = 2**21  # of all images that are attacked concurrently
GPU_BATCH_FACTOR = 16


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether `error` is an allocation failure.

    Only CUDA's allocator has its own exception type; MPS and the CPU raise `RuntimeError`.
    """
    has_message = any(text in str(error) for text in ("out of memory", "can't allocate memory"))
    return has_message or isinstance(error, torch.OutOfMemoryError | MemoryError)


def pad_batch(tensors: Sequence[Tensor], size: int) -> list[Tensor]:
    """Copy each tensor, repeating its rows cyclically up to `size` rows."""
    return [tensor[torch.arange(size) % len(tensor)] for tensor in tensors]


class Batcher:
    """Runs a function on micro-batches, and counts the evaluated images.

    Attributes:
        micro_batch_size: The maximum number of images per call.
        fixed_size: The only batch size that the model accepts, if it has declared one or rejected
            another. Smaller micro-batches are padded to it.
        min_seconds_per_image: That of the fastest call, without waiting for the device.
    """

    def __init__(
        self,
        network: Network,
        device: torch.device,
        dtype: torch.dtype,
        batch_size: int | None,
        example_count: int,
    ) -> None:
        self.device, self.dtype = device, dtype
        self.micro_batch_size = batch_size or example_count
        self.fixed_size: int | None = getattr(network, "fixed_batch", None)
        self.evaluation_count = 0
        self.min_seconds_per_image = inf
        common_sizes = COMMON_BATCH_SIZES if isinstance(network, nn.Module) else ()
        self._candidate_sizes = (batch_size,) if batch_size else common_sizes
        self._accepted_sizes: set[int] = set()
        self._memory_limits: dict[Hashable, int] = {}

    def run(self, key: Hashable, function: BatchFunction, *inputs: Tensor) -> tuple[Tensor, ...]:
        """Run `function` on `inputs`. An out-of-memory error halves the size used for `key`."""
        outputs, start = [], 0
        while start < len(inputs[0]):
            max_size = self.micro_batch_size
            size = min(
                max_size, self.fixed_size or max_size, self._memory_limits.get(key, max_size)
            )
            batch = [tensor[start : start + size] for tensor in inputs]
            try:
                outputs.append(self._run_padded(function, batch, self.fixed_size))
            except InputError:
                raise
            except (*SHAPE_ERRORS, MemoryError) as error:
                if is_out_of_memory(error):
                    self._halve_batch_size(key, len(batch[0]), error)
                    continue
                outputs.append(self._retry_other_sizes(function, batch, error))
            start += len(outputs[-1][0])
        return tuple(map(torch.cat, zip(*outputs, strict=True))) if outputs[1:] else outputs[0]

    def _run_padded(
        self, function: BatchFunction, batch: list[Tensor], size: int | None
    ) -> tuple[Tensor, ...]:
        row_count = len(batch[0])
        if size and size > row_count:
            batch = pad_batch(batch, size)
        start_time = perf_counter()
        # Inputs and outputs are copied: a model may modify its input and reuse its output buffer.
        outputs = function(*(x.detach().to(self.device, self.dtype, copy=True) for x in batch))
        padded_count = len(batch[0])
        seconds_per_image = (perf_counter() - start_time) / padded_count
        self.min_seconds_per_image = min(self.min_seconds_per_image, seconds_per_image)
        if len(outputs[0]) != padded_count:
            raise InputError(
                f"The model gave {len(outputs[0])} rows of scores for {padded_count} images."
            )
        self.evaluation_count += padded_count
        self._accepted_sizes.add(padded_count)
        return tuple(output[:row_count].clone() for output in outputs)

    def _halve_batch_size(self, key: Hashable, failed_size: int, error: Exception) -> None:
        if failed_size == 1 or self.fixed_size:
            raise InputError(
                f"The model runs out of memory on {self.device} at its minimum batch size, "
                f"{self.fixed_size or 1}. Free memory, or choose another device, smaller images "
                "or a defense without gradients."
            ) from error
        self._memory_limits[key] = failed_size // 2
        log.info("Out of memory at batch size %d; retrying with %d.", failed_size, failed_size // 2)

    def _retry_other_sizes(
        self, function: BatchFunction, batch: list[Tensor], error: Exception
    ) -> tuple[Tensor, ...]:
        """Return the outputs for the first rows of `batch`, if its size caused `error`."""
        row_count = len(batch[0])
        if len(self._accepted_sizes) > 1 or row_count in self._accepted_sizes or self.fixed_size:
            raise error
        for size in dict.fromkeys([1, *(self._accepted_sizes or self._candidate_sizes)]):
            with suppress(*SHAPE_ERRORS):
                if size != row_count:
                    outputs = self._run_padded(function, [x[:size] for x in batch], size)
                    self.fixed_size = size
                    log.info("The model rejected batch size %d; using %d.", row_count, size)
                    return outputs
        raise error


def plan_batch_sizes(
    network: Network,
    batcher: Batcher,
    image_shape: torch.Size,
    class_count: int,
    batch_size: int | None,
) -> tuple[int, int]:
    """Return the number of images to attack concurrently, and the micro-batch size."""
    is_cpu = batcher.device.type == "cpu"
    device_factor = 1 if is_cpu else GPU_BATCH_FACTOR
    elements_per_slot = max(image_shape.numel(), class_count)
    slot_count = batch_size or max(1, device_factor * MAX_SLOT_ELEMENTS // elements_per_slot)
    is_module = isinstance(network, nn.Module)
    min_size = (
        device_factor * MIN_MODULE_MICRO_BATCH_SIZE if is_module else MIN_FUNCTION_MICRO_BATCH_SIZE
    )
    max_pixels = CPU_MICRO_BATCH_PIXELS if is_cpu else GPU_MICRO_BATCH_PIXELS
    size = max(min_size, max_pixels // image_shape[1:].numel())
    return slot_count, batcher.fixed_size or min(slot_count, size)
