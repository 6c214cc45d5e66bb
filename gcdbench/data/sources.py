"""The built-in dataset sources."""

import warnings
from abc import abstractmethod
from glob import glob
from pathlib import Path
from typing import Annotated

import torch
from pydantic import ConfigDict, Field

from gcdbench.data.cifar10 import read_cifar10
from gcdbench.data.class_names import (
    IMAGENET_CLASS_COUNT,
    ClassOrder,
    assign_class_indices,
    is_synset,
    list_imagenet_names,
    normalize_unicode,
)
from gcdbench.data.directory import read_directory
from gcdbench.data.image_io import InputFormat
from gcdbench.data.images import ImageSet
from gcdbench.data.mnist import read_mnist
from gcdbench.data.parquet import read_shards
from gcdbench.data.selection import Selection
from gcdbench.data.stored_arrays import ARRAY_SUFFIXES, read_array_file
from gcdbench.data.tables import has_image_suffix
from gcdbench.errors import InputError
from gcdbench.settings import Count, ExpandedPath, Settings

OptionalNames = list[str] | None


class DataSource(Settings):
    @abstractmethod
    def load(
        self, root: Path, input_format: InputFormat, class_names: OptionalNames = None
    ) -> ImageSet:
        """Convert image files to `input_format`, and match them to the model's `class_names`."""


class MNIST(DataSource):
    def load(
        self, root: Path, input_format: InputFormat, class_names: OptionalNames = None
    ) -> ImageSet:
        return read_mnist()


class CIFAR10(DataSource):
    def load(
        self, root: Path, input_format: InputFormat, class_names: OptionalNames = None
    ) -> ImageSet:
        return read_cifar10(root)


class CIFAR100(DataSource):
    def load(
        self, root: Path, input_format: InputFormat, class_names: OptionalNames = None
    ) -> ImageSet:
        from gcdbench.data.cifar100 import read_cifar100  # which imports torchvision

        return read_cifar100(root)


class Folder(DataSource):
    """A user's images: a directory of files, a NumPy array or parquet shards."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    path: ExpandedPath
    """A directory, a .npy, .npz or .parquet file, or a pattern of parquet shards."""
    labels: ExpandedPath | None = None
    """A label file, also relative to `path` or its parent; or an array or a column in `path`."""
    classes: ClassOrder = None
    """The model's class names in order, or `sorted`."""
    label_offset: int | None = None
    """Added to each class index: -1 for labels from 1, and 1 for an unnamed background class."""
    split: str | None = None
    """A word in the names of the shards, or of the arrays in a .npz file, to use."""
    rows: tuple[Annotated[int, Field(ge=0)], Count] | None = None
    """The half-open range of an array's or the shards' rows to use."""

    def load(
        self, root: Path, input_format: InputFormat, class_names: OptionalNames = None
    ) -> ImageSet:
        if self.label_offset and class_names == list(map(str, range(len(class_names or ())))):
            class_names = None  # matching labels to such names would cancel the offset
        images = self._read_images(self._get_path(root), input_format, class_names)
        images.label_offset = 0
        if self.label_offset is None:
            return images
        if images.class_names:
            images.align_class_names(class_names)
        if class_names and images.class_names == class_names:
            warnings.warn(
                f"dataset.label_offset={self.label_offset} is not applied, since the labels match "
                "the model's class names.",
                stacklevel=2,
            )
        else:
            images.shift_labels(self.label_offset)
        return images

    def _get_path(self, root: Path) -> Path:
        return self.path

    def _read_images(
        self, path: Path, input_format: InputFormat, class_names: OptionalNames
    ) -> ImageSet:
        selection = Selection(self._find_labels(path), self.split, self.rows)
        files = _list_packed_files(path)
        if not files:
            self._check_directory_settings(path, selection.labels)
            offset = self.label_offset or 0
            return read_directory(
                path, selection.labels, self.classes, input_format, class_names, offset
            )
        images: ImageSet
        if files[0].suffix.lower() in ARRAY_SUFFIXES:
            images, names = read_array_file(files[0], selection, input_format)
        else:
            images, names, has_class_order = read_shards(files, selection, input_format)
            if has_class_order and not self.classes and not all(map(is_synset, names)):
                images.align_class_names(names)
                return images
        names = list(map(normalize_unicode, names))
        indices, assigned_names = assign_class_indices(set(names), self.classes, class_names)
        images.labels = torch.tensor([indices[name] for name in names])[images.labels]
        images.align_class_names(assigned_names)
        return images

    def _find_labels(self, path: Path) -> Path | None:
        if self.labels is None:
            return None
        candidates = self.labels, path / self.labels, path.parent / self.labels
        return next(filter(Path.exists, candidates), self.labels)

    def _check_directory_settings(self, path: Path, label_path: Path | None) -> None:
        if path.is_file():
            raise InputError(
                f"dataset.path={path} is no directory, and no .npy, .npz or .parquet file. Extract "
                "an archive; give a label file as dataset.labels."
            )
        if label_path and not label_path.exists():
            raise InputError(f"There is no file {label_path}. Check dataset.labels.")
        if self.split or self.rows:
            raise InputError(
                "dataset.split and dataset.rows apply to arrays and parquet shards. Remove them, "
                "and give the directory of one split as dataset.path."
            )


class ImageNet(Folder):
    """ImageNet's validation images. Numeric labels are ImageNet's class indices."""

    path: ExpandedPath | None = None  # type: ignore[assignment]
    """As for `Folder`. By default it is imagenet/val in the data root."""

    def load(
        self, root: Path, input_format: InputFormat, class_names: OptionalNames = None
    ) -> ImageSet:
        images = super().load(root, input_format, class_names)
        has_model_indices = (self.label_offset or 0) > 0
        has_indices = not images.class_names and images.labels.max() < IMAGENET_CLASS_COUNT
        if has_indices and not has_model_indices:
            images.class_names = list_imagenet_names()
        return images

    def _get_path(self, root: Path) -> Path:
        return self.path or root / "imagenet" / "val"


def _list_packed_files(path: Path) -> list[Path]:
    """Return the shards or the one array file at `path`; nothing for a directory of image files."""
    if path.is_dir():
        files = []
        for directory, subdirectory_names, file_names in path.walk():
            subdirectory_names[:] = [name for name in subdirectory_names if name[0] != "."]
            if any(map(has_image_suffix, file_names)):
                return []
            files += [directory / name for name in file_names if name[0] != "."]
        if any(map(Path.is_dir, files)):  # a link to a class directory
            return []
    else:
        files = [path] if path.exists() else list(map(Path, glob(str(path))))  # noqa: PTH207
    if shards := sorted(file for file in files if file.suffix.lower() == ".parquet"):
        return shards
    arrays = sorted(file for file in files if file.suffix.lower() in ARRAY_SUFFIXES)
    arrays = [file for file in arrays if file.name != "labels.npy"] or arrays
    if len(arrays) > 1:
        raise InputError(
            f"{path} holds {len(arrays)} array files. Name the one with the images, as in "
            f"dataset.path={arrays[0]}."
        )
    return arrays
