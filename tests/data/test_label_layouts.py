"""The layouts in which datasets publish their label files, and ImageNet's class numbering."""

import shutil
from functools import partial

import numpy as np
import pytest
from scipy.io import savemat
from support.data_sources import follow_advice, get_labels_by_level, load_images, write_gray_images
from torchvision.models import ResNet18_Weights

from gcdbench.data.class_names import get_imagenet_classes, parse_class_names
from gcdbench.data.sources import Folder, ImageNet
from gcdbench.errors import InputError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

SYNSETS, DESCRIPTIONS = map(list, zip(*get_imagenet_classes().items(), strict=True))
TORCHVISION_NAMES = ResNet18_Weights.DEFAULT.meta["categories"]
LABELS = [7, 134, 517, 0, 639, 999]
"""Of the validation images 1 to 6. Images 2 to 5 are present, with their number as gray level."""
EXPECTED = {2: 134, 3: 517, 4: 0, 5: 639}


@pytest.fixture
def directory(tmp_path):
    write_gray_images(tmp_path / "val", {f"ILSVRC2012_val_{n:08}.JPEG": n for n in EXPECTED})
    return tmp_path / "val"


def write_labels(directory, row_format, header=""):
    rows = (
        row_format.format(
            stem=f"ILSVRC2012_val_{n:08}", n=n, label=label, next=label + 1, synset=SYNSETS[label]
        )
        for n, label in enumerate(LABELS, 1)
    )
    directory.with_name("labels.txt").write_text(header + "\n".join(rows), encoding="utf-8")


@pytest.mark.parametrize("source", [Folder, ImageNet])
@pytest.mark.parametrize(
    ("header", "row_format"),
    [
        ("", "{stem}.JPEG {label}"),
        ("file name\t label\n", " {stem}.JPEG \t {label} "),
        ("", "{n} {stem}.JPEG {synset}"),
        ("", "{stem}\t{label}"),
        ("", "C:\\data\\val\\{stem}.jpg;{label},0\r"),
        ("", "{synset}/{stem}.JPEG {label}"),
        ("", "{stem}.JPEG\t{synset}\t0\t32\t44\t62"),
        ("", "{stem}.JPEG {label} 1 0 7 8"),
        ("", "{stem}.JPEG,1,2,7,8,{label}"),
        ("", "{stem}.JPEG,1.0,2.0,7.0,8.0,{label}.0"),
        ("", "{stem}.JPEG {label} 0.5 0.5 0.25 0.25"),
        ("", "{stem} https://example.invalid/{n}.jpg {label}"),
        ("", "{stem}.JPEG {synset} a name, of {n} words"),
        ("ImageId,PredictionString\n", "{stem},{synset} 1 2 7 8 {synset} 3 4 5 6 "),
        ("\ufeffSet 2012;\n\nImageId;PredictionString\n", "{stem};{synset} 1 2 7 8;"),
        (
            "ImageId,URL,x1,TrueLabel,TargetClass\n",
            "{stem},https://a.invalid/1.jpg,0.1,{label},{n}",
        ),
        ("id,class,label\n", "{stem},{n},{label}"),
        ("", "{synset}"),
        ("synset,\n", '"{synset}",\r'),
    ],
)
def test_folder_label_layout_gives_class_indices(directory, source, header, row_format):
    write_labels(directory, row_format, header)
    with pytest.warns(UserWarning, match="2 of the 6 rows|6 images, of which 4"):
        images = load_images(directory, source=source, labels="labels.txt", class_count=1000)
    assert get_labels_by_level(images) == EXPECTED


@pytest.mark.parametrize(
    ("files", "text", "expected"),
    [
        (
            {"my cat.png": 1, "b.png": 2},
            "my cat.png tabby cat\nb.png dog\nc d.png ant",
            {1: 2, 2: 1},
        ),
        ({"a1.png": 1, "a2.png": 2}, "id,breed\na0,ant\na1,cat\na2,dog\nTotal,3", {1: 1, 2: 2}),
        ({"000.png": 1, "001.png": 2}, ",id,label\n0,1,0\n1,0,1", {1: 1, 2: 0}),
        ({"0.png": 1, "1.png": 2}, "0 1\n1 1\n2 0", {1: 1, 2: 1}),
        ({"a.png": 1, "A.png": 2}, "a,3\nA,4", {1: 3, 2: 4}),
        ({"a.png": 1}, "train/a.png 3\nval/a.png 4", {1: 4}),
        (
            {"x/a.png": 1, "y/a.png": 2, "y/b.png": 3},
            "x/a 3\nval/y/a.png 4\nb 5",
            {1: 3, 2: 4, 3: 5},
        ),
    ],
)
def test_folder_file_names_match_their_rows(tmp_path, files, text, expected):
    write_gray_images(tmp_path / "val", files)
    (tmp_path / "labels.txt").write_text(text)
    assert get_labels_by_level(load_images(tmp_path / "val", labels="labels.txt")) == expected


@pytest.mark.parametrize(
    ("text", "message", "corrected_text"),
    [
        ("0 1\n1 0", "header 'file'", "label file\n0 1\n1 0"),
        ("0.png,5,1\n1.png,6,0", "header 'label'", "a,b,label\n0.png,5,1\n1.png,6,0"),
        (
            "a,class,target\n0.png,5,1\n1.png,6,0",
            "header 'label'",
            "a,class,label\n0.png,5,1\n1.png,6,0",
        ),
        (
            "0.png,1,10,40,30,20\n1.png,0,5,50,60,25",  # the first four numbers look like corners
            r"columns \[2, 6\].*header 'label'",
            "file,label,x,y,w,h\n0.png,1,10,40,30,20\n1.png,0,5,50,60,25",
        ),
        (
            "0.png,2,3,10,20,134\n1.png,4,1,30,25,517",  # and here the last four
            r"columns \[2, 6\].*header 'label'",
            "0.png,2,3,10,20,1\n1.png,4,1,30,25,0",
        ),
        ("0.png 2,3,9,8,1\n1.png 4,1,9,7,0", "'2,3,9,8,1' does not look", "0.png 1\n1.png 0"),
        ("0.png dog 2 3 9 8\n1.png cat", "'dog 2 3 9 8' does not look", "0.png dog\n1.png cat"),
        ("1\n0", "order is ambiguous", "0.png,1\n1.png,0"),
        ("x.png,0\ny.png,1", "exactly one label", "0.png,1\n1.png,0"),
        ("x.png,7", "as in 0.png,LABEL", "0.png,1\n1.png,0"),
        ("0.png 1 2\n1.png 0", "'1 2' does not look", "0.png 1\n1.png 0"),
        (
            "0,n01440764 1 2 3 4 n01443537 1 2 3 4\n1,n01440764",
            "line 1.*one label",
            "0,n01443537\n1,n01440764",
        ),
        ("PK\3\4\0\0", "not a text file", "0.png,1\n1.png,0"),
    ],
)
def test_folder_ambiguous_labels_load_once_corrected(tmp_path, text, message, corrected_text):
    write_gray_images(tmp_path, {"0.png": 0, "1.png": 1})
    (tmp_path / "labels.txt").write_text(text)
    with pytest.raises(InputError, match=message):
        load_images(tmp_path)
    (tmp_path / "labels.txt").write_text(corrected_text)
    assert get_labels_by_level(load_images(tmp_path)) == {0: 1, 1: 0}


def test_folder_name_of_two_files_is_refused(tmp_path):
    write_gray_images(tmp_path, {"x/a.png": 0, "y/a.png": 1})
    (tmp_path / "labels.txt").write_text("a.png 1")
    with pytest.raises(InputError, match="names both"):
        load_images(tmp_path, labels="labels.txt")


def test_imagenet_devkit_list_needs_and_uses_devkit(directory, tmp_path):
    data_directory = tmp_path / "download/ILSVRC2012_devkit_t12/data"
    data_directory.mkdir(parents=True)
    records = [(1000 - index, synset) for index, synset in enumerate(SYNSETS)]
    dtype = [("ILSVRC2012_ID", object), ("WNID", object)]
    savemat(data_directory / "meta.mat", {"synsets": np.array(records, dtype)[:, None]})
    list_path = data_directory / "ILSVRC2012_validation_ground_truth.txt"
    list_path.write_text("".join(f"{1000 - label}\n" for label in LABELS))
    copy_path = shutil.copy(list_path, tmp_path)
    with pytest.raises(InputError, match=r"put ILSVRC2012_devkit_t12\.tar\.gz"):
        load_images(directory, source=ImageNet, labels=copy_path)
    archive_path = shutil.make_archive(
        tmp_path / "ILSVRC2012_devkit_t12", "gztar", tmp_path / "download"
    )
    for labels in (list_path, copy_path, archive_path, data_directory.parent):
        assert (
            get_labels_by_level(load_images(directory, source=ImageNet, labels=labels)) == EXPECTED
        )
    for text, message in [
        ("1\n\n3\n4\n5\n6", "line 2 holds no label"),
        ("n/a\n2\n3\n4\n5\n6", "line 1 holds no label"),
        ("0\n1", "'0' is not"),
        ("1\n2", "none for"),
    ]:
        list_path.write_text(text)
        with pytest.raises(InputError, match=message):
            load_images(directory, labels=list_path)


@pytest.mark.parametrize(
    ("model_names", "get_index"),
    [
        (TORCHVISION_NAMES, lambda label: label),
        ([name.partition(",")[0] for name in DESCRIPTIONS], lambda label: label),
        ([f"Klasse {index}" for index in range(1000)], lambda label: label),
        (["background", *DESCRIPTIONS], lambda label: label + 1),
        (["background", *TORCHVISION_NAMES], lambda label: label + 1),
        ([*TORCHVISION_NAMES, "other"], lambda label: label),
        (SYNSETS[::-1], lambda label: 999 - label),
        (
            [" ".join(item) for item in get_imagenet_classes().items()][::-1],
            lambda label: 999 - label,
        ),
        (
            ["n00000001", *(SYNSETS[label] for label in (0, 134, 517, 639))],
            [-1, 0, 134, 517, 639].index,
        ),
    ],
)
@pytest.mark.parametrize(("source", "column"), [(Folder, "{synset}"), (ImageNet, "{label}")])
def test_imagenet_classes_take_model_indices(directory, model_names, get_index, source, column):
    write_labels(directory, "{stem} " + column)
    images = load_images(directory, model_names, source=source, labels="labels.txt")
    assert get_labels_by_level(images) == {n: get_index(label) for n, label in EXPECTED.items()}


def test_imagenet_reordered_descriptions_match_unless_repeated(tmp_path):
    write_gray_images(tmp_path, {f"{SYNSETS[label]}/a.png": label for label in (0, 134, 200)})
    with pytest.raises(
        InputError, match=r"'crane, n02012849' is not exactly one.*dataset\.classes"
    ):
        load_images(tmp_path, TORCHVISION_NAMES[::-1])
    images = load_images(tmp_path, TORCHVISION_NAMES[::-1], classes=SYNSETS[::-1])
    assert get_labels_by_level(images) == {0: 999, 134: 865, 200: 799}
    shutil.rmtree(tmp_path / SYNSETS[134])
    assert get_labels_by_level(load_images(tmp_path, TORCHVISION_NAMES[::-1])) == {0: 999, 200: 799}


def test_label_offset_advice_gives_zero_based_result(tmp_path):
    write_gray_images(tmp_path, {f"{index}.png": index for index in range(6)})
    for start in (0, 1):
        rows = (f"{index}.png {index % 3 + start}\n" for index in range(6))
        (tmp_path / f"{start}.txt").write_text("".join(rows))
    load = partial(load_images, tmp_path, class_count=3)
    expected = list(get_labels_by_level(load(labels="0.txt")).items())
    for labels, offset in [("1.txt", None), ("1.txt", 1), ("0.txt", -1)]:
        images = follow_advice(load, "label_offset", labels=labels, label_offset=offset)
        assert list(get_labels_by_level(images).items()) == expected


def test_label_offset_skips_unnamed_background_class_only(directory):
    write_labels(directory, "{stem} {synset}")
    load = partial(load_images, directory, labels="labels.txt", class_count=1001)
    expected = {n: label + 1 for n, label in EXPECTED.items()}
    images = follow_advice(load, "label_offset")
    assert (get_labels_by_level(images), images.class_names[1][:5]) == (expected, "tench")
    assert get_labels_by_level(load(label_offset=0)) == EXPECTED
    with pytest.warns(UserWarning, match="is not applied"):
        images = load(["background", *DESCRIPTIONS], label_offset=1)
    assert get_labels_by_level(images) == expected


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ({"1": "dog", "0": "cat", "3": "fox"}, ["cat", "dog", "2", "fox"]),
        ({"dog": 1, "cat": 0}, ["cat", "dog"]),
        ({"0": ["n01440764", "tench"]}, ["tench, n01440764"]),
        (np.array(["cat", "dog"]), ["cat", "dog"]),
    ],
)
def test_parse_class_names_container_gives_list(names, expected):
    assert parse_class_names(names) == expected


def test_folder_row_index_beside_numeric_names_is_refused_until_titled(tmp_path):
    write_gray_images(tmp_path, {f"{number}.png": number for number in (1, 2, 3)})
    rows = "".join(f"{index},{index + 1},{10 + index}\n" for index in range(6))
    (tmp_path / "labels.csv").write_text(f",photo,label\n{rows}")
    with pytest.raises(InputError, match="columns 1 and 2 both name image files"):
        load_images(tmp_path)
    (tmp_path / "labels.csv").write_text(f",file,label\n{rows}")
    assert get_labels_by_level(load_images(tmp_path)) == {1: 10, 2: 11, 3: 12}


def test_folder_header_with_digits_is_no_class(tmp_path):
    write_gray_images(tmp_path, {"x1.png": 1, "x2.png": 2})
    (tmp_path / "labels.csv").write_text("id_2020,category\nx1,cat\nx2,dog\n")
    assert get_labels_by_level(load_images(tmp_path)) == {1: 0, 2: 1}


def test_folder_label_offset_applies_to_model_with_indices_as_names(tmp_path):
    write_gray_images(tmp_path, {"1/a.png": 1, "2/b.png": 2})
    images = load_images(tmp_path, ["0", "1", "2"], label_offset=-1)
    assert get_labels_by_level(images) == {1: 0, 2: 1}
