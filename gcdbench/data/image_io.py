"""Decodes an image file as a viewer shows it, and converts it to a model's input format."""

import io
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageFile, ImageOps, TiffImagePlugin
from torch import Tensor

from gcdbench.errors import InputError

MAX_FILE_PIXELS = 150_000_000
MAX_16_BIT_VALUE = 2**16 - 1
LUMA_WEIGHTS = np.float32([[0.299], [0.587], [0.114]])  # as in Pillow's conversion to "L"

# Pillow also registers formats that are not images, or that it passes to other programs.
_SUPPORTED_FORMATS = {"JPEG", "PNG", "WEBP", "AVIF", "BMP", "GIF", "TIFF", "PPM", "JPEG2000"}
_SUPPORTED_FORMATS |= {"TGA", "PCX", "QOI", "SGI", "SUN", "DDS", "PSD"}
_FORMATS_BY_SUFFIX = {
    suffix: name
    for suffix, name in Image.registered_extensions().items()
    if name in _SUPPORTED_FORMATS
}
IMAGE_FORMATS = sorted(set(_FORMATS_BY_SUFFIX.values()))
IMAGE_SUFFIXES = set(_FORMATS_BY_SUFFIX)

DecodedImage = Image.Image | NDArray[np.uint16]
"""An 8-bit image, or the samples [H,W,C] of a 16-bit one: gray, gray and alpha, RGB or RGBA."""


@dataclass(frozen=True)
class EmbeddedFile:
    """An image file that is stored inside another file."""

    location: str
    content: bytes

    def __str__(self) -> str:
        return self.location

    def read_bytes(self) -> bytes:
        return self.content


type ImageSource = Path | EmbeddedFile


@dataclass(frozen=True)
class InputFormat:
    """A model's input. Files are scaled to cover `size / crop_fraction`, then center-cropped."""

    channels: int = 3
    size: tuple[int, int] | None = None
    crop_fraction: float = 1.0
    interpolation: str = "bilinear"
    squash: bool = False
    """Scale without preserving the aspect ratio."""

    def convert_image(self, image: DecodedImage) -> Tensor:
        """Return [C,H,W]: uint8, or float32 in [0,1] for a 16-bit image."""
        # Band by band, since Pillow would treat a fourth as alpha and premultiply the others.
        if isinstance(image, Image.Image):
            return self._resize_bands(self._split_bands(image))
        samples = _convert_16_bit_channels(image, self.channels)
        bands = tuple(Image.fromarray(band) for band in samples.transpose(2, 0, 1))
        return (self._resize_bands(bands) / MAX_16_BIT_VALUE).clamp(0, 1)

    def _resize_bands(self, bands: tuple[Image.Image, ...]) -> Tensor:
        return torch.from_numpy(np.stack([np.asarray(self.resize_image(band)) for band in bands]))

    def _split_bands(self, image: Image.Image) -> tuple[Image.Image, ...]:
        if self.channels not in (2, 4):
            return flatten_alpha(image).convert("L" if self.channels == 1 else "RGB").split()
        if len(image.getbands()) != self.channels:
            image = image.convert("LA" if self.channels == 2 else "RGBA")
        return image.split()

    def resize_image(self, image: Image.Image) -> Image.Image:
        if self.size is None:
            return image
        height, width = self.size
        min_width, min_height = int(width / self.crop_fraction), int(height / self.crop_fraction)
        scale = 0 if self.squash else max(min_width / image.width, min_height / image.height)
        image = image.resize(
            (max(min_width, int(scale * image.width)), max(min_height, int(scale * image.height))),
            Image.Resampling[self.interpolation.upper()],
        )
        left, top = round((image.width - width) / 2), round((image.height - height) / 2)
        return image.crop((left, top, left + width, top + height))

    def describe_resizing(self) -> dict[str, Any]:
        """Return the fields as JSON values."""
        return {
            "channels": self.channels,
            "size": list(self.size) if self.size else None,
            "crop_fraction": self.crop_fraction,
            "interpolation": self.interpolation,
            "squash": self.squash,
            "processor": False,
        }

    def format_resizing(self, setting: str = "model.size") -> str:
        if self.size is None:
            return "no resizing"
        height, width = self.size
        scaled_size_text = f"{int(height / self.crop_fraction)}x{int(width / self.crop_fraction)}"
        return (
            "image files scaled to "
            f"{scaled_size_text if self.squash else f'cover {scaled_size_text}'} "
            f"({self.interpolation}) and center-cropped to {setting}=[{height},{width}]"
        )

    def get_fingerprint_text(self) -> str:
        """Return the text that stored data fingerprints include. It must never change."""
        return (
            f"InputFormat(channels={self.channels}, size={self.size}, "
            f"crop_share={self.crop_fraction}, interpolation={self.interpolation!r}, "
            f"squash={self.squash})"
        )


def flatten_alpha(image: Image.Image) -> Image.Image:
    """Composite a transparent image over white."""
    if not image.has_transparency_data:
        return image
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))


def _convert_16_bit_channels(image: NDArray[np.uint16], channel_count: int) -> NDArray[np.float32]:
    """Convert samples [H,W,C] to `channel_count` channels, by the rules for 8-bit images."""
    color: Any = image.astype(np.float32)
    alpha = np.full_like(color[..., :1], MAX_16_BIT_VALUE)
    if image.shape[2] in (2, 4):
        color, alpha = color[..., :-1], color[..., -1:]
    if channel_count <= 2 and color.shape[2] == 3:
        color = color @ LUMA_WEIGHTS
    elif channel_count > 2 and color.shape[2] == 1:
        color = color.repeat(3, axis=2)
    if channel_count in (2, 4):
        return np.concatenate([color, alpha], axis=2)
    return color * (alpha / MAX_16_BIT_VALUE) + (MAX_16_BIT_VALUE - alpha)


@contextmanager
def open_image(path: ImageSource) -> Iterator[ImageFile.ImageFile]:
    file = io.BytesIO(path.content) if isinstance(path, EmbeddedFile) else path
    try:
        with (
            warnings.catch_warnings(action="ignore"),  # Pillow warns below MAX_FILE_PIXELS
            Image.open(file, formats=IMAGE_FORMATS) as image,
        ):
            yield image
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"Cannot read {path}: {error}. Replace or remove it.") from None


def read_image(path: ImageSource) -> DecodedImage:
    with open_image(path) as image:
        if image.width * image.height > MAX_FILE_PIXELS:
            raise ValueError(f"it has over {MAX_FILE_PIXELS:,} pixels")
        return decode_image(image)


def decode_image(image: Image.Image) -> DecodedImage:
    """Return `image` in its EXIF orientation, at the precision of its file."""
    if _is_truncated_by_pillow(image):
        return _decode_16_bit_color(image)
    image = ImageOps.exif_transpose(image)
    if image.mode == "F" or (image.mode == "I" and (np.asarray(image) >> 16).any()):
        raise InputError(
            f"An image of mode {image.mode!r} has values of no fixed range. Save it with unsigned "
            "8-bit or 16-bit samples"
        )
    return np.asarray(image).astype(np.uint16)[..., None] if image.mode[0] == "I" else image


def has_16_bit_samples(image: Image.Image) -> bool:
    return image.mode.startswith("I") or _is_truncated_by_pillow(image)


def _is_truncated_by_pillow(image: Any) -> bool:
    """Return whether the file of an unloaded `image` has more bits than the 8 of its mode."""
    if image.mode[0] in "IF" or not getattr(image, "tile", None):
        return False
    codec, _, _, arguments = image.tile[0]
    match image.format:
        case "TIFF":
            return max(image.tag_v2.get(TiffImagePlugin.BITSPERSAMPLE, (1,))) > 8
        case "PPM":
            return codec != "raw" and isinstance(arguments, tuple) and arguments[-1] > 255
        case "JPEG2000":  # the SIZ marker segment holds the bit depth minus 1, at offset 42
            image.fp.seek(0)
            segment = image.fp.read().partition(b"\xff\x4f\xff\x51")[2]
            return len(segment) > 38 and segment[38] & 0x7F > 7
        case "PNG" | "SGI":
            return codec == "SGI16" or ";16" in str(arguments)
    return False


def _decode_16_bit_color(image: Any) -> NDArray[np.uint16]:
    """Pillow keeps the high byte of a sample, so decode again with the opposite byte order."""
    arguments = image.tile[0].args
    raw_mode = arguments if isinstance(arguments, str) else str(arguments[0])
    is_planar = getattr(image, "tag_v2", {}).get(TiffImagePlugin.PLANAR_CONFIGURATION) == 2
    match = re.fullmatch(r"(RGB[AX]?|LA);16([BLN])", raw_mode)
    if not match or is_planar or image.format == "SGI":
        raise InputError(
            f"A {image.format} image of mode {image.mode!r} with over 8 bits per sample would lose "
            "its precision. Save it as a 16-bit PNG file"
        )
    file = image.filename or image.fp
    if match[1] == "LA":  # four bytes per pixel, which the raw mode RGBA copies unchanged
        return _decode_with_raw_mode(file, "RGBA").view(">u2").astype(np.uint16)
    is_big_endian = match[2] == "B" or (match[2] == "N" and sys.byteorder == "big")
    high_bytes = _decode_with_raw_mode(file, raw_mode)
    low_bytes = _decode_with_raw_mode(file, f"{match[1]};16{'L' if is_big_endian else 'B'}")
    return high_bytes.astype(np.uint16) << 8 | low_bytes


def _decode_with_raw_mode(file: Any, raw_mode: str) -> NDArray[Any]:
    with Image.open(file, formats=IMAGE_FORMATS) as image:
        image.tile = [
            tile._replace(
                args=(raw_mode, *tile.args[1:]) if isinstance(tile.args, tuple) else raw_mode
            )
            for tile in image.tile
        ]
        return np.array(ImageOps.exif_transpose(image))
