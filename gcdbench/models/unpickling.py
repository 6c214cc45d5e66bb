"""Reads the formats of torch.save, without running pickled code.

torch.load is not used. With `weights_only=True` it cannot read a subclass of dict or list, or
pickle protocol 4. With `weights_only=False` it chooses among loaders, some of which run code.
"""

import io
import pickle
import struct
import sys
import zipfile
from collections import Counter, OrderedDict
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from torch import Tensor

CONSTRUCTORS: dict[str, Any] = {
    "collections.OrderedDict": OrderedDict,
    "collections.Counter": Counter,
    "__builtin__.set": set,
    "__builtin__.complex": complex,
    "_codecs.encode": lambda text, _: str.encode(text, "latin1"),
    "torch.Size": torch.Size,
    "torch.device": torch.device,
    "torch._tensor._rebuild_from_type_v2": lambda rebuild, _, arguments, __: rebuild(*arguments),
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": lambda tensor, *_: tensor,
    "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
    "torch._utils._rebuild_parameter_with_state": lambda tensor, *_: tensor,
}
TENSOR_CONSTRUCTOR_NAMES = (
    "_rebuild_tensor",
    "_rebuild_tensor_v2",
    "_rebuild_tensor_v3",
    "_rebuild_qtensor",
)
"""The functions of torch._utils that only make a view of a storage."""
SYSTEM_MODULES = ("os", "posix", "nt", "sys")

type StorageId = tuple[str, torch.dtype]
type Storages = dict[StorageId, Tensor]
"""The bytes of each storage."""


class PickleStub(list[Any]):
    """Replaces an untrusted class or function. It keeps elements, items and public attributes."""

    attributes: dict[Any, Any] | None = None
    """The object's attributes, and its items if it is a dict."""

    __hash__ = object.__hash__  # type: ignore[assignment]

    def __new__(cls, *arguments: Any, **keywords: Any) -> Any:
        return super().__new__(cls)

    def __init__(self, *arguments: Any) -> None: ...

    def __setitem__(self, key: Any, value: Any) -> None:
        self.attributes = self.attributes or {}
        self.attributes[key] = value

    def __setstate__(self, state: Any) -> None:
        if isinstance(state, dict):
            attributes = {key: state[key] for key in state if not str(key).startswith("_")}
            self.attributes = attributes | (self.attributes or {})


class _CheckpointUnpickler(pickle.Unpickler):
    """Imports nothing, and calls only the constructors of containers and tensors.

    Its tensors are views of `storages`, which the caller fills afterwards. A pickle may modify any
    object that it receives, so it receives new functions and classes, and only the IDs of storages.
    """

    def __init__(self, file: BinaryIO, storages: Storages, encoding: str) -> None:
        super().__init__(file, encoding=encoding)
        self._storages = storages

    def find_class(self, module: str, name: str) -> Any:
        if constructor := CONSTRUCTORS.get(f"{module}.{name}"):
            return lambda *arguments: constructor(*arguments)
        match module:
            case "torch._utils" if name in TENSOR_CONSTRUCTOR_NAMES:
                return lambda storage_id, *arguments: getattr(torch._utils, name)(
                    self._wrap_storage(storage_id), *arguments
                )
            case "torch.storage" if name == "UntypedStorage":
                return torch.uint8
            case "torch" | "torch.cuda" if name.endswith("Storage"):
                return torch.serialization.StorageType(name).dtype
            case "torch" if isinstance(vars(torch).get(name), torch.dtype | torch.qscheme):
                return vars(torch)[name]
        return _create_stub_class()

    def persistent_load(self, persistent_id: Any) -> Any:
        match persistent_id:
            case "storage", torch.dtype() as dtype, str(key), _, int(length), *view:
                if any(view):
                    raise pickle.UnpicklingError(f"storage {key} is a view of another")
                if (key, dtype) not in self._storages:
                    # It is not resizable, so a view that exceeds it raises an error.
                    array = np.zeros(length * dtype.itemsize, np.uint8)
                    self._storages[key, dtype] = torch.from_numpy(array)
                return key, dtype
            case "module", *_:
                return _create_stub_class()
        raise pickle.UnpicklingError(f"unknown persistent id {persistent_id!r}")

    def _wrap_storage(self, storage_id: StorageId) -> Any:
        storage = self._storages[storage_id].untyped_storage()
        return torch.TypedStorage(wrap_storage=storage, dtype=storage_id[1], _internal=True)


class _ZipUnpickler(_CheckpointUnpickler):
    """Rejects a file that refers to the operating system, although a stub would be harmless."""

    def find_class(self, module: str, name: str) -> Any:
        if module in SYSTEM_MODULES:
            raise pickle.UnpicklingError(f"forbidden global {module}.{name}")
        return super().find_class(module, name)


def unpickle_checkpoint(path: Path) -> Any:
    """Return the content of a checkpoint, with a `PickleStub` for each object of another class."""
    with path.open("rb") as file:
        return _read_zip_format(file) if zipfile.is_zipfile(path) else _read_legacy_format(file)


def _read_zip_format(file: BinaryIO) -> Any:
    """Read an archive of one pickle and a record for each storage."""
    archive: Any = torch._C.PyTorchFileReader(file)  # zipfile rejects those saved without CRC-32
    storages: Storages = {}
    content = _ZipUnpickler(io.BytesIO(archive.get_record("data.pkl")), storages, "utf-8").load()
    byte_order = archive.get_record("byteorder") if archive.has_record("byteorder") else b"little"
    for (key, dtype), storage in storages.items():
        _fill_storage(storage, archive.get_record(f"data/{key}"))
        if byte_order.decode() != sys.byteorder:
            storage.untyped_storage().byteswap(dtype)
    return content


def _read_legacy_format(file: BinaryIO) -> Any:
    """Read the format of PyTorch before 1.6.

    It is five pickles, and then the length and the bytes of each storage that the last one lists.
    """
    storages: Storages = {}
    *_, content, keys = (_CheckpointUnpickler(file, storages, "latin1").load() for _ in range(5))
    dtypes = dict(storages.keys())
    if sorted(keys) != sorted(dtypes):
        raise pickle.UnpicklingError(f"expected {len(dtypes)} storages, got {len(keys)}")
    for key in keys:
        (length,) = struct.unpack("<q", file.read(8))
        _fill_storage(storages[key, dtypes[key]], file.read(length * dtypes[key].itemsize))
    return content


def _fill_storage(storage: Tensor, content: bytes) -> None:
    if len(content) != len(storage):
        raise pickle.UnpicklingError(f"expected {len(storage)} bytes, got {len(content)}")
    storage.numpy()[:] = np.frombuffer(content, np.uint8)


def _create_stub_class() -> type:
    return type("PickleStub", (PickleStub,), {})
