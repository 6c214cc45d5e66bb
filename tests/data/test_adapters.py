"""Arrays, Datasets and DataLoaders as image sets."""

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, IterableDataset, SubsetRandomSampler, TensorDataset
from torchvision.transforms.functional import to_pil_image, to_tensor
from toy_models import create_generator

from gcdbench.data.images import build_image_set

PIXELS = torch.randint(256, (7, 3, 8, 8), generator=create_generator(), dtype=torch.uint8)


IMAGES, LABELS = PIXELS / 255, torch.tensor([2, 0, 1, 1, 4, 0, 3])


PIL_IMAGES = list(map(to_pil_image, PIXELS))


PIL_LABEL_PAIRS, TENSOR_DATASET = (
    list(zip(PIL_IMAGES, LABELS.tolist(), strict=True)),
    TensorDataset(IMAGES, LABELS),
)


class StreamingDataset(IterableDataset):
    def __iter__(self):
        return zip(IMAGES, LABELS, strict=True)


def collate_items(items):
    images, labels = zip(*items, strict=True)
    return {"pixel_values": torch.stack(list(map(to_tensor, images))), "labels": labels}


@pytest.mark.parametrize(
    "arguments",
    [
        (IMAGES, torch.eye(5)[LABELS].numpy()),
        (IMAGES, torch.eye(5)[LABELS].bool()),
        (PIL_IMAGES, LABELS),
        (PIL_LABEL_PAIRS,),
        ([{"id": 7, "image": image, "label": label} for image, label in PIL_LABEL_PAIRS],),
        (TensorDataset(IMAGES, torch.eye(5)[LABELS]),),
        (DataLoader(TENSOR_DATASET, 3),),
        (DataLoader(TENSOR_DATASET, 3, shuffle=True, drop_last=True),),
        (DataLoader(TENSOR_DATASET, None),),
        (DataLoader(PIL_LABEL_PAIRS, 2, collate_fn=collate_items),),
        (DataLoader(StreamingDataset(), 3),),
    ],
)
def test_image_set_every_container_gives_same_images(arguments):
    rng_state, image_set = torch.get_rng_state(), build_image_set(*arguments)
    assert torch.equal(image_set.load(np.arange(7)), IMAGES)
    assert torch.equal(image_set.labels, LABELS)
    assert torch.equal(torch.get_rng_state(), rng_state)


def test_image_set_loader_sampler_selects_images():
    image_set = build_image_set(
        DataLoader(TENSOR_DATASET, 2, sampler=SubsetRandomSampler([6, 1, 4]))
    )
    assert image_set.labels.tolist() == [0, 4, 3]


def test_image_set_gray_among_color_is_expanded():
    pixels = build_image_set([PIL_IMAGES[0], Image.new("L", (8, 8), 51)], [0, 1]).load(np.arange(2))
    assert torch.equal(pixels[1], torch.full((3, 8, 8), 0.2))


def test_image_set_rounding_error_is_clamped():
    images = torch.tensor([-3e-8, 0.5, 1 + 2e-7]).view(1, 1, 1, 3)
    assert build_image_set(images, [0]).load(np.arange(1)).flatten().tolist() == [0, 0.5, 1]
    assert images.min() < 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((IMAGES, torch.eye(5)[LABELS] * 0.9 + 0.02), "not one-hot"),
        ((IMAGES - 0.001, LABELS), r"must be in \[0,1\]"),
        (([{"image": IMAGES[0], "fine": 1, "coarse": 2}],), "'fine', 'coarse'"),
        ((TENSOR_DATASET, LABELS), "its own labels"),
        (([PIL_IMAGES[0], PIL_IMAGES[0].resize((9, 9))], [0, 1]), "differ in shape"),
    ],
)
def test_image_set_ambiguous_input_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        build_image_set(*arguments)
