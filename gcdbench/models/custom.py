"""A user's own model: a serialized model, a module with its weights, or a plain function."""

from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import nn

from gcdbench.data.class_names import parse_class_names
from gcdbench.data.image_io import InputFormat
from gcdbench.data.images import ImageSet
from gcdbench.data.sources import DataSource
from gcdbench.errors import InputError
from gcdbench.models.base import LoadedModel, LocalModelSource, expand_size
from gcdbench.models.checkpoints import read_checkpoint
from gcdbench.models.formats import is_serialized_model
from gcdbench.models.preprocessing import IDENTITY, Normalization
from gcdbench.models.serialized import (
    CHANNEL_COUNTS,
    Layout,
    OnnxModule,
    RawModel,
    load_serialized_model,
)
from gcdbench.models.state_dict import load_state_dict
from gcdbench.runtime.modules import list_modules, set_eval_mode
from gcdbench.runtime.outputs import Outputs
from gcdbench.settings import Count, Number, Positive, import_object

TRIAL_BATCH_SIZES = (2, 1, 4, 8, 16, 32, 64)


class Custom(LocalModelSource):
    """A model given as `checkpoint` alone, as `factory`, or as `function`."""

    factory: str | None = None
    """The import path of a class or function that returns the model."""
    args: dict[str, Any] = {}  # noqa: RUF012 (pydantic copies defaults)
    """The factory's keyword arguments."""
    function: str | None = None
    """The import path of a function from images [N,C,H,W] to scores."""
    mean: list[Number] | Number | None = 0.0
    """Subtracted from pixels in [0,1]. If it is not set, the checkpoint's applies."""
    std: list[Positive] | Positive | None = 1.0
    """The pixels are then divided by this. If it is not set, the checkpoint's applies."""
    channels: Count | None = None
    """The input channel count. By default it is detected."""
    channels_last: bool | None = None
    """Whether the model takes [N,H,W,C]. For a serialized model it is detected."""
    outputs: Outputs | None = None
    """The type of its scores, and which of several outputs holds them."""
    deterministic: bool = False
    """Declares that it has no noise, so that a misclassification needs no confirmation."""

    version: ClassVar[int] = 2
    is_identified_by_weights: ClassVar[bool] = False

    @property
    def excluded_from_key(self) -> tuple[str, ...]:
        return ()  # stored keys of this source hold `size` even if it is None

    def load(self, root: Path) -> LoadedModel:
        return self._select_model(self._build_candidates()[0])

    def load_with_images(self, root: Path, dataset: DataSource) -> tuple[LoadedModel, ImageSet]:
        """Choose the first input layout that the model accepts, if it declares none."""
        candidates, image_sets = self._build_candidates(), {}
        for model in candidates:
            if model.input_format not in image_sets:
                image_sets[model.input_format] = model.load_images(root, dataset)
            if len(candidates) == 1 or _accepts_images(model, image_sets[model.input_format]):
                break
        else:
            model = candidates[0]  # the likeliest layout raises the most relevant error
        self.check_image_size(model, image_sets[model.input_format])
        return self._select_model(model), image_sets[model.input_format]

    def _select_model(self, model: LoadedModel) -> LoadedModel:
        """Validate and print the preprocessing of the candidate that is used."""
        model.preprocessing.normalization.check_channel_count(model.input_format.channels)
        model.print_preprocessing(self.factory or self.function or self.checkpoint)
        return model

    def _build_candidates(self) -> list[LoadedModel]:
        raw_model = self._load_raw_model()
        normalization = self.resolve_normalization(IDENTITY, raw_model.stored_normalization)
        overrides = {
            name: value for name in Layout._fields if (value := getattr(self, name)) is not None
        }
        layouts = dict.fromkeys(layout._replace(**overrides) for layout in raw_model.layouts)
        value_count = max(len(normalization.mean), len(normalization.std))
        value_count = 3 if self.bgr else value_count
        compatible_layouts = [layout for layout in layouts if value_count in (1, layout.channels)]
        return [
            self._build_model(raw_model, layout, normalization)
            for layout in compatible_layouts or layouts
        ]

    def _build_model(
        self, raw_model: RawModel, layout: Layout, normalization: Normalization
    ) -> LoadedModel:
        input_format, preprocessing = self.plan_preprocessing(
            InputFormat(layout.channels, expand_size(self.size) or raw_model.size),
            normalization,
            layout.channels_last,
        )
        network = preprocessing.wrap_network(raw_model.network)
        if isinstance(raw_model.network, OnnxModule):  # elsewhere `bits` may describe the weights
            network.bits = raw_model.network.bits
        if self.deterministic:
            network.deterministic = True
        return LoadedModel(
            network,
            input_format,
            self.outputs,
            raw_model.definitions,
            raw_model.class_names,
            raw_model.files,
            preprocessing,
        )

    def _load_raw_model(self) -> RawModel:
        if self.factory and self.function:
            raise InputError("Give model.factory or model.function, not both.")
        if import_path := self.factory or self.function:
            return self._instantiate_model(import_object(import_path))
        if self.checkpoint and is_serialized_model(self.checkpoint):
            return load_serialized_model(self.checkpoint)
        if self.checkpoint:
            read_checkpoint(self.checkpoint)  # raises if the file holds no weights either
            raise InputError(
                f"{self.checkpoint} holds weights alone. Name their model too, as "
                "model.factory=module.Class or model=timm model.name=NAME."
            )
        raise InputError("Give the model as model.checkpoint, model.factory or model.function.")

    def _instantiate_model(self, definition: Any) -> RawModel:
        try:
            network = definition if self.function else definition(**self.args)
        except TypeError as error:
            raise InputError(
                f"{self.factory}: {error}. Give it +model.args.NAME=VALUE, or if it takes images, "
                "name it as model.function."
            ) from error
        if not isinstance(network, nn.Module) and (self.checkpoint or not callable(network)):
            raise InputError(
                f"{self.factory or self.function} must give an nn.Module or, without a checkpoint, "
                f"a function; got {type(network)}."
            )
        stored_normalization = None
        if path := self.checkpoint:
            stored_normalization = load_state_dict(
                network, read_checkpoint(path), path, self.has_normalization_settings
            )
        layers = list_modules(network)
        return RawModel(
            network,
            list(map(Layout, self._infer_channel_counts(network, layers))),
            class_names=parse_class_names(getattr(network, "class_names", None)),
            definitions=tuple(
                member if hasattr(member, "__qualname__") else type(member)
                for member in (definition, network, *layers)
            ),
            stored_normalization=stored_normalization,
        )

    def _infer_channel_counts(self, network: Any, layers: list[nn.Module]) -> tuple[int, ...]:
        first_conv = next((layer for layer in layers if isinstance(layer, nn.Conv2d)), None)
        if first_conv and first_conv.in_channels <= 4:
            return (first_conv.in_channels,)
        if isinstance(self.mean, list) and len(self.mean) > 1:
            return (len(self.mean),)
        if hasattr(network, "print_request_estimate"):  # a remote model is sent no trial inputs
            return (3,)
        return (1, 3, 4) if isinstance(self.mean, list) else CHANNEL_COUNTS


def _accepts_images(model: LoadedModel, images: ImageSet) -> bool:
    """Return whether some batch size gives one row per image.

    A reshape in the model may turn channels into rows.
    """
    network, image = model.network, images.load(np.arange(1))
    if image.shape[1] != model.input_format.channels:
        return False
    batch_sizes: tuple[int, ...] = TRIAL_BATCH_SIZES[:2]
    if isinstance(network, nn.Module):
        set_eval_mode(network)
        image = image.to(network.get_buffer("mean"))
        fixed_batch_size = getattr(network, "fixed_batch", None)
        batch_sizes = (fixed_batch_size,) if fixed_batch_size else TRIAL_BATCH_SIZES
    for batch_size in batch_sizes:
        with torch.no_grad(), suppress(Exception):  # a model may raise anything on a wrong shape
            output = network(image.repeat(batch_size, 1, 1, 1))
            return getattr(output, "ndim", 0) != 2 or len(output) == batch_size
    return False
