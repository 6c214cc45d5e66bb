"""Files that hold many images: NumPy arrays, parquet shards and CIFAR-100."""

import hashlib
import io
import json
import pickle
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image
from support.data_sources import follow_advice, get_labels_by_level, load_images
from torchvision.datasets import CIFAR100

from gcdbench.data.cifar10 import ArrayUnpickler
from gcdbench.data.cifar100 import read_cifar100
from gcdbench.data.image_io import InputFormat
from gcdbench.errors import InputError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 8, 8, 3), np.uint8)
LABELS = np.array([2, 0, 1, 1, 0, 2])
EXPECTED_IMAGES = torch.from_numpy(PIXELS).permute(0, 3, 1, 2) / 255


def assert_expected_images(images, rows=slice(None), labels=LABELS):
    torch.testing.assert_close(images.load(np.arange(len(images))), EXPECTED_IMAGES[rows])
    assert images.labels.tolist() == labels[rows].tolist()


def encode_png(pixels):
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def write_shard(path, rows=slice(None), class_names=None, **columns):
    path.parent.mkdir(exist_ok=True)
    images = [{"bytes": encode_png(pixels), "path": None} for pixels in PIXELS[rows]]
    table = pa.table({"img": images} | (columns or {"label": LABELS[rows]}))
    features = {"info": {"features": {"label": {"names": class_names}}}}
    table = table.replace_schema_metadata({"huggingface": json.dumps(features)})
    pq.write_table(table, path, row_group_size=2)


@pytest.mark.parametrize(
    ("pixels", "labels"),
    [
        (PIXELS, LABELS.astype(np.uint8)),
        (np.asfortranarray(PIXELS), LABELS[:, None].astype(">i4")),
        (PIXELS.transpose(0, 3, 1, 2) / 255, np.eye(3)[LABELS]),
        ((PIXELS.astype(np.uint16) * 257).astype(">u2"), np.array(["ant", "bee", "cat"])[LABELS]),
    ],
)
def test_folder_array_in_any_layout_gives_its_images(tmp_path, pixels, labels):
    np.save(tmp_path / "fog.npy", pixels)
    np.save(tmp_path / "labels.npy", labels)
    np.savez_compressed(tmp_path / "a.npz", pixels, labels)
    for name in ("fog.npy", "a.npz"):
        assert_expected_images(load_images(tmp_path / name))


def test_folder_array_is_converted_like_image_files(tmp_path):
    (tmp_path / "0").mkdir()
    Image.fromarray(PIXELS[0, ..., 0]).save(tmp_path / "0/a.png")
    load = partial(load_images, input_format=InputFormat(3, (12, 12)))
    expected = load(tmp_path).load(np.arange(1))
    for pixels in PIXELS[:1, ..., 0], PIXELS[:1, ..., 0] / 255:
        np.savez(tmp_path / "a.npz", images=pixels, labels=[0])
        with pytest.warns(UserWarning, match=r"model\.attack_size=\[8,8\]"):
            actual = load(tmp_path / "a.npz").load(np.arange(1))
        torch.testing.assert_close(actual, expected, atol=1 / 255, rtol=0)


def test_folder_array_advice_gives_its_images(tmp_path):
    for name in ("fog", "snow"):
        np.save(tmp_path / f"{name}.npy", PIXELS)
    with pytest.raises(InputError, match=r"dataset\.labels=labels\.npy"):
        load_images(tmp_path / "fog.npy")
    np.save(tmp_path / "labels.npy", LABELS)
    (tmp_path / "a.csv").write_text("label\r\n" + "\r\n".join(map(str, LABELS)))
    for labels in ("labels.npy", "a.csv"):
        assert_expected_images(follow_advice(load_images, "path", path=tmp_path, labels=labels))
    load = partial(load_images, tmp_path / "fog.npy")
    assert_expected_images(follow_advice(load, "rows", rows=[4, 7]))
    assert_expected_images(load(rows=[2, 5]), slice(2, 5))
    with pytest.raises(InputError, match=r"remove dataset\.classes"):
        load(classes=["ant", "bee", "cat"])


def test_folder_archive_split_is_held_out_or_chosen(tmp_path):
    arrays = {"x_train": PIXELS[::-1], "y_train": LABELS * 0, "x_val": PIXELS, "y_val": LABELS}
    load = partial(load_images, tmp_path / "a.npz")
    np.savez(tmp_path / "a.npz", **arrays)
    assert_expected_images(load())
    np.savez(tmp_path / "a.npz", **arrays, x_test=PIXELS[::-1], y_test=LABELS * 0)
    assert_expected_images(follow_advice(load, "split"))
    np.savez(tmp_path / "a.npz", x_adv=PIXELS[::-1], x_clean=PIXELS, y=LABELS)
    assert_expected_images(follow_advice(load, "split"))
    np.savez(tmp_path / "a.npz", x=PIXELS, coarse_label=LABELS * 0, fine_label=LABELS)
    assert_expected_images(follow_advice(load, "labels"))


@pytest.mark.parametrize(
    ("pixels", "labels", "message"),
    [
        (PIXELS.astype(float), LABELS, "Divide 0-255"),
        (PIXELS.astype(int), LABELS, "must be uint8"),
        (PIXELS.reshape(6, -1), LABELS, "Reshape"),
        (PIXELS[:, :3], LABELS, "ambiguous which axis"),
        (PIXELS, LABELS[:5], "6 images, but"),
        (PIXELS, LABELS.astype(object), "pickled"),
        (PIXELS, LABELS * 0 - 1, "labeled split"),
        (PIXELS, np.array(["0", "1", "2", "1", "0", "#N/A"]), "#N/A"),
    ],
)
def test_folder_invalid_array_is_refused(tmp_path, pixels, labels, message):
    np.savez(tmp_path / "a.npz", x=pixels, y=labels)
    with pytest.raises(InputError, match=message):
        load_images(tmp_path / "a.npz")


@pytest.mark.parametrize("name", ["a.npy", "a.npz", "a.parquet"])
def test_folder_truncated_file_is_refused(tmp_path, name):
    np.save(tmp_path / "a.npy", PIXELS)
    np.savez(tmp_path / "a.npz", PIXELS, LABELS)
    write_shard(tmp_path / "a.parquet")
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-99])
    with pytest.raises(InputError, match=f"Cannot read .*{name}"):
        load_images(tmp_path / name)


def test_folder_array_sorted_by_class_is_shuffled(tmp_path):
    levels = np.arange(60, dtype=np.uint8)
    np.savez(tmp_path / "a.npz", x=np.tile(levels[:, None, None], (8, 8)), y=levels // 20)
    images = load_images(tmp_path / "a.npz")
    assert set(images.labels[:10].tolist()) == {0, 1, 2}
    assert get_labels_by_level(images) == {level: level // 20 for level in range(60)}


def test_folder_parquet_shards_give_one_split_in_model_order(tmp_path):
    class_names = ["dog", "cat", "ant"]
    write_shard(tmp_path / "data/train-0.parquet", slice(1), class_names)
    write_shard(tmp_path / "data/validation-0.parquet", slice(3), class_names)
    write_shard(tmp_path / "data/validation-1.parquet", slice(3, 6), class_names)
    assert_expected_images(load_images(tmp_path, class_count=3))
    assert_expected_images(load_images(tmp_path / "data/val*.parquet", rows=[1, 5]), slice(1, 5))
    assert_expected_images(load_images(tmp_path, class_names[::-1]), labels=2 - LABELS)
    assert_expected_images(load_images(tmp_path, classes="sorted"), labels=2 - LABELS)
    write_shard(tmp_path / "data/test-0.parquet", label=[-1] * 6)
    assert_expected_images(follow_advice(partial(load_images, tmp_path), "split"))


def test_folder_only_other_split_is_refused(tmp_path):
    write_shard(tmp_path / "data/train-0.parquet")
    with pytest.raises(InputError, match=r"split=val is in none of the names"):
        load_images(tmp_path / "data", split="val")
    write_shard(tmp_path / "val/0000.parquet")
    assert_expected_images(load_images(tmp_path / "val", split="val"))
    np.savez(tmp_path / "a.npz", x_train=PIXELS, y_train=LABELS, x_test=PIXELS[::-1])
    with pytest.raises(InputError, match="holds no labels"):
        load_images(tmp_path / "a.npz")


def test_array_unpickler_other_numpy_module_is_not_imported():
    with pytest.raises(pickle.UnpicklingError, match="forbidden global"):
        ArrayUnpickler(io.BytesIO(b"cnumpy.testing\ndtype\n.")).load()


def test_folder_parquet_columns_are_chosen_or_refused(tmp_path):
    path = tmp_path / "a.parquet"
    write_shard(path, coarse_label=LABELS * 0, fine_label=LABELS)
    assert_expected_images(follow_advice(partial(load_images, path), "labels"))
    write_shard(path, label=[0, 1, None, 1, 0, 1])
    with pytest.raises(InputError, match="row 2 has no label"):
        load_images(path)


def test_folder_parquet_decodes_requested_images_only(tmp_path):
    contents = [*map(encode_png, PIXELS[:5]), b"<html>"]
    pq.write_table(pa.table({"image": contents, "label": LABELS}), tmp_path / "a.parquet")
    images = load_images(tmp_path / "a.parquet")
    torch.testing.assert_close(images.load(np.arange(5)), EXPECTED_IMAGES[:5])
    with pytest.raises(InputError, match=r"a\.parquet, row 5"):
        images.load(np.array([5]))


def test_read_cifar100_archive_gives_fine_labels(tmp_path, monkeypatch):
    (directory := tmp_path / "source/cifar-100-python").mkdir(parents=True)
    data = np.random.default_rng(0).integers(0, 256, (3, 3072), np.uint8)
    class_names = [f"class_{index}" for index in range(100)]
    content = {"data": data, "fine_labels": [49, 33, 72], "coarse_labels": [10, 10, 0]}
    (directory / "test").write_bytes(pickle.dumps(content, 2))
    (directory / "meta").write_bytes(pickle.dumps({"fine_label_names": class_names}, 2))
    archive_path = shutil.make_archive(
        tmp_path / directory.name, "gztar", directory.parent, directory.name
    )
    checksum = hashlib.md5(Path(archive_path).read_bytes()).hexdigest()
    monkeypatch.setattr(CIFAR100, "tgz_md5", checksum)
    images = read_cifar100(tmp_path)
    assert (images.labels.tolist(), images.class_names) == ([49, 33, 72], class_names)
    assert images.pixels[2, 1, 2, 3] == data[2, 1024 + 2 * 32 + 3]
    (tmp_path / "cifar-100-python/test").write_bytes(pickle.dumps(print))
    with pytest.raises(InputError, match="Delete it") as error_info:
        read_cifar100(tmp_path)
    assert "forbidden global" in str(error_info.value.__cause__)
    shutil.rmtree(tmp_path / "cifar-100-python")
    assert len(read_cifar100(tmp_path)) == 3
