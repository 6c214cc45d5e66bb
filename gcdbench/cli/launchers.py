"""Runs cells with Hydra's launchers, and manages the workers that they start."""

import atexit
import os
import sys
from collections.abc import Callable
from pathlib import Path
from threading import Thread
from typing import Any

from filelock import FileLock
from hydra.core.singleton import Singleton

from gcdbench.errors import InputError

PARENT_POLL_INTERVAL_SECONDS = 0.25


def is_remote(hydra_config: Any) -> bool:
    """Return whether cells run on other machines, whose devices and files may differ."""
    return hydra_config.launcher._target_.endswith(".SlurmLauncher")


def has_workers(hydra_config: Any) -> bool:
    """Return whether cells run outside the parent process."""
    return not hydra_config.launcher._target_.endswith(".BasicLauncher")


def launch_cells(
    launcher: Any, hydra_config: Any, cells: list[list[str]], first_index: int
) -> dict[int, Exception]:
    """Run cells, and wait until all have ended.

    Args:
        launcher: Hydra's launcher plugin.
        hydra_config: The command's `hydra` config node.
        cells: The overrides of each cell.
        first_index: The `hydra.job.num` of the first cell.

    Returns:
        The launcher's error for each cell whose worker may have been lost, by `hydra.job.num`.
    """
    log_directory = Path(hydra_config.sweep.dir)
    if "submitit_folder" in hydra_config.launcher:
        lock_path = None if is_remote(hydra_config) else _hold_parent_lock(log_directory)
        return _run_submitit_jobs(launcher, cells, first_index, log_directory, lock_path)
    if "n_jobs" in hydra_config.launcher:
        import joblib

        thread_count = joblib.cpu_count() // joblib.effective_n_jobs(launcher.joblib["n_jobs"])
        initializer_arguments = _hold_parent_lock(log_directory), max(1, thread_count)
        launcher.joblib |= {
            "initializer": _initialize_joblib_worker,
            "initargs": initializer_arguments,
        }
    try:
        for result in launcher.launch(cells, initial_job_idx=first_index):
            _ = result.return_value  # raises if the cell could not write its outcomes
    except RuntimeError as error:  # joblib aborts all cells when one worker is killed
        return dict.fromkeys(range(first_index, first_index + len(cells)), error)
    return {}


def _hold_parent_lock(log_directory: Path) -> Path:
    """Lock a file until this process ends. The OS releases it even after SIGKILL."""
    path = (log_directory / "parent.lock").resolve()
    lock = FileLock(path, is_singleton=True)
    lock.acquire()
    atexit.register(lock.release)
    return path


def _exit_with_parent(lock_path: Path) -> None:
    """End this worker as soon as the parent process no longer holds `lock_path`."""

    def wait_and_exit() -> None:
        FileLock(lock_path).acquire(poll_interval=PARENT_POLL_INTERVAL_SECONDS)
        os._exit(1)

    Thread(target=wait_and_exit, name="parent-monitor", daemon=True).start()


def _initialize_joblib_worker(lock_path: Path, thread_count: int) -> None:
    _exit_with_parent(lock_path)
    import torch

    torch.set_num_threads(thread_count)  # by default each worker would use every core


class _SubmititTask:
    """Runs one cell in a submitit job, which can be requeued after a timeout or preemption."""

    def __init__(self, launcher: Callable[..., Any], lock_path: Path | None) -> None:
        self.launcher, self.lock_path = launcher, lock_path

    def __call__(self, overrides: list[str], index: int, singleton_state: Any) -> None:
        if self.lock_path:
            _exit_with_parent(self.lock_path)
        result = self.launcher(overrides, "hydra.sweep.dir", index, str(index), singleton_state)
        _ = result.return_value  # raises if the cell could not write its outcomes

    def checkpoint(self, *arguments: Any) -> Any:
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self, *arguments)


def _run_submitit_jobs(
    launcher: Any,
    cells: list[list[str]],
    first_index: int,
    log_directory: Path,
    lock_path: Path | None,
) -> dict[int, Exception]:
    """Replace `launcher.launch`, which hides its jobs and stops waiting at the first lost one."""
    from submitit.core.utils import FailedJobError

    indices, jobs = range(first_index, first_index + len(cells)), []
    try:
        try:
            jobs = _create_executor(launcher).map_array(
                _SubmititTask(launcher, lock_path),
                cells,
                indices,
                [Singleton.get_state()] * len(cells),
            )
        except (FailedJobError, RuntimeError) as error:
            raise InputError(f"The jobs were not accepted: {str(error).strip()}") from None
        print(
            f"Submitted {len(jobs)} jobs, from {jobs[0].job_id}, with logs in {log_directory}. "
            "Waiting for them; Ctrl-C cancels them.",
            file=sys.stderr,
        )
        errors: dict[int, Exception] = {}
        for index, job in zip(indices, jobs, strict=True):
            if job.exception():
                message = f"job {job.job_id} ended in state {job.state}; see {job.paths.folder}"
                print(f"Warning: {message}.", file=sys.stderr)
                errors[index] = RuntimeError(message)
        return errors
    except BaseException:
        for job in jobs:
            job.cancel(check=False)
        raise
    finally:
        # The pickled inputs contain the overrides, which may hold a secret. No job needs them now.
        for path in log_directory.glob(".submitit/**/*.pkl"):
            path.unlink(missing_ok=True)


def _create_executor(launcher: Any) -> Any:
    from hydra_plugins.hydra_submitit_launcher.config import BaseQueueConf
    from submitit import AutoExecutor

    cluster, parameters = launcher._EXECUTOR, dict(launcher.params)
    executor = AutoExecutor(
        parameters.pop("submitit_folder"),
        cluster,
        **{
            f"{cluster}_{name}": parameters.pop(name)
            for name in ("max_num_timeout", "python")
            if name in parameters
        },
    )
    executor.update_parameters(
        **{
            name if hasattr(BaseQueueConf, name) else f"{cluster}_{name}": value
            for name, value in parameters.items()
        }
    )
    return executor
