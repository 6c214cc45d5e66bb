"""Selects the pool and loads the public model of `Distill`."""

from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor, nn

from gcdbench.attacks import Attack, Distill
from gcdbench.attacks.transfer.distill import MAX_POOL_PERCENT, Pool
from gcdbench.attacks.transfer.student import Student
from gcdbench.data.images import ImageSet, Subset
from gcdbench.data.unlabelled import read_unlabelled_images
from gcdbench.engine.trial import AttackNotApplicableError, Trial
from gcdbench.errors import InputError
from gcdbench.models.public_model import DEFAULT_PUBLIC_MODEL, DownloadError, load_public_model

MIN_POOL_SIZE = 32

type PublicModel = str | Path | nn.Module


class PoolSource:
    """What an attacker without a surrogate has: a public model, and unlabelled images.

    Args:
        public_model: What `load_public_model` takes, or a module from images to features.
        images: Unlabelled images besides those of the evaluated dataset.
    """

    def __init__(
        self, public_model: PublicModel = DEFAULT_PUBLIC_MODEL, images: ImageSet | None = None
    ) -> None:
        if not isinstance(public_model, str | Path | nn.Module):
            raise InputError(
                f"public_model must be a name, a path or an nn.Module, not {type(public_model)}."
            )
        self.public_model, self.images = public_model, images

    @classmethod
    def from_arguments(
        cls, public_model: PublicModel, pool: Any, dataset: ImageSet, query_count: int
    ) -> "PoolSource":
        """Validate the arguments `public_model` and `pool` of the Python API."""
        if pool is None:
            return cls(public_model)
        try:
            images = read_unlabelled_images(pool, max(query_count, 1) + len(dataset))
        except InputError as error:
            raise InputError(f"pool: {error}") from None
        shape, expected_shape = (list(x.load(np.arange(1)).shape[1:]) for x in (images, dataset))
        if shape != expected_shape:
            raise InputError(
                f"The pool's images have shape {shape}, and the attacked ones {expected_shape}. "
                "Resize the pool."
            )
        return cls(public_model, images)

    def attach_pool(
        self, trial: Trial, dataset: ImageSet, attacked_count: int, held_out_count: int = 0
    ) -> Trial:
        """Return `trial` with the pool of its attack, if that needs one.

        Args:
            trial: The trial.
            dataset: The evaluated images. Without `self.images`, the pool is the last unattacked
                ones, so that it stays the same when more images are attacked.
            attacked_count: How many of the first images are attacked.
            held_out_count: How many of the last images the defense was fitted on. The pool takes
                them only if the others are too few.

        Raises:
            AttackNotApplicableError: There are too few images, or the public model is unavailable.
            InputError: `public_model` is invalid.
        """
        if trial.attack.needs != "pool":
            return trial
        attack = _require_distill(trial.attack, dataset)
        if (max_size := attack.count_shared_queries(trial.queries)) < MIN_POOL_SIZE:
            raise AttackNotApplicableError(
                f"Distill needs at least {-(-100 * MIN_POOL_SIZE // MAX_POOL_PERCENT)} queries, "
                f"but queries={trial.queries}."
            )
        if source := self.images:
            candidates = [*range(len(source))]
        else:
            source, stop = dataset, len(dataset) - held_out_count
            candidates = [*reversed(range(attacked_count, stop)), *range(stop, len(dataset))]
        known_hashes = {_hash_image(dataset, index) for index in range(attacked_count)}
        indices: list[int] = []
        for index in candidates:
            if len(indices) == max_size:
                break
            if (image_hash := _hash_image(source, index)) not in known_hashes:
                known_hashes.add(image_hash)
                indices.append(index)
        if len(indices) < MIN_POOL_SIZE:
            raise AttackNotApplicableError(
                f"Distill needs at least {MIN_POOL_SIZE} distinct images besides those attacked, "
                f"but has {len(indices)}; add images or lower samples (in Python, pass pool=)."
            )
        if isinstance(network := self._loaded_model, DownloadError):
            raise AttackNotApplicableError(str(network))
        _check_features(network, dataset)
        is_module = network is self.public_model
        name = type(network).__name__ if is_module else Path(str(self.public_model)).name
        pool = Pool(Subset(source, np.array(indices)), network, name)
        return trial.model_copy(update={"attack": attack.attach_pool(pool)})

    @cached_property
    def _loaded_model(self) -> nn.Module | DownloadError:
        """A failure is cached too, so that a command attempts one download."""
        if isinstance(self.public_model, nn.Module):
            return self.public_model
        try:
            return load_public_model(str(self.public_model))
        except DownloadError as error:
            return error


def _require_distill(attack: Attack, dataset: ImageSet) -> Distill:
    if not isinstance(attack, Distill):
        raise InputError(f"{type(attack).__name__} cannot query a pool. Use Distill by itself.")
    if (channel_count := dataset.load(np.arange(1)).shape[1]) not in (1, 3):
        raise AttackNotApplicableError(
            f"Distill's public model needs images with 1 or 3 channels, not {channel_count}."
        )
    return attack


@torch.no_grad()
def _check_features(network: nn.Module, dataset: ImageSet) -> None:
    features = Student(network)(dataset.load(np.zeros(2, np.int64)))
    if not (isinstance(features, Tensor) and features.ndim == 2):
        raise InputError("public_model must map images [N,3,H,W] to a tensor of features [N,F].")
    if not features.isfinite().all():
        raise InputError(
            "public_model returns NaN or infinite features. Check its weights, mean and std."
        )


def _hash_image(images: ImageSet, index: int) -> int:
    return xxhash.xxh3_128_intdigest(images.read_content(index))
