"""The built-in models, with random weights in place of the published ones."""

import pytest
import timm
import torch
from safetensors.torch import save_file
from torchvision.models import VisionTransformer, vit_b_16
from toy_models import create_generator

from gcdbench.cli.compose import compose_job
from gcdbench.data.images import ArrayImages
from gcdbench.defenses import GCD
from gcdbench.defenses.gcd import compute_margin_gradient
from gcdbench.errors import InputError
from gcdbench.models import networks, sources, training
from gcdbench.runtime.classifier import Classifier


def test_resnet18_paper_checkpoint_is_not_normalized(tmp_path):
    network = networks.resnet18().eval()
    images = torch.rand(2, 3, 32, 32, generator=create_generator())
    paper_weights = {
        "module." + key.replace("downsample", "shortcut").replace("fc.", "linear."): value
        for key, value in network.state_dict().items()
    }
    path = tmp_path / "Cifar10ResNet18WithoutNormalization_95.53.pth"
    torch.save({"net": paper_weights, "acc": 95.53, "epoch": 199}, path)
    loaded_model = sources.ResNet18(checkpoint=path).load(tmp_path)
    assert torch.equal(loaded_model.network.eval()(images), network(images))


def test_train_resnet18_saved_weights_fit_training_labels(tmp_path, monkeypatch):
    monkeypatch.setattr(training, "create_timm_network", lambda _: timm.create_model("resnet18"))
    torch.manual_seed(0)
    images = torch.rand(2, 3, 32, 32)
    monkeypatch.setattr(training, "read_cifar10", lambda *_: ArrayImages(images, [7, 7]))
    training.train_model("resnet18", tmp_path, epochs=4)
    network = sources.ResNet18().load(tmp_path).network
    assert network.train()(images).argmax(1).tolist() == [7, 7]


def test_padded_shortcut_subsamples_and_pads_channels():
    x = torch.rand(1, 16, 8, 8, generator=create_generator())
    padded_input = torch.nn.functional.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, 8, 8))
    assert torch.equal(networks.build_padded_shortcut(16, 32)(x), padded_input)


def test_timm_default_preprocessing_follows_pretrained_config(tmp_path):
    name, path = "test_efficientnet.r160_in1k", tmp_path / "model.safetensors"
    network = timm.create_model(name)
    save_file(network.state_dict(), path)
    model, config = sources.Timm(name=name, checkpoint=path).load(tmp_path), network.pretrained_cfg
    assert (model.input_format.size, model.input_format.crop_fraction) == (
        (160, 160),
        config["crop_pct"],
    )
    assert model.network.std.flatten().tolist() == pytest.approx(config["std"])


@pytest.mark.parametrize(
    ("name", "message"), [("resnet5O", "resnet50"), ("test_resnet.r160_in1k", "model.checkpoint=")]
)
def test_timm_unavailable_model_is_refused(tmp_path, monkeypatch, name, message):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(InputError, match=message):
        sources.Timm(name=name).load(tmp_path)


def test_torchvision_vit_gcd_target_matches_finite_difference(tmp_path, monkeypatch):
    def build_narrow_vit(**options):
        return VisionTransformer(**options | {"hidden_dim": 48, "mlp_dim": 96})

    monkeypatch.setattr("torchvision.models.vision_transformer.VisionTransformer", build_narrow_vit)
    network = vit_b_16()
    torch.nn.init.normal_(network.heads.head.weight, std=0.05)  # it starts at zero
    torch.save(network.state_dict(), tmp_path / "vit.pth")
    job = compose_job("dataset=imagenet", "model=vit_b16", f"model.checkpoint={tmp_path}/vit.pth")
    network = job.model.load(tmp_path).network.eval().requires_grad_(False)
    image = torch.rand(1, 3, 224, 224)
    model = Classifier(network, image)
    assert model.get_feature_shape("encoder.layers.encoder_layer_11") == (197, 48)

    z, b = GCD().compute_target(model, image)
    for logits in (z, model(image)):
        torch.testing.assert_close(logits.float(), network(image), atol=1e-4, rtol=0)
    x = image.clone().requires_grad_()
    (v,) = torch.autograd.grad(network(x), x, compute_margin_gradient(z).float())
    step = 0.05 / v.norm()
    finite_difference = (model(image + step * v) - model(image - step * v)) / (2 * step)
    assert (b + finite_difference).norm() < 0.01 * b.norm()
    assert GCD().compute_scores(z, b).argmax() == z.argmax()
