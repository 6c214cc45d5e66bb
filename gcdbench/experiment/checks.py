"""Finds the failures of one defense's tasks before any attack runs."""

from collections.abc import Sequence
from contextlib import suppress
from heapq import nlargest

import torch

from gcdbench.defenses.validation import check_preserves_label
from gcdbench.engine.trial import AttackNotApplicableError, validate_defense
from gcdbench.errors import InputError
from gcdbench.experiment.clean_pass import complete_clean_pass
from gcdbench.experiment.fingerprints import hash_description
from gcdbench.experiment.fitting import validate_held_out_images
from gcdbench.experiment.image_counts import (
    count_clean_samples,
    count_used_images,
    list_image_indices,
)
from gcdbench.experiment.resolution import attach_pool, resolve_tasks
from gcdbench.experiment.resources import Resources
from gcdbench.experiment.reuse import Manifests
from gcdbench.experiment.stored_results import read_model_manifests
from gcdbench.experiment.task import Task
from gcdbench.models.endpoint import Endpoint, EndpointError, discard_responses
from gcdbench.storage.manifest import get_last_used_time
from gcdbench.storage.records import get_timestamp
from gcdbench.storage.row_file import read_rows
from gcdbench.storage.store import Store


def check_tasks(tasks: Sequence[Task], resources: Resources) -> None:
    """Raise an InputError for each failure of one defense's tasks that is known in advance.

    No result is computed. A defense that needs fitting is fitted and cached, since fitting can
    fail. A user's module is verified, so that a change is found before any of its runs is reused.
    """
    validate_task(tasks[0], resources)
    if not tasks[0].defense.needs_fit:
        model = resources.context.model
        check_preserves_label(tasks[0].defense, model, model.examples)
    if tasks[0].defense.needs_fit or resources.model_kind == "module":
        resolve_tasks(tasks, resources, get_timestamp())
        return
    for task in tasks:
        if task.attack:
            with suppress(AttackNotApplicableError):
                attach_pool(task, task.trial, resources)  # loads public_model


def validate_task(task: Task, resources: Resources) -> None:
    dataset_size = len(resources.images)
    if task.attack and task.samples > dataset_size:
        raise InputError(
            f"samples={task.samples}, but there are {dataset_size} images. "
            f"Set samples={dataset_size}."
        )
    if task.attack and (last_index := max(list_image_indices(task))) >= dataset_size:
        raise InputError(
            f"angles includes index {last_index}, but there are {dataset_size} images."
        )
    if task.defense.needs_fit:
        validate_held_out_images(task.defense, dataset_size, count_used_images(task, resources))
    else:
        validate_defense(task.defense, resources.context.model)
    if task.attack and task.targeted:
        resources.context.model.require_classes()
    if task.attack and resources.surrogate_networks:
        _ = resources.surrogates  # validated on first use
    _check_accuracy(task, resources)


def _check_accuracy(task: Task, resources: Resources) -> None:
    """Check the clean accuracy, from stored results where the model need not be run again."""
    context = resources.context
    is_trusted = resources.model_kind == "fixed" or (resources.is_black_box and task.reuse)
    manifests = read_model_manifests(task, resources) if is_trusted and not task.rerun else {}

    def find_results(image_count: int) -> Manifests:
        return {
            path: manifest
            for path, manifest in manifests.items()
            if manifest["samples"] == image_count and resources.has_images(manifest)
        }

    clean_image_count = count_clean_samples(task, len(resources.images))
    if not (task.attack and task.angles) and not find_results(clean_image_count):
        if resources.is_black_box and not isinstance(resources.network, Endpoint):
            name = f"clean-{hash_description(resources.description)}"
            directory = task.results_dir / "progress" / name
            complete_clean_pass(context, count_used_images(task, resources), directory)
        _require_accuracy(task, resources, clean_image_count)
    if task.attack:
        image_count, original_mask = len(list_image_indices(task)), context.stored_correct_mask
        last_used_times = {
            path: get_last_used_time(manifest)
            for path, manifest in find_results(image_count).items()
            if manifest["judging"] == "strict" and path.is_dir()
        }
        latest_runs = nlargest(1, last_used_times, key=last_used_times.__getitem__)
        for rows in Store(task.results_dir).read(latest_runs, read_rows).values():
            if len(rows) == image_count:
                context.stored_correct_mask = torch.tensor(rows.attacked.tolist())
        try:
            _require_accuracy(task, resources, image_count)
        finally:
            context.stored_correct_mask = original_mask


def _require_accuracy(task: Task, resources: Resources, image_count: int) -> None:
    try:
        resources.context.check_accuracy(image_count, allow_chance=task.allow_chance)
    except InputError as error:
        if not isinstance(error, EndpointError):  # the next command must see a repaired service
            discard_responses(resources.network)
        raise
