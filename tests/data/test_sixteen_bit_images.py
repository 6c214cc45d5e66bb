"""Image files with 16 bits per sample keep their precision, or are refused."""

import struct
import zlib

import numpy as np
import pytest
from PIL import Image
from torchvision.datasets import ImageFolder

from gcdbench.data.directory import read_directory
from gcdbench.data.image_io import InputFormat, read_image
from gcdbench.data.images import build_image_set
from gcdbench.errors import InputError

SAMPLES = np.random.default_rng(0).integers(0, 2**16, (4, 6, 4), np.uint16)


def write_png(path, samples):
    def pack_chunk(name, payload):
        return (
            struct.pack(">I", len(payload))
            + name
            + payload
            + struct.pack(">I", zlib.crc32(name + payload))
        )

    height, width, channel_count = samples.shape
    color_type = {1: 0, 2: 4, 3: 2, 4: 6}[channel_count]
    header = struct.pack(">IIBBBBB", width, height, 16, color_type, 0, 0, 0)
    payload = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in samples))
    chunks = pack_chunk(b"IHDR", header) + pack_chunk(b"IDAT", payload) + pack_chunk(b"IEND", b"")
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + chunks)
    return path


def write_tiff(path, samples, byte_order, is_compressed, photometric=2):
    height, width, channel_count = samples.shape
    pixel_bytes = samples.astype(f"{byte_order}u2").tobytes()
    pixel_bytes = zlib.compress(pixel_bytes) if is_compressed else pixel_bytes
    tags = {256: width, 257: height, 258: 16, 259: 8 if is_compressed else 1, 262: photometric}
    tags |= {273: 8, 277: channel_count, 278: height, 279: len(pixel_bytes)}
    entries = b"".join(struct.pack(f"{byte_order}HHII", tag, 4, 1, tags[tag]) for tag in tags)
    header = {"<": b"II", ">": b"MM"}[byte_order] + struct.pack(
        f"{byte_order}HI", 42, 8 + len(pixel_bytes)
    )
    path.write_bytes(
        header + pixel_bytes + struct.pack(f"{byte_order}H", len(tags)) + entries + bytes(4)
    )
    return path


def convert_to_samples(pixels):
    return (65535 * pixels).round().permute(1, 2, 0).numpy()


@pytest.mark.parametrize("channel_count", [1, 2, 3, 4])
@pytest.mark.parametrize("bit_depth", [8, 12, 16])
def test_read_directory_png_keeps_every_sample(tmp_path, channel_count, bit_depth):
    samples = SAMPLES[..., :channel_count] >> (16 - bit_depth)
    write_png(tmp_path / "0" / "a.png", samples)
    images = read_directory(tmp_path, None, None, InputFormat(channel_count))
    assert np.array_equal(convert_to_samples(images.load(np.arange(1))[0]), samples)


@pytest.mark.parametrize("byte_order", "<>")
@pytest.mark.parametrize("is_compressed", [False, True])
def test_read_image_color_tiff_keeps_every_sample(tmp_path, byte_order, is_compressed):
    path = write_tiff(tmp_path / "a.tif", SAMPLES[..., :3], byte_order, is_compressed)
    assert np.array_equal(read_image(path), SAMPLES[..., :3])


def test_convert_image_alpha_is_composited_over_white():
    samples = np.uint16([[[10, 20, 30, 65535], [10, 20, 30, 0]]])
    pixels = InputFormat(3).convert_image(samples)
    assert convert_to_samples(pixels).tolist() == [[[10, 20, 30], [65535] * 3]]


def test_read_image_unsupported_encoding_is_refused(tmp_path):
    (tmp_path / "a.ppm").write_bytes(b"P6 6 4 65535\n" + SAMPLES[..., :3].astype(">u2").tobytes())
    write_tiff(tmp_path / "cmyk.tif", SAMPLES, "<", is_compressed=False, photometric=5)
    for name in ("a.ppm", "cmyk.tif"):
        with pytest.raises(InputError, match=f"{name}.*16-bit PNG"):
            read_image(tmp_path / name)


@pytest.mark.parametrize("name", ["a.ppm", "a.tif", "a.jp2", "a.sgi", "a.png"])
def test_read_image_8_bit_file_stays_8_bit(tmp_path, name):
    Image.new("RGB", (4, 4), (1, 2, 3)).save(tmp_path / name)
    assert read_image(tmp_path / name).getpixel((0, 0)) == (1, 2, 3)


def test_image_set_image_folder_needs_a_loader_that_keeps_precision(tmp_path):
    write_png(tmp_path / "0" / "a.png", SAMPLES[..., :3])
    with pytest.raises(InputError, match=r"loader=PIL\.Image\.open"):
        build_image_set(ImageFolder(tmp_path))
    pixels = build_image_set(ImageFolder(tmp_path, loader=Image.open)).load(np.arange(1))[0]
    assert np.array_equal(convert_to_samples(pixels), SAMPLES[..., :3])
