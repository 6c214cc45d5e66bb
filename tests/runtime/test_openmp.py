"""OpenMP threads stop spinning under CPU contention, unless the user has set a wait policy."""

import os
import subprocess
import sys
from threading import get_ident

import pytest
import torch
from toy_models import build_small_network

from gcdbench import defend, evaluate
from gcdbench.runtime import model_runner, openmp

pytestmark = pytest.mark.skipif(
    not (openmp.PROC_DIRECTORY / "schedstat").exists(), reason="needs Linux"
)

# Simulates contention, and prints the thread count before, during and after it.
CONTENTION_SCRIPT = """
import os, queue, time, torch
from gcdbench import defend, evaluate
from gcdbench.runtime import classifier, openmp

polls, results = queue.Queue(), queue.Queue()
openmp._is_contended = lambda seconds: polls.put(0) or results.get()
os.sched_getaffinity = lambda pid: range(4)
torch.set_num_threads(2)
openmp.start_contention_monitor()
openmp.start_contention_monitor()
for is_contended in (True, False, False):
    polls.get(timeout=60)
    time.sleep(0.3)  # OpenMP's workers end a moment after their thread
    print(len(os.listdir("/proc/self/task")))
    results.put(is_contended)
"""


def test_contention_monitor_keeps_idle_threads_only_under_contention():
    environment = {
        name: value
        for name, value in os.environ.items()
        if name not in openmp.WAIT_POLICY_VARIABLES
    }
    output = subprocess.check_output([sys.executable, "-c", CONTENTION_SCRIPT], env=environment)
    initial_count, contended_count, final_count = map(int, output.split())
    assert (contended_count, final_count) == (initial_count + 2 * 3, initial_count)


@pytest.mark.parametrize(
    ("wait_seconds", "expected"), [({1: 5.0}, False), ({1: 5.0, 2: 0.1}, True)]
)
def test_is_contended_counts_only_new_wait_time(monkeypatch, wait_seconds, expected):
    assert openmp._read_wait_seconds()
    # An earlier test may have started the monitor, which must not consume these readings.
    readers_by_thread, read_wait_seconds = (
        {get_ident(): iter([{0: 9.0, 1: 5.0}, wait_seconds]).__next__},
        openmp._read_wait_seconds,
    )
    monkeypatch.setattr(
        openmp,
        "_read_wait_seconds",
        lambda: readers_by_thread.get(get_ident(), read_wait_seconds)(),
    )
    assert openmp._is_contended(0.01) == expected


@pytest.mark.parametrize("variable_name", [None, *openmp.WAIT_POLICY_VARIABLES])
def test_contention_monitor_user_wait_policy_disables_it(monkeypatch, variable_name):
    monitor_starts = []
    monkeypatch.setattr(os, "environ", {variable_name: "1"})
    monkeypatch.setattr(openmp.torch, "get_num_threads", lambda: 2)
    monkeypatch.setattr(openmp, "_start_monitor_thread", lambda: monitor_starts.append(True))
    openmp.start_contention_monitor()
    assert bool(monitor_starts) == (variable_name is None)


def test_contention_monitor_starts_for_evaluate_but_not_for_defend(monkeypatch):
    monitor_starts = []
    monkeypatch.setattr(
        model_runner, "start_contention_monitor", lambda: monitor_starts.append(True)
    )
    network, images = build_small_network(), torch.rand(2, 3, 8, 8)
    defend(network, None)(images)
    assert not monitor_starts
    evaluate(network, images, network(images).argmax(1), queries=2)
    assert monitor_starts
