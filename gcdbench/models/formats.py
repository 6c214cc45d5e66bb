"""Detects the format of a model file from its content. This module does not import torch."""

import zipfile
from pathlib import Path

ONNX, TORCHSCRIPT, EXPORTED_PROGRAM = (
    "an ONNX model",
    "a TorchScript model",
    "a torch.export program",
)
SAFETENSORS, PICKLED_CHECKPOINT = "a safetensors file", "a PyTorch checkpoint"

_FORMATS_BY_ZIP_MEMBER = {
    "constants.pkl": TORCHSCRIPT,
    "archive_format": EXPORTED_PROGRAM,
    "serialized_exported_program.json": EXPORTED_PROGRAM,
    "data.pkl": PICKLED_CHECKPOINT,
    "model.weights.h5": "a Keras model. Export it to ONNX",
}
_SIGNATURES = [  # offset, magic bytes, format
    (8, b'{"', SAFETENSORS),
    (0, b"PK\x03\x04", "truncated, as by half a download. Download it again"),
    (0, b"\x80", PICKLED_CHECKPOINT),
    (0, b"version https://git-lfs", "a Git LFS pointer. Fetch the file with git lfs pull"),
    (0, b"\x89HDF", "an HDF5 file, as from Keras. Export the model to ONNX"),
    (4, b"TFL3", "a TensorFlow Lite model. Convert it to ONNX"),
    (0, b"\x1f\x8b", "compressed with gzip. Decompress it"),
    (4, b"ORTM", ONNX),
    (0, b"\x08", ONNX),
]


def detect_file_format(path: Path) -> str:
    """Return one of the format constants, or else a completion of '<path> is ...' with a hint."""
    if path.is_dir():
        return "a directory. Name the file in it, or use model=huggingface model.name=DIRECTORY"
    if not path.is_file():
        return "missing. Check the path"
    if members := _list_zip_members(path):
        matching_formats = (
            file_format
            for member, file_format in _FORMATS_BY_ZIP_MEMBER.items()
            if member in members
        )
        return next(matching_formats, "a zip archive, but no checkpoint. Extract it")
    with path.open("rb") as file:
        header = file.read(512)
    if not header:
        return "empty. Download it again"
    if header.lstrip().startswith(b"<") and b"html" in header.lower():
        return "a web page, saved in place of the file. Download it again"
    matching_formats = (
        file_format
        for offset, magic, file_format in _SIGNATURES
        if header.startswith(magic, offset)
    )
    return next(matching_formats, "in no format of weights that is supported")


def is_serialized_model(path: Path) -> bool:
    """Return whether the file holds the computation graph as well as the weights."""
    return detect_file_format(path.expanduser()) in (ONNX, TORCHSCRIPT, EXPORTED_PROGRAM)


def _list_zip_members(path: Path) -> set[str]:
    try:
        with zipfile.ZipFile(path) as archive:
            return {name.rpartition("/")[2] for name in archive.namelist()}
    except zipfile.BadZipFile:
        return set()
