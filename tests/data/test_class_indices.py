"""The mapping from class directories and CSV cells to a model's class indices."""

import pytest
from PIL import Image
from torch.utils.data import ConcatDataset, DataLoader, Subset
from torchvision.datasets import ImageFolder

from gcdbench.data.directory import read_directory
from gcdbench.data.image_io import InputFormat
from gcdbench.data.images import build_image_set
from gcdbench.data.label_files import read_labels
from gcdbench.errors import InputError

SYNSETS = ["n01440764", "n02123045", "n15075141"]


def create_image_folder(directory, class_names):
    for name in class_names:
        (directory / name).mkdir(parents=True)
        Image.new("RGB", (4, 4)).save(directory / name / "a.png")
    return ImageFolder(directory)


def get_labels(dataset, class_count, model_class_names=None):
    images = build_image_set(dataset, None, model_class_names)
    images.check_classes(class_count)
    return images.labels.tolist()


@pytest.mark.parametrize(
    ("names", "model_class_names", "expected"),
    [
        (SYNSETS, None, [0, 281, 999]),
        (["cat", "dog"], ["Dog", "bird", "Cat"], [2, 0]),
        (["0", "10", "2"], ["0", "10", "2"], [0, 1, 2]),
    ],
)
def test_image_set_image_folder_matches_command_line(tmp_path, names, model_class_names, expected):
    dataset = create_image_folder(tmp_path, names)
    assert get_labels(dataset, len(model_class_names or range(1000)), model_class_names) == expected
    file_images = read_directory(tmp_path, None, None, InputFormat(), model_class_names)
    assert [
        label for _, label in sorted(zip(file_images.paths, file_images.labels, strict=True))
    ] == expected


def test_image_set_numeric_directories_are_their_indices(tmp_path):
    with pytest.warns(UserWarning, match=r"model\.class_names = dataset\.classes"):
        assert get_labels(create_image_folder(tmp_path, ["0", "10", "2"]), 11) == [0, 10, 2]


def test_image_set_wrapped_image_folder_is_mapped(tmp_path):
    dataset = create_image_folder(tmp_path, SYNSETS)
    assert get_labels(DataLoader(Subset(dataset, [2, 1]), 2), 1000) == [999, 281]
    assert get_labels(ConcatDataset([dataset, dataset]), 1000) == [0, 281, 999] * 2


@pytest.mark.parametrize("names", [SYNSETS, ["1", "2", "3"]])
def test_image_set_model_with_exactly_these_classes_keeps_dataset_labels(tmp_path, names):
    assert get_labels(create_image_folder(tmp_path, names), 3) == [0, 1, 2]


def test_image_set_target_transform_is_not_overridden(tmp_path):
    dataset = create_image_folder(tmp_path, SYNSETS)
    dataset.target_transform = lambda label: 2 - label
    assert get_labels(dataset, 1000) == [2, 1, 0]


def test_image_set_unmatched_classes_are_refused(tmp_path):
    dataset = create_image_folder(tmp_path / "a", ["cat", "dog"])
    with pytest.raises(InputError, match="data has 2 classes and the model 3"):
        get_labels(dataset, 3)
    with pytest.raises(InputError, match="different classes"):
        get_labels(dataset + create_image_folder(tmp_path / "b", ["dog"]), 2)


def test_check_classes_one_based_labels_are_named(tmp_path):
    create_image_folder(tmp_path, ["1", "2", "3"])
    with pytest.raises(InputError, match="seem to start at 1"):
        read_directory(tmp_path, None, None, InputFormat()).check_classes(3)


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ("2E+00 0E+00 1E+01", "2 0 10"),
        ("2e0 2,00E+00 20E-1 +2 2.", "2 2 2 2 2"),
        ("1e5 cat dog", "1e5 cat dog"),
    ],
)
def test_read_labels_number_notations_give_class_indices(tmp_path, cells, expected):
    cells_by_path = {tmp_path / f"{index}.png": cell for index, cell in enumerate(cells.split())}
    (tmp_path / "a.csv").write_text(
        "\n".join(f"{path.name};{cells_by_path[path]}" for path in cells_by_path)
    )
    assert (
        list(read_labels(tmp_path / "a.csv", tmp_path, list(cells_by_path)).labels_by_path.values())
        == expected.split()
    )
