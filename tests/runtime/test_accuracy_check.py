"""The check of a model's clean accuracy before it is attacked."""

import pytest
import torch

from gcdbench.data.images import ArrayImages
from gcdbench.errors import InputError
from gcdbench.runtime.context import EvaluationContext


def build_context(predictions, labels, class_count):
    """The model predicts the gray level of each image."""

    def compute_logits(images):
        return -(255 * images.mean((1, 2, 3))[:, None] - torch.arange(class_count)).abs()

    pixels = torch.tensor(predictions, dtype=torch.uint8).view(-1, 1, 1, 1).repeat(1, 1, 2, 2)
    return EvaluationContext(compute_logits, ArrayImages(pixels, labels), fast=False)


@pytest.mark.parametrize(
    ("predictions", "labels", "class_count", "message"),
    [
        (list(range(12)), list(range(1, 13)), 1000, "label minus 1.*labels that start at 1"),
        ([3] * 60, list(range(10)) * 6, 10, "Every prediction is class 3.*0-255 units"),
        ([0, 1] * 50, [0, 0, 1, 1] * 25, 2, "is 50.0%, where guessing gets 50.0%"),
    ],
)
def test_check_accuracy_near_chance_raises_or_warns(predictions, labels, class_count, message):
    context = build_context(predictions, labels, class_count)
    with pytest.raises(InputError, match=f"{message}.*allow_chance=true"):
        context.check_accuracy(len(labels), allow_chance=False)
    with pytest.warns(UserWarning, match=message) as caught_warnings:
        context.check_accuracy(len(labels))
    assert caught_warnings[0].filename == __file__


def test_check_accuracy_few_images_all_misclassified_warns_once():
    context = build_context([0, 1], [1, 0], 10)
    with pytest.warns(
        UserWarning, match="all 2 clean images, so none is attacked"
    ) as caught_warnings:
        for _ in range(2):
            context.check_accuracy(2, allow_chance=False)
    assert len(caught_warnings) == 1


@pytest.mark.parametrize(
    ("correct_count", "image_count", "class_count"), [(1, 10, 10), (10, 100, 200)]
)
def test_check_accuracy_inconclusive_or_above_chance_is_silent(
    recwarn, correct_count, image_count, class_count
):
    context = build_context(
        [0] * correct_count + [1] * (image_count - correct_count), [0] * image_count, class_count
    )
    context.check_accuracy(image_count, allow_chance=False)
    assert not recwarn
