"""Describes every input that can change a result, and compares such descriptions."""

import json
import os
from collections.abc import Iterator
from hashlib import file_digest
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor, nn

from gcdbench.data.images import ImageSet
from gcdbench.experiment.code_fingerprints import fingerprint_code
from gcdbench.settings import Settings, is_builtin
from gcdbench.storage import redaction
from gcdbench.storage.stored_names import get_stored_name


class Description(dict[str, Any]):
    """The JSON values that identify a model, a defense or an attack."""

    default_valued_names: frozenset[str] = frozenset()
    """An older record may lack these settings: a new setting's default keeps the old behavior."""

    def copy_with(self, *removed_keys: str, **updates: Any) -> "Description":
        """Return a copy without `removed_keys` and with `updates`."""
        description = Description(
            {key: value for key, value in self.items() if key not in removed_keys} | updates
        )
        description.default_valued_names = self.default_valued_names
        return description


def describe_settings(settings: Settings, *excluded_names: str) -> Description:
    """Describe a method's class, version, settings, referenced files and any user code."""
    cls = type(settings)
    setting_values = {key: value for key, value in settings if key not in excluded_names}
    for name, field in cls.model_fields.items():
        if name in setting_values and field.exclude_if and field.exclude_if(setting_values[name]):
            del setting_values[name]
    redaction.register_secrets(setting_values)
    description = Description(
        _convert_to_json_value(setting_values)
        | {"class": get_stored_name(cls), "version": settings.version}
    )
    description.default_valued_names = frozenset(
        name
        for name, field in cls.model_fields.items()
        if name in setting_values
        and not field.is_required()
        and description[name]
        == _convert_to_json_value(field.get_default(call_default_factory=True))
    )
    if not is_builtin(cls):
        description |= {"module": cls.__module__, "code": fingerprint_code([cls])}
    if file_fingerprints := list(map(fingerprint_file, _iterate_named_files(setting_values))):
        description["files"] = hash_description(file_fingerprints)
    return description


def matches_description(stored_description: Any, expected: Any) -> bool:
    """Return whether `stored_description` equals `expected`, ignoring newer default settings."""
    if isinstance(expected, dict) and isinstance(stored_description, dict):
        required_keys = expected.keys() - getattr(expected, "default_valued_names", set())
        return required_keys <= stored_description.keys() <= expected.keys() and all(
            matches_description(value, expected[name]) for name, value in stored_description.items()
        )
    if isinstance(expected, list) and isinstance(stored_description, list):
        return len(stored_description) == len(expected) and all(
            map(matches_description, stored_description, expected)
        )
    return bool(stored_description == expected)


def list_user_classes(description: Any) -> list[str]:
    """Return the name and code fingerprint of each user's class within a description."""
    if isinstance(description, list):
        return [name for element in description for name in list_user_classes(element)]
    if not isinstance(description, dict):
        return []
    nested_classes = list_user_classes(list(description.values()))
    if "module" not in description:
        return nested_classes
    return [
        " ".join(str(description.get(key)) for key in ("module", "class", "code")),
        *nested_classes,
    ]


def _convert_to_json_value(value: Any) -> Any:
    if isinstance(value, Settings):
        return describe_settings(value)
    if isinstance(value, dict):
        return {str(name): _convert_to_json_value(element) for name, element in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_convert_to_json_value, value))
    if isinstance(value, nn.Module):
        return fingerprint_weights(value)
    if isinstance(value, Tensor | np.ndarray):
        return xxhash.xxh3_64_hexdigest(_get_tensor_bytes(torch.as_tensor(value)))
    if type(value) is int:
        return redaction.redact_number(value)
    return value if isinstance(value, int | float | None) else redaction.redact_secrets(str(value))


def _iterate_named_files(value: Any) -> Iterator[Path]:
    if isinstance(value, dict | list | tuple):
        for element in value.values() if isinstance(value, dict) else value:
            yield from _iterate_named_files(element)
    # Unlike Path's, these two functions accept any string without raising.
    elif isinstance(value, str | Path) and os.path.isfile(path := os.path.expanduser(value)):  # noqa: PTH111, PTH113
        yield Path(path)


def hash_description(description: Any) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(description, sort_keys=True, default=str).encode())


def hash_image(images: ImageSet, index: int) -> str:
    return xxhash.xxh3_64_hexdigest(images.read_content(index))


def fingerprint_file(path: Path) -> str:
    with path.open("rb") as file:
        return file_digest(file, xxhash.xxh3_64).hexdigest()


def fingerprint_weights(network: Any) -> str:
    hasher = xxhash.xxh3_64()
    if isinstance(network, nn.Module):
        for name, tensor in [*network.named_parameters(), *network.named_buffers()]:
            hasher.update(f"{name} {tensor.dtype}".encode())
            hasher.update(_get_tensor_bytes(tensor))
    return hasher.hexdigest()


def _get_tensor_bytes(tensor: Tensor) -> memoryview:
    return tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data
