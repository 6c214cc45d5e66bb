"""Saves settings that contain tensors as one safetensors file. Loading executes no code."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from pydantic import TypeAdapter
from torch import Tensor

from gcdbench.errors import InputError
from gcdbench.settings import Settings
from gcdbench.storage.atomic import write_atomic
from gcdbench.storage.stored_names import get_stored_path


def save_settings(settings: Settings, path: Path) -> None:
    tensors: dict[str, Tensor] = {}
    metadata = {"settings": json.dumps(_serialize_value(settings, tensors))}
    write_atomic(path, safetensors.torch.save(tensors, metadata))


def load_settings(path: Path) -> Any:
    try:
        with safetensors.safe_open(path, "pt") as file:
            return _deserialize_value(json.loads((file.metadata() or {})["settings"]), file)
    except (OSError, KeyError, json.JSONDecodeError, safetensors.SafetensorError) as error:
        raise InputError(
            f"{path} is not a saved defense ({error}). Write one with Defense.save()."
        ) from error


def are_equal(first: Any, second: Any) -> bool:
    """Compare two values recursively, with tensors compared element by element."""
    if isinstance(first, Tensor) or isinstance(second, Tensor):
        return type(first) is type(second) and torch.equal(first.cpu(), second.cpu())
    if isinstance(first, Settings) and type(first) is type(second):
        return are_equal(list(first), list(second))
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(
            are_equal(first[key], second[key]) for key in first
        )
    if isinstance(first, list | tuple) and type(first) is type(second):
        return len(first) == len(second) and all(map(are_equal, first, second))
    return bool(first == second)


def find_subclasses(cls: type[Settings]) -> Iterator[type[Settings]]:
    """Yield all imported subclasses of `cls`, recursively."""
    for subclass in cls.__subclasses__():
        yield subclass
        yield from find_subclasses(subclass)


def _serialize_value(value: Any, tensors: dict[str, Tensor]) -> Any:
    """Convert `value` to JSON values. Its tensors are added to `tensors` and referenced by key."""
    if isinstance(value, Tensor):
        tensors[key := str(len(tensors))] = value.detach().cpu().contiguous().clone()
        return {"_tensor_": key}
    if isinstance(value, Settings):
        header = {"_class_": get_stored_path(type(value)), "_version_": value.version}
        return _serialize_value(dict(value), tensors) | header
    if isinstance(value, dict):
        if invalid_keys := [key for key in value if not isinstance(key, str)]:
            raise InputError(f"Cannot save a dict with the key {invalid_keys[0]!r}; use str keys.")
        return {key: _serialize_value(item, tensors) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_serialize_value(item, tensors) for item in value]
    if isinstance(value, float):  # pydantic would convert infinity to null
        return value
    try:
        return TypeAdapter(Any).dump_python(value, mode="json")
    except (RuntimeError, ValueError) as error:
        raise InputError(
            f"A setting of type {type(value).__name__} cannot be saved; use tensors."
        ) from error


def _deserialize_value(value: Any, file: Any) -> Any:
    if isinstance(value, list):
        return [_deserialize_value(item, file) for item in value]
    if not isinstance(value, dict):
        return value
    if "_tensor_" in value:
        return file.get_tensor(value["_tensor_"]).clone()
    fields = {key: _deserialize_value(item, file) for key, item in value.items()}
    if "_class_" not in fields:
        return fields
    return _find_class(fields.pop("_class_"), fields.pop("_version_"))(**fields)


def _find_class(stored_path: str, version: int) -> type[Settings]:
    """Search the imported classes only: a file must not trigger an import."""
    cls = {get_stored_path(cls): cls for cls in find_subclasses(Settings)}.get(stored_path)
    if cls is None:
        raise InputError(f"The file holds a {stored_path}. Import that class before loading it.")
    if cls.version != version:
        raise InputError(
            f"The file holds version {version} of {cls.__name__}; expected version {cls.version}. "
            "Fit and save it again."
        )
    return cls
