"""A command's progress. Launched cells report theirs through files, as they may be remote."""

import json
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from gcdbench.cli.cells import Cell, run_cell
from gcdbench.cli.launchers import has_workers
from gcdbench.experiment.progress_bar import CellProgress, ProgressBar, call_periodically
from gcdbench.experiment.resources import Resources
from gcdbench.experiment.workload import (
    Workload,
    count_attack_queries,
    describe_workloads,
    estimate_workloads,
)
from gcdbench.models.base import print_notice
from gcdbench.progress import QueryCounter, QueryCounts
from gcdbench.storage.atomic import write_atomic


class CommandProgress(ExitStack):
    """Shows one bar, from the first statement of a workload until the context ends.

    Attributes:
        cells: The progress of each cell.
    """

    def __init__(self, cells: Sequence[Cell]) -> None:
        super().__init__()
        self.cells = {cell: CellProgress("") for cell in cells}
        self._printed_cells = set[Cell]()

    def print_workload(self, cells: Sequence[Cell], resources: Resources | None) -> None:
        """State the workload of one model's cells, once. Without `resources`, it has no timing."""
        if self._printed_cells.issuperset(cells):
            return
        for cell, progress in self.cells.items():
            if cell.jobs and cell not in self._printed_cells:  # its model may not be loaded yet
                job = cell.jobs[0]
                progress.title = job.names["defense"]
                progress.workload = Workload(count_attack_queries(cell.jobs, bool(job.surrogates)))
        jobs = [cell.jobs for cell in cells]
        if resources:
            workloads = estimate_workloads(jobs, resources, has_workers(cells[0].hydra_config))
            for cell, workload in zip(cells, workloads, strict=True):
                self.cells[cell].workload = workload
        print_notice(describe_workloads(jobs, [self.cells[cell].workload for cell in cells]))
        if not self._printed_cells:
            self.enter_context(ProgressBar(list(self.cells.values())).show())
        self._printed_cells.update(cells)

    def track_launched_cells(self, cells: Sequence[Cell]) -> None:
        """Follow `cells`, which are launched in this order. All other cells have ended."""
        for progress in self.cells.values():
            progress.is_finished = True
        for index, cell in enumerate(cells):
            counts_file = _CountsFile(cell.log_directory, index)
            self.cells[cell].read_launched_counts = counts_file.read
            self.cells[cell].is_finished = False


def run_tracked_cell(config: DictConfig) -> None:
    """Run one cell, and report its progress. This is the task function of Hydra's launchers."""
    hydra_config: Any = HydraConfig.get()
    counter = QueryCounter()
    counts_file = _CountsFile(Path(hydra_config.sweep.dir), hydra_config.job.num)
    with counter.activate(), call_periodically(lambda: counts_file.write(counter.get_counts())):
        run_cell(config)
    counts_file.write(counter.get_counts()._replace(is_finished=True))


class _CountsFile:
    """A cell's latest counts. A failure to read or write them only delays the bar."""

    def __init__(self, log_directory: Path, index: int) -> None:
        self._path, self._counts = log_directory / str(index) / "progress.json", QueryCounts()

    def read(self) -> QueryCounts:
        if not self._counts.is_finished:
            with suppress(OSError, ValueError):
                self._counts = QueryCounts(*json.loads(self._path.read_bytes()))
        return self._counts

    def write(self, counts: QueryCounts) -> None:
        if counts != self._counts:
            with suppress(OSError):
                write_atomic(self._path, json.dumps(counts))
                self._counts = counts
