"""The preprocessing of each model source: from its settings, its checkpoint or its default."""

import argparse

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import save_file
from torch import nn
from torchvision import transforms

from gcdbench import defend
from gcdbench.data.image_io import InputFormat
from gcdbench.defenses import NoDefense
from gcdbench.errors import InputError
from gcdbench.models import networks
from gcdbench.models.huggingface import HuggingFace
from gcdbench.models.preprocessing import Normalization, Preprocessing
from gcdbench.models.sources import Custom, ResNet18, ResNet20, SmallCNN, Timm

MEAN, STD = [0.25, 0.5, 0.75], [0.5, 0.25, 0.125]
MEAN_TENSOR, STD_TENSOR = torch.tensor(MEAN).view(3, 1, 1), torch.tensor(STD).view(3, 1, 1)
IMAGES = torch.rand(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))
NORMALIZED_IMAGES = (IMAGES - MEAN_TENSOR) / STD_TENSOR


def build_network():
    return nn.Sequential(nn.Conv2d(3, 5, 32), nn.Flatten())


def build_normalizing_network():
    return networks.NormalizeWrapper(build_network(), MEAN, STD)


def build_narrow_resnet18():
    return networks.build_cifar_resnet((4, 8, 16, 32), depth=2, learn_shortcut=True)


@pytest.fixture(autouse=True)
def use_narrow_resnet18(monkeypatch):
    monkeypatch.setattr(networks, "resnet18", build_narrow_resnet18)


NETWORK = build_network()
WEIGHTS = NETWORK.state_dict()


def add_prefix(prefix, entries=WEIGHTS):
    return {prefix + key: value for key, value in entries.items()}


def load_custom_model(directory, content, factory="build_network", **settings):
    torch.save(content, directory / "net.pt")
    source = Custom(factory=f"{__name__}.{factory}", checkpoint=directory / "net.pt", **settings)
    return source.load(directory)


@pytest.mark.parametrize(
    "content",
    [
        WEIGHTS | {"mean": MEAN_TENSOR, "std": STD_TENSOR},
        add_prefix("1.") | {"0.mean": MEAN_TENSOR[None], "0.std": STD_TENSOR[None]},
        add_prefix("model.") | {"normalize.mu": MEAN_TENSOR, "normalize.sigma": STD_TENSOR},
        {"state_dict": add_prefix("net.") | {"pixel_mean": MEAN_TENSOR, "pixel_std": STD_TENSOR}},
        {"state_dict": WEIGHTS, "mean": MEAN, "std": tuple(STD)},
        {"model": WEIGHTS, "normalizer": {"mean": torch.tensor(MEAN), "std": torch.tensor(STD)}},
        {"model": WEIGHTS, "args": argparse.Namespace(mean=MEAN, std=STD, sigma=0.1)},
        {"model": WEIGHTS, "transform": transforms.Compose([transforms.Normalize(MEAN, STD)])},
    ],
)
def test_custom_stored_normalization_is_applied_and_printed(tmp_path, capsys, content):
    model = load_custom_model(tmp_path, content)
    assert torch.equal(model.network(IMAGES), NETWORK(NORMALIZED_IMAGES))
    assert "model.std=[0.5,0.25,0.125] (stored in" in capsys.readouterr().err


def test_custom_safetensors_metadata_is_applied(tmp_path):
    save_file(WEIGHTS, tmp_path / "net", {"mean": str(MEAN), "std": str(STD)})
    model = Custom(factory=f"{__name__}.build_network", checkpoint=tmp_path / "net").load(tmp_path)
    assert torch.equal(model.network(IMAGES), NETWORK(NORMALIZED_IMAGES))


@pytest.mark.parametrize(
    "extra_entries",
    [
        {"mean": MEAN_TENSOR},
        {"mean": np.array(MEAN), "std": np.array(STD)},
        {"pixel_mean": 255 * MEAN_TENSOR, "pixel_std": 255 * STD_TENSOR},
        {"mean": torch.rand(3, 32, 32), "std": STD_TENSOR},
        {"shift": MEAN_TENSOR, "scale": STD_TENSOR},
        {"preprocess.weight": torch.eye(3)},
        {"normalization": (MEAN, STD)},
        {"mean": MEAN, "std": STD, "args": {"mean": STD, "std": MEAN}},
        {"args": {"mean": 0.0, "std": 0.1}},
    ],
)
def test_custom_ambiguous_stored_normalization_requires_settings(tmp_path, capsys, extra_entries):
    content, first_key = add_prefix("model.") | extra_entries, next(iter(extra_entries))
    with pytest.raises(InputError, match=rf"{first_key}.*Set model\.mean and model\.std"):
        load_custom_model(tmp_path, content)
    model = load_custom_model(tmp_path, content, mean=MEAN, std=STD)
    assert torch.equal(model.network(IMAGES), NETWORK(NORMALIZED_IMAGES))
    assert "is not used" in capsys.readouterr().err


@pytest.mark.parametrize(
    "extra_entries",
    [
        {"args": argparse.Namespace(mean=None, std=None, mu=0.9, sigma=0.25, normalize=True)},
        {"metrics": {"mean": 0.93, "std": 0.01}},
        {"criterion": {"weight": torch.ones(3)}},
        {"optimizer": {"state": {0: {"exp_avg": torch.ones(3)}}}},
    ],
)
def test_custom_unrelated_entries_leave_input_unnormalized(tmp_path, extra_entries):
    model = load_custom_model(tmp_path, {"model": WEIGHTS} | extra_entries)
    assert torch.equal(model.network(IMAGES), NETWORK(IMAGES))


def test_custom_network_with_own_normalization_is_normalized_once(tmp_path):
    network = build_normalizing_network()
    content = {"model": network.state_dict(), "mean": MEAN, "std": STD}
    model = load_custom_model(tmp_path, content, "build_normalizing_network")
    assert torch.equal(model.network(IMAGES), network(IMAGES))


def test_custom_settings_contradicting_checkpoint_are_refused_unless_identity(tmp_path):
    content = {"model": WEIGHTS, "mean": MEAN, "std": STD}
    with pytest.raises(InputError, match="contradict"):
        load_custom_model(tmp_path, content, mean=0.5, std=0.5)
    model = load_custom_model(tmp_path, content, mean=0, std=1)
    assert torch.equal(model.network(IMAGES), NETWORK(IMAGES))


def test_custom_unused_tensors_are_all_listed(tmp_path, capsys):
    extra_entries = {
        "temperature": torch.ones(()),
        "shadow": [torch.ones(5)],
        "head": {"w": torch.ones(5)},
    }
    load_custom_model(tmp_path, {"model": WEIGHTS} | extra_entries)
    assert "and not 'temperature', 'shadow', 'head/w'." in capsys.readouterr().err


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"mean": [102, 127.5, 51]}, r"0-255 units.*model\.mean=\[0\.4,0\.5,0\.2\]"),
        ({"std": 51}, r"0-255 units.*model\.std=\[0\.2\]"),
        ({"mean": [0.5, 0.5]}, "2 values.*3-channel"),
        ({"mean": []}, "at least one value"),
    ],
)
def test_custom_invalid_normalization_settings_are_refused(tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        load_custom_model(tmp_path, WEIGHTS, **settings)


@pytest.mark.parametrize(
    ("source_class", "create_network", "settings"),
    [
        (ResNet20, networks.resnet20, {}),
        (ResNet18, build_narrow_resnet18, {}),
        (Timm, lambda: timm.create_model("test_resnet"), {"name": "test_resnet"}),
    ],
)
@pytest.mark.parametrize("is_stored", [False, True])
def test_built_in_source_applies_set_or_stored_normalization(
    tmp_path, source_class, create_network, settings, is_stored
):
    network, normalization = create_network().eval(), {"mean": MEAN, "std": STD}
    torch.save({"net": network.state_dict()} | (normalization if is_stored else {}), tmp_path / "a")
    settings = settings | ({} if is_stored else normalization)
    model = source_class(checkpoint=tmp_path / "a", size=48, **settings).load(tmp_path)
    assert torch.equal(model.network.eval()(IMAGES), network(NORMALIZED_IMAGES))
    assert model.describe_preprocessing().items() >= (normalization | {"size": [48, 48]}).items()


def test_small_cnn_applies_normalization_settings(tmp_path):
    network, images = networks.small_cnn(), torch.rand(2, 1, 28, 28)
    torch.save(network.state_dict(), tmp_path / "a")
    model = SmallCNN(checkpoint=tmp_path / "a", mean=0.5, std=0.25).load(tmp_path)
    assert torch.equal(model.network(images), network((images - 0.5) / 0.25))


def test_resnet18_pytorch_cifar_checkpoint_requires_normalization(tmp_path):
    network = networks.resnet18().eval()
    weights = {
        key.replace("downsample", "shortcut").replace("fc.", "linear."): value
        for key, value in network.state_dict().items()
    }
    torch.save({"net": weights}, path := tmp_path / "ckpt.pth")
    with pytest.raises(InputError, match="does not state its input normalization"):
        ResNet18(checkpoint=path).load(tmp_path)
    model = ResNet18(checkpoint=path, mean=MEAN, std=STD).load(tmp_path)
    assert torch.equal(model.network.eval()(IMAGES), network(NORMALIZED_IMAGES))


def test_timm_fixed_size_architecture_is_built_at_model_size(tmp_path):
    network = timm.create_model("test_vit", img_size=32, num_classes=3).eval()
    torch.save(network.state_dict(), tmp_path / "a")
    model = Timm(name="test_vit", checkpoint=tmp_path / "a", size=32, mean=0, std=1).load(tmp_path)
    assert torch.equal(model.network.eval()(IMAGES), network(IMAGES))


def test_huggingface_unloaded_normalization_requires_settings(tmp_path):
    import transformers

    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1])
    network = transformers.ResNetForImageClassification(config).eval()
    network.register_buffer("pixel_mean", MEAN_TENSOR)
    network.save_pretrained(tmp_path)
    transformers.ConvNextImageProcessor(size={"shortest_edge": 16}).save_pretrained(tmp_path)
    with pytest.raises(InputError, match="'pixel_mean', which transformers does not load"):
        HuggingFace(name=str(tmp_path)).load(tmp_path)
    model = HuggingFace(name=str(tmp_path), mean=MEAN, std=STD, size=32).load(tmp_path)
    assert torch.equal(model.network(IMAGES).logits, network(NORMALIZED_IMAGES).logits)
    assert model.input_format.size == (32, 32)


@pytest.mark.filterwarnings("ignore")
def test_defend_onnx_model_serves_its_normalization(tmp_path):
    torch.onnx.export(NETWORK, IMAGES, tmp_path / "net.onnx", dynamo=False)
    model = Custom(checkpoint=tmp_path / "net.onnx", mean=MEAN, std=STD).load(tmp_path)
    scores = defend(model.network, NoDefense())(IMAGES)
    torch.testing.assert_close(scores.float(), NETWORK(NORMALIZED_IMAGES).softmax(1))


def test_source_unset_preprocessing_is_excluded_from_key():
    assert ResNet20(mean=None, std=None, size=None).excluded_from_key == ("mean", "std", "size")
    assert ResNet20(mean=0.5).excluded_from_key == ("std", "size")
    assert dict(Custom(mean=None, std=None)) == dict(Custom(mean=0, std=1))


def test_input_format_fingerprint_text_is_unchanged():
    assert InputFormat(3, (224, 224), 0.875).get_fingerprint_text() == (
        "InputFormat(channels=3, size=(224, 224), crop_share=0.875, interpolation='bilinear', "
        "squash=False)"
    )


@pytest.mark.parametrize("network", [nn.Identity(), torch.clone])
def test_wrap_network_normalizes_before_reordering(network):
    preprocessing = Preprocessing(Normalization(MEAN, STD), bgr=True, channels_last=True)
    wrapped_network = preprocessing.wrap_network(network)
    assert torch.equal(wrapped_network(IMAGES), NORMALIZED_IMAGES.flip(1).permute(0, 2, 3, 1))
