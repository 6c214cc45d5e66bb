"""Fits a defense on the last images of a dataset, once for a whole sweep."""

import logging
from pathlib import Path

import numpy as np
from filelock import FileLock

from gcdbench.data.images import ImageSet, Subset
from gcdbench.defenses import Defense
from gcdbench.errors import InputError
from gcdbench.experiment.fingerprints import describe_settings, hash_description
from gcdbench.progress import track_stage
from gcdbench.runtime.context import EvaluationContext

log = logging.getLogger(__name__)

MAX_HELD_OUT_IMAGES = 5000
FITTING_QUERIES_PER_IMAGE = 5  # Lookalike evaluates each image, and 8 variants of half of them


def count_held_out_images(defense: Defense, dataset_size: int) -> int:
    """Return how many of the last images `defense` is fitted on."""
    return min(dataset_size // 2, MAX_HELD_OUT_IMAGES) if defense.needs_fit else 0


def count_evaluation_images(defense: Defense, dataset_size: int) -> int:
    """Return how many of the first images may be evaluated."""
    return dataset_size - count_held_out_images(defense, dataset_size)


def count_fitting_queries(defense: Defense, dataset_size: int) -> int:
    """Estimate the model evaluations that fitting `defense` takes; 0 if it needs no fitting."""
    return FITTING_QUERIES_PER_IMAGE * count_held_out_images(defense, dataset_size)


def validate_held_out_images(defense: Defense, dataset_size: int, used_image_count: int) -> None:
    """Raise an InputError unless the first `used_image_count` images leave enough for fitting."""
    evaluation_count = count_evaluation_images(defense, dataset_size)
    if used_image_count > evaluation_count or evaluation_count == dataset_size:
        raise InputError(
            f"{type(defense).__name__} is fitted on the last {dataset_size - evaluation_count} "
            f"of the {dataset_size} images, so only the first {evaluation_count} can be attacked. "
            f"Set samples={evaluation_count} or less, or provide more images."
        )


def get_fitted_defense_path(
    defense: Defense, images: ImageSet, directory: Path, model_description: object
) -> Path:
    held_out_images = _select_held_out_images(defense, images)
    key = hash_description(
        [
            describe_settings(defense),
            model_description,
            held_out_images.fingerprint(len(held_out_images)),
        ]
    )
    return directory / f"{type(defense).__name__.lower()}-{key}.safetensors"


def load_or_fit_defense(
    defense: Defense,
    context: EvaluationContext,
    used_image_count: int,
    directory: Path,
    model_description: object,
) -> Defense:
    """Return `defense` fitted on the images after `used_image_count`, cached in `directory`."""
    validate_held_out_images(defense, len(context.images), used_image_count)
    path = get_fitted_defense_path(defense, context.images, directory, model_description)
    directory.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            class_name = type(defense).__name__
            held_out_images = _select_held_out_images(defense, context.images)
            log.warning(
                "Fitting %s on %d held-out images, for %s.", class_name, len(held_out_images), path
            )
            query_count = count_fitting_queries(defense, len(context.images))
            with track_stage("fitting", query_count, context.model):
                defense.fit_classifier(context.model, held_out_images).save(path)
    return type(defense).load(path)


def _select_held_out_images(defense: Defense, images: ImageSet) -> ImageSet:
    return Subset(images, np.arange(count_evaluation_images(defense, len(images)), len(images)))
