"""Images in a .npy or .npz file. The array is memory-mapped, and read one image at a time."""

import shutil
import warnings
import zipfile
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from gcdbench.data.adapters import IMAGE_KEYS, LABEL_KEYS
from gcdbench.data.arrays import convert_to_unit_floats, validate_images
from gcdbench.data.image_io import MAX_16_BIT_VALUE, InputFormat
from gcdbench.data.images import ImageSet, Indices
from gcdbench.data.selection import Selection, choose_name, encode_labels, is_other_split
from gcdbench.data.tables import parse_class_index, read_column
from gcdbench.errors import InputError, summarize_error

ARRAY_SUFFIXES = (".npy", ".npz")
CHECKED_IMAGE_COUNT = 16
"""The range of this many images is checked at once, and that of the others when they are read."""
READ_ERRORS = OSError, ValueError, EOFError, zipfile.BadZipFile


class MappedImages(ImageSet):
    """The images at `rows` of `array` [N,H,W,C], converted to `input_format` as files are."""

    def __init__(
        self, array: np.ndarray, labels: Indices, rows: Indices, input_format: InputFormat
    ) -> None:
        self.array, self.rows, self.input_format = array, rows, input_format
        self.labels = torch.from_numpy(labels[rows])

    def load(self, indices: Indices) -> Tensor:
        return torch.stack([self._read_pixels(row) for row in self.rows[indices]])

    def _read_pixels(self, row: int) -> Tensor:
        samples = self.array[row].astype(self.array.dtype.newbyteorder("="))
        if samples.dtype == np.uint16:
            samples = samples.astype(np.float32) / MAX_16_BIT_VALUE
        # Validated as one row of values, since the channel axis is already known.
        pixels = validate_images(samples.reshape(1, 1, 1, -1)).view(samples.shape)
        channel_count, size = self.input_format.channels, self.input_format.size
        has_size = size in (None, samples.shape[:2])
        if has_size and samples.shape[2] == channel_count:
            return convert_to_unit_floats(pixels.permute(2, 0, 1))
        input_format = InputFormat(channel_count) if has_size else self.input_format
        if samples.dtype != np.uint8:
            return input_format.convert_image(pixels.float().numpy() * MAX_16_BIT_VALUE)
        image = Image.fromarray(samples[..., 0] if samples.shape[2] == 1 else samples)
        return convert_to_unit_floats(input_format.convert_image(image))


def read_array_file(
    path: Path, selection: Selection, input_format: InputFormat
) -> tuple[ImageSet, list[str]]:
    """Return the images of a .npy or .npz file, and the names that their labels index."""
    shapes = _read_shapes(path)
    if not (image_names := [name for name, shape in shapes.items() if len(shape) in (3, 4)]):
        raise InputError(
            f"{path} holds arrays of shape {list(shapes.values())}, and no images. Reshape them to "
            "[N,H,W,C], [N,C,H,W] or [N,H,W]."
        )
    image_names, split = selection.select_split(image_names, path)
    image_name = choose_name(image_names, IMAGE_KEYS, f"the images of {path}", "dataset.split")
    array = _move_channels_last(_map_array(path, image_name), path, input_format.channels)
    labels = _read_labels(path, shapes, len(array), selection.labels, split)
    names, labels = encode_labels(labels, len(array), path)
    images = MappedImages(array, labels, selection.select_rows(labels, path), input_format)
    try:
        images.load(np.arange(min(len(images), CHECKED_IMAGE_COUNT)))
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    if (size := input_format.size) and size[0] * size[1] > array.shape[1] * array.shape[2]:
        warnings.warn(
            f"The images of {path} are enlarged to {list(size)} before the attack. To attack them "
            f"at their own size, set 'model.attack_size=[{array.shape[1]},{array.shape[2]}]'.",
            stacklevel=2,
        )
    return images, names


def _read_labels(
    path: Path, shapes: dict[str, tuple[int, ...]], count: int, source: Path | None, split: str
) -> np.ndarray:
    """Read labels from the file `source`, else from the archive, else from labels.npy."""
    if source and source.is_file():
        if source.suffix.lower() not in ARRAY_SUFFIXES:
            cells = list(read_column(source).values())
            cells = cells[1:] if len(cells) == count + 1 and cells[0].isalpha() else cells
            return np.array([parse_class_index(cell) or cell for cell in cells])
        path, shapes, source = source, _read_shapes(source), None
    names = [name for name, shape in shapes.items() if len(shape) in (1, 2)]
    if len(shapes) > 1 and not source:
        names = [name for name in names if not is_other_split(name, split)]
    if not names and not source:
        if (default_path := path.with_name("labels.npy")).is_file() and default_path != path:
            return _read_labels(default_path, {}, count, default_path, split)
        raise InputError(f"{path} holds no labels. Give their file as dataset.labels=labels.npy.")
    if not source:
        names = [name for name in names if split in name.lower()] or names
        names = [name for name in names if shapes[name][0] == count] or names
    name = choose_name(names, LABEL_KEYS, f"the labels of {path}", "dataset.labels", source)
    return np.array(_map_array(path, name))


def _move_channels_last(array: np.ndarray, path: Path, model_channel_count: int) -> np.ndarray:
    if array.ndim == 3:
        return array[..., None]
    first, last = array.shape[1], array.shape[3]
    ranks = [(count == model_channel_count, count in (1, 3), count <= 4) for count in (first, last)]
    if ranks[0] == ranks[1] and not (first == last == 1):
        raise InputError(
            f"{path} has images of shape {list(array.shape[1:])}, and it is ambiguous which axis "
            f"holds the {model_channel_count} channels of the model. Save them as image files."
        )
    return array.transpose(0, 2, 3, 1) if ranks[0] > ranks[1] else array


def _read_shapes(path: Path) -> dict[str, tuple[int, ...]]:
    """Return the shape of each array by name, from the headers alone."""
    try:
        if path.suffix.lower() == ".npy":
            with path.open("rb") as file:
                return {path.stem: _read_header(file)[0]}
        with zipfile.ZipFile(path) as archive:
            return {
                name.removesuffix(".npy"): _read_header(archive.open(name))[0]
                for name in archive.namelist()
            }
    except READ_ERRORS as error:
        raise _build_read_error(path, error) from error


def _map_array(path: Path, name: str) -> np.ndarray:
    """Memory-map an array. A member of an archive is first extracted to a temporary file."""
    try:
        if path.suffix.lower() == ".npy":
            with path.open("rb") as file:
                return _map_file(file)
        with zipfile.ZipFile(path) as archive, TemporaryFile() as file:
            shutil.copyfileobj(archive.open(f"{name}.npy"), file)
            file.seek(0)
            return _map_file(file)
    except READ_ERRORS as error:
        raise _build_read_error(path, error) from error


def _map_file(file: Any) -> np.ndarray:
    shape, is_fortran_order, dtype = _read_header(file)
    if dtype.hasobject:
        raise ValueError("it holds pickled objects")
    return np.memmap(file, dtype, "r", file.tell(), shape, "F" if is_fortran_order else "C")


def _read_header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    if np.lib.format.read_magic(file) == (1, 0):
        return np.lib.format.read_array_header_1_0(file)
    return np.lib.format.read_array_header_2_0(file)


def _build_read_error(path: Path, error: Exception) -> InputError:
    return InputError(
        f"Cannot read {path}: {summarize_error(error)}. Download it again, or write it with "
        "numpy.save or numpy.savez from arrays of numbers or of str."
    )
