"""Measures each CPU optimization, with and without it. Timings include the export."""

import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torchvision.models.vgg import cfgs, make_layers

from gcdbench import evaluate
from gcdbench.attacks import Bandit, Square
from gcdbench.defenses import GCD
from gcdbench.runtime.backends.onnx_runtime import incremental, session
from scripts.bench.tools import BenchmarkContext, ResultRow, start_python_process, time_call

SPEEDUP_GOAL = "1.2x on some row"
EPS = 1 / 255  # small, so that few images finish early

# Prints the seconds of a short attack in eager PyTorch, whose threads the monitor controls.
CONTENTION_SCRIPT = """
import sys, time, torch
from gcdbench import evaluate
from gcdbench.attacks import Square
from gcdbench.models.networks import resnet20
from gcdbench.runtime import openmp

if sys.argv[1] == "disabled":
    openmp._start_monitor_thread = lambda: None
torch.manual_seed(0)
network, images = resnet20().eval(), torch.rand(8, 3, 32, 32)
labels = network(images).argmax(1)
start = time.perf_counter()
evaluate(network, images, labels, attack=Square(eps=1e-4), queries=30, fast=False)
print(time.perf_counter() - start)
"""


def disable_incremental_windows() -> AbstractContextManager[Any]:
    return patch.object(incremental, "_select_stages", lambda full_session: [])


def disable_winograd() -> AbstractContextManager[Any]:
    return patch.object(session, "rewrite_convolutions", lambda graph: graph)


def format_speedup(description: str, seconds: float, baseline_seconds: float) -> ResultRow:
    speedup_text = (
        f"{baseline_seconds / seconds:.2f}x ({seconds:.1f} s against {baseline_seconds:.1f} s)"
    )
    return ResultRow(description, speedup_text, SPEEDUP_GOAL)


def benchmark_ablations(context: BenchmarkContext) -> Iterator[ResultRow]:
    yield from benchmark_graph_rewrites(context)
    yield from benchmark_contention_monitor()


def benchmark_graph_rewrites(context: BenchmarkContext) -> Iterator[ResultRow]:
    """ResNet-20 is too narrow for either rewrite. Bandit and GCD use no incremental windows."""
    winograd_optimization = {"Winograd": disable_winograd}
    all_optimizations = {
        "incremental windows": disable_incremental_windows,
        **winograd_optimization,
    }
    resnet18_case, resnet50_case = (
        context.load_case("resnet18", 16),
        context.load_case("resnet50", 8),
    )
    square, bandit = Square(eps=EPS), Bandit(eps=EPS)
    for workload, case, attack, defense, query_budget, optimizations in [
        ("Square on resnet18", resnet18_case, square, None, 100, all_optimizations),
        ("Square on resnet50", resnet50_case, square, None, 40, all_optimizations),
        ("Square on resnet18 under GCD", resnet18_case, square, GCD(), 30, winograd_optimization),
        (
            "Bandit on VGG-16",
            build_vgg_case(resnet18_case[1]),
            bandit,
            None,
            150,
            winograd_optimization,
        ),
    ]:
        run_attack: Callable[..., Any] = partial(
            evaluate, *case, attack=attack, defense=defense, queries=query_budget
        )
        run_attack(queries=3)  # warms up the libraries and the allocator
        seconds, _ = time_call(run_attack)
        for optimization, disable_optimization in optimizations.items():
            with disable_optimization():
                baseline_seconds, _ = time_call(run_attack)
            description = (
                f"{optimization}: {workload}, {len(case[1])} images, budget {query_budget}"
            )
            yield format_speedup(description, seconds, baseline_seconds)


@torch.no_grad()
def build_vgg_case(images: Tensor) -> tuple[nn.Module, Tensor, Tensor]:
    """Return a VGG-16 for 32×32 images with random weights, `images`, and its predictions."""
    torch.manual_seed(0)
    features = make_layers(cfgs["D"], batch_norm=True)
    network = nn.Sequential(features, nn.Flatten(), nn.Linear(512, 10)).eval()
    return network, images, network(images).argmax(1)


def benchmark_contention_monitor() -> Iterator[ResultRow]:
    """Each run is a new process, since the monitor cannot be stopped."""
    thread_count = torch.get_num_threads()

    def time_attack(monitor_state: str) -> float:
        command = [sys.executable, "-c", CONTENTION_SCRIPT, monitor_state]
        environment = os.environ | {"OMP_NUM_THREADS": str(thread_count)}
        return float(subprocess.check_output(command, env=environment))

    for description, process_count in ("an idle machine", 0), ("every core busy", thread_count):
        with ExitStack() as busy_processes:
            for _ in range(process_count):
                busy_processes.enter_context(start_python_process("-c", "while True: pass"))
            seconds = time_attack("enabled"), time_attack("disabled")
        yield format_speedup(f"the OpenMP monitor: eager resnet20, {description}", *seconds)
