"""Decoding and resizing of image files."""

import numpy as np
import pytest
from PIL import Image
from support.image_files import read_images, write_image

from gcdbench.data.image_io import InputFormat, read_image


def test_read_image_exif_orientation_is_applied(tmp_path):
    stored_image, exif = Image.fromarray(np.uint8([[0, 50, 100]])), Image.Exif()
    exif[0x0112] = 6
    stored_image.save(tmp_path / "a.png", exif=exif)
    assert np.asarray(read_image(tmp_path / "a.png")).tolist() == [[0], [50], [100]]


@pytest.mark.parametrize("size", [(500, 375), (333, 500), (227, 227)])
def test_resize_image_matches_torchvision(size):
    from torchvision.transforms import CenterCrop, Resize

    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (*size, 3), np.uint8))
    assert InputFormat(size=(224, 224)).resize_image(image) == CenterCrop(224)(Resize(224)(image))
    assert InputFormat(3, (224, 224), 0.875).resize_image(image) == CenterCrop(224)(
        Resize(256)(image)
    )


def test_read_image_invalid_file_is_named(tmp_path, monkeypatch):
    write_image(tmp_path / "0" / "small.png")
    write_image(tmp_path / "0" / "large.png", size=(300, 300))
    with pytest.raises(ValueError, match=r"large\.png.*model\.size"):
        read_images(tmp_path, input_format=InputFormat()).load(np.arange(2))
    truncated_path = tmp_path / "cut.png"
    truncated_path.write_bytes((tmp_path / "0" / "large.png").read_bytes()[:300])
    with pytest.raises(ValueError, match=r"cut\.png.*truncated"):
        read_image(truncated_path)
    monkeypatch.setattr("gcdbench.data.image_io.MAX_FILE_PIXELS", 1000)
    with pytest.raises(ValueError, match=r"large\.png.*over 1,000 pixels"):
        read_image(tmp_path / "0" / "large.png")


@pytest.mark.parametrize("name", ["scan.png", "scan.tif"])
def test_read_directory_16_bit_gray_keeps_precision(tmp_path, name):
    (tmp_path / "0").mkdir()
    samples = np.arange(0, 4096, 64, dtype=np.uint16).reshape(8, 8)
    Image.fromarray(samples).save(tmp_path / "0" / name)
    assert np.allclose(read_images(tmp_path).load(np.arange(1)) * 65535, samples, atol=0.01)
    resized_pixels = read_images(tmp_path, input_format=InputFormat(1, (4, 4))).load(np.arange(1))
    assert len(resized_pixels.unique()) == 16


def test_convert_image_fourth_channel_is_not_premultiplied(tmp_path):
    (tmp_path / "0").mkdir()
    Image.new("RGBA", (16, 16), (10, 20, 30, 0)).save(tmp_path / "0" / "a.png")
    pixels = 255 * read_images(tmp_path, input_format=InputFormat(4, (8, 8))).load(np.arange(1))
    assert pixels[0, :, 0, 0].tolist() == [10, 20, 30, 0]
