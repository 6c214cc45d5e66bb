"""Detects that a user's model or defense has changed under an unchanged description.

No fingerprint covers all the state that code can read. So the clean predictions and some stored
adversarial examples are recomputed before a result is reused, and a change gets a new revision.
"""

from collections.abc import Callable, Collection
from contextlib import suppress
from functools import cache
from itertools import islice
from math import sqrt
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from gcdbench.defenses import Defense
from gcdbench.defenses.pipeline import DefensePipeline
from gcdbench.engine.evidence import Evidence
from gcdbench.errors import InputError
from gcdbench.experiment.fingerprints import (
    Description,
    describe_settings,
    hash_description,
    hash_image,
    list_user_classes,
    matches_description,
)
from gcdbench.experiment.resources import Resources
from gcdbench.experiment.reuse import (
    Manifests,
    add_revision,
    create_revision,
    list_revisions,
    matches_any_revision,
)
from gcdbench.randomness import StreamId, Streams
from gcdbench.runtime.context import EvaluationContext
from gcdbench.runtime.outputs import compute_safe_log
from gcdbench.storage.manifest import PROTOCOL_VERSION
from gcdbench.storage.records import Record, read_record, write_record
from gcdbench.storage.store import Store

SKETCH_SIZE = 8
MIN_LOG_SCORE = -50
MIN_RELATIVE_TOLERANCE = 2e-4
NOISE_SIGNIFICANCE_LEVEL = 1e-3
PERMUTATION_COUNT = 10_000
MODULE_RESAMPLE_COUNT = 6
MIN_REPEATABLE_MISMATCHES = 3
MAX_CHECKED_EXAMPLE_COUNT = 16

REFERENCE_FIELDS = {"created": str, "random": bool, "sketches": dict}


def resolve_model_revision(
    store: Store, manifests: Manifests, resources: Resources, image_count: int, has_changed: bool
) -> Description:
    """Return the model's description, with the revision that its predictions match.

    Args:
        store: Holds the reference predictions, to which the current ones are added.
        manifests: All results in `store`.
        resources: The model and its images.
        image_count: The number of clean images to compare.
        has_changed: Whether a change is already known, so that a new revision is needed.
    """
    context, description = resources.context, resources.description
    manifests = {
        path: manifest
        for path, manifest in manifests.items()
        if matches_any_revision(manifest["model"], description)
    }

    def matches_examples(revision: str) -> bool:
        revised_description = add_revision(description, revision)
        paths = [
            path
            for path, manifest in manifests.items()
            if manifest["defense"]["class"] == "NoDefense"
            and matches_description(manifest["model"], revised_description)
        ]
        return _matches_adversarial_examples(context, paths)

    revision = _resolve_revision(
        store,
        resources,
        hash_description(description),
        list_revisions(manifests.values(), "model"),
        lambda resample: _compute_logits(context, image_count, resample),
        has_changed,
        matches_examples if resources.model_kind == "module" else lambda _: True,
    )
    return add_revision(description, revision)


def resolve_defense_revision(
    store: Store,
    manifests: Manifests,
    resources: Resources,
    image_count: int,
    has_changed: bool,
    defense: Defense,
    model_description: Description,
) -> Description:
    """Like `resolve_model_revision`. A built-in defense has no revisions."""
    description = describe_settings(defense)
    if resources.model_kind == "temporary" or not list_user_classes(description):
        return description
    defense_manifests = (
        manifest
        for manifest in manifests.values()
        if matches_description(manifest["model"], model_description)
        and matches_any_revision(manifest["defense"], description)
    )
    revision = _resolve_revision(
        store,
        resources,
        # Random draws differ between protocol versions.
        hash_description([model_description, description, PROTOCOL_VERSION]),
        list_revisions(defense_manifests, "defense"),
        lambda resample: _compute_served_scores(resources.context, defense, image_count, resample),
        has_changed,
    )
    return add_revision(description, revision)


def _resolve_revision(
    store: Store,
    resources: Resources,
    key: str,
    last_used_times: dict[str, str],
    compute_log_scores: Callable[[bool], Tensor],
    has_changed: bool,
    is_eligible: Callable[[str], bool] = lambda _: True,
) -> str:
    """Return the stored revision that `compute_log_scores(resample)` matches, or a new one."""
    context, directory = resources.context, store.root / "predictions"
    sketches = _compute_sketches(compute_log_scores(False))
    image_keys = [f"{index} {hash_image(context.images, index)}" for index in range(len(sketches))]

    @cache
    def sample_sketches() -> np.ndarray:
        resample_count = 1 if resources.is_black_box else MODULE_RESAMPLE_COUNT
        resampled_sketches = (
            _compute_sketches(compute_log_scores(True)) for _ in range(resample_count)
        )
        return np.stack([sketches, *resampled_sketches])

    def read_references() -> dict[str, Record]:
        paths = directory.glob(f"{key}-*.json")
        references = store.read(paths, lambda path: read_record(path, REFERENCE_FIELDS))
        return {path.stem.partition("-")[2]: record for path, record in references.items()}

    def matches_reference(reference: Record, is_latest: bool) -> bool:
        rows = [row for row, name in enumerate(image_keys) if name in reference["sketches"]]
        if reference["random"] != context.model.random or not rows:
            return is_latest and reference["random"] == context.model.random
        stored_sketches = np.array([reference["sketches"][image_keys[row]] for row in rows])
        if not _find_mismatches(context, stored_sketches, sketches[rows]).any():
            return True
        return context.model.random and _is_within_noise(
            context, stored_sketches, sample_sketches()[:, rows]
        )

    with store.lock():
        references = read_references()
        for revision, reference in references.items():
            last_used_times[revision] = max(last_used_times.get(revision, ""), reference["created"])
        candidate_revisions = sorted(last_used_times, key=last_used_times.__getitem__, reverse=True)
        # An earlier revision becomes current again only where its rows can be verified.
        candidate_revisions = (
            [] if has_changed else candidate_revisions[: 1 if resources.is_black_box else None]
        )
        # Formats 1 and 2 store no reference.
        empty_reference = {"random": context.model.random, "sketches": {}}
        matching_revisions = (
            revision
            for revision in candidate_revisions
            if matches_reference(
                references.get(revision, empty_reference), revision == candidate_revisions[0]
            )
            and is_eligible(revision)
        )
        revision = next(matching_revisions, create_revision(last_used_times))
        stored_sketches = references.get(revision, empty_reference)["sketches"]
        merged_sketches = dict(zip(image_keys, sketches.tolist(), strict=True)) | stored_sketches
        if merged_sketches != stored_sketches or revision != candidate_revisions[0]:
            write_record(
                directory / f"{key}-{revision}.json",
                empty_reference | {"sketches": merged_sketches},
            )
    return revision


@torch.inference_mode()
def _compute_logits(context: EvaluationContext, image_count: int, resample: bool) -> Tensor:
    if not resample:
        return context.logits(image_count)
    batches = (context.images.load(indices) for indices in context.iterate_batches(image_count))
    return torch.cat([context.model(images).cpu() for images in batches])


@torch.inference_mode()
def _compute_served_scores(
    context: EvaluationContext, defense: Defense, image_count: int, resample: bool
) -> Tensor:
    """Return the log-scores [N,K] that one client gets for the clean images, with fixed seeds."""
    pipeline, device = DefensePipeline(defense, context.model), context.model.device
    history, batches = pipeline.create_history(), []
    logits = _compute_logits(context, image_count, resample) if pipeline.uses_only_logits else None
    for indices in context.iterate_batches(image_count):
        images = context.images.load(indices).to(device)
        prepared_inputs = pipeline.prepare(images) if logits is None else logits[indices].to(device)
        scores = pipeline.sample_scores(
            prepared_inputs, Streams.from_seed(0, StreamId.PROBE, indices, device)
        )
        scores = pipeline.apply_gates(images, [history] * len(indices), scores.__getitem__)
        batches.append(compute_safe_log(scores.nan_to_num()).cpu())
    return torch.cat(batches)


@torch.inference_mode()
def _matches_adversarial_examples(
    context: EvaluationContext, run_directories: Collection[Path]
) -> bool:
    """Return whether the model still gives the scores stored with undefended runs' successes."""
    if context.model.random:
        return True
    paths = (
        path
        for run_directory in run_directories
        for path in sorted(run_directory.glob("adversarial/*"))
    )
    for path in islice(paths, MAX_CHECKED_EXAMPLE_COUNT):
        with suppress(InputError):  # a corrupt file shows no change
            evidence = Evidence.load(path)
            if evidence.adversarial.shape[1:] != context.model.examples.shape[1:]:
                continue
            logits = context.model(evidence.adversarial.to(context.model.device))
            stored_sketches, current_sketches = map(
                _compute_sketches, (compute_safe_log(evidence.scores), logits)
            )
            # An attack on a GPU may have run in TF32.
            if _find_mismatches(
                context, stored_sketches, current_sketches, min_tolerance=1e-2
            ).any():
                return False
    return True


def _compute_sketches(log_scores: Tensor) -> np.ndarray:
    """Project [N,K] to [N,SKETCH_SIZE] with a fixed random matrix, so that every class counts."""
    normalized_scores = (
        (log_scores - log_scores.amax(1, keepdim=True)).clamp_min(MIN_LOG_SCORE).cpu().numpy()
    )
    projection = np.random.RandomState(0).standard_normal((normalized_scores.shape[1], SKETCH_SIZE))
    return normalized_scores @ projection / sqrt(SKETCH_SIZE)


def _find_mismatches(
    context: EvaluationContext,
    first_sketches: np.ndarray,
    second_sketches: np.ndarray,
    min_tolerance: float = 0,
) -> np.ndarray:
    """Return a mask [N] of the sketches that differ by more than the model's rounding error."""
    tolerance = max(min_tolerance, get_tolerance(context))
    scale = np.linalg.norm(first_sketches, axis=1).clip(min=1)
    return np.linalg.norm(first_sketches - second_sketches, axis=1) > tolerance * scale


def get_tolerance(context: EvaluationContext) -> float:
    """Return the relative error that rounding in the model's dtype can explain."""
    return max(MIN_RELATIVE_TOLERANCE, 8 * torch.finfo(context.model.dtype).eps)


def _is_within_noise(
    context: EvaluationContext, stored_sketches: np.ndarray, samples: np.ndarray
) -> bool:
    """Test whether `stored_sketches` [N,D] has the distribution of the new `samples` [M,N,D].

    The statistic is the summed distance of one sample per image from that image's mean. Its null
    distribution comes from permuting each image's samples.
    """
    if not any(_find_mismatches(context, samples[0], sample).any() for sample in samples[1:]):
        # Noise that rarely changes a label may show in the stored sample alone.
        mismatch_mask = _find_mismatches(context, stored_sketches, samples[0])
        return mismatch_mask.sum() < MIN_REPEATABLE_MISMATCHES and not mismatch_mask.all()
    pooled_sketches = np.concatenate([stored_sketches[None], samples])
    distances = np.linalg.norm(pooled_sketches - pooled_sketches.mean(0), axis=2).T  # [N,M+1]
    rng = np.random.default_rng(0)
    null_statistics = sum(
        rng.choice(image_distances, PERMUTATION_COUNT) for image_distances in distances
    )
    observed_statistic = sum(distances[:, 0])
    tail_probability = min(
        np.mean(null_statistics <= observed_statistic),
        np.mean(null_statistics >= observed_statistic),
    )
    return bool(tail_probability >= NOISE_SIGNIFICANCE_LEVEL / 2)
