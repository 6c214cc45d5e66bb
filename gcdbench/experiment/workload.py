"""Estimates the queries and the duration of a command's cells, before they run."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property, partial, reduce
from math import ceil
from time import perf_counter
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from gcdbench.defenses import Defense, NoDefense
from gcdbench.defenses.pipeline import DefensePipeline
from gcdbench.engine.white_box import MAX_PASSES_PER_IMAGE
from gcdbench.experiment.fitting import count_fitting_queries
from gcdbench.experiment.image_counts import count_clean_samples
from gcdbench.experiment.resources import Resources
from gcdbench.experiment.stored_results import StoredResults
from gcdbench.experiment.task import Task
from gcdbench.metrics.utility_cost import count_utility_cost_queries
from gcdbench.models.endpoint import Endpoint
from gcdbench.randomness import StreamId, Streams
from gcdbench.runtime.batching import pad_batch
from gcdbench.runtime.classifier import Classifier

STEP_SECONDS = 1e-3
"""The engine's own time for one step of one attack, which dominates on a small model."""
WHITE_BOX_PASS_COST = 2
"""In forward passes. Every other white-box pass also runs backward."""
MAX_TIMED_PASS_SECONDS = 0.2
"""If a CPU pass of the model takes longer, later timings use a smaller batch."""


class Workload(NamedTuple):
    """What one cell has yet to compute. The default is that of a stored cell.

    Attributes:
        max_query_count: Its queries if no attack succeeds, without confirmation draws.
        min_seconds: Its duration if every attack succeeds at once; 0 without a timing.
        max_seconds: Its duration if none does; 0 without a timing.
        query_seconds: The duration of one of its attack queries; 0 without a timing.
    """

    max_query_count: int = 0
    min_seconds: float = 0
    max_seconds: float = 0
    query_seconds: float = 0

    def get_max_query_seconds(self) -> float:
        """Return the duration of an attack query, or the mean of all queries if that is longer."""
        return max(self.query_seconds, self.max_seconds / max(1, self.max_query_count))

    def add(self, other: "Workload") -> "Workload":
        return Workload(
            self.max_query_count + other.max_query_count,
            self.min_seconds + other.min_seconds,
            self.max_seconds + other.max_seconds,
            max(self.query_seconds, other.query_seconds),
        )


def count_attack_queries(tasks: Sequence[Task], has_surrogates: bool) -> int:
    """Return the most attack queries of one cell. It needs no model."""
    return sum(_count_queries(run, len(run.indices)) for run in _select_runs(tasks, has_surrogates))


def estimate_workloads(
    cells: Sequence[Sequence[Task]], resources: Resources, has_workers: bool = False
) -> list[Workload]:
    """Estimate the workload of each cell of one model. A stored cell is not timed.

    With `has_workers`, each cell may run in a process of its own, which repeats the clean pass.
    """
    estimator = _Estimator(resources, StoredResults(cells[0][0], resources))
    return [estimator.estimate_cell(tasks, has_workers) for tasks in cells]


class _Estimator:
    """Estimates cells in order, and assigns the work that they share to the first."""

    def __init__(self, resources: Resources, stored_results: StoredResults) -> None:
        self._resources, self._stored_results = resources, stored_results
        self._model = resources.context.model
        self._timer = _QueryTimer(self._model, len(resources.images))
        self._cached_count = resources.context.cached_count
        self._measured_defenses = set[object]()
        self._needs_white_box = isinstance(self._model.network, nn.Module)

    def estimate_cell(self, tasks: Sequence[Task], has_workers: bool) -> Workload:
        workload = self._estimate_utility_cost(tasks[0]).add(self._estimate_runs(tasks))
        if not (has_workers and workload.max_query_count):
            return workload
        image_count = count_clean_samples(tasks[0], len(self._resources.images))
        return workload.add(Workload(image_count, 0, image_count * self._timer.model_seconds))

    def _estimate_utility_cost(self, task: Task) -> Workload:
        """It includes the clean pass and any fitting."""
        key = task.names["defense"], task.changes.get("defense"), task.seed
        if key in self._measured_defenses or self._stored_results.select_manifests(task):
            return Workload()
        self._measured_defenses.add(key)
        dataset_size = len(self._resources.images)
        sample_count = count_clean_samples(task, dataset_size)
        undefended_count = max(0, sample_count - self._cached_count)
        self._cached_count += undefended_count
        undefended_count += count_fitting_queries(task.defense, dataset_size)
        defended_count = count_utility_cost_queries(task.defense, self._model, sample_count)
        seconds = undefended_count * self._timer.model_seconds
        query_seconds = self._timer.time_query(task.defense)
        seconds += defended_count * query_seconds
        return Workload(undefended_count + defended_count, seconds, seconds, query_seconds)

    def _estimate_runs(self, tasks: Sequence[Task]) -> Workload:
        """It includes an audit's white-box reference."""
        task, model = tasks[0], self._model
        runs = _select_runs(tasks, bool(self._resources.surrogate_networks), model.can_reject)
        image_counts = list(map(self._stored_results.count_pending_images, runs))
        if not any(image_counts):
            return Workload()
        query_count = sum(map(_count_queries, runs, image_counts))
        block_size = max(1, model.slot_count // len(runs))
        step_count = sum(ceil(count / block_size) * task.queries for count in image_counts)
        seconds = query_count * self._timer.time_query(task.defense) + step_count * STEP_SECONDS
        query_seconds = seconds / query_count
        if task.suite and task.white_box and self._needs_white_box:
            self._needs_white_box = False
            if not self._stored_results.has_white_box(task):
                pass_count = max(image_counts) * MAX_PASSES_PER_IMAGE
                query_count += pass_count
                seconds += pass_count * WHITE_BOX_PASS_COST * self._timer.model_seconds
        return Workload(query_count, 0, seconds, query_seconds)


def describe_workloads(cells: Sequence[Sequence[Task]], workloads: Sequence[Workload]) -> str:
    """Return a statement of the cells, their most queries and the range of their duration."""
    defense_names = dict.fromkeys(tasks[0].names["defense"] for tasks in cells)
    text = f"{len(cells)} cell{'s' * (len(cells) > 1)} of {cells[0][0].names['model']}"
    text += f" (defense{'s' * (len(defense_names) > 1)}: {', '.join(defense_names)})"
    query_count, min_seconds, max_seconds, _ = reduce(Workload.add, workloads)
    if not query_count:
        return f"{text}, with stored results."
    if stored_count := workloads.count(Workload()):
        text += f", {stored_count} of them stored or skipped"
    text += f": at most {query_count:,} queries"
    min_text, duration_text = format_duration(min_seconds), format_duration(max_seconds)
    if min_text != duration_text:
        duration_text = (
            f"from {min_text} if every attack succeeds at once, to {duration_text} if none does"
        )
    return f"{text}. Estimated duration: {duration_text}." if max_seconds else f"{text}."


def format_duration(seconds: float) -> str:
    """Return a duration in the unit in which it has about two digits."""
    if seconds < 100:
        return f"{max(1, seconds):.0f} s"
    if seconds < 6000:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.1f} h" if seconds < 172_800 else f"{seconds / 86_400:,.0f} days"


class _QueryTimer:
    """Times one query behind each defense, on the model's example images.

    A function or an endpoint may charge for each image, so only its earlier calls are timed.
    """

    def __init__(self, model: Classifier, dataset_size: int) -> None:
        self._model, self._seconds_by_defense = model, dict[str, float]()
        self._is_module = isinstance(model.network, nn.Module)
        self._image_count = min(model.micro_batch_size, dataset_size)  # a small job stays small

    @cached_property
    def model_seconds(self) -> float:
        """The duration of an undefended query."""
        if isinstance(network := self._model.network, Endpoint):
            return network.seconds_per_image
        if not self._is_module:
            return self._model.batcher.min_seconds_per_image
        return self._time_function(self._model, self._model.examples)

    def time_query(self, defense: Defense) -> float:
        """Return the duration of a query behind `defense`."""
        if (key := repr(defense)) not in self._seconds_by_defense:
            self._seconds_by_defense[key] = self.model_seconds
            if self._is_module and not defense.needs_fit:
                with suppress(Exception):  # the cell's checks report a defense that cannot run
                    self._seconds_by_defense[key] = self._time_defense(defense)
        return self._seconds_by_defense[key]

    def _time_defense(self, defense: Defense) -> float:
        model, pipeline = self._model, DefensePipeline(defense, self._model)
        rng = Streams.from_seed(0, StreamId.CLEAN, np.arange(self._image_count), model.device)
        if pipeline.uses_only_logits and not pipeline.gates:
            sample_scores = partial(pipeline.sample_scores, rng=rng)
            return self.model_seconds + self._time_function(sample_scores, model.example_logits)
        return self._time_function(
            lambda images: pipeline.query(images, rng, [pipeline.create_history() for _ in images]),
            model.examples,
        )

    @torch.inference_mode()
    def _time_function(self, function: Callable[[Tensor], Tensor], examples: Tensor) -> float:
        """Return the seconds per row of a second call of `function`, on copies of `examples`.

        The first call may be several times as long, from imports and first use of memory.
        """
        with self._model.use_eager_backend():
            for _ in range(2):
                inputs = pad_batch([examples], self._image_count)[0].to(self._model.device)
                start_time = perf_counter()
                function(inputs).cpu()  # synchronizes with the device
                seconds = perf_counter() - start_time
                if function is self._model and inputs.is_cpu and seconds > MAX_TIMED_PASS_SECONDS:
                    self._image_count = ceil(len(inputs) * MAX_TIMED_PASS_SECONDS / seconds)
        return seconds / len(inputs)


def _count_queries(run: Task, image_count: int) -> int:
    """An angle trace evaluates each query a second time, for its gradient."""
    return run.trial.count_max_queries(image_count) * (2 if run.angles else 1)


def _select_runs(
    tasks: Sequence[Task], has_surrogates: bool, can_reject: bool = False
) -> list[Task]:
    """Return the tasks with an attack whose requirement is met."""
    defense = tasks[0].defense
    has_gates = bool(defense.gates) or defense.needs_fit  # fitting may add gates
    is_met: dict[str | None, bool] = {
        "surrogates": has_surrogates,
        "refusals": has_gates,
        "simulator": not (defense.random or isinstance(defense, NoDefense)),
        "pool": has_gates or can_reject or not tasks[0].suite,
    }
    return [task for task in tasks if task.attack and is_met.get(task.attack.needs, True)]
