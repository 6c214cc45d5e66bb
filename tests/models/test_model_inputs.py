"""The input sizes, channel orders, call signatures and metadata that users' models come with."""

import argparse
import collections
import enum
import json
import re
from pathlib import Path

import numpy as np
import onnx
import pytest
import timm
import torch
import torch.nn.functional as F
from support.data_sources import follow_advice
from torch import nn

import gcdbench
from gcdbench.data.images import ArrayImages
from gcdbench.data.sources import MNIST
from gcdbench.defenses import GCD, NoDefense
from gcdbench.errors import InputError
from gcdbench.models.checkpoints import read_checkpoint
from gcdbench.models.sources import Custom, Timm

pytestmark = pytest.mark.filterwarnings("ignore")

IMAGES = torch.rand(2, 3, 8, 8, generator=torch.Generator().manual_seed(0))


class KeywordNetwork(nn.Conv2d):
    def forward(self, pixel_values, scale=1):
        return scale * super().forward(pixel_values).flatten(1)


class Config(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.is_frozen = True


class History(list):
    pass


class Phase(enum.Enum):
    TRAIN = 1


@pytest.mark.parametrize("source", [{"factory": "torch.nn.Identity"}, {"function": "torch.clone"}])
def test_custom_bgr_and_attack_size_are_inside_model(capsys, source):
    mean = [0.1, 0.2, 0.3]
    model = Custom(**source, bgr=True, mean=mean, size=16, attack_size=8).load(Path())
    expected = (
        F.interpolate(IMAGES.flip(1), 16, mode="bilinear") - torch.tensor(mean)[:, None, None]
    )
    torch.testing.assert_close(model.network(IMAGES), expected)
    assert model.input_format.size == (8, 8)
    assert "BGR channel order; normalization, model.mean=[0.1,0.2,0.3]" in capsys.readouterr().err


def test_custom_attack_size_advice_sets_model_size():
    def load_model(**settings):
        return Custom(function="torch.clone", attack_size=8, **settings).load(Path())

    assert follow_advice(load_model, "size").network(IMAGES).shape == (2, 3, 224, 224)


@pytest.mark.parametrize(("setting", "network_size"), [("attack_size", 56), ("size", 28)])
def test_custom_other_size_than_dataset_advice_works(monkeypatch, setting, network_size):
    monkeypatch.setattr(MNIST, "load", lambda *_: ArrayImages(torch.rand(2, 1, 28, 28), [0, 1]))

    def load_model(**settings):
        return Custom(function="torch.clone", **settings).load_with_images(Path(), MNIST())

    model, images = follow_advice(load_model, setting, size=56)
    assert model.network(images.load(np.arange(2))).shape == (2, 1, network_size, network_size)


def test_timm_attack_size_serves_gcd(tmp_path):
    network = timm.create_model("test_vit", img_size=32, num_classes=3).eval()
    torch.save(network.state_dict(), tmp_path / "a")
    settings = {"size": 32, "attack_size": 8, "mean": 0, "std": 1}
    model = Timm(name="test_vit", checkpoint=tmp_path / "a", **settings).load(tmp_path)
    expected = network(F.interpolate(IMAGES, 32, mode="bicubic"))
    torch.testing.assert_close(model.network.eval()(IMAGES), expected)
    scores = gcdbench.defend(model.network, GCD())(IMAGES)
    assert torch.equal(scores.argmax(1), expected.argmax(1))


def test_timm_fine_tuned_size_is_stored_or_requested(tmp_path):
    weights = timm.create_model("test_vit", img_size=32, num_classes=3).state_dict()
    torch.save(weights, path := tmp_path / "a")
    with pytest.raises(InputError, match=r"give that as model\.size"):
        Timm(name="test_vit", checkpoint=path).load(tmp_path)
    expected = Timm(name="test_vit", checkpoint=path, size=32).load(tmp_path).input_format
    assert (expected.size, expected.crop_fraction) == ((32, 32), 1)
    for arguments in {"img_size": 32, "input_size": None}, {"input_size": [3, 32, 32]}:
        torch.save({"state_dict": weights, "args": argparse.Namespace(**arguments)}, path)
        assert Timm(name="test_vit", checkpoint=path).load(tmp_path).input_format == expected


def test_custom_byte_unit_advice_gives_same_normalization():
    with pytest.raises(InputError) as error_info:
        Custom(function="torch.clone", mean=[102, 127.5, 51], std=51)
    settings = re.findall(r"model\.(\w+)=(\[.*?\])", str(error_info.value))[-2:]
    source = Custom(function="torch.clone", **{key: json.loads(text) for key, text in settings})
    expected = (255 * IMAGES - torch.tensor([102, 127.5, 51])[:, None, None]) / 51
    torch.testing.assert_close(source.load(Path()).network(IMAGES), expected)


@pytest.mark.parametrize(
    "convert_logits",
    [
        lambda z: z.softmax(1),
        lambda z: z[:, 1] - z[:, 0],
        lambda z: {"auxiliary": z.flip(1), "head": z},
    ],
)
def test_defend_output_advice_gives_model_scores(convert_logits):
    def predict(images):
        return convert_logits(images[:, :2, 0, 0])

    with pytest.raises(InputError) as error_info:
        gcdbench.defend(predict, NoDefense())(IMAGES)
    outputs = re.findall(r"outputs='(.*?)'", str(error_info.value))[0]
    scores = gcdbench.defend(predict, NoDefense(), outputs=outputs)(IMAGES)
    torch.testing.assert_close(scores.float(), IMAGES[:, :2, 0, 0].softmax(1))


def test_timm_label_names_dict_gives_class_names(tmp_path):
    network = timm.create_model("test_resnet", num_classes=2)
    timm.models.save_for_hf(network, tmp_path, {"label_names": {1: "ant", 0: "dog"}}, None, True)
    assert Timm(name=f"local-dir:{tmp_path}").load(tmp_path).class_names == ["dog", "ant"]


@pytest.mark.parametrize("shape", [(5, 1, 1), (1, 1, 5), (1, 5)])
def test_defend_scores_with_unit_axes_equal_flat_scores(shape):
    network = nn.Sequential(nn.Conv2d(3, 5, 8), nn.Flatten())
    expected = gcdbench.defend(network, GCD())(IMAGES)
    actual = gcdbench.defend(nn.Sequential(network, nn.Unflatten(1, shape)), GCD())(IMAGES)
    torch.testing.assert_close(actual, expected)


def test_custom_exported_keywords_are_passed(tmp_path):
    network, keywords = KeywordNetwork(3, 2, 8), {"scale": 2, "pixel_values": IMAGES}
    torch.export.save(torch.export.export(network, (), keywords), tmp_path / "a.pt2")
    model = Custom(checkpoint=tmp_path / "a.pt2").load(tmp_path)
    torch.testing.assert_close(model.network(1 - IMAGES), network(1 - IMAGES, 2))


@pytest.mark.parametrize(
    "metadata",
    [
        {"names": "{0: 'no', 1: 'é🐈'}"},
        {"labels": json.dumps({"1": "é🐈", "0": "no"}, indent="\t")},
        {"classes": "2", "label2id": json.dumps({"é🐈": 1, "no": 0})},
        {"labels": "{: not names", "Class_Names": json.dumps(["no", "é🐈"])},
    ],
)
def test_custom_onnx_metadata_gives_class_names(tmp_path, metadata):
    graph = onnx.parser.parse_model(
        '<ir_version: 9, opset_import: ["": 17]>'
        "g (float[N,2,8,8] x) => (float[N,2,1,1] y) { y = GlobalAveragePool(x) }"
    )
    onnx.helper.set_model_props(graph, metadata)
    onnx.save(graph, tmp_path / "a.onnx")
    assert Custom(checkpoint=tmp_path / "a.onnx").load(tmp_path).class_names == ["no", "é🐈"]


@pytest.mark.parametrize("use_zip_format", [True, False])
@pytest.mark.parametrize("protocol", [2, 4])
def test_read_checkpoint_container_subclasses_keep_their_items(tmp_path, use_zip_format, protocol):
    history = History([0.5, 0.25])
    history.name = "loss"
    content = Config(
        model=Config(weight=IMAGES),
        config=Config(mean=History([0.5]), nested=Config(rates={Phase.TRAIN: 0.1})),
        others=[history, collections.deque([1]), collections.UserDict(a=1), {1}, frozenset([1])],
    )
    options = {"pickle_protocol": protocol, "_use_new_zipfile_serialization": use_zip_format}
    torch.save(content, tmp_path / "a.pt", **options)
    checkpoint = read_checkpoint(tmp_path / "a.pt")
    assert torch.equal(checkpoint["model/weight"], IMAGES)
    assert checkpoint["config/mean"] == [0.5]
