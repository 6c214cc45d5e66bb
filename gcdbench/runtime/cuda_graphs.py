"""Captures a function's kernels as a CUDA graph, which replays them with one launch."""

import gc
import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from functools import lru_cache, partial
from math import ceil
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from gcdbench.context_variables import set_context_variable
from gcdbench.runtime.batching import BatchFunction, pad_batch
from gcdbench.runtime.eager import MODEL_LOCK
from gcdbench.runtime.verification import Tolerance, verify_against_eager

BUCKETS_PER_OCTAVE = 4
SCORE_BUCKET_MULTIPLE = 64  # this many rows of scores take a GPU no longer than one

_replay_enabled = ContextVar("replay_enabled", default=False)

Computation = Callable[[], tuple[Tensor, ...]]


class CapturedGraph(NamedTuple):
    """A CUDA graph.

    Attributes:
        replay: Launches the graph and returns its static outputs, which it overwrites.
        pool: The handle of its memory pool. Graphs that share one must not run concurrently.
    """

    replay: Computation
    pool: Any


def can_capture(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_available()


def is_replay_enabled() -> bool:
    return _replay_enabled.get()


def enable_replay(enabled: bool) -> AbstractContextManager[None]:
    """Allow capture and replay in this thread.

    They are off by default: capture changes the process-wide synchronization debug mode, which
    would break the other threads of a server.
    """
    return set_context_variable(_replay_enabled, enabled)


def get_tolerance(dtype: torch.dtype) -> Tolerance:
    """Allow for TF32 or half precision, and for kernels that differ between batch sizes."""
    return Tolerance(logits=max(1e-2, 10 * torch.finfo(dtype).eps), derivatives=1e-1)


def capture_graph(function: Computation, device: torch.device, pool: Any = None) -> CapturedGraph:
    """Warm up `function`, which reads static tensors on `device`, and capture it.

    Args:
        function: The computation. It also runs once or twice before the capture.
        device: A CUDA device.
        pool: The pool of an earlier graph of the same function, to share memory with it.

    Raises:
        RuntimeError: If `function` synchronizes with the host.
    """
    with torch.cuda.device(device):
        function()  # libraries initialize themselves in the first call
        if pool is None:
            _verify_no_synchronization(function)
        graph, stream = torch.cuda.CUDAGraph(), _get_capture_stream(device)
        # `torch.cuda.graph` would also synchronize, and empty the allocator's cache.
        with _disable_gc(), _isolate_cublas_workspace(), torch.cuda.stream(stream):
            graph.capture_begin(pool, "thread_local")
            try:
                outputs = function()
            finally:
                graph.capture_end()

    def replay() -> tuple[Tensor, ...]:
        graph.replay()
        return outputs

    return CapturedGraph(replay, graph.pool())


class GraphCache:
    """Replays a function that treats each row independently, at any batch size.

    Batches are padded to a few bucket sizes, all multiples of `bucket_multiple`, because each size
    costs a capture and a cuDNN kernel search. The next call overwrites the outputs.
    """

    def __init__(self, function: BatchFunction, bucket_multiple: int) -> None:
        self.function, self.bucket_multiple = function, bucket_multiple
        self._buckets: dict[int, tuple[list[Tensor], CapturedGraph]] = {}
        self._pool: Any = None

    @classmethod
    def capture(cls, function: BatchFunction, bucket_multiple: int, *examples: Tensor) -> Self:
        """Create a cache, and capture on `examples` the bucket that verification replays."""
        cache = cls(function, bucket_multiple)
        cache(*pad_batch(examples, 2))
        return cache

    def __call__(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        row_count = len(inputs[0])
        bucket_step = max(
            self.bucket_multiple, 2 ** (row_count.bit_length() - 1) // BUCKETS_PER_OCTAVE
        )
        if (bucket_size := ceil(row_count / bucket_step) * bucket_step) not in self._buckets:
            self._capture_bucket(bucket_size, inputs)
        buffers, graph = self._buckets[bucket_size]
        for buffer, tensor in zip(buffers, inputs, strict=True):
            buffer[:row_count].copy_(tensor)
        return tuple(output[:row_count] for output in graph.replay())

    @torch.inference_mode(False)
    @torch.no_grad()
    def _capture_bucket(self, bucket_size: int, inputs: tuple[Tensor, ...]) -> None:
        buffers, function = pad_batch(inputs, bucket_size), self.function
        # The function gets clones: it may modify its input, and the padding rows must stay valid.
        graph = capture_graph(
            lambda: function(*(buffer.clone() for buffer in buffers)), buffers[0].device, self._pool
        )
        self._buckets[bucket_size], self._pool = (buffers, graph), graph.pool


def run_graphed(key: Hashable, function: Callable[..., Tensor], *scores: Tensor) -> Tensor:
    """Compute `function(*scores)`, as one CUDA graph launch where replay is enabled.

    Args:
        key: Identifies `function`. Equal keys must mean equivalent functions.
        function: A deterministic function that treats each row independently.
        *scores: Its inputs [N,K].
    """
    if not (is_replay_enabled() and can_capture(scores[0].device)):
        return function(*scores)

    def run_eagerly(*inputs: Tensor) -> tuple[Tensor]:
        return (function(*inputs),)

    with MODEL_LOCK:
        cache_entry = _get_cache_entry(key, scores[0].device, scores[0].shape[1:])
        if not cache_entry:
            cache_entry.append(run_eagerly)
            capture_function = partial(GraphCache.capture, run_eagerly, SCORE_BUCKET_MULTIPLE)
            tolerance = get_tolerance(scores[0].dtype)
            with suppress(RuntimeError, ArithmeticError):
                cache_entry[0] = verify_against_eager(
                    capture_function, run_eagerly, scores, tolerance
                )
        return cache_entry[0](*scores)[0].clone()


@lru_cache(maxsize=8)
def _get_cache_entry(*_key: Hashable) -> list[BatchFunction]:
    """Return a list that is empty at first, in which `run_graphed` stores its function."""
    return []


@lru_cache
def _get_capture_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@contextmanager
def _disable_gc() -> Iterator[None]:
    """Freeing an older graph during a capture would abort the capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def _isolate_cublas_workspace() -> Iterator[None]:
    """Keep cuBLAS from reusing a workspace that belongs to another graph and is freed with it."""
    torch._C._cuda_clearCublasWorkspaces()
    try:
        yield
    finally:
        torch._C._cuda_clearCublasWorkspaces()


def _verify_no_synchronization(function: Computation) -> None:
    """A host read would abort the capture, which can leave the device's generator unusable."""
    previous_mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):
        torch.cuda.set_sync_debug_mode("error")
        try:
            function()
        finally:
            torch.cuda.set_sync_debug_mode(previous_mode)
