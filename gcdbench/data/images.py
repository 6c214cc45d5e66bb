"""Labeled image sets. Only one batch at a time is held as floats."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from gcdbench.data import adapters
from gcdbench.data.arrays import convert_to_unit_floats, validate_images, validate_labels
from gcdbench.data.class_names import (
    assign_class_indices,
    is_synset,
    match_classes,
    parse_class_names,
)
from gcdbench.errors import InputError, suggest_name

Indices = NDArray[np.int64]


class ImageSet(ABC):
    labels: Tensor
    classes: int | None = None
    """The class count that the model must have, if the labels' meaning depends on it."""
    class_names: list[str] | None = None
    """By class index. As in ImageNet, a name may list synonyms: 'tench, Tinca tinca'."""
    label_offset: int | None = None
    """The value of dataset.label_offset, or None if the images have no such setting."""

    def __len__(self) -> int:
        return len(self.labels)

    @abstractmethod
    def load(self, indices: Indices) -> Tensor:
        """Return the images [N,C,H,W] at `indices`, as float32 in [0,1] on the CPU."""

    def read_content(self, index: int) -> bytes:
        """Return bytes that determine the image at `index`."""
        return self.load(np.array([index])).numpy().tobytes()

    def fingerprint(self, image_count: int) -> str:
        """Hash the first `image_count` images and their labels."""
        digest = xxhash.xxh3_64(self.labels[:image_count].numpy().tobytes())
        for index in range(image_count):
            digest.update(self.read_content(index))
        return digest.hexdigest()

    def align_class_names(self, names: Sequence[str] | None) -> None:
        """Take a model's class `names`, and its indices for the classes that match them."""
        if not names:
            return
        if self.class_names and self.class_names != list(names):
            matches = match_classes(self.class_names, names)
            unmatched_labels = sorted(set(self.labels.tolist()) - matches.keys())
            if not unmatched_labels:
                indices = [matches.get(label, -1) for label in range(len(self.class_names))]
                self.labels, self.classes = torch.tensor(indices)[self.labels], len(names)
            elif any(label != index for label, index in matches.items()):
                name = self.class_names[unmatched_labels[0]]
                raise InputError(
                    f"The model orders the classes differently from the data, and {name!r} is not "
                    f"exactly one of its classes. {suggest_name(name, names)} Use the same names, "
                    "remove those images, or list the data's labels in the model's order in "
                    "dataset.classes (in Python, as model.class_names)."
                )
        if self.classes in (None, len(names)):
            self.class_names, self.classes = list(names), len(names)

    def shift_labels(self, offset: int) -> None:
        """Add `offset` to each label. The model may then have any number of further classes."""
        if (min_label := int(self.labels.min())) + offset < 0:
            raise InputError(
                f"dataset.label_offset={offset} is added to each label, but there is a label "
                f"{min_label}. Set dataset.label_offset={-min_label} or more."
            )
        self.labels, self.classes, self.label_offset = self.labels + offset, None, offset
        if self.class_names:
            self.class_names = ["background"] * offset + self.class_names[max(0, -offset) :]

    def format_offset_hint(self, change: int) -> str:
        """Return the instruction that adds `change` to each label."""
        if self.label_offset is None:
            return (
                f"add {change} to each label"
                if change > 0
                else f"subtract {-change} from each label"
            )
        return f"set dataset.label_offset={self.label_offset + change}"

    def check_classes(self, class_count: int) -> None:
        """Raise InputError unless the labels fit a model with `class_count` classes."""
        if (max_label := int(self.labels.max())) >= class_count:
            hint, excess = "Check that the model fits the data.", max_label + 1 - class_count
            if self.labels.min() >= excess and (excess == 1 or self.label_offset):
                hint = f"The labels seem to start at {excess}: {self.format_offset_hint(-excess)}."
            raise InputError(
                f"There is a label {max_label}, but the model's classes are 0 to "
                f"{class_count - 1}. {hint} If the model numbers class directories in the order of "
                "their names, set dataset.classes=sorted."
            )
        if self.classes not in (None, class_count):
            hint = ""
            if class_count == self.classes + 1 and self.label_offset is not None:
                hint = (
                    "If its first class is the background, set dataset.label_offset=1; if its last "
                    "is, dataset.label_offset=0. "
                )
            raise InputError(
                f"The data has {self.classes} classes and the model {class_count}. {hint}Choose a "
                "model that fits, or for your own images list all the model's classes in "
                "'dataset.classes=[a,b,...]' (in Python, as model.class_names)."
            )


class ArrayImages(ImageSet):
    def __init__(self, images: Any, labels: Any, classes: int | None = None) -> None:
        self.pixels, self.classes = validate_images(images), classes
        self.labels = validate_labels(labels, len(self.pixels))

    def load(self, indices: Indices) -> Tensor:
        return convert_to_unit_floats(self.pixels[indices]).cpu()


class DatasetImages(ImageSet):
    """A sequence of (image, label) items, from which an image is read each time it is needed."""

    def __init__(self, items: Any, class_names: list[str] | None = None) -> None:
        self.items, self.digests, labels, shapes = items, [], [], set()
        for index in range(len(items)):
            image, label = self._read_item(index)
            self.digests.append(xxhash.xxh3_64_intdigest(image.numpy().data))
            labels.append(label)
            shapes.add(tuple(image.shape))
        self.labels = self.dataset_labels = validate_labels(labels, len(labels))
        self.shape = max(shapes)
        gray_shape = 1, *self.shape[1:]  # which `load` expands
        if mismatched_shapes := shapes - {self.shape, gray_shape}:
            raise InputError(
                f"The images differ in shape, {[min(mismatched_shapes), self.shape]}; resize them."
            )
        if class_names and len(class_names) > self.labels.max():
            self.class_names = class_names
        self.directory_indices: dict[str, int] = {}

    def map_directory_names(self, model_class_names: list[str] | None) -> None:
        """Assign class indices to `class_names` by the rules for class directories."""
        names, self.class_names = self.class_names or [], None
        indices, class_names = assign_class_indices(set(names), None, model_class_names)
        self.directory_indices = {name: indices[name] for name in names}
        self.labels = torch.tensor(list(self.directory_indices.values()))[self.dataset_labels]
        self.align_class_names(class_names)

    def check_classes(self, class_count: int) -> None:
        names, indices = list(self.directory_indices), list(self.directory_indices.values())
        fits_model = max(indices, default=0) < class_count and self.classes in (None, class_count)
        are_indices = all(name.isdecimal() or is_synset(name) for name in names)
        if are_indices and not fits_model and len(names) == class_count:
            # The model has exactly these classes, so it was trained on the Dataset's own labels.
            self.labels, self.classes, self.class_names = self.dataset_labels, class_count, names
        elif not self.class_names and indices != sorted(indices):
            warnings.warn(
                "The class directories' numbers are used as labels. The Dataset's own labels "
                "differ, since '10' sorts before '2'. If the model was trained on those, set "
                "model.class_names = dataset.classes.",
                stacklevel=2,
            )
        super().check_classes(class_count)

    def _read_item(self, index: int) -> tuple[Tensor, Any]:
        image, label = adapters.unpack_item(self.items[index])
        return adapters.convert_item_image(image).cpu(), label

    def load(self, indices: Indices) -> Tensor:
        images = [self._read_item(index)[0] for index in indices.tolist()]
        for index, image in zip(indices, images, strict=True):
            if xxhash.xxh3_64_intdigest(image.numpy().data) != self.digests[index]:
                raise InputError(f"Item {index} changes between reads; drop random transforms.")
        return torch.stack([image.expand(self.shape) for image in images])


def build_image_set(images: Any, labels: Any = None, model_class_names: Any = None) -> ImageSet:
    """Build an image set from arrays, a list of PIL images, a Dataset or a DataLoader.

    The labels of a Dataset with class names become the model's indices, as on the command line.
    """
    model_class_names = parse_class_names(model_class_names)
    image_set: ImageSet
    if labels is None:
        class_names = adapters.get_class_names(images)
        image_set = DatasetImages(adapters.get_items(images), class_names)
        if image_set.class_names and (
            adapters.is_image_folder(images) or all(map(is_synset, image_set.class_names))
        ):
            image_set.map_directory_names(model_class_names)
    elif isinstance(images, torch.utils.data.Dataset | torch.utils.data.DataLoader):
        raise InputError("A Dataset or a DataLoader has its own labels; omit `labels`.")
    elif isinstance(images, list | tuple) and images and isinstance(images[0], Image.Image):
        image_set = DatasetImages(
            list(zip(images, validate_labels(labels, len(images)), strict=True))
        )
    else:
        image_set = ArrayImages(images, labels)
    image_set.align_class_names(model_class_names)
    return image_set


class Subset(ImageSet):
    def __init__(self, parent: ImageSet, indices: Indices) -> None:
        self.parent, self.indices = parent, indices
        self.labels, self.classes = parent.labels[indices], parent.classes

    def load(self, indices: Indices) -> Tensor:
        return self.parent.load(self.indices[np.asarray(indices)])

    def read_content(self, index: int) -> bytes:
        return self.parent.read_content(int(self.indices[index]))
