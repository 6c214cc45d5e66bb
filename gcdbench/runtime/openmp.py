"""Stops PyTorch's idle OpenMP threads from spinning while the CPU is contended.

Between operators, GNU OpenMP's threads spin for milliseconds. Under contention, each operator then
waits for a worker whose time slice has expired, and a run takes many times as long.
OMP_WAIT_POLICY=PASSIVE prevents that, but slows an idle machine by a sixth or more, and is read
only when torch is imported. OpenMP also stops spinning while it has more threads than cores, so
this module keeps additional idle threads for as long as the contention lasts.
"""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path
from threading import Thread

import torch

WAIT_POLICY_VARIABLES = "OMP_WAIT_POLICY", "GOMP_SPINCOUNT"
PROC_DIRECTORY = Path("/proc/self")
POLL_INTERVAL_SECONDS, RECHECK_INTERVAL_SECONDS = 0.2, 2.0
MAX_MEAN_WAITING_THREADS = 0.2  # threads of this process that are runnable but not running
PARALLEL_ELEMENT_COUNT = 2**16  # enough for PyTorch to start its worker threads


def start_contention_monitor() -> None:
    """Start the monitor once, on Linux, unless the user has set an OpenMP wait policy."""
    if torch.get_num_threads() > 1 and not any(map(os.environ.get, WAIT_POLICY_VARIABLES)):
        _start_monitor_thread()


@cache
def _start_monitor_thread() -> None:
    if (PROC_DIRECTORY / "schedstat").exists():
        Thread(target=_monitor_contention, name="gcdbench-spinning", daemon=True).start()


def _monitor_contention() -> None:
    with suppress(RuntimeError):  # no thread can be started, as at interpreter exit
        while True:
            if _is_contended(POLL_INTERVAL_SECONDS):
                with ExitStack() as idle_pools:
                    _start_idle_workers(idle_pools)
                    while _is_contended(RECHECK_INTERVAL_SECONDS):
                        pass


def _start_idle_workers(idle_pools: ExitStack) -> None:
    """Each thread that calls PyTorch gets its own OpenMP workers, which live as long as it does."""

    def start_openmp_workers() -> int:
        torch.ones(PARALLEL_ELEMENT_COUNT, device="cpu").neg_()
        return torch.get_num_threads() - 1

    missing_count = len(os.sched_getaffinity(0)) - 1
    while missing_count > 0:
        pool = idle_pools.enter_context(ThreadPoolExecutor(1))
        missing_count -= pool.submit(start_openmp_workers).result() or missing_count


def _is_contended(interval_seconds: float) -> bool:
    initial_wait_seconds = _read_wait_seconds()
    time.sleep(interval_seconds)
    wait_seconds = sum(
        total_seconds - initial_wait_seconds.get(thread_directory, 0)
        for thread_directory, total_seconds in _read_wait_seconds().items()
    )
    return wait_seconds > MAX_MEAN_WAITING_THREADS * interval_seconds


def _read_wait_seconds() -> dict[Path, float]:
    """Return each thread's cumulative time in the scheduler's run queue."""
    wait_seconds = {}
    for thread_directory in (PROC_DIRECTORY / "task").iterdir():
        with suppress(OSError):  # the thread has exited
            wait_seconds[thread_directory] = (
                int((thread_directory / "schedstat").read_text().split()[1]) / 1e9
            )
    return wait_seconds
