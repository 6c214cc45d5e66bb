"""One cell of a sweep: its jobs, and the outcomes that it reports to the parent process."""

import json
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import TYPE_CHECKING, Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from gcdbench.cli.compose import build_jobs
from gcdbench.cli.launchers import is_remote
from gcdbench.cli.plan import PLAN_OVERRIDE_PREFIXES, read_plan
from gcdbench.errors import InputError
from gcdbench.storage.atomic import write_atomic
from gcdbench.storage.redaction import redact_secrets

if TYPE_CHECKING:
    from gcdbench.experiment.resources import Resources
    from gcdbench.experiment.task import Job

type JobOutcome = dict[str, str]
"""The labels `cell` and `defense`, one of `stored` (a path), `skipped` and `failed` (messages),
and optionally a `notice`. A failure also has `interrupted`, unless its input is invalid."""


class Cell:
    """One combination of the swept values.

    Args:
        config: The cell's composed config.
        hydra_config: The `hydra` node of that config.
    """

    def __init__(self, config: DictConfig, hydra_config: Any) -> None:
        self.config, self.hydra_config, self.plan = config, hydra_config, read_plan(config)
        # Unresolved, so that a secret from the environment is not passed on in a job's input.
        self.overrides: Any = OmegaConf.to_container(hydra_config.overrides.task)
        self.log_directory = Path(hydra_config.sweep.dir)
        self.jobs: list[Job] = []
        self.outcomes: list[JobOutcome] = []
        self.can_share_batches = False

    @contextmanager
    def record_errors(self) -> Iterator[None]:
        """Record an exception as this cell's outcome, so that other cells can continue."""
        from gcdbench.engine.trial import AttackNotApplicableError
        from gcdbench.models.endpoint import EndpointError

        try:
            yield
        except AttackNotApplicableError as error:
            self.add_outcome({"skipped": str(error)})
        except (EndpointError, OSError) as error:
            self.add_interruption(_format_first_line(error))
        except (InputError, OmegaConfBaseException) as error:
            self.add_outcome({"failed": _format_first_line(error)})
        except Exception as error:
            message = f"{type(error).__name__}: {redact_secrets(str(error))}"
            self.add_interruption(f"{message} (see {self._write_traceback()})")

    def add_interruption(self, message: str) -> None:
        """Record a failure after which the same command resumes."""
        self.add_outcome({"failed": message, "interrupted": "true"})

    def add_outcome(self, outcome: Any) -> None:
        self.outcomes.append(outcome | {"cell": self._label, "defense": self._format_defense()})

    def build_jobs(self) -> None:
        self.jobs = build_jobs(self.config, self.hydra_config)

    def load_resources(self) -> "Resources":
        """Return the model and the images, which are cached for the next cell."""
        from gcdbench.experiment.resources import get_cached_resources

        resources = get_cached_resources(self.jobs[0], self.plan.start_time)
        if share_request_count := getattr(resources.network, "share_request_count", None):
            share_request_count(self.log_directory)
        return resources

    def run_jobs(self) -> None:
        from gcdbench.experiment.execution import execute_tasks

        resources = self.load_resources()
        if is_remote(self.hydra_config):  # otherwise the parent process has done both
            limit_default_samples(resources, [self])
            print_request_estimate(resources, [self])
        outcomes = execute_tasks(self.jobs, resources, self.plan.start_time)
        for job, outcome in zip(self.jobs, outcomes, strict=True):
            if "skipped" not in outcome or not self._is_optional(job):
                self.add_outcome(outcome)

    def _is_optional(self, job: "Job") -> bool:
        """Return whether a default audit runs the job's attack only where its `needs` is met."""
        return bool(self.plan.is_default_audit and job.attack and job.attack.needs)

    @cached_property
    def _label(self) -> str:
        """The cell's overrides, without those that `build_command` added."""
        added_prefixes = [*PLAN_OVERRIDE_PREFIXES, "results_dir="]
        if self.plan.batched_attacks:
            added_prefixes.append("attack=")
        user_overrides = (
            override
            for override in self.overrides
            if not override.startswith(tuple(added_prefixes))
        )
        return redact_secrets(" ".join(override.removeprefix("++") for override in user_overrides))

    def _format_defense(self) -> str:
        name = self.hydra_config.runtime.choices["defense"]
        change_text = self.jobs[0].changes["defense"] if self.jobs else ""
        return f"{name} ({change_text})" if change_text else name

    def _write_traceback(self) -> Path:
        with NamedTemporaryFile(
            prefix="traceback-", suffix=".txt", dir=self.log_directory, delete=False
        ) as file:
            file.write(redact_secrets(traceback.format_exc()).encode())
        return self.log_directory / Path(file.name).name


def _format_first_line(error: Exception) -> str:
    return redact_secrets(str(error)).partition("\n")[0]


def run_cell(config: DictConfig) -> None:
    """Run one cell and write its outcomes. This is the task function of Hydra's launchers."""
    cell = Cell(config, HydraConfig.get())
    with cell.record_errors():
        cell.build_jobs()
        cell.run_jobs()
    path = _get_outcomes_path(cell.log_directory, cell.hydra_config.job.num)
    write_atomic(path, json.dumps(cell.outcomes))


def read_outcomes(log_directory: Path, index: int) -> list[JobOutcome] | None:
    """Return what the cell with `hydra.job.num=index` wrote, or None if it did not finish."""
    path = _get_outcomes_path(log_directory, index)
    return json.loads(path.read_bytes()) if path.exists() else None


def _get_outcomes_path(log_directory: Path, index: int) -> Path:
    return log_directory / str(index) / "outcome.json"


def limit_default_samples(resources: "Resources", cells: list[Cell]) -> None:
    """Lower `samples` to the images that all `cells` can attack, unless the command line sets it.

    The cells get the same images, so that their results can be compared.
    """
    from gcdbench.experiment.fitting import count_evaluation_images
    from gcdbench.models.base import print_notice

    dataset_size = len(resources.images)
    image_count = min(count_evaluation_images(cell.jobs[0].defense, dataset_size) for cell in cells)
    limited_cells = [
        cell
        for cell in cells
        if cell.jobs[0].samples > image_count
        and not any(override.lstrip("+").startswith("samples=") for override in cell.overrides)
    ]
    for cell in limited_cells:
        cell.jobs = [job.model_copy(update={"samples": image_count}) for job in cell.jobs]
        cell.overrides.append(f"samples={image_count}")  # for the process that runs the cell
    if limited_cells and image_count < dataset_size:
        print_notice(
            f"samples={image_count}, since the last {dataset_size - image_count} of the "
            f"{dataset_size} images are held out to fit a defense."
        )


def print_request_estimate(resources: "Resources", cells: list[Cell]) -> None:
    """Print, once per model, how many requests `cells` may send if the model is an endpoint."""
    from gcdbench.experiment.notices import estimate_max_requests, print_command_notices

    request_count = sum(estimate_max_requests(cell.jobs, len(resources.images)) for cell in cells)
    print_command_notices(cells[0].jobs, resources, request_count)
