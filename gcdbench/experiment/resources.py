"""The model, images and surrogates on which tasks are computed."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cache, cached_property
from os.path import abspath
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from torch import nn

from gcdbench.attacks import Attack, Distill
from gcdbench.data.download import cache_folder
from gcdbench.data.image_io import InputFormat
from gcdbench.data.images import ImageSet
from gcdbench.engine.pool_selection import PoolSource
from gcdbench.engine.surrogates import ResizeWrapper, validate_surrogates
from gcdbench.engine.trial import Surrogates
from gcdbench.errors import InputError
from gcdbench.experiment.fingerprints import Description, fingerprint_weights
from gcdbench.experiment.model_fingerprints import describe_model, fingerprint_network
from gcdbench.experiment.task import Job, Task
from gcdbench.models.base import ModelSource
from gcdbench.models.endpoint import replay_responses
from gcdbench.runtime.context import EvaluationContext
from gcdbench.runtime.devices import choose_device
from gcdbench.runtime.modules import Network, prepare_for_inference
from gcdbench.storage import redaction
from gcdbench.storage.manifest import Manifest
from gcdbench.storage.records import Record
from gcdbench.storage.store import Store

type ModelKind = Literal["fixed", "module", "black_box", "temporary"]
"""The evidence that a model's stored results are still valid.

fixed: its weights, since its code is built in. module: its description and its behavior.
black_box: nothing, since it is a function or an endpoint. temporary: no result is kept.
"""


@dataclass
class Resources:
    """The model, images and surrogates that the tasks of a command share.

    Attributes:
        description: Identifies the model in the keys of results.
        open_context: Opens the model for evaluation, which sends it its first images.
        metadata: Manifest fields about the model that are no part of a key.
        verified_runs: The runs whose stored rows this command has already verified.
    """

    network: Network
    images: ImageSet
    description: Description
    open_context: Callable[[], EvaluationContext]
    model_kind: ModelKind
    surrogate_networks: dict[str, nn.Module] = field(default_factory=dict)
    metadata: Record = field(default_factory=dict)
    verified_runs: set[Path] = field(default_factory=set)
    pool_source: PoolSource = field(default_factory=PoolSource)

    def __post_init__(self) -> None:
        self.fingerprint_images = cache(self.images.fingerprint)
        self.has_printed_notices = False

    @property
    def is_black_box(self) -> bool:
        return self.model_kind == "black_box"

    def may_recompute(self, task: Task) -> bool:
        """Return whether `task` ignores the results of finished commands."""
        return task.rerun or (self.is_black_box and not task.reuse)

    def has_images(self, manifest: Manifest) -> bool:
        """Return whether a stored result is of the first images of `images`."""
        count = manifest["samples"]
        return count <= len(self.images) and manifest["dataset"] == self.fingerprint_images(count)

    @cached_property
    def context(self) -> EvaluationContext:
        return self.open_context()

    @cached_property
    def surrogates(self) -> Surrogates:
        return validate_surrogates(self.surrogate_networks.values(), self.context)

    @cached_property
    def surrogate_descriptions(self) -> list[dict[str, str]]:
        return [
            {"name": name, "weights": fingerprint_weights(network)}
            for name, network in self.surrogate_networks.items()
        ]


def load_resources(job: Job) -> Resources:
    data_root, device = job.data_root or cache_folder(), choose_device(job.device)
    with _seed_weight_initialization():
        model, images = job.model.load_with_images(data_root, job.dataset)
    _check_input_shape(job, model.input_format, images)
    is_mixed_precision = job.precision == "mixed"
    if job.precision:
        if not isinstance(model.network, nn.Module):
            raise InputError(
                f"precision={job.precision} requires an nn.Module, but the model is a "
                f"{type(model.network).__name__}. Remove the setting."
            )
        model.network.to(torch.float32 if is_mixed_precision else getattr(torch, job.precision))

    def open_context() -> EvaluationContext:
        # A function's device cannot be inspected, so it gets CPU tensors unless `device` is set.
        is_device_unknown = job.device == "auto" and not isinstance(model.network, nn.Module)
        model_device = None if is_device_unknown else device
        network = prepare_for_inference(model.network, model_device)
        return EvaluationContext(
            network,
            images,
            model.outputs,
            job.batch_size,
            job.fast,
            model_device,
            is_mixed_precision,
        )

    surrogates = {
        name: _load_surrogate(source, data_root) for name, source in job.surrogates.items()
    }
    description = describe_model(job.model, model)
    if is_mixed_precision:  # other precisions show in the fingerprint of the weights
        description = description.copy_with(precision="mixed")
    model_kind = (
        "fixed" if job.model.is_identified_by_weights else get_user_model_kind(model.network)
    )
    metadata = {
        "precision": job.precision,
        "preprocessing": model.describe_preprocessing(),
        "checkpoint_path": _get_portable_path(job.model.checkpoint),
    }
    resources = Resources(
        model.network, images, description, open_context, model_kind, surrogates, metadata
    )
    resources.pool_source = PoolSource(job.public_model)
    return resources


def describe_pool(attack: Attack) -> Record | None:
    """Identify the pool and the public model of `attack` in the keys of results."""
    if not (isinstance(attack, Distill) and attack.pool):
        return None
    images, network, name = attack.pool
    return {
        "size": len(images),
        "images": images.fingerprint(len(images)),
        "public_model": name,
    } | fingerprint_network(network, map(type, network.modules()))


def get_user_model_kind(network: Network) -> ModelKind:
    return "module" if isinstance(network, nn.Module) else "black_box"


def _get_portable_path(path: Path | None) -> str | None:
    """Return `path` relative to the working directory, or its name if it lies outside."""
    if path is None:
        return None
    path = Path(abspath(path))  # noqa: PTH100 (resolve() would follow a link out of the directory)
    is_inside = path.is_relative_to(Path.cwd())
    return redaction.redact_secrets(
        path.relative_to(Path.cwd()).as_posix() if is_inside else path.name
    )


@contextmanager
def _seed_weight_initialization() -> Iterator[None]:
    """Seed the random initialization of a model's weights, and restore the generator after."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        yield


def _load_surrogate(source: ModelSource, data_root: Path) -> nn.Module:
    with _seed_weight_initialization():
        model = source.load(data_root)
    return ResizeWrapper(model.network, model.input_format.size)


def _check_input_shape(job: Job, input_format: InputFormat, images: ImageSet) -> None:
    shape = list(images.load(np.arange(1)).shape[1:])
    expected_shape = [input_format.channels, *(input_format.size or ())]
    if input_format.size and shape != expected_shape:
        raise InputError(
            f"model={job.names['model']} expects images of shape {expected_shape}, but "
            f"dataset={job.names['dataset']} has {shape}. Set dataset= or model= so "
            "that they match."
        )


_cached_resources: dict[str, Resources] = {}
_cached_contexts = ExitStack()


def get_cached_resources(job: Job, start_time: str) -> Resources:
    """Return the job's resources, cached across consecutive jobs with the same `start_time`.

    An endpoint's responses are logged in the job's store until the resources leave the cache.
    """
    sources = job.dataset, job.model, job.surrogates, job.public_model, job.data_root
    cache_key = repr(
        (start_time, *sources, job.device, job.precision, job.batch_size, job.fast, job.rerun)
    )
    if cache_key not in _cached_resources:
        clear_cache()
        resources = load_resources(job)
        response_directory = Store(job.results_dir).get_response_directory(
            resources.description, job.rerun
        )
        _cached_contexts.enter_context(replay_responses(resources.network, response_directory))
        _cached_resources[cache_key] = resources
    return _cached_resources[cache_key]


def clear_cache() -> None:
    """Release the resources that `get_cached_resources` has cached."""
    _cached_resources.clear()
    _cached_contexts.close()
