"""Reads a checkpoint into a flat dict, without running pickled code."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from gcdbench.errors import InputError
from gcdbench.models.formats import (
    PICKLED_CHECKPOINT,
    SAFETENSORS,
    detect_file_format,
    is_serialized_model,
)
from gcdbench.models.unpickling import PickleStub, unpickle_checkpoint

Checkpoint = dict[str, Any]
"""A slash follows the key of each nested dict, as in 'state_dict/model.fc.bias'."""


def read_checkpoint(path: Path) -> Checkpoint:
    file_format = detect_file_format(path)
    if is_serialized_model(path):
        raise InputError(
            f"{path} is {file_format}, not bare weights. Give it as model=custom "
            "model.checkpoint=FILE, with no model.factory."
        )
    if file_format not in (PICKLED_CHECKPOINT, SAFETENSORS):
        raise InputError(f"{path} is {file_format}.")
    try:
        read_content = _read_safetensors if file_format == SAFETENSORS else unpickle_checkpoint
        content = read_content(path)
        if isinstance(content, PickleStub) and content.attributes:
            content = content.attributes
        if isinstance(content, list | tuple):
            content = dict(enumerate(content))
        checkpoint = dict(_flatten_entries(content, "")) if isinstance(content, Mapping) else {}
    except Exception as error:  # each kind of corruption raises a different exception
        raise InputError(
            f"{path} starts like {file_format}, but is corrupt or needs pickled code to load. "
            "Download it again, or save the model's state_dict() with torch.save's defaults."
        ) from error
    if not any(isinstance(value, torch.Tensor) for value in checkpoint.values()):
        raise InputError(
            f"{path} holds no plain tensors. It may be a pickled model, which would run code to "
            "load. Save the model's state_dict(), or export it to ONNX."
        )
    return checkpoint


def _read_safetensors(path: Path) -> dict[str, Any]:
    with safe_open(path, "pt") as file:
        tensors = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118
        return {"__metadata__": file.metadata()} | tensors if file.metadata() else tensors


def _flatten_entries(
    entries: Mapping[Any, Any], prefix: str, ancestor_ids: tuple[int, ...] = ()
) -> Iterator[tuple[str, Any]]:
    for key, value in entries.items():
        if id(value) in ancestor_ids:
            continue
        children = None if str(key).endswith("_extra_state") else _get_children(value)
        if children:
            yield from _flatten_entries(children, f"{prefix}{key}/", (*ancestor_ids, id(value)))
        else:
            yield f"{prefix}{key}", value


def _get_children(value: Any) -> Mapping[Any, Any] | None:
    """Pickled objects count as dicts: stored arguments or transforms may hold a normalization."""
    if isinstance(value, PickleStub):
        return value.attributes
    if isinstance(value, list | tuple) and value and isinstance(value[0], PickleStub):
        return {index: item for index, item in enumerate(value) if _get_children(item)}
    return value if isinstance(value, Mapping) else None
