"""The settings of an endpoint."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import ConfigDict, Field, model_validator

from gcdbench.data.class_names import parse_class_names
from gcdbench.data.tables import read_text
from gcdbench.errors import InputError
from gcdbench.models.base import check_pixel_units
from gcdbench.models.endpoint.decoding import ScoreType
from gcdbench.models.preprocessing import Normalization, Preprocessing
from gcdbench.settings import Count, ExpandedPath, Number, Positive, Settings

HEADERS_VARIABLE = "GCDBENCH_HEADERS"
CLIENT_SETTINGS = (
    *("max_requests", "rate", "workers", "timeout", "retries"),
    *("ignored_fields", "max_batch_size"),
)
"""The settings that cannot change a score, and are therefore no part of a run's key."""
TENSOR_SETTINGS = ("input_name", "datatype", "channels_last", "bgr", "mean", "std")


class EndpointSettings(Settings):
    """The settings that `Endpoint` and `model=endpoint` share."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    url: str
    """The address to which images are posted."""
    api: Literal["png", "kserve_v2", "tf_serving"] = "png"
    """The request format: one PNG file, or a model server's batch of tensors."""
    classes: list[str] | Annotated[int, Field(ge=2)] | ExpandedPath | None = None
    """The class names in order, a text file with one per line, a JSON file, or the class count."""
    field: str | None = None
    """The name of a form's file field. By default the PNG is the whole body."""
    scores: ScoreType | None = None
    """What the scores are. By default it is inferred from the first response."""
    ignored_fields: tuple[str, ...] = ()
    """Keys of unknown response fields that hold neither scores nor their labels."""
    input_name: str | None = None
    """The name of the input tensor. By default it is read from the server's metadata."""
    output_name: str | None = None
    """The output that holds the scores, if the model has several."""
    datatype: Literal["FP16", "FP32", "FP64", "UINT8", "BYTES"] | None = None
    """The input's datatype, where BYTES is a PNG in base64. By default the metadata's, or FP32."""
    channels_last: bool | None = None
    """Whether the input is [N,H,W,C]. By default the metadata's shape decides, or else the API."""
    bgr: bool = False
    """Whether the input is blue, green, red. `mean` and `std` are then in that order too."""
    mean: list[Number] | Number = 0
    """Subtracted from pixels in [0,1], for a floating-point input."""
    std: list[Positive] | Positive = 1
    """The pixels are then divided by this."""
    max_batch_size: Count = 8
    """The most images in one request to a model server. It is halved if the server rejects it."""
    deterministic: bool = False
    """Declares that the service adds no noise, so that successes need no confirmation."""
    max_requests: Count = 100_000
    """The cap on HTTP requests, retries included. Each holds up to `max_batch_size` images."""
    rate: Positive | None = None
    """The maximum number of HTTP requests per second, of which a batch is one."""
    workers: Count = 4
    """The maximum number of concurrent requests."""
    timeout: Positive = 30
    """The timeout of one request, in seconds."""
    retries: Annotated[int, Field(ge=0)] = 10
    """The maximum number of retries of one request, after a transient failure."""

    @model_validator(mode="after")
    def _check_api_settings(self) -> Self:
        if self.api != "png" and self.field:
            raise ValueError(f"api={self.api} sends no form. Remove the setting model.field")
        if self.api == "png" and (names := self.list_changed_settings(TENSOR_SETTINGS)):
            raise ValueError(
                f"api=png sends image files, and no tensor. Remove {' and '.join(names)}, or set "
                "model.api to kserve_v2 or tf_serving"
            )
        check_pixel_units(self.build_normalization())
        return self

    def list_changed_settings(self, names: Iterable[str]) -> list[str]:
        """Return the config key of each setting in `names` that differs from its default."""
        fields = EndpointSettings.model_fields
        return [f"model.{name}" for name in names if getattr(self, name) != fields[name].default]

    def build_normalization(self) -> Normalization:
        """Return `mean` and `std`, in the input's channel order."""
        mean, std = (
            value if isinstance(value, list) else [value] for value in (self.mean, self.std)
        )
        return Normalization(mean, std, "as set")

    def build_preprocessing(self, channels_last: bool) -> Preprocessing:
        normalization = self.build_normalization()
        rgb_normalization = normalization.reverse_channels() if self.bgr else normalization
        return Preprocessing(rgb_normalization, self.bgr, channels_last)

    def load_class_names(self) -> list[str] | None:
        """Return the names that `classes` specifies; for a count, the indices as strings."""
        if isinstance(self.classes, int):
            return list(map(str, range(self.classes)))
        if not isinstance(self.classes, Path):
            return self.classes
        if not self.classes.is_file():
            raise InputError(
                f"There is no file {self.classes}. Set model.classes to [a,b,...], or to a text "
                "file with one name per line."
            )
        text, is_json = read_text(self.classes), self.classes.suffix.lower() == ".json"
        try:
            names = parse_class_names(json.loads(text) if is_json else text.strip().splitlines())
        except json.JSONDecodeError as error:
            raise InputError(f"{self.classes} is not valid JSON: {error}.") from None
        if len(names or ()) < 2:
            raise InputError(f"{self.classes} must list at least 2 class names, one per line.")
        return names
