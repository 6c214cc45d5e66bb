"""The Transfer attack and its backward rules."""

import pytest
import torch
import torch.nn.functional as F
from support.synthetic_losses import (
    EPS,
    GRAY_IMAGES,
    build_logits,
    collect_queries,
    make_label_oracle,
)
from torch import nn
from toy_models import build_small_network, generate_labeled_images

from gcdbench.attacks import Transfer
from gcdbench.attacks.transfer.backward_rules import run_with_backward_rules
from gcdbench.attacks.transfer.transfer import Objective


def run_brightness_surrogate(points):
    """Class 1 gains with the mean pixel, which no warp changes much."""
    return build_logits(points.mean((1, 2, 3)) - 9)


def compute_gradient(network, x, sharpness=2.0, branch_scale=0.5):
    x = x.clone().requires_grad_()
    output = run_with_backward_rules(network, x, sharpness, branch_scale)
    assert torch.equal(output, network(x.detach().clone()))
    return torch.autograd.grad(output.sum(), x)[0]


@pytest.mark.parametrize("targeted", [False, True])
@pytest.mark.parametrize(("norm", "eps"), [("linf", EPS), ("l2", 8 * EPS)])
def test_transfer_linear_surrogate_reaches_optimum_in_one_query(targeted, norm, eps):
    attack = Transfer(norm=norm, eps=eps)
    point = collect_queries(
        attack, make_label_oracle(9), 1, surrogates=(run_brightness_surrogate,), targeted=targeted
    )[0]
    gains = (point - GRAY_IMAGES).mean((1, 2, 3)) / EPS
    assert gains.tolist() == pytest.approx([-1 if targeted else 1] * 6, abs=0.03)
    assert attack.threat.contains(GRAY_IMAGES, point).all()
    assert attack.get_query_budget(1000) == 1


def test_transfer_split_into_passes_gives_same_points(monkeypatch):
    surrogates = (build_small_network(classes=6, channels=1),)
    images = generate_labeled_images(surrogates[0], 3, (1, 8, 8))[0]
    arguments = Transfer(iterations=4), make_label_oracle(9), 1, images
    expected = collect_queries(*arguments, surrogates=surrogates)
    monkeypatch.setattr("gcdbench.attacks.transfer.transfer.PIXELS_PER_PASS", 1)
    assert torch.allclose(collect_queries(*arguments, surrogates=surrogates), expected, atol=1e-5)


def test_objective_gradient_keeps_rival_of_running_logits():
    objective = Objective(torch.tensor([0]), 3, targeted=False)
    objective.compute_logit_gradient(torch.tensor([[9.0, 5.0, 0.0]]))
    logits = torch.tensor([[2.0, 0.0, 1.0]], requires_grad=True)
    value = logits[0, 1] - (logits[0, 0] + logits[0, [0, 2]].logsumexp(0)) / 2
    expected = torch.autograd.grad(value, logits)[0]
    assert torch.allclose(objective.compute_logit_gradient(logits.detach()), expected)


@pytest.mark.parametrize(
    "relu",
    [nn.ReLU(), nn.ReLU(inplace=True), F.relu, torch.relu, torch.Tensor.relu],
    ids=["module", "inplace", "functional", "torch", "method"],
)
def test_backward_rules_relu_derivative_is_sigmoid_per_image(relu):
    x = torch.tensor([[-1.0, 1.0], [-10.0, 30.0]])
    expected = torch.tensor([[-2.0, 2.0], [-1.0, 3.0]]).sigmoid()
    assert torch.allclose(compute_gradient(lambda x: relu(1 * x), x), expected)


def test_backward_rules_scale_only_residual_branches():
    bias = torch.ones(1, 2)

    def run_network(x):
        x = 3 * x + x  # the derivative is 3 · 0.5 + 1
        x = x + bias
        branch = 4 * x
        branch += x  # 4 · 0.5 + 1
        return branch

    assert compute_gradient(run_network, torch.ones(1, 2)).tolist() == [[7.5, 7.5]]


def test_backward_rules_transformer_gradient_is_per_image():
    network = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True, norm_first=True).eval()
    x = torch.randn(2, 3, 4)
    gradient = compute_gradient(network, x)
    assert torch.allclose(gradient[:1], compute_gradient(network, x[:1]), atol=1e-5)
    assert not torch.allclose(gradient, compute_gradient(network, x, branch_scale=1), atol=1e-2)


def test_transfer_mirror_image_of_other_class_is_not_used():
    column_weights = torch.linspace(-1, 1, 8)
    images = GRAY_IMAGES - 0.2 * column_weights

    def run_surrogate(points):
        return build_logits((points * column_weights).mean((1, 2, 3)))

    attack = Transfer(eps=EPS)
    points = collect_queries(attack, make_label_oracle(9), 1, images, surrogates=(run_surrogate,))
    expected = EPS * column_weights.sign().expand_as(images)
    assert (points[0] - images - expected)[..., [0, 1, 6, 7]].abs().mean() < 0.1 * EPS
