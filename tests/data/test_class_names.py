"""Matching of the data's class names to a model's."""

import pytest
import torch
from support.image_files import get_labels_by_directory, write_image

from gcdbench.data.directory import read_directory
from gcdbench.data.image_io import InputFormat
from gcdbench.data.images import build_image_set

MODEL_CLASS_NAMES = [
    "tench, Tinca tinca",
    "crane",
    "great white shark",
    "crane",
    "tabby, tabby cat",
]


def test_read_directory_names_match_model_classes(tmp_path):
    for name in ("Great_White_Shark", "tabby cat", "tench"):
        write_image(tmp_path / name / "a.png")
    image_set = read_directory(tmp_path, None, None, InputFormat(), MODEL_CLASS_NAMES)
    assert get_labels_by_directory(image_set) == {
        "Great_White_Shark": 2,
        "tabby cat": 4,
        "tench": 0,
    }
    assert image_set.class_names == MODEL_CLASS_NAMES


@pytest.mark.parametrize(("name", "message"), [("crane", r"\[1, 3\]"), ("tabi cat", "mean 'tabby")])
def test_read_directory_ambiguous_name_is_refused(tmp_path, name, message):
    write_image(tmp_path / name / "a.png")
    with pytest.raises(ValueError, match=message):
        read_directory(tmp_path, None, None, InputFormat(), MODEL_CLASS_NAMES)


def test_image_set_same_classes_take_model_order():
    image_set = build_image_set(torch.zeros(3, 3, 8, 8), [0, 1, 1])
    image_set.align_class_names(["cat", "dog"])
    image_set.align_class_names(["Dog", "bird", "Cat"])
    assert (image_set.labels.tolist(), image_set.classes) == ([2, 0, 0], 3)


def test_image_set_unmatched_class_in_other_order_is_refused():
    image_set = build_image_set(torch.zeros(3, 3, 8, 8), [0, 1, 1])
    image_set.align_class_names(["cat", "dogs"])
    with pytest.raises(ValueError, match="'dogs' is not exactly one"):
        image_set.align_class_names(["dog", "cat"])
