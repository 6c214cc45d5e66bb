"""Reads images whose labels are absent or ignored."""

from collections.abc import Iterable, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from gcdbench.data import adapters
from gcdbench.data.arrays import validate_images
from gcdbench.data.images import ArrayImages, DatasetImages, ImageSet
from gcdbench.errors import InputError


def read_unlabelled_images(source: Any, max_count: int) -> ImageSet:
    """Read the first `max_count` images of `source` into memory, each with the label 0.

    Args:
        source: A tensor or array [N,C,H,W]; a sequence, stream or `Dataset` of images, with or
            without labels; or a `DataLoader`, whose `Dataset` is read.
        max_count: The most images to read.

    Raises:
        InputError: `source` has another form, or its images are invalid.
    """
    if isinstance(source, Tensor | np.ndarray):
        pixels = validate_images(source)[:max_count]
        return ArrayImages(pixels, [0] * len(pixels))
    items: Any = source.dataset if isinstance(source, DataLoader) else source
    is_indexed = hasattr(items, "__len__") and hasattr(items, "__getitem__")
    if isinstance(items, str | Path | Mapping) or not (is_indexed or isinstance(items, Iterable)):
        raise InputError(f"Expected an array, a list or a Dataset of images, got {type(source)}.")
    if is_indexed and not isinstance(items, IterableDataset):
        items = map(items.__getitem__, range(len(items)))
    if not (images := [_read_image(item) for item in islice(items, max_count)]):
        raise InputError("There are no images.")
    return DatasetImages([(image, 0) for image in images])


def _read_image(item: Any) -> Tensor:
    if isinstance(item, Mapping):
        if not (keys := [key for key in adapters.IMAGE_KEYS if key in item]):
            raise InputError(f"The items have the keys {list(item)}; expected 'image'.")
        item = item[keys[0]]
    elif isinstance(item, tuple | list):
        item = item[0]
    return adapters.convert_item_image(item)
