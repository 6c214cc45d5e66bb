"""A directory of image files: one subdirectory per class, or flat with a label file."""

import warnings
from collections.abc import Iterator, Sequence
from hashlib import sha256
from os.path import realpath
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor

from gcdbench.data.arrays import convert_to_unit_floats, validate_images
from gcdbench.data.class_names import ClassOrder, assign_class_indices, normalize_unicode
from gcdbench.data.image_io import (
    IMAGE_FORMATS,
    IMAGE_SUFFIXES,
    ImageSource,
    InputFormat,
    has_16_bit_samples,
    open_image,
    read_image,
)
from gcdbench.data.images import ImageSet, Indices
from gcdbench.data.label_files import read_labels
from gcdbench.errors import InputError

UNSUPPORTED_SUFFIXES = {".heic", ".heif", ".jxl", ".dcm"}
IGNORED_SUFFIXES = {".db", ".ini", ".txt", ".md", ".csv", ".tsv", ".xlsx", ".json", ".xml", ".yaml"}
LABEL_FILE_PATTERNS = ("[!.~]*.csv", "[!.~]*.tsv", "[!.~]*.txt")
"""In order of preference."""
IGNORED_DIRECTORIES = {"__MACOSX", "__pycache__", "@eaDir"}


class FileImages(ImageSet):
    def __init__(
        self, paths: Sequence[ImageSource], labels: list[int], input_format: InputFormat
    ) -> None:
        self.paths, self.input_format = paths, input_format
        self.labels = torch.tensor(labels)
        self.shape = validate_images(self._read_pixels(paths[0])[None]).shape[1:]

    def _read_pixels(self, path: ImageSource) -> Tensor:
        return convert_to_unit_floats(self.input_format.convert_image(read_image(path)))

    def load(self, indices: Indices) -> Tensor:
        batch = torch.empty(len(indices), *self.shape, dtype=torch.float32)
        for row, index in enumerate(indices):
            if (pixels := self._read_pixels(self.paths[index])).shape != self.shape:
                raise InputError(
                    f"{self.paths[index]} and {self.paths[0]} differ in size. "
                    "Give the size that the model takes, as in model.size=224."
                )
            batch[row] = pixels
        return batch

    def read_content(self, index: int) -> bytes:
        with open_image(self.paths[index]) as image:
            # The tag prevents the reuse of runs that decoded such a file at 8 bits.
            bit_depth_tag = "16 bits" if has_16_bit_samples(image) else ""
        header = self.input_format.get_fingerprint_text() + bit_depth_tag
        return header.encode() + self.paths[index].read_bytes()


def read_directory(
    directory: Path,
    label_path: Path | None,
    order: ClassOrder,
    input_format: InputFormat,
    model_class_names: list[str] | None = None,
    label_offset: int = 0,
) -> FileImages:
    """Read the labeled images. `assign_class_indices` explains `order` and `model_class_names`.

    The `label_offset` that the caller will add to numeric labels enters the order of the images,
    so that labels from 1 select the same images as labels from 0.
    """
    is_sorted = order == "sorted" or not (order or model_class_names)
    names_by_path, names = _label_files(directory, label_path, bool(order), is_sorted)
    class_indices, class_names = assign_class_indices(names, order, model_class_names)
    labels_by_path = {
        path: class_indices[names_by_path[path]] for path in _deduplicate_paths(names_by_path)
    }
    key_offset = 0 if class_names else min(label_offset, 0)
    # A fixed shuffle that neither the directory layout nor a library's version can change.
    paths = sorted(
        labels_by_path,
        key=lambda path: sha256(
            f"{labels_by_path[path] + key_offset}/{normalize_unicode(path.name)}".encode()
        ).digest(),
    )
    images = FileImages(paths, [labels_by_path[path] for path in paths], input_format)
    images.align_class_names(class_names)
    return images


def _label_files(
    directory: Path, label_path: Path | None, has_class_list: bool, is_sorted: bool
) -> tuple[dict[Path, str], set[str]]:
    """Return each file's class name, and all class names.

    Those include empty directories and, if the names will be sorted, the labels of absent files.
    """
    if not directory.is_dir():
        raise InputError(
            f"There is no directory {directory}. Put the images there, or set dataset.path."
        )
    if not (paths := _list_images(directory)):
        raise InputError(f"There are no images in {directory}. Check dataset.path.")
    top_level_path = next((path for path in paths if path.parent == directory), None)
    if top_level_path and not label_path:
        matches = (list(directory.glob(x, case_sensitive=False)) for x in LABEL_FILE_PATTERNS)
        if len(label_paths := next(filter(None, matches), [])) != 1:
            raise InputError(
                f"{top_level_path} is in no class directory. Move it, or give a file of names and "
                "labels as dataset.labels=FILE."
            )
        label_path = label_paths[0]
    if label_path:
        labels_by_path, names = read_labels(label_path, directory, paths, has_class_list)
        names = names if is_sorted else set(labels_by_path.values())
        return {path: labels_by_path[path] for path in paths}, names
    labels_by_path = {
        path: normalize_unicode(path.relative_to(directory).parts[0]) for path in paths
    }
    return labels_by_path, {
        normalize_unicode(path.name) for path in _list_subdirectories(directory)
    }


def _deduplicate_paths(names_by_path: dict[Path, str]) -> list[Path]:
    """Keep the first of several paths that resolve to one file."""
    first_paths: dict[str, Path] = {}
    for path, name in names_by_path.items():
        first_path = first_paths.setdefault(realpath(path), path)
        if names_by_path[first_path] != name:
            raise InputError(
                f"{first_path} and {path} are one file in two classes. Remove the link."
            )
    return list(first_paths.values())


def _list_images(directory: Path) -> list[Path]:
    """List the image files recursively, and warn of skipped files that may be images."""
    image_paths, skipped_paths = [], []
    for path in sorted(_walk_files(directory)):
        suffix = path.suffix.lower()
        if path.name.startswith("."):
            if suffix in IMAGE_SUFFIXES and not path.name.startswith("._"):
                skipped_paths.append(path)
        elif suffix in UNSUPPORTED_SUFFIXES:
            raise InputError(f"Cannot read {path}. Convert {suffix} files to PNG or JPEG.")
        elif suffix in IMAGE_SUFFIXES or _has_image_content(path):
            image_paths.append(path)
        elif suffix not in IGNORED_SUFFIXES:
            skipped_paths.append(path)
    if skipped_paths:
        path_summary = ", ".join(map(str, skipped_paths[:3]))
        if len(skipped_paths) > 3:
            path_summary += f" and {len(skipped_paths) - 3} more"
        warnings.warn(f"Skipped as hidden or not a readable image: {path_summary}", stacklevel=2)
    return image_paths


def _walk_files(directory: Path, ancestors: tuple[Path, ...] = ()) -> Iterator[Path]:
    yield from (path for path in directory.iterdir() if not path.is_dir())
    for subdirectory in _list_subdirectories(directory, ancestors):
        yield from _walk_files(subdirectory, (*ancestors, directory))


def _list_subdirectories(directory: Path, ancestors: tuple[Path, ...] = ()) -> list[Path]:
    """Omit hidden directories, and links that lead back to `directory` or its `ancestors`."""
    visited_directories = [path.resolve() for path in (*ancestors, directory)]

    def is_cycle(link: Path) -> bool:
        return link.is_symlink() and any(
            path.is_relative_to(link.resolve()) for path in visited_directories
        )

    return [
        path
        for path in sorted(directory.iterdir())
        if path.is_dir()
        and not (path.name.startswith(".") or path.name in IGNORED_DIRECTORIES or is_cycle(path))
    ]


def _has_image_content(path: Path) -> bool:
    if not path.is_file():
        return False
    try:
        with Image.open(path, formats=IMAGE_FORMATS):
            return True
    except Image.DecompressionBombError:
        return True
    except (OSError, ValueError):
        return False
