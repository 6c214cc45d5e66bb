"""Runs a command: checks all cells in this process, then launches those that passed."""

import logging
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import batched, chain
from typing import TYPE_CHECKING, Any

import hydra
from hydra._internal.callbacks import Callbacks
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.core.utils import env_override
from hydra.types import HydraContext
from omegaconf import DictConfig

from gcdbench.cli.cells import Cell, limit_default_samples, print_request_estimate, read_outcomes
from gcdbench.cli.command import Command
from gcdbench.cli.launchers import has_workers, is_remote, launch_cells
from gcdbench.cli.merging import can_share_batches, merge_cells, run_merged_cells
from gcdbench.cli.output import print_results, print_to_stderr
from gcdbench.storage.catalog import CONFIG_DIRECTORY

if TYPE_CHECKING:
    from gcdbench.cli.progress import CommandProgress


def run_command(command: Command) -> int:
    """Run all cells of `command`, print the results, and return the exit status."""
    from gcdbench.cli.progress import CommandProgress
    from gcdbench.experiment.resources import clear_cache

    logging.getLogger("HYDRA").disabled = True
    with hydra.initialize_config_dir(str(CONFIG_DIRECTORY)), ExitStack() as exit_stack:
        exit_stack.callback(clear_cache)
        config = hydra.compose("config", command.first_cell_overrides, return_hydra_config=True)
        context = HydraContext(GlobalHydra.instance().config_loader(), Callbacks(config))
        cell_configs = [
            context.config_loader.load_sweep_config(config, overrides)
            for overrides in command.cells
        ]
        cells = [Cell(cell_config, cell_config.hydra) for cell_config in cell_configs]
        command.log_directory.mkdir(parents=True, exist_ok=True)
        progress = exit_stack.enter_context(CommandProgress(cells))
        _check_cells(cells, progress, should_load_models=not is_remote(config.hydra))
        accepted_cells = [cell for cell in cells if not cell.outcomes]
        error_messages = [
            outcome["failed"] for cell in cells for outcome in cell.outcomes if "failed" in outcome
        ]
        if accepted_cells and error_messages:
            if command.is_audit:  # its verdicts compare all of the requested defenses
                print_to_stderr("The audit was not started, because some of its cells would fail.")
                accepted_cells = []
            else:
                print_to_stderr(*(f"Error: {error}" for error in dict.fromkeys(error_messages)))
                print_to_stderr(f"Running the other {len(accepted_cells)} of {len(cells)} cells.")
        if has_workers(config.hydra):
            clear_cache()  # each worker loads its own copy of the model
        elif not config.hydra.callbacks:  # Hydra calls them only for the cells that it launches
            accepted_cells = _run_merged_parts(accepted_cells, progress)
        progress.track_launched_cells(accepted_cells)
        if accepted_cells:
            _run_cells(accepted_cells, config, context)
    return print_results(command, [outcome for cell in cells for outcome in cell.outcomes])


def _check_cells(cells: list[Cell], progress: "CommandProgress", should_load_models: bool) -> None:
    """Record the outcome of each cell that is known to fail before any attack runs."""
    from gcdbench.experiment.checks import check_tasks

    cells_by_resources = defaultdict(list)
    for cell in cells:
        with _use_hydra_config(cell.config), cell.record_errors():
            cell.build_jobs()
            job = cell.jobs[0]
            cells_by_resources[repr((job.dataset, job.model))].append(cell)
    for group in cells_by_resources.values():
        if not should_load_models:
            progress.print_workload(group, None)
            continue
        for cell in group:
            with _use_hydra_config(cell.config), cell.record_errors():
                resources = cell.load_resources()
                limit_default_samples(resources, group)
                print_request_estimate(resources, group)
                progress.print_workload(group, resources)
                with progress.cells[cell].counter.activate():
                    check_tasks(cell.jobs, resources)
                cell.can_share_batches = can_share_batches(cell.jobs, resources)


def _run_merged_parts(cells: list[Cell], progress: "CommandProgress") -> list[Cell]:
    """Run the cells that can share their model passes with others, and return the rest."""
    parts = {tuple(chain(*part)): part for part in merge_cells(cells)}
    for first_cell, *other_cells in parts:
        for cell in other_cells:
            progress.cells[first_cell].merge(progress.cells[cell])
    for (first_cell, *other_cells), part in parts.items():
        if other_cells:
            cell_progress = progress.cells[first_cell]
            cell_progress.title = ", ".join(group[0].jobs[0].names["defense"] for group in part)
            with _use_hydra_config(first_cell.config), cell_progress.counter.activate():
                run_merged_cells(part)
            cell_progress.is_finished = True
    return [cell for cell in cells if not cell.outcomes]


def _run_cells(cells: list[Cell], config: DictConfig, context: HydraContext) -> None:
    """Launch `cells`, and collect their outcomes."""
    from gcdbench.cli.progress import run_tracked_cell

    errors: dict[int, Exception] = {}
    with _use_hydra_config(config):
        context.callbacks.on_multirun_start(config=config, config_name="config")
        try:
            launcher = Plugins.instance().instantiate_launcher(context, run_tracked_cell, config)
            batch_size = config.hydra.sweeper.max_batch_size or len(cells)
            for batch_index, batch in enumerate(batched(cells, batch_size)):
                overrides = [cell.overrides for cell in batch]
                errors |= launch_cells(launcher, config.hydra, overrides, batch_index * batch_size)
        finally:
            context.callbacks.on_multirun_end(config=config, config_name="config")
    for index, cell in enumerate(cells):
        if (outcomes := read_outcomes(cell.log_directory, index)) is None:
            cause = " ".join(str(errors.get(index, "it wrote no outcome")).split())
            cell.add_interruption(f"A worker was lost ({cause}). The same command resumes.")
        else:
            cell.outcomes = outcomes


@contextmanager
def _use_hydra_config(config: Any) -> Iterator[None]:
    """Provide `${hydra:...}` interpolations and `hydra.job.env_set`, as inside a Hydra job."""
    previous_config = HydraConfig.instance().cfg
    HydraConfig.instance().set_config(config)
    try:
        with env_override(config.hydra.job.env_set):
            yield
    finally:
        HydraConfig.instance().cfg = previous_config
