"""Loading the public model of Distill without a network."""

import json

import pytest
import timm
import torch
from safetensors.torch import save_file

from gcdbench.errors import InputError
from gcdbench.models.public_model import DownloadError, load_public_model


@pytest.mark.parametrize(("architecture", "input_size"), [("test_resnet", 64), ("test_vit", 160)])
def test_load_public_model_directory_gives_its_features(tmp_path, architecture, input_size):
    network = timm.create_model(architecture).eval()
    config = {"architecture": architecture, "pretrained_cfg": network.pretrained_cfg}
    (tmp_path / "config.json").write_text(json.dumps(config))
    save_file(network.state_dict(), tmp_path / "model.safetensors")
    features = load_public_model(str(tmp_path)).eval()(torch.full((1, 3, 32, 20), 0.5))
    normalized_image = torch.zeros(1, 3, input_size, input_size)  # their mean is 0.5
    expected = network.forward_head(network.forward_features(normalized_image), pre_logits=True)
    assert torch.allclose(features, expected, atol=1e-4)


def test_load_public_model_offline_raises_download_error():
    with pytest.raises(DownloadError, match=r"test_resnet.*public_model=DIR"):
        load_public_model("timm/test_resnet.r160_in1k")


def test_load_public_model_invalid_name_or_directory_is_no_download_error(tmp_path):
    messages = dict.fromkeys(["missing.pth", "resnet18.pth"], "no file, directory or timm")
    for name, message in (messages | {tmp_path: "config.json"}).items():
        with pytest.raises(InputError, match=message) as error_info:
            load_public_model(str(name))
        assert not isinstance(error_info.value, DownloadError)
