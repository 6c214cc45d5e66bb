"""Converts pixels and labels to tensors, and validates them."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from gcdbench.errors import InputError

MAX_IMAGE_VALUES = 2**24  # after resizing
RANGE_TOLERANCE = 1e-5  # for the rounding error of undoing a normalization


def _convert_to_tensor(values: Any, argument_name: str) -> Tensor:
    try:
        if isinstance(values, list | tuple) and values and isinstance(values[0], Tensor):
            values = torch.stack(list(values))
        if isinstance(values, Tensor):
            return values.detach()
        return torch.from_numpy(np.require(values, requirements=["C", "W"]))
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"The {argument_name} must form one numeric array: {error}") from None


def convert_to_unit_floats(pixels: Tensor) -> Tensor:
    return (pixels / 255 if pixels.dtype == torch.uint8 else pixels).float().contiguous()


def validate_images(images: Any) -> Tensor:
    """Return `images` as a tensor [N,C,H,W], of uint8 or of floats in [0,1]."""
    pixels = _convert_to_tensor(images, "images")
    shape = list(pixels.shape)
    if not pixels.numel():
        raise InputError("There are no images.")
    if pixels.ndim != 4:
        raise InputError(f"Images must be [N,C,H,W], not {shape}; add the missing axis.")
    if shape[1] not in (1, 3) and shape[3] in (1, 3, 4) and shape[1] > shape[3]:
        raise InputError(
            f"Images of shape {shape} have channels last; permute them to [N,C,H,W]. If the model "
            "takes channels last too, wrap it: lambda x: model(x.permute(0, 2, 3, 1))."
        )
    if pixels[0].numel() > MAX_IMAGE_VALUES:
        raise InputError(
            f"An image may hold {MAX_IMAGE_VALUES:,} values; resize these, of {shape}."
        )
    if pixels.dtype == torch.uint8:
        return pixels
    if not pixels.is_floating_point():
        raise InputError(f"Images must be uint8 or floats in [0,1], not {pixels.dtype}.")
    return _clamp_to_unit_range(pixels)


def _clamp_to_unit_range(pixels: Tensor) -> Tensor:
    min_value, max_value = map(float, pixels.aminmax())
    tolerance = max(RANGE_TOLERANCE, 2 * torch.finfo(pixels.dtype).eps)
    if not (min_value >= -tolerance and max_value <= 1 + tolerance):
        raise InputError(
            f"Pixels must be in [0,1], but range from {min_value:.9g} to {max_value:.9g}. Divide "
            "0-255 values by 255, and move any normalization into the model."
        )
    return pixels if min_value >= 0 and max_value <= 1 else pixels.clamp(0, 1)


def validate_labels(labels: Any, image_count: int, argument_name: str = "labels") -> Tensor:
    """Return class indices [count], from indices or one-hot rows. Errors cite `argument_name`."""
    label_tensor = _convert_to_tensor(labels, argument_name).cpu()
    if not image_count:
        raise InputError("There are no images.")
    if label_tensor.ndim == 2 and len(label_tensor) == image_count and label_tensor.shape[1] > 1:
        if not ((label_tensor == 1).sum(1).eq(1) & (label_tensor != 0).sum(1).eq(1)).all():
            raise InputError(
                f"The {argument_name} are rows, but not one-hot. Give one class per image."
            )
        label_tensor = (label_tensor == 1).nonzero()[:, 1]
    if label_tensor.shape not in ((image_count,), (image_count, 1)):
        raise InputError(
            f"There are {image_count} images, but {argument_name} of shape "
            f"{list(label_tensor.shape)}."
        )
    indices = label_tensor.flatten().long()
    if (indices != label_tensor.flatten()).any() or indices.min() < 0:
        raise InputError(f"The {argument_name} must be class indices: integers from 0 up.")
    return indices
