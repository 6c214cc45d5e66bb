"""Validated, immutable settings: the base class of every attack, defense, model and dataset."""

import operator
from fractions import Fraction
from pathlib import Path
from pkgutil import resolve_name
from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from gcdbench.errors import InputError, suggest_name


def _parse_fraction(value: object) -> object:
    try:
        return float(Fraction(value)) if isinstance(value, str) else value
    except ZeroDivisionError:
        raise ValueError("the fraction divides by zero") from None


Number = Annotated[float, BeforeValidator(_parse_fraction), Field(allow_inf_nan=False)]
"""A finite float, which may be given as a fraction such as "8/255"."""
NonNegative = Annotated[Number, Field(ge=0)]
Positive = Annotated[Number, Field(gt=0)]
Count = Annotated[int, Field(ge=1)]
Flag = Annotated[bool, Field(exclude_if=operator.not_)]
"""A setting that enters a run's key only if it is true."""
Seed = Annotated[int, Field(ge=0)]
ExpandedPath = Annotated[Path, BeforeValidator(lambda path: Path(str(path)).expanduser())]


def is_builtin(cls: type) -> bool:
    """Return whether `cls` is defined in this package."""
    return cls.__module__.partition(".")[0] == "gcdbench"


class Settings(BaseModel):
    """An immutable object whose annotated class attributes are its settings.

    Args:
        **settings: The values of those attributes.

    Raises:
        InputError: A setting is unknown, missing or invalid.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    version: ClassVar[int] = 1
    """Part of a run's key. Increment it with any code change that alters results."""

    def __init__(self, **settings: Any) -> None:
        try:
            super().__init__(**settings)
        except ValidationError as error:
            error_text = " ".join(self._format_error(details) for details in error.errors())
            raise InputError(f"{type(self).__name__}: {error_text}") from None

    @classmethod
    def _format_error(cls, details: Any) -> str:
        setting_name = str(details["loc"][0]) if details["loc"] else ""
        if details["type"] == "extra_forbidden":
            hint = suggest_name(setting_name, cls.model_fields)
            return f"there is no setting {setting_name!r}. {hint}"
        if details["type"] == "missing" or details["input"] is None:
            return f"the setting {setting_name!r} is required."
        message = details["msg"].removeprefix("Value error, ").rstrip(".")
        return f"{setting_name}={details['input']!r}: {message}." if setting_name else f"{message}."


def import_object(path: str) -> Any:
    """Import the object at a dotted `path`, such as "my_model.Net"."""
    try:
        return resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(
            f"Cannot import {path!r}: {error}. Give it as module.Name, with the module in the "
            "working directory or on PYTHONPATH."
        ) from error


def instantiate_config(config: Any) -> Any:
    """Instantiate each `_target_` in `config` recursively, with its sibling keys as settings."""
    if isinstance(config, list):
        return list(map(instantiate_config, config))
    if not (isinstance(config, dict) and "_target_" in config):
        return config
    metadata_keys = ("_target_", "_name_", "_catalog_", "tuned")
    settings = {
        key: instantiate_config(value) for key, value in config.items() if key not in metadata_keys
    }
    return import_object(config["_target_"])(**settings)
