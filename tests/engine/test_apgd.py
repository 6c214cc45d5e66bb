"""APGD against linear models, whose smallest adversarial perturbation has a closed form."""

import numpy as np
import pytest
import torch
from torch import nn

from gcdbench.attacks import Square
from gcdbench.data.images import ArrayImages
from gcdbench.defenses import NoDefense
from gcdbench.engine import white_box
from gcdbench.engine.trial import AttackNotApplicableError, Trial
from gcdbench.runtime.context import EvaluationContext

IMAGE_COUNT = 24


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, images):
        return self.function(images)


@pytest.fixture(autouse=True)
def lengthen_apgd(monkeypatch, shorten_apgd):
    monkeypatch.setattr(white_box, "STEP_COUNT", 10)
    monkeypatch.setattr(white_box, "MAX_TARGET_COUNT", 9)


def build_problem(class_count):
    """Return a linear model, and 8-bit images that no perturbation here moves out of [0,1]."""
    network = nn.Sequential(nn.Flatten(), nn.Linear(48, class_count)).requires_grad_(False)
    network[1].bias.copy_(-network[1].weight.sum(1) / 2)
    images = torch.randint(77, 179, (IMAGE_COUNT, 3, 4, 4)) / 255
    return network, images, network(images).argmax(1)


def compute_distances(network, images, labels, norm):
    """Return each image's distance to the nearest decision boundary."""
    logits, weight = network(images), network[1].weight
    dual_norms = (weight[labels, None] - weight).norm(1 if norm == "linf" else 2, dim=2)
    distances = (logits.gather(1, labels[:, None]) - logits) / dual_norms
    return distances.nan_to_num(torch.inf).amin(1).numpy()


def run_attack(network, images, labels, eps, norm="linf", **settings):
    context = EvaluationContext(network, ArrayImages(images, labels))
    trial = Trial(defense=NoDefense(), attack=Square(norm=norm, eps=float(eps)), **settings)
    return white_box.run_apgd(context, trial, np.arange(len(images)))


@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize("class_count", [2, 3, 6])
def test_apgd_linear_model_fools_exactly_the_images_within_eps(class_count, norm):
    problem = build_problem(class_count)
    distances = compute_distances(*problem, norm)
    eps = np.median(distances)
    assert run_attack(*problem, eps, norm).tolist() == (distances < eps).tolist()


def test_apgd_confident_model_is_not_masked_by_saturation():
    network, images, labels = build_problem(2)
    distances = compute_distances(network, images, labels, "linf")
    scaled_network = nn.Sequential(network, Function(lambda logits: 1e4 * logits))
    fooled_mask = run_attack(scaled_network, images, labels, eps := np.median(distances))
    assert fooled_mask.tolist() == (distances < eps).tolist()


def test_apgd_bits_counts_only_representable_images():
    problem = build_problem(2)
    distances = 255 * compute_distances(*problem, "linf")
    level = np.floor(np.median(distances))
    expected = distances < level
    assert expected.sum() < (distances < level + 0.99).sum()
    assert run_attack(*problem, (level + 0.99) / 255, bits=8).tolist() == expected.tolist()


def test_apgd_targeted_requires_the_target_class():
    network, images, labels = build_problem(5)
    network[1].bias[4] = -100
    context = EvaluationContext(network, ArrayImages(images, labels := network(images).argmax(1)))
    trial = Trial(defense=NoDefense(), attack=Square(eps=0.3), targeted=True, seed=3)
    targets = white_box._get_goals(context, trial, np.arange(IMAGE_COUNT))
    assert 0 < (targets == 4).sum() < IMAGE_COUNT
    fooled_mask = run_attack(network, images, labels, 0.3, targeted=True, seed=3)
    assert fooled_mask.tolist() == (targets != 4).tolist()


def test_apgd_stochastic_model_ignores_chance_misclassifications():
    network, images, labels = build_problem(2)

    def flip_sometimes(logits):
        return logits * torch.where(torch.rand(len(logits), 1) < 0.2, -1, 1)

    noisy_network = nn.Sequential(network, Function(flip_sometimes))
    assert not run_attack(noisy_network, images, labels, 1e-6).any()


def test_apgd_leaves_global_generator_and_weights_untouched():
    network, images, labels = build_problem(3)
    context = EvaluationContext(network.requires_grad_(True), ArrayImages(images, labels))
    state = torch.get_rng_state()
    with torch.inference_mode():
        trial = Trial(defense=NoDefense(), attack=Square(eps=0.01))
        white_box.run_apgd(context, trial, np.arange(4))
    assert torch.equal(torch.get_rng_state(), state)
    assert network[1].weight.grad is None


@pytest.mark.parametrize(
    "preprocess", [torch.detach, lambda x: (255 * x).round() / 255, lambda x: x + (0 * x).sqrt()]
)
def test_apgd_unusable_gradients_does_not_apply(preprocess):
    network, images, labels = build_problem(3)
    with pytest.raises(AttackNotApplicableError, match="gradient"):
        run_attack(nn.Sequential(Function(preprocess), network), images, labels, 0.1)
