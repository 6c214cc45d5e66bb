"""The input tensor of a model server: its declaration, and how images are arranged in it."""

import io
from base64 import b64encode
from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from gcdbench.errors import InputError
from gcdbench.models.endpoint.errors import FUNCTION_ADVICE
from gcdbench.models.endpoint.settings import EndpointSettings

CHANNEL_COUNTS = 1, 3, 4
INTEGER_DATATYPES = "UINT8", "UINT16", "UINT32", "UINT64", "INT16", "INT32", "INT64"
DECIMAL_COUNT = 9  # more than float32 resolves of a pixel
ANY_SIZE = -1

Pixels = NDArray[np.uint8]
"""One image, [H,W,C]."""


class TensorSpec(NamedTuple):
    """An input as the server's metadata declares it, with a datatype of KServe v2."""

    name: str
    datatype: str = "FP32"
    shape: tuple[int, ...] | None = None
    """None if it is unknown."""

    def find_image_format(self) -> tuple[int | None, tuple[int, int] | None]:
        """Return the channel count and the (height, width), each if the shape determines it."""
        shape = self.shape or ()
        if self.datatype == "BYTES" or len(shape) not in (3, 4):
            return None, None
        first, middle, last = shape[-3:]
        if first in CHANNEL_COUNTS and last not in CHANNEL_COUNTS:
            channel_count, size = first, (middle, last)
        elif last in CHANNEL_COUNTS and first not in CHANNEL_COUNTS:
            channel_count, size = last, (first, middle)
        elif len(shape) == 3 and first == ANY_SIZE:
            channel_count, size = 1, (middle, last)
        else:
            return None, None
        return channel_count, None if ANY_SIZE in size else size


class Layout(NamedTuple):
    """How a batch is arranged in a tensor.

    Attributes:
        row_shape: The shape of one image in the tensor.
        channels_last: Whether an image's values are in the order [H,W,C], and not [C,H,W].
        has_batch_axis: Whether the tensor has an axis before `row_shape`.
        fixed_size: The only number of images that the tensor can hold, if there is one.
    """

    row_shape: tuple[int, ...]
    channels_last: bool
    has_batch_axis: bool = True
    fixed_size: int | None = None


def select_layout(spec: TensorSpec, image: Pixels, channels_last: bool, is_set: bool) -> Layout:
    """Return the first layout of `image` that fits the declared shape.

    Args:
        spec: The input.
        image: An image to send.
        channels_last: The order to try first.
        is_set: Whether the user has set that order, which excludes the other.
    """
    height, width, channel_count = image.shape
    orders = [channels_last] if is_set else [channels_last, not channels_last]
    row_shapes = {False: (channel_count, height, width), True: image.shape}
    layouts = [Layout(row_shapes[order], order) for order in orders]
    if channel_count == 1:
        layouts.append(Layout((height, width), channels_last))
    layouts += [Layout(row_shapes[order], order, False, 1) for order in orders]
    layouts.append(Layout((prod(image.shape),), channels_last))
    if spec.datatype == "BYTES":
        layouts = [Layout((), False), Layout((1,), False), Layout((), False, False, 1)]
    if spec.shape is None:
        return layouts[0]
    for layout in layouts:
        declared_shape = spec.shape[layout.has_batch_axis :]
        if len(spec.shape) == layout.has_batch_axis + len(layout.row_shape) and all(
            size in (ANY_SIZE, row_size)
            for size, row_size in zip(declared_shape, layout.row_shape, strict=True)
        ):
            is_fixed = layout.has_batch_axis and spec.shape[0] != ANY_SIZE
            return layout._replace(fixed_size=spec.shape[0]) if is_fixed else layout
    if is_set:
        select_layout(spec, image, channels_last, is_set=False)
        advice = "Remove the setting model.channels_last."
    else:
        advice = (
            "Give images of that size and channel count; for image files, set "
            "model.size=[HEIGHT,WIDTH] and model.channels to them."
        )
    raise InputError(
        f"The server's input {spec.name!r} has the shape {list(spec.shape)}, which does not fit "
        f"images of {height}×{width} pixels with {channel_count} channels. {advice}"
    )


def build_tensor(
    images: Sequence[Pixels], spec: TensorSpec, layout: Layout, settings: EndpointSettings
) -> NDArray[Any]:
    """Return normalized floats, integers in 0-255 or base64 PNG files, as `spec` requires."""
    images = [images[index % len(images)] for index in range(layout.fixed_size or len(images))]
    preprocessing = settings.build_preprocessing(layout.channels_last)
    if spec.datatype == "BYTES":
        tensor = np.array([b64encode(encode_png(image)).decode() for image in images], object)
    else:
        pixels = torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2).float()
        preprocessing.normalization.check_channel_count(pixels.shape[1])
        preprocess = preprocessing.wrap_network(lambda inputs: inputs.double().numpy())
        if spec.datatype in INTEGER_DATATYPES:
            tensor = preprocess(pixels).astype(np.uint8)
        else:
            tensor = preprocess(pixels / 255).round(DECIMAL_COUNT)
    return tensor.reshape((-1,) * layout.has_batch_axis + layout.row_shape)


def check_datatype(spec: TensorSpec, settings: EndpointSettings) -> None:
    """Raise an InputError if the input cannot hold pixels, or a setting cannot apply to it."""
    if spec.datatype.startswith("FP"):
        return
    if spec.datatype not in (*INTEGER_DATATYPES, "BYTES"):
        raise InputError(
            f"The server's input {spec.name!r} has the datatype {spec.datatype}, which cannot hold "
            f"8-bit pixels. {FUNCTION_ADVICE}"
        )
    unused_names = ("mean", "std", "bgr") if spec.datatype == "BYTES" else ("mean", "std")
    if names := settings.list_changed_settings(unused_names):
        raise InputError(
            f"The server's input {spec.name!r} has the datatype {spec.datatype}, so it takes "
            f"pixels as they are. Remove the setting {' and '.join(names)}."
        )


def encode_png(image: Pixels) -> bytes:
    png_buffer = io.BytesIO()
    Image.fromarray(image[..., 0] if image.shape[2] == 1 else image).save(
        png_buffer, "PNG", compress_level=1
    )
    return png_buffer.getvalue()
