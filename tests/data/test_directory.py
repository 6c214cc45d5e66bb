"""Directories of image files."""

import os

import numpy as np
import pytest
import torch
from PIL import Image
from support.image_files import RED, get_labels_by_directory, read_images, write_image


@pytest.mark.parametrize(
    ("name", "image", "expected_color"),
    [
        ("a.png", Image.new("L", (8, 8), 90), (90, 90, 90)),
        ("a.png", Image.fromarray(np.full((8, 8), 90 * 257, np.uint16)), (90, 90, 90)),
        ("a.png", Image.new("RGBA", (8, 8), (*RED, 255)), RED),
        ("a.png", Image.new("RGBA", (8, 8), (*RED, 0)), (255, 255, 255)),
        ("a.png", Image.new("RGB", (8, 8), RED).quantize(), RED),
        ("a.JPG", Image.new("RGB", (8, 8), RED).convert("CMYK"), RED),
        ("a.jpeg", Image.new("RGB", (31, 9), RED), RED),
        ("a.webp", Image.new("RGB", (5, 50), RED), RED),
    ],
)
def test_read_directory_any_mode_gives_displayed_color(tmp_path, name, image, expected_color):
    (tmp_path / "0").mkdir()
    image.save(tmp_path / "0" / name)
    pixels = 255 * read_images(tmp_path).load(np.arange(1))
    assert pixels.shape == (1, 3, 8, 8)
    assert (pixels - torch.tensor(expected_color)[:, None, None]).abs().max() < 4


def test_read_directory_metadata_files_are_ignored(tmp_path):
    for name in ("chat noir/é 1.png", "chien/b.png", ".ipynb_checkpoints/c.png", "__MACOSX/d.png"):
        write_image(tmp_path / "mes données" / name)
    for name in (".DS_Store", "chien/._b.png", "chien/Thumbs.db", "notes.txt"):
        (tmp_path / "mes données" / name).write_text("litter")
    images = read_images(tmp_path / "mes données")
    assert (len(images), get_labels_by_directory(images)) == (2, {"chat noir": 0, "chien": 1})


@pytest.mark.parametrize(
    ("expected", "order"),
    [
        ({"0": 0, "1": 1, "10": 10, "2": 2}, None),
        ({"0": 0, "1": 1, "10": 2, "2": 3}, "sorted"),
        ({"n01440764": 0, "n02123045": 281, "n15075141": 999}, None),
        ({"cat": 2, "dog": 0}, ["dog", "bird", "cat"]),
    ],
)
def test_read_directory_names_give_class_indices(tmp_path, expected, order):
    for name in expected:
        write_image(tmp_path / name / "a.png")
    assert get_labels_by_directory(read_images(tmp_path, order)) == expected


def test_check_classes_missing_class_directory_is_refused(tmp_path):
    for name in ("cat", "dog"):
        write_image(tmp_path / name / "a.png")
    with pytest.raises(ValueError, match=r"dataset\.classes"):
        read_images(tmp_path).check_classes(3)


def test_read_directory_unusual_file_is_read_or_reported(tmp_path):
    names = ["a.jpe", "b", "__c.png", "d.tga", "e.dat", os.fsdecode(b"caf\xe9.png")]
    (directory := tmp_path / os.fsdecode(b"\xe9t\xe9")).mkdir()
    for name in names:
        Image.new("RGB", (8, 8)).save(directory / name, "TGA" if name == "d.tga" else "PNG")
    (directory / "scan.nii").write_text("no picture")
    with pytest.warns(UserWarning, match=r"scan\.nii"):
        image_set = read_images(tmp_path)
    assert ({path.name for path in image_set.paths}, image_set.class_names) == (set(names), ["été"])


def test_read_directory_symlinks_give_no_duplicates(tmp_path):
    write_image(tmp_path / "photos/cat/a.png")
    write_image(tmp_path / "elsewhere/a.png")
    links = {"dog": "../elsewhere", "cat/up": "..", "all": ".", "cat/b.png": "a.png"}
    for link, target in links.items():
        (tmp_path / "photos" / link).symlink_to(target)
    image_set = read_images(tmp_path / "photos")
    assert (len(image_set), get_labels_by_directory(image_set)) == (2, {"cat": 0, "dog": 1})
    (tmp_path / "photos/cat/dogs").symlink_to("../dog")
    with pytest.raises(ValueError, match="one file in two classes"):
        read_images(tmp_path / "photos")
