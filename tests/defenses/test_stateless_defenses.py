"""The stateless defenses other than GCD, and their utility cost."""

import math

import pytest
import torch
from toy_models import ConstantModel, RecordingModel, create_generator, create_streams

from gcdbench import price
from gcdbench.defenses import (
    AAA,
    FeatureNoise,
    InputNoise,
    LabelOnly,
    OutputNoise,
    RandomLogitScaling,
    Rounded,
    TopK,
)
from gcdbench.runtime.classifier import Classifier


def make_logits(*probabilities):
    return torch.tensor([probabilities], dtype=torch.float64).log()


def test_input_noise_is_independent_and_clipped(net):
    images = torch.full((50, 3, 8, 8), 0.5)
    images[:, 0] = 1
    recording_model, rng = RecordingModel(net), create_streams(50)
    model = Classifier(recording_model, images)
    for _ in range(2):
        InputNoise(sigma=0.02).serve(model, images, rng)
    first_noise, second_noise = (inputs - images for inputs in recording_model.inputs[-2:])
    assert first_noise[:, 1:].std().item() == pytest.approx(0.02, rel=0.05)
    assert first_noise[:, 0].max() == 0
    assert not torch.equal(first_noise[0], first_noise[1])
    assert not torch.equal(first_noise, second_noise)


def test_feature_noise_perturbs_layer_and_removes_hook(net, data):
    images = data[0].double()
    model, clean_logits = Classifier(net, images), net(images)
    served_scores = FeatureNoise(layer="features", sigma=0.3).serve(
        model, images, create_streams(12)
    )
    noise = 0.3 * create_streams(12).normal(8, 8, 8)
    assert torch.allclose(served_scores, net.head(net.features(images) + noise).softmax(1))
    assert torch.equal(net(images), clean_logits)


def test_feature_noise_unknown_layer_suggests_nearest(net, data):
    with pytest.raises(ValueError, match="Did you mean 'features'"):
        FeatureNoise(layer="featurs", sigma=1).check(Classifier(net, data[0]))


def test_output_noise_perturbs_each_logit():
    log_scores = (
        OutputNoise(sigma=2).reshape(torch.zeros(2000, 2).double(), create_streams(2000)).log()
    )
    assert (log_scores[:, 0] - log_scores[:, 1]).std().item() == pytest.approx(
        2 * math.sqrt(2), rel=0.05
    )


def test_logit_scaling_draws_one_factor_per_image():
    logits = torch.tensor([[0.0, 1.0, 20.0]]).double().expand(2000, -1)
    log_scores = RandomLogitScaling().reshape(logits, create_streams(2000)).log()
    scales = log_scores[:, 1] - log_scores[:, 0]
    assert torch.allclose(log_scores[:, 2] - log_scores[:, 0], 20 * scales)
    statistics = [scales.min().item(), scales.mean().item(), scales.max().item()]
    assert statistics == pytest.approx([0.5, 5.25, 10], abs=0.15)


@pytest.mark.parametrize("shape", ["sine", "linear"])
def test_aaa_equals_adam_with_autograd(shape):
    z = 3 * torch.randn(16, 10, dtype=torch.float64, generator=create_generator())

    def compute_margin(u):
        return -u.topk(2).values.diff()[:, 0]

    mu, top_class = compute_margin(z), z.argmax(1, keepdim=True)
    sine_margin, sawtooth_margin = mu + 2.8 * torch.sin(math.pi * mu / 2), 8 * (mu // 4 + 0.5) - mu
    u = z.clone().requires_grad_()
    optimizer = torch.optim.Adam([u], lr=0.1)
    for _ in range(100):
        optimizer.zero_grad()
        probability_error = (u.softmax(1) - z.softmax(1)).gather(1, top_class)
        margin_error = compute_margin(u) - (sine_margin if shape == "sine" else sawtooth_margin)
        (margin_error.abs().sum() + 5 * probability_error.abs().sum()).backward()
        optimizer.step()
    assert torch.allclose(AAA(shape=shape).reshape(z, create_streams(16)), u.softmax(1), atol=1e-6)


def test_truncating_defenses_return_expected_scores():
    logits, rng = make_logits(0.096, 0.503, 0.3, 0.101), create_streams(1)
    assert LabelOnly().reshape(logits, rng).tolist() == [[0, 1, 0, 0]]
    assert Rounded().reshape(logits, rng)[0].tolist() == pytest.approx([0.1, 0.5, 0.3, 0.1])
    expected_top_two_scores = [0, 0.503 / 0.803, 0.3 / 0.803, 0]
    assert TopK(k=2).reshape(logits, rng)[0].tolist() == pytest.approx(expected_top_two_scores)


def test_rounded_preserves_label_on_tie():
    assert Rounded().reshape(make_logits(0.499, 0.501), create_streams(1)).argmax() == 1
    near_uniform_logits = torch.zeros(1, 1000, dtype=torch.float64).index_fill(
        1, torch.tensor([7]), 0.1
    )
    assert Rounded().reshape(near_uniform_logits, create_streams(1)).argmax() == 7


def test_price_label_only_matches_analytic_values():
    model = ConstantModel(make_logits(0.5, 0.2, 0.1, 0.1, 0.06, 0.04)[0].tolist())
    images, labels = torch.zeros(4, 1, 4, 4), [0, 0, 0, 1]
    undefended_metrics, label_only_metrics = (
        price(model, images, labels, defense=defense) for defense in (None, LabelOnly())
    )
    expected = {"accuracy": 75, "acc_drop": 0, "ece": 25, "brier": 0.5, "l1_avg": 1}
    expected |= {"top5_agreement": 20, "zeros": 500 / 6}
    assert {key: label_only_metrics[key] for key in expected} == pytest.approx(expected)
    assert [undefended_metrics[key] for key in ("l1_max", "top5_agreement", "zeros")] == [0, 100, 0]


def test_price_accuracy_drop_equals_flip_rate():
    images = torch.zeros(300, 1, 4, 4)
    accuracy_drop = price(ConstantModel([2.0, 0.0]), images, [0] * 300, defense=OutputNoise())[
        "acc_drop"
    ]
    assert accuracy_drop == pytest.approx(100 * math.erfc(1) / 2, abs=1.5)
