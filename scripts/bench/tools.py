"""Timing, model loading and result rows for the benchmark's sections."""

import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from gcdbench.cli.compose import compose_job, quote_value
from gcdbench.defenses import Lookalike
from gcdbench.experiment.resources import load_resources
from gcdbench.experiment.task import Job

HELD_OUT_COUNT = 500


class ResultRow(NamedTuple):
    description: str
    measurement: str
    goal: str = ""


@dataclass
class BenchmarkContext:
    data_root: Path | None

    def get_overrides(self, model_name: str) -> list[str]:
        dataset_name = "cifar10" if model_name in ("resnet20", "resnet18") else "imagenet"
        root_overrides = [f"data_root={quote_value(self.data_root)}"] if self.data_root else []
        return [f"dataset={dataset_name}", f"model={model_name}", "device=cpu", *root_overrides]

    def build_job(self, model_name: str, *overrides: str) -> Job:
        return compose_job(*self.get_overrides(model_name), *overrides)

    def load_case(
        self, model_name: str, image_count: int, *overrides: str
    ) -> tuple[nn.Module, Tensor, Tensor]:
        """Return the model, and the first `image_count` images with their labels."""
        resources = load_resources(self.build_job(model_name, *overrides))
        assert isinstance(resources.network, nn.Module)
        network = resources.network.eval().requires_grad_(False)
        return (
            network,
            resources.images.load(np.arange(image_count)),
            resources.images.labels[:image_count],
        )

    @cached_property
    def fitted_lookalike(self) -> tuple[float, Lookalike]:
        """The fitting time in seconds and the defense, on images that no section attacks."""
        network, images, labels = self.load_case("resnet20", 1000 + HELD_OUT_COUNT)
        return time_call(
            partial(Lookalike().fit, network, images[-HELD_OUT_COUNT:], labels[-HELD_OUT_COUNT:])
        )


def time_call(function: Callable[[], Any]) -> tuple[float, Any]:
    start_time = perf_counter()
    result = function()
    return perf_counter() - start_time, result


def measure_min_seconds(function: Callable[[], Any], repeat_count: int = 3) -> float:
    return min(time_call(function)[0] for _ in range(repeat_count))


@contextmanager
def start_python_process(*arguments: str) -> Iterator["subprocess.Popen[str]"]:
    """Run Python with `arguments` in a subprocess, which is killed on exit."""
    with subprocess.Popen(
        [sys.executable, *arguments], stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            yield process
        finally:
            process.kill()


@torch.no_grad()
def measure_forward_seconds(network: nn.Module, images: Tensor) -> float:
    """Return the seconds per image in eager PyTorch, at the best batch size."""
    batch_sizes = [size for size in (1, 4, 16, 32, 64, 128) if size <= len(images)]
    return min(measure_min_seconds(partial(network, images[:size])) / size for size in batch_sizes)
