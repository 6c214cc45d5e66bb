"""Runs an ONNX graph on batches of any size, with data parallelism over the CPU cores."""

import ctypes
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from math import ceil, prod
from typing import Any

import numpy as np
import torch

from gcdbench.runtime.backends.onnx_runtime.graph import OnnxGraph
from gcdbench.runtime.backends.onnx_runtime.winograd import rewrite_convolutions

PIXELS_PER_CALL = 2**14  # keeps the activations of one call in the CPU cache
LARGE_MODEL_BYTES = 2**23


class ParallelSession:
    def __init__(self, graph: OnnxGraph) -> None:
        self.graph = graph
        self._single_thread_session = rewrite_convolutions(graph).create_session(1)
        self._shard_size = max(1, PIXELS_PER_CALL // prod(graph.shapes[graph.inputs[0]][1:]))
        self._is_large_model = (
            sum(weight.nbytes for weight in graph.weights.values()) > LARGE_MODEL_BYTES
        )
        self._worker_pool = _WorkerPool()

    def get_worker_pool(self) -> "_WorkerPool":
        """Return the pool, which is replaced after a fork or a change of the thread count."""
        pool = self._worker_pool
        if (pool.pid, pool.thread_count) != (os.getpid(), torch.get_num_threads()):
            self._worker_pool = _WorkerPool()
        return self._worker_pool

    def run(self, *inputs: np.ndarray, split: bool = True) -> list[np.ndarray]:
        """Return the graph's outputs. Unless `split`, one thread runs the whole batch at once."""
        row_count, pool = len(inputs[0]), self.get_worker_pool()
        session, shard_count = self._single_thread_session, 1
        if split and self._is_large_model and 2 * row_count <= pool.thread_count:
            # With too few images for all threads, a large model gains from intra-op parallelism.
            # That session skips Winograd, whose matrix products are too small to parallelize.
            session = pool.session = pool.session or self.graph.create_session(pool.thread_count)
        elif split:  # into shards of equal size, and equally many per thread
            shards_per_thread = ceil(row_count / (self._shard_size * pool.thread_count))
            shard_count = min(row_count, shards_per_thread * pool.thread_count)

        def run_shard(index: int) -> list[np.ndarray]:
            row_slice = slice(
                index * row_count // shard_count, (index + 1) * row_count // shard_count
            )
            named_inputs = zip(self.graph.inputs, inputs, strict=True)
            return session.run(None, {name: array[row_slice] for name, array in named_inputs})

        shard_outputs = pool.map(run_shard, range(shard_count))
        return list(map(np.concatenate, zip(*shard_outputs, strict=True)))


class _WorkerPool:
    """Owns everything that has threads, since threads do not survive a fork."""

    def __init__(self) -> None:
        self.pid, self.thread_count = os.getpid(), torch.get_num_threads()
        self.executor = ThreadPoolExecutor(self.thread_count)
        self.session: Any = None

    def map(self, function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
        """The calling thread works too. If it slept, two workers would often wake on one core."""
        results, queue = [None] * len(items), enumerate(items)

        def drain_queue() -> None:
            for index, item in queue:
                results[index] = function(item)

        worker_count = min(self.thread_count, len(items)) - 1
        futures = [self.executor.submit(drain_queue) for _ in range(worker_count)]
        drain_queue()
        for future in futures:
            if not future.cancel():
                future.result()
        return results

    def __del__(self, getpid: Any = os.getpid, ctypes: Any = ctypes) -> None:
        """Leak the session in a forked child, where joining its threads would never return.

        The default arguments outlive the module's globals at interpreter exit.
        """
        if self.session and getpid() != self.pid:
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self.session))
