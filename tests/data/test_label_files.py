"""Labels from a CSV file."""

import unicodedata

import numpy as np
import pytest
import torch
from support.image_files import read_images, write_image

LABELS_BY_FILE = {"été 1.png": "chat", "b.png": "chien", "c.png": "chat"}


CSV_TEXT = "file,label\nété 1.png,chat\nb.png,chien\nc.png,chat\n"


@pytest.fixture
def flat_directory(tmp_path):
    for red_value, (name, label) in enumerate(LABELS_BY_FILE.items()):
        write_image(tmp_path / "flat" / name, (red_value, 0, 0))
        write_image(tmp_path / "classes" / label / name, (red_value, 0, 0))
    return tmp_path / "flat"


@pytest.mark.parametrize(
    "content",
    [
        CSV_TEXT.encode(),
        CSV_TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
        CSV_TEXT.replace(",", ";").encode("cp1252"),
        CSV_TEXT.replace(",", "\t").encode("utf-16"),
        unicodedata.normalize("NFD", CSV_TEXT).encode(),
        f"sep=;\n{CSV_TEXT.replace(',', ';')};\n\n".encode(),
        'chat , "été 1.png"\rchien, ./b.png\rchat,c.png'.encode(),
        ",Class,path,note\n0,chat,été 1.png,x\n1,chien,b.png,\n2,chat,c.png,\n".encode(),
    ],
)
def test_read_labels_any_dialect_matches_class_directories(flat_directory, content):
    (flat_directory / "labels.csv").write_bytes(content)
    csv_images, directory_images = (
        read_images(flat_directory),
        read_images(flat_directory.with_name("classes")),
    )
    assert torch.equal(csv_images.labels, directory_images.labels)
    assert torch.equal(csv_images.load(np.arange(3)), directory_images.load(np.arange(3)))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CSV_TEXT.replace("c.png", "d.png"), "no label for .*c.png"),
        (CSV_TEXT + "b.png,chat", "line 5: b.png needs exactly one label"),
        (CSV_TEXT.replace("c.png,chat", ""), "no label for .*c.png"),
        (CSV_TEXT.replace("chien", "Chat"), "one class"),
        ("b.png,1,2", "which column"),
        ("", "names no image files"),
    ],
)
def test_read_labels_ambiguous_file_is_refused(flat_directory, text, message):
    (flat_directory / "labels.csv").write_text(text, encoding="utf-8")
    with pytest.raises(ValueError, match=message):
        read_images(flat_directory)


@pytest.mark.parametrize(
    "label_text", ["0 1 #N/A", "0 1 l", "0 1 -1", "cat dog #REF!", "cat dog NaN"]
)
def test_read_labels_invalid_label_is_refused_with_cell(tmp_path, label_text):
    rows = [f"{index}.png,{label}" for index, label in enumerate(label_text.split())]
    for index in range(3):
        write_image(tmp_path / f"{index}.png")
    (tmp_path / "labels.csv").write_text("\n".join(["file,label", *rows]))
    with pytest.raises(ValueError, match=f"line 4, column 2: '{label_text.split()[2]}'"):
        read_images(tmp_path)
    assert sorted(read_images(tmp_path, label_text.split()).labels) == [0, 1, 2]


def test_read_labels_floats_give_class_indices(tmp_path):
    for name in "abc":
        write_image(tmp_path / f"{name}.png")
    (tmp_path / "labels.csv").write_text("a.png;1.000e+01\nb.png;2,0\nc.png;3.00")
    assert sorted(read_images(tmp_path).labels) == [2, 3, 10]
