import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from gcdbench.data.images import ArrayImages
from gcdbench.errors import InputError
from gcdbench.models import networks, sources, training
from gcdbench.models.recipes import perturb_images
from gcdbench.models.robust import RobustResNet20


def test_perturb_images_adds_wide_noise_and_an_unprojected_ascent_step():
    network = nn.Sequential(nn.Flatten(), nn.Linear(4, 2, bias=False))
    network[1].weight.data = torch.tensor([[1.0, 1, -1, -1], [0, 0, 0, 0]])
    images, labels = torch.full((2000, 1, 2, 2), 0.5), torch.zeros(2000, dtype=torch.long)
    steps = (perturb_images(network, images, labels, 0.1) - images).flatten(1)
    assert steps.amin(0).tolist() == pytest.approx([-0.3, -0.3, -0.1, -0.1], abs=0.005)
    assert steps.amax(0).tolist() == pytest.approx([0.1, 0.1, 0.3, 0.3], abs=0.005)
    assert network[1].weight.grad is None


def test_train_model_robust_checkpoint_is_loaded_and_never_overwritten(tmp_path, monkeypatch):
    with pytest.raises(InputError, match="--model resnet20_robust"):
        RobustResNet20().load(tmp_path)
    save_file(networks.resnet20().state_dict(), start_path := tmp_path / "start.safetensors")
    monkeypatch.setattr(sources, "fetch_file", lambda *_: start_path)
    images = torch.rand(2, 3, 32, 32)
    monkeypatch.setattr(training, "read_cifar10", lambda *_: ArrayImages(images, [7, 7]))
    training.train_model("resnet20_robust", tmp_path, epochs=4)
    assert RobustResNet20().load(tmp_path).network.train()(images).argmax(1).tolist() == [7, 7]
    with pytest.raises(InputError, match="exists"):
        training.train_model("resnet20_robust", tmp_path)
