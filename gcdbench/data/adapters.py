"""Adapts a Dataset or a DataLoader to a sequence of (image, label) items."""

from collections.abc import Iterable, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import ConcatDataset, DataLoader, IterableDataset, Subset

from gcdbench.data.arrays import convert_to_unit_floats, validate_images
from gcdbench.data.image_io import InputFormat, decode_image, has_16_bit_samples, open_image
from gcdbench.errors import InputError

IMAGE_KEYS = ("pixel_values", "image", "images", "img", "input", "inputs", "data", "x")
LABEL_KEYS = ("label", "labels", "target", "targets", "class", "y")
MAX_STREAMED_VALUES = 2**29
NO_LABELS_MESSAGE = "Give labels, or a Dataset whose items are (image, label)."


def get_items(source: Any) -> Any:
    """Return a sequence of items. A DataLoader's keep the Dataset's order, even if shuffled."""
    for dataset in _list_base_datasets(source):
        _check_loader_precision(dataset)
    with torch.random.fork_rng(devices=[]):  # loaders draw from the global generator
        torch.default_generator.manual_seed(0)
        if isinstance(source, DataLoader):
            if source.batch_sampler is None:
                return get_items(source.dataset)
            if isinstance(source.dataset, IterableDataset):
                return _read_stream(chain.from_iterable(map(_split_batch, source)))
            return LoaderItems(source)
        if isinstance(source, Tensor | np.ndarray | Mapping | str):
            raise InputError(NO_LABELS_MESSAGE)
        if hasattr(source, "__len__") and not isinstance(source, IterableDataset):
            return source
        if not isinstance(source, Iterable):
            raise InputError(f"A Dataset must have a length or be iterable; got {type(source)}.")
        return _read_stream(source)


class LoaderItems:
    """The items that a DataLoader's sampler selects, passed through its `collate_fn`."""

    def __init__(self, loader: Any) -> None:
        sampled_indices = loader.sampler if loader.batch_size else chain(*loader.batch_sampler)
        self.loader, self.indices = loader, sorted(set(map(int, sampled_indices)))

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int) -> Any:
        item = self.loader.dataset[self.indices[index]]
        if self.loader.collate_fn is torch.utils.data.default_collate:  # it rejects PIL images
            return item
        return _split_batch(self.loader.collate_fn([item]))[0]


def _split_batch(batch: Any) -> list[Any]:
    return list(zip(*unpack_item(batch), strict=True))


def _read_stream(stream: Iterable[Any]) -> list[Any]:
    """Read into memory, since a stream cannot be read twice. It may be infinite."""
    items, value_count = [], 0
    for image, label in map(unpack_item, stream):
        items.append((pixels := _convert_pil_image(image), label))
        value_count += int(np.prod(np.shape(pixels)))
        if value_count > MAX_STREAMED_VALUES:
            raise InputError(
                f"The stream exceeds {MAX_STREAMED_VALUES:,} values at image {len(items):,}. "
                "Give a part of it."
            )
    return items


def unpack_item(item: Any) -> tuple[Any, Any]:
    """Return the image and the label of a tuple or a dict."""
    if isinstance(item, Mapping):
        image_keys = [key for key in IMAGE_KEYS if key in item]
        label_keys = [key for key in LABEL_KEYS if key in item]
        if not image_keys or len(label_keys) != 1:
            raise InputError(f"The items have the keys {list(item)}; expected 'image' and 'label'.")
        return item[image_keys[0]], item[label_keys[0]]
    if not isinstance(item, tuple | list) or len(item) < 2:
        raise InputError(NO_LABELS_MESSAGE)
    return item[0], item[1]


def convert_item_image(image: Any) -> Tensor:
    """Return an item's PIL image, array or tensor as float32 [C,H,W] in [0,1]."""
    return convert_to_unit_floats(validate_images([_convert_pil_image(image)]))[0]


def _convert_pil_image(image: Any) -> Any:
    """Convert a PIL image to a gray or RGB tensor [C,H,W]. Return any other value unchanged."""
    if not isinstance(image, Image.Image):
        return image
    is_gray = Image.getmodebase(image.mode) == "L" and image.mode != "P"
    return InputFormat(1 if is_gray else 3).convert_image(decode_image(image))


def get_class_names(source: Any) -> list[str] | None:
    """Return the class names, by label, of a torchvision or Hugging Face dataset."""
    datasets = _list_base_datasets(source)
    class_names, *other_class_lists = map(_get_dataset_classes, datasets)
    if class_names and any(
        other_classes and other_classes != class_names for other_classes in other_class_lists
    ):
        raise InputError(
            "The parts of the ConcatDataset have different classes, so their labels disagree. "
            "Give each part all class directories, or a target_transform to the model's indices."
        )
    return class_names if all(other_class_lists) else None


def is_image_folder(source: Any) -> bool:
    """Return whether the class names are directory names, as in torchvision's ImageFolder."""
    return all(
        hasattr(dataset, "find_classes") and not hasattr(dataset, "wnids")
        for dataset in _list_base_datasets(source)
    )


def _list_base_datasets(source: Any) -> list[Any]:
    if isinstance(source, DataLoader | Subset):
        return _list_base_datasets(source.dataset)
    if isinstance(source, ConcatDataset):
        return [
            base_dataset
            for member_dataset in source.datasets
            for base_dataset in _list_base_datasets(member_dataset)
        ]
    return [source]


def _get_dataset_classes(dataset: Any) -> list[str] | None:
    if getattr(dataset, "target_transform", None):
        return None
    if hasattr(dataset, "wnids"):
        return list(dataset.wnids)
    if isinstance(features := getattr(dataset, "features", None), Mapping):
        return next(
            (getattr(features[key], "names", None) for key in LABEL_KEYS if key in features), None
        )
    if not isinstance(class_names := getattr(dataset, "classes", None), list):
        return None
    indices_by_name = getattr(dataset, "class_to_idx", {})
    if any(
        isinstance(name, str) and indices_by_name.get(name, index) != index
        for index, name in enumerate(class_names)
    ):
        return None  # a subclass assigns its own indices
    return [", ".join(name) if isinstance(name, tuple) else str(name) for name in class_names]


def _check_loader_precision(dataset: Any) -> None:
    """Reject 16-bit files if torchvision's default loader would convert them to 8 bits."""
    if getattr(getattr(dataset, "loader", None), "__module__", "") != "torchvision.datasets.folder":
        return
    for file_name, _ in getattr(dataset, "samples", ()):
        if (path := Path(file_name)).suffix.lower() in (".jpg", ".jpeg", ".webp", ".bmp"):
            continue
        with open_image(path) as image:
            is_16_bit = has_16_bit_samples(image)
        if is_16_bit:
            raise InputError(
                f"{path} has 16-bit samples, which the Dataset's default loader reduces to 8 bits. "
                "Create the Dataset with loader=PIL.Image.open and no transform."
            )
