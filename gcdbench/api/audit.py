"""The audit from Python. It stores and reuses its runs as the command line does."""

import inspect
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from fractions import Fraction
from functools import cache, cached_property
from math import isclose
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import TYPE_CHECKING, Any, Literal

import pandas as pd
import torch
from torch import nn

from gcdbench.api.evaluation import build_model_image_set, count_calls, import_notebook
from gcdbench.attacks import Attack
from gcdbench.defenses import Defense, NoDefense
from gcdbench.engine.pool_selection import PoolSource, PublicModel
from gcdbench.engine.trial import validate_defense
from gcdbench.errors import InputError
from gcdbench.experiment.checks import check_tasks
from gcdbench.experiment.code_fingerprints import list_bytecodes
from gcdbench.experiment.execution import TaskStatus, execute_tasks
from gcdbench.experiment.fingerprints import Description, describe_settings, hash_description
from gcdbench.experiment.model_fingerprints import fingerprint_network
from gcdbench.experiment.notices import estimate_max_requests, print_command_notices
from gcdbench.experiment.progress_bar import CellProgress, ProgressBar
from gcdbench.experiment.resources import Resources, get_user_model_kind
from gcdbench.experiment.suite import build_audit_attacks
from gcdbench.experiment.task import Task
from gcdbench.experiment.workload import describe_workloads, estimate_workloads
from gcdbench.models.base import print_notice
from gcdbench.models.endpoint import CLIENT_SETTINGS, Endpoint, replay_responses
from gcdbench.models.public_model import DEFAULT_PUBLIC_MODEL
from gcdbench.runtime.context import EvaluationContext, open_evaluation_context
from gcdbench.runtime.modules import Network
from gcdbench.runtime.outputs import Outputs
from gcdbench.storage.catalog import AUDIT_EXPERIMENTS, get_audit_suite
from gcdbench.storage.records import get_timestamp
from gcdbench.storage.store import Run, Store

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(repr=False)
class Audit:
    """The result of `audit`."""

    runs: list[Run]
    """One for each defense and attack, with its `manifest` and `rows`."""
    calls: dict[str, int]
    """As `Result.calls`, summed. Stored rows add to `billed`, but not to `evaluated`."""

    @cached_property
    def verdicts(self) -> pd.DataFrame:
        """A row for each defense, under the name that it was given."""
        from gcdbench.report.audit.groups import build_verdict_frame

        return build_verdict_frame(self.runs)

    def report(self, path: str | Path = "report.html") -> None:
        """Write the audit as one HTML page.

        Args:
            path: The output file. An existing file is replaced.
        """
        from gcdbench.report.documents.page import write_page

        write_page(self.runs, Path(path))

    def plot_curves(self) -> "Figure":
        """Plot each defense's worst-case attack success rate against the query count.

        Returns:
            A Matplotlib figure with one curve per defense.
        """
        return import_notebook().plot_audit_curves(self.runs)

    def plot_examples(self) -> "Figure":
        """Plot adversarial examples beside their clean images.

        Returns:
            A Matplotlib figure with each clean image, its adversarial example and their difference.
        """
        return import_notebook().plot_audit_examples(self.runs)

    def __repr__(self) -> str:
        return import_notebook().render_audit_text(self.runs)

    def _repr_html_(self) -> str:
        return import_notebook().render_audit_html(self.runs)


def audit(
    model: Network,
    images: Any,
    labels: Any = None,
    *,
    defenses: Mapping[str, Defense | None] | None = None,
    eps: float | str | None = None,
    norm: Literal["linf", "l2"] = "linf",
    queries: int = 1000,
    seed: int = 0,
    surrogates: Sequence[nn.Module] = (),
    pool: Any = None,
    public_model: PublicModel = DEFAULT_PUBLIC_MODEL,
    results_dir: str | Path | None = None,
    attacks: Mapping[str, Attack] | None = None,
    white_box: bool = True,
    race: bool = True,
    rerun: bool = False,
    reuse: bool = False,
    bits: int | None = None,
    targeted: bool = False,
    outputs: Outputs | None = None,
    device: str | torch.device | None = None,
    batch_size: int | None = None,
    fast: bool = True,
) -> Audit:
    """Measure each defense's worst-case attack success rate over an ensemble of attacks.

    Args:
        model: An `nn.Module`, a function or an `Endpoint` that classifies [N,C,H,W] in [0,1].
        images: [N,C,H,W] in [0,1], or any other form that `evaluate` accepts.
        labels: [N] class indices, unless `images` holds them.
        defenses: The defenses by name, where None means no defense. By default, only no defense.
        eps: The perturbation budget of the default attacks, such as 0.03 or "8/255". By default
            0.05 under ℓ∞, and 1.0 under ℓ2.
        norm: The norm of `eps`, which selects the default attacks.
        queries: The query budget per image and attack.
        seed: Seeds the attacks, the defenses and the targets.
        surrogates: The attacker's own models, for the transfer attacks.
        pool: Unlabelled images for `Distill`, in any form that `images` may have. It queries the
            first ones that are not attacked, up to 90% of `queries`.
        public_model: The pretrained model that `Distill` fine-tunes: a timm name or directory, a
            ResNet-18 weights file, or a module from [N,3,H,W] in [0,1] to features [N,F].
        results_dir: Where to store the runs. An interrupted call then resumes when repeated.
        attacks: The attacks by name, in place of the default ones.
        white_box: Whether to run APGD on the undefended model, if it has gradients, as the
            reference `asr_white_box`.
        race: Whether to stop all attacks on an image once one has succeeded.
        rerun: Whether to compute stored results anew. The earlier ones are superseded.
        reuse: Whether to reuse the finished results of a function or an endpoint. By default they
            are computed anew, since such a model can change undetected.
        bits: The bit depth to which every query is rounded.
        targeted: Whether each attack aims at a class drawn for each image.
        outputs: What the model returns, if that cannot be inferred.
        device: Where to run the model. By default, where it is.
        batch_size: The number of images under attack at once. By default, what fits.
        fast: Whether long runs may use ONNX Runtime or CUDA graphs.

    Returns:
        The runs and their verdicts.

    Raises:
        InputError: An argument is invalid, a defense cannot run on the model, or no attack
            applies. Each defense is checked before any attack runs.
    """
    defenses = {"none": None} if defenses is None else defenses
    if not isinstance(defenses, Mapping):
        raise InputError(
            '`defenses` must be a mapping by name, as in {"none": None, "gcd": GCD()}.'
        )
    if not defenses:
        raise InputError("`defenses` is empty: there are no defenses to audit.")
    if norm not in AUDIT_EXPERIMENTS:
        raise InputError(f"`norm` must be one of {list(AUDIT_EXPERIMENTS)}, got {norm!r}.")
    named_attacks = _select_attacks(attacks, eps, norm)
    image_set = build_model_image_set(model, images, labels)
    store = Store(Path(results_dir or mkdtemp(dir=_get_temporary_directory().name)).expanduser())
    config_names = {"dataset": "images", "model": getattr(model, "__name__", type(model).__name__)}
    cells = [
        [
            Task(
                defense=defense or NoDefense(),
                attack=attack,
                names=config_names | {"defense": str(defense_name), "attack": attack_name},
                samples=len(image_set),
                clean_samples=len(image_set),
                queries=queries,
                seed=seed,
                targeted=targeted,
                bits=bits,
                race=race,
                rerun=rerun,
                reuse=reuse,
                white_box=white_box,
                allow_chance=True,
                results_dir=store.root,
                suite=get_audit_suite(norm),
            )
            for attack_name, attack in named_attacks
        ]
        for defense_name, defense in defenses.items()
    ]
    with ExitStack() as exit_stack:

        def open_context() -> EvaluationContext:
            return exit_stack.enter_context(
                open_evaluation_context(model, image_set, outputs, device, batch_size, fast)
            )

        resources = Resources(
            model,
            image_set,
            _describe_model(model, outputs),
            open_context,
            get_user_model_kind(model) if results_dir else "temporary",
            {
                f"{type(network).__name__} {number}": network
                for number, network in enumerate(surrogates, 1)
            },
            pool_source=PoolSource.from_arguments(public_model, pool, image_set, queries),
        )
        print_command_notices(
            cells[0],
            resources,
            sum(estimate_max_requests(tasks, len(image_set)) for tasks in cells),
        )
        log_directory = store.get_response_directory(resources.description, rerun)
        exit_stack.enter_context(replay_responses(model, log_directory if results_dir else None))
        statuses = _execute_cells(cells, resources)
    runs = [Run(Path(status["stored"])) for status in statuses if "stored" in status]
    if not runs:
        raise InputError(statuses[0]["skipped"])
    if results_dir:
        _finish_audit(store, statuses)
    return Audit(runs, count_calls(pd.concat([run.rows for run in runs]), resources.context))


def _select_attacks(
    attacks: Mapping[str, Attack] | None, eps: float | str | None, norm: str
) -> list[tuple[str, Attack]]:
    if not isinstance(attacks, Mapping | None):
        raise InputError('`attacks` must be a mapping by name, as in {"square": Square()}.')
    if not attacks:
        return build_audit_attacks(eps, norm)
    for name, attack in attacks.items():
        if eps is not None and not isclose(attack.threat.eps, Fraction(str(eps))):
            raise InputError(
                f"eps={eps} applies only to the default attacks, and attacks[{name!r}] has "
                f"eps={attack.threat.eps:g}. Remove it, and give it to each attack."
            )
    return list(attacks.items())


@cache
def _get_temporary_directory() -> TemporaryDirectory:
    """Return the directory that holds runs without a `results_dir` until the process ends."""
    return TemporaryDirectory(prefix="gcdbench-")


def _describe_model(model: Network, outputs: Outputs | None) -> Description:
    description = Description({"class": type(model).__name__, "outputs": outputs})
    if isinstance(model, Endpoint):
        description |= describe_settings(model.settings, *CLIENT_SETTINGS).copy_with(
            "class", live=True
        )
    elif isinstance(model, nn.Module):
        description |= fingerprint_network(model, map(type, model.modules()))
    else:
        function = model if inspect.isfunction(model) or inspect.ismethod(model) else type(model)
        # Lambdas share one name, so the bytecode tells them apart.
        function_fingerprint = (
            f"{function.__qualname__} {hash_description(list_bytecodes(function))}"
        )
        description |= fingerprint_network(model, [function]) | {"function": function_fingerprint}
    return description


def _execute_cells(cells: list[list[Task]], resources: Resources) -> list[TaskStatus]:
    """Check every defense's tasks, and then execute them."""
    start_time, statuses = get_timestamp(), []
    workloads = estimate_workloads(cells, resources)
    print_notice(describe_workloads(cells, workloads))
    progress = [
        CellProgress(tasks[0].names["defense"], workload)
        for tasks, workload in zip(cells, workloads, strict=True)
    ]
    with ProgressBar(progress).show():
        for tasks, cell_progress in zip(cells, progress, strict=True):
            with cell_progress.counter.activate():
                # It rejects an unfitted defense, which `check_tasks` would fit.
                validate_defense(tasks[0].defense, resources.context.model)
                check_tasks(tasks, resources)
        for tasks, cell_progress in zip(cells, progress, strict=True):
            with cell_progress.counter.activate():
                statuses += execute_tasks(tasks, resources, start_time)
            cell_progress.is_finished = True
    return statuses


def _finish_audit(store: Store, statuses: list[TaskStatus]) -> None:
    from gcdbench.report.documents.run_summary import write_summary

    store.finish_command(Path(status["stored"]) for status in statuses if "stored" in status)
    write_summary(store)
    for notice in dict.fromkeys(status["notice"] for status in statuses if "notice" in status):
        print(notice, file=sys.stderr)
