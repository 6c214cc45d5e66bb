"""The wall-clock time of commands."""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from scripts.bench.tools import (
    BenchmarkContext,
    ResultRow,
    measure_min_seconds,
    start_python_process,
    time_call,
)

FULL_GRID_DIRECTORY = Path(__file__).parents[2] / "results" / "cifar10-v1"


def run_module(*arguments: str, **environment: str) -> None:
    command = [sys.executable, "-m", *arguments]
    subprocess.run(command, check=True, capture_output=True, env=os.environ | environment)


def time_command(*arguments: str, repeat_count: int = 2) -> str:
    return f"{measure_min_seconds(partial(run_module, *arguments), repeat_count):.1f} s"


def benchmark_commands(context: BenchmarkContext) -> Iterator[ResultRow]:
    yield ResultRow("`--help`", time_command("gcdbench", "--help"), "about 1 s")
    with TemporaryDirectory() as directory:
        builtin_command = [
            "gcdbench",
            *context.get_overrides("resnet20"),
            f"results_dir={directory}",
        ]
        custom_command = [
            *builtin_command,
            "model=custom",
            "model.factory=scripts.bench.network.build_user_model",
        ]
        custom_command += ["allow_chance=true", "queries=100"]
        for model_name, command in (
            ("resnet20", builtin_command),
            ("a user's model", custom_command),
        ):
            for image_count in (10, 1000):
                duration_text = time_command(*command, f"samples={image_count}", repeat_count=1)
                yield ResultRow(
                    f"Square from the command line, {model_name}, {image_count} images",
                    duration_text,
                )
        yield ResultRow(
            "a run that is already stored", time_command(*builtin_command, "samples=1000"), "3 s"
        )
        grid_directory = shutil.copytree(FULL_GRID_DIRECTORY, f"{directory}/grid")
        tables_duration_text = time_command("gcdbench.report", "--only=tables", grid_directory)
        yield ResultRow("the tables of a full grid", tables_duration_text, "10 s")


def benchmark_contention(context: BenchmarkContext) -> Iterator[ResultRow]:
    def time_gcd_run(**environment: str) -> float:
        with TemporaryDirectory() as directory:
            overrides = "defense=gcd", "samples=20", "queries=100", f"results_dir={directory}"
            return time_call(
                partial(
                    run_module,
                    "gcdbench",
                    *context.get_overrides("resnet20"),
                    *overrides,
                    **environment,
                )
            )[0]

    with ExitStack() as busy_processes:
        for _ in range(torch.get_num_threads()):
            busy_processes.enter_context(start_python_process("-c", "while True: pass"))
        default_seconds, single_thread_seconds = time_gcd_run(), time_gcd_run(OMP_NUM_THREADS="1")
    yield ResultRow(
        "a GCD cell beside a busy process for each core, against the same on one thread",
        f"{default_seconds / single_thread_seconds:.2f}x "
        f"({default_seconds:.1f} s against {single_thread_seconds:.1f} s)",
        "at most 1.5x",
    )
