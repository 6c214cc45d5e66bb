"""The interface of model sources, and the choice of their preprocessing."""

import operator
import sys
from abc import abstractmethod
from pathlib import Path
from typing import Annotated, Any, ClassVar, NamedTuple, Self

import numpy as np
from pydantic import Field, model_validator

from gcdbench.data.image_io import InputFormat
from gcdbench.data.images import ImageSet
from gcdbench.data.sources import DataSource
from gcdbench.errors import InputError
from gcdbench.models.preprocessing import IDENTITY, Normalization, Preprocessing, Resizing
from gcdbench.runtime.outputs import Outputs
from gcdbench.settings import Count, ExpandedPath, Flag, Number, Positive, Settings
from gcdbench.storage.redaction import redact_secrets

PREPROCESSING_SETTINGS = ("mean", "std", "size")
MAX_MEAN, MAX_STD = 1, 10
"""Larger values are in 0-255 units."""


class LoadedModel(NamedTuple):
    """A loaded model."""

    network: Any
    """An nn.Module or a function of pixels [N,C,H,W] in [0,1]. It includes `preprocessing`."""
    input_format: InputFormat
    outputs: Outputs | None = "logits"
    definitions: tuple[Any, ...] = ()
    """The user's classes and functions that define it. Their source is part of a run's key."""
    class_names: list[str] | None = None
    files: tuple[Path, ...] = ()
    """Files that determine its outputs but that no setting names. They are part of the key."""
    preprocessing: Preprocessing = Preprocessing()

    def load_images(self, root: Path, dataset: DataSource) -> ImageSet:
        """Load `dataset` in this model's input format, with its class names and indices."""
        images = dataset.load(root, self.input_format, self.class_names)
        images.align_class_names(self.class_names)
        return images

    def describe_preprocessing(self) -> dict[str, Any]:
        """Return all that is applied between an image file and the network, as JSON values."""
        normalization, bgr, channels_last, resizing = self.preprocessing
        return {
            "mean": list(normalization.mean),
            "std": list(normalization.std),
            "channels_last": channels_last,
            "bgr": bgr,
            **({"network_size": list(resizing.size)} if resizing else {}),
        } | self.input_format.describe_resizing()

    def print_preprocessing(self, model_name: object) -> None:
        normalization = self.preprocessing.normalization
        if self.preprocessing.bgr:  # as in the settings
            normalization = normalization.reverse_channels()
        normalization_text = "no normalization" if normalization.is_identity() else "normalization"
        resizing = self.preprocessing.resizing
        steps = [
            self.input_format.format_resizing("model.attack_size" if resizing else "model.size"),
            f"{normalization_text}, {normalization.format_settings()} ({normalization.origin})",
        ]
        if self.preprocessing.bgr:
            steps.insert(1, "BGR channel order")
        if resizing:
            steps.insert(1, f"resized to {list(resizing.size)} inside the model ({resizing.mode})")
        if self.preprocessing.channels_last:
            steps.append("channels last")
        print_notice(f"preprocessing for {model_name}: {'; '.join(steps)}.")


class ModelSource(Settings):
    checkpoint: ExpandedPath | None = None
    """A file of weights that replaces the default ones."""

    is_identified_by_weights: ClassVar[bool] = True
    """False if the user's code, file or service determines the outputs, so that the weights'
    fingerprint does not identify the model."""
    live: ClassVar[bool] = False
    """True for a service, which may have changed since a run was stored."""

    @property
    def excluded_from_key(self) -> tuple[str, ...]:
        """The settings that are excluded from a run's key, since they change no output."""
        return ()

    @abstractmethod
    def load(self, root: Path) -> LoadedModel:
        """Load the model.

        Args:
            root: The data root, under which published weights are cached.

        Returns:
            The model. Its `network` takes pixels [N,C,H,W] in [0,1].

        Raises:
            InputError: If the weights are missing or do not fit, or the normalization is unknown.
        """

    def load_with_images(self, root: Path, dataset: DataSource) -> tuple[LoadedModel, ImageSet]:
        model = self.load(root)
        return model, model.load_images(root, dataset)


class LocalModelSource(ModelSource):
    """A model that runs in this process, and whose preprocessing the user can set."""

    mean: list[Number] | Number | None = None
    """Subtracted from pixels in [0,1]."""
    std: list[Positive] | Positive | None = None
    """The pixels are then divided by this."""
    size: Count | tuple[Count, Count] | None = None
    """Image files are scaled to cover this size, and center-cropped."""
    attack_size: Annotated[Count | tuple[Count, Count] | None, Field(exclude_if=operator.not_)] = (
        None
    )
    """The size at which images are attacked. The model then resizes them to its own size."""
    bgr: Flag = False
    """Whether the network takes blue, green, red. `mean` and `std` are then in that order too."""

    @model_validator(mode="before")
    @classmethod
    def _drop_null_settings(cls, settings: dict[str, Any]) -> dict[str, Any]:
        """A config's `mean: null` must not appear in `model_fields_set`."""
        return {
            name: value
            for name, value in settings.items()
            if value is not None or name not in PREPROCESSING_SETTINGS
        }

    @model_validator(mode="after")
    def _check_units(self) -> Self:
        check_pixel_units(self._override_normalization(IDENTITY))
        return self

    @property
    def excluded_from_key(self) -> tuple[str, ...]:
        return tuple(name for name in PREPROCESSING_SETTINGS if getattr(self, name) is None)

    @property
    def has_normalization_settings(self) -> bool:
        return bool({"mean", "std"} & self.model_fields_set)

    def load_with_images(self, root: Path, dataset: DataSource) -> tuple[LoadedModel, ImageSet]:
        model, images = super().load_with_images(root, dataset)
        self.check_image_size(model, images)
        return model, images

    def check_image_size(self, model: LoadedModel, images: ImageSet) -> None:
        """Raise InputError if the images have the model's channel count, but not its size."""
        channel_count, height, width = images.load(np.arange(1)).shape[1:]
        size = model.input_format.size
        if channel_count == model.input_format.channels and size not in (None, (height, width)):
            size_text = height if height == width else f"[{height},{width}]"
            raise InputError(
                f"The model takes images of size {list(size or ())}, but the dataset's are "
                f"{[height, width]}. To resize them inside the model, set "
                f"model.attack_size={size_text}. If it was trained at their size, set "
                f"model.size={size_text} alone."
            )

    def plan_preprocessing(
        self,
        input_format: InputFormat,
        normalization: Normalization,
        channels_last: bool = False,
        is_bgr: bool = False,
    ) -> tuple[InputFormat, Preprocessing]:
        """Return the format of the attacked images, and the steps from them to the network.

        Args:
            input_format: The network's own format.
            normalization: In the network's channel order.
            channels_last: Whether the network takes [N,H,W,C].
            is_bgr: Whether the network is known to take BGR, whatever the `bgr` setting.
        """
        if self.bgr and input_format.channels != 3:
            raise InputError(
                f"model.bgr=true needs 3 channels, but the model takes {input_format.channels}. "
                "Remove the setting."
            )
        if is_bgr := is_bgr or self.bgr:
            normalization = normalization.reverse_channels()
        resizing = None
        if self.attack_size:
            if not input_format.size:
                raise InputError(
                    "model.attack_size needs the size that the model takes, as in model.size=224."
                )
            mode = "bicubic" if input_format.interpolation == "bicubic" else "bilinear"
            resizing = Resizing(input_format.size, mode)
            input_format = InputFormat(input_format.channels, expand_size(self.attack_size))
        return input_format, Preprocessing(normalization, is_bgr, channels_last, resizing)

    def resolve_normalization(
        self,
        default_normalization: Normalization,
        stored_normalization: Normalization | None = None,
    ) -> Normalization:
        """Choose among the settings, `stored_normalization` and `default_normalization`.

        Settings may not contradict `stored_normalization`, except that mean=0 with std=1 declares
        that the network normalizes its input itself.
        """
        normalization = self._override_normalization(stored_normalization or default_normalization)
        if stored_normalization and not normalization.matches(stored_normalization):
            if not normalization.is_identity():
                raise InputError(
                    f"{normalization.format_settings()} contradict the normalization "
                    f"{stored_normalization.origin}: {stored_normalization.format_settings()}. "
                    "Drop those settings, or set "
                    "model.mean=0 model.std=1 if the network normalizes its input itself."
                )
            print_notice(
                f"the normalization {stored_normalization.origin} is not applied, as mean=0 and "
                "std=1."
            )
        return normalization

    def _override_normalization(self, base_normalization: Normalization) -> Normalization:
        overrides = {
            name: value if isinstance(value, list) else [value]
            for name, value in self
            if name in ("mean", "std") and name in self.model_fields_set
        }
        if not overrides:
            return base_normalization
        origin = (
            "as set"
            if len(overrides) == 2
            else f"{min(overrides)} as set; {base_normalization.origin}"
        )
        return base_normalization._replace(**overrides, origin=origin)


def check_pixel_units(normalization: Normalization) -> None:
    """Raise a ValueError unless the `mean` and `std` settings can apply to pixels in [0,1]."""
    mean, std, _ = normalization
    if not mean or not std:
        raise ValueError("model.mean and model.std need at least one value each")
    if is_in_byte_units(mean, std):
        scaled_normalization = Normalization(
            [value / 255 for value in mean], [value / 255 for value in std]
        )
        raise ValueError(
            f"{normalization.format_settings()} are in 0-255 units, but apply to "
            f"pixels in [0,1]. Divide both by 255: {scaled_normalization.format_settings()}"
        )


def is_in_byte_units(mean: Any, std: Any) -> bool:
    return bool(max(map(abs, mean)) > MAX_MEAN or max(std) > MAX_STD)


def expand_size(size: int | tuple[int, int] | None) -> tuple[int, int] | None:
    return (size, size) if isinstance(size, int) else size


def print_request_estimate(model: object, request_count: int) -> None:
    """Have a remote `model` print the number of requests that it may be sent."""
    if print_estimate := getattr(model, "print_request_estimate", None):
        print_estimate(request_count)


def print_notice(message: str) -> None:
    print(f"Note: {redact_secrets(message)}", file=sys.stderr)
