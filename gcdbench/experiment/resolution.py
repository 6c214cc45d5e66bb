"""Prepares one defense's tasks: resolves revisions, fits the defense and attaches pools."""

from collections.abc import Sequence
from typing import Literal

from gcdbench.engine.trial import AttackNotApplicableError, Trial, prepare_trial, validate_defense
from gcdbench.experiment import revisions, row_verification
from gcdbench.experiment.fingerprints import describe_settings, list_user_classes
from gcdbench.experiment.fitting import (
    count_held_out_images,
    get_fitted_defense_path,
    load_or_fit_defense,
)
from gcdbench.experiment.image_counts import count_used_images
from gcdbench.experiment.resources import Resources
from gcdbench.experiment.reuse import ResultResolver
from gcdbench.experiment.task import Task
from gcdbench.storage.store import Store

type ChangedComponent = Literal["model", "defense"]


def resolve_tasks(
    tasks: Sequence[Task],
    resources: Resources,
    start_time: str,
    changed_component: ChangedComponent | None = None,
) -> tuple[ResultResolver, dict[int, Task], dict[int, str]]:
    """Resolve the revisions of the model, the defense and the attacks.

    Returns:
        The resolver; by index, the runs' prepared tasks; and the reason for each skipped task.
    """
    resolver = _create_resolver(tasks[0], resources, start_time, changed_component)
    prepared_tasks, skip_reasons = {}, {}
    for index, task in enumerate(tasks if tasks[0].attack and not tasks[0].angles else ()):
        try:
            prepared_tasks[index] = prepare_task(resolver, task)
        except AttackNotApplicableError as reason:
            skip_reasons[index] = str(reason)
    # A difference in a run's rows is attributed to its attack if that is a user's, otherwise to
    # its defense if that is, and otherwise to the model.
    changed_tasks = row_verification.find_changed_tasks(resolver, list(prepared_tasks.values()))
    user_classes = [
        list_user_classes(describe_settings(task.trial.attack)) for task in changed_tasks
    ]
    if not all(user_classes) and changed_component != "model":
        is_defense_changed = (
            list_user_classes(resolver.defense_description) and changed_component is None
        )
        return resolve_tasks(
            tasks, resources, start_time, "defense" if is_defense_changed else "model"
        )
    resolver.changed_attacks = user_classes
    return resolver, prepared_tasks, skip_reasons


def _create_resolver(
    task: Task, resources: Resources, start_time: str, changed_component: ChangedComponent | None
) -> ResultResolver:
    """Resolve the revisions of the model and the defense, and fit the defense if it needs it."""
    task.results_dir.mkdir(parents=True, exist_ok=True)
    store, context, defense = Store(task.results_dir), resources.context, task.defense
    manifests, used_image_count = store.read_all_manifests(), count_used_images(task, resources)
    # With reuse=true, only the images that opening the model has evaluated are compared.
    is_trusted = resources.is_black_box and task.reuse
    compared_image_count = len(context.model.examples) if is_trusted else used_image_count
    model_description, fitted_file_path = resources.description, None
    if resources.model_kind in ("module", "black_box"):
        model_description = revisions.resolve_model_revision(
            store, manifests, resources, compared_image_count, changed_component == "model"
        )
    if defense.needs_fit:
        fitted_directory = store.root / "fitted"
        path = get_fitted_defense_path(defense, context.images, fitted_directory, model_description)
        fitted_file_path = path.relative_to(store.root).as_posix()
        defense = load_or_fit_defense(
            defense, context, used_image_count, fitted_directory, model_description
        )
    validate_defense(defense, context.model)
    has_changed = changed_component == "defense"
    defense_description = revisions.resolve_defense_revision(
        store, manifests, resources, used_image_count, has_changed, defense, model_description
    )
    return ResultResolver(
        store,
        manifests,
        resources,
        start_time,
        model_description,
        defense,
        defense_description,
        fitted_file_path,
    )


def prepare_task(resolver: ResultResolver, task: Task) -> Task:
    trial = task.trial.model_copy(update={"defense": resolver.defense})
    resources = resolver.resources
    trial = prepare_trial(trial, resources.context.model, resources.surrogates)
    return task.model_copy(update=dict(attach_pool(task, trial, resources)))


def attach_pool(task: Task, trial: Trial, resources: Resources) -> Trial:
    can_reject = trial.defense.gates or resources.context.model.can_reject
    if task.suite and trial.attack.needs == "pool" and not can_reject:
        raise AttackNotApplicableError("An audit runs Distill only where queries can be rejected.")
    held_out_count = count_held_out_images(task.defense, len(resources.images))
    return resources.pool_source.attach_pool(trial, resources.images, task.samples, held_out_count)
