"""The offline simulation of a defense, and the attacks that use it."""

from typing import ClassVar

import pytest
import torch
from torch import nn
from toy_models import (
    RecordingModel,
    UnfoolableModel,
    build_small_network,
    create_generator,
    generate_labeled_images,
    load_attack_config,
    load_defense_config,
)

from gcdbench import evaluate
from gcdbench.attacks import InverseScores, RayS, SpectralFD, SpectralSimulated, Transfer
from gcdbench.attacks.defense_simulator import StubModel
from gcdbench.defenses import DLD, Defense, LogitDefense, NoDefense
from gcdbench.defenses.chain import Chain
from gcdbench.engine.trial import AttackNotApplicableError, Trial
from gcdbench.errors import InputError
from gcdbench.runtime.classifier import Classifier

EPS = 0.03
INVERSE_ATTACK = InverseScores(attack=SpectralFD(eps=EPS))


class InputKeyedGains(Defense):
    preserves_label: ClassVar[bool] = True

    def serve(self, model, images, rng):
        logits = model(images)
        gains = (999 * images.flatten(1)[:, : logits.shape[1]].double()).sin().exp()
        return ((logits - logits.amax(1, keepdim=True)) * gains).softmax(1)


class ClassShift(LogitDefense):
    def reshape(self, logits, rng):
        return logits.roll(1, 1).softmax(1)


class SmoothCompression(LogitDefense):
    def reshape(self, logits, rng):
        return (logits - logits.mean(1, keepdim=True)).asinh().softmax(1)


class RotatedQuantizer(Defense):
    """Rounds the 16 values of an image in a random orthonormal basis."""

    def serve(self, model, images, rng):
        rotation = torch.linalg.qr(torch.randn(16, 16, generator=create_generator()))[0]
        coefficients = (images.flatten(1) @ rotation / 0.05).round() * 0.05
        return model((coefficients @ rotation.T).view_as(images)).softmax(1)


class FlipAverage(Defense):
    def serve(self, model, images, rng):
        return (model(images) + model(images.flip(3))).softmax(1)


def build_classifier(class_count=10):
    network = build_small_network(class_count).eval()
    return Classifier(network, generate_labeled_images(network, 2)[0], fast=False)


@pytest.mark.parametrize(
    ("defense", "class_count"),
    [
        (InputKeyedGains(), 10),
        (InputKeyedGains(), 2),
        (InputKeyedGains(), 30),
        (ClassShift(), 10),
        (SmoothCompression(), 10),
        (DLD(), 10),
        (Chain.of(InputKeyedGains(), ClassShift()), 10),
    ],
)
def test_recover_logits_invertible_defense_returns_top_margin(defense, class_count):
    trial = Trial(defense=defense, attack=INVERSE_ATTACK)
    simulator = trial.build_attack_context(build_classifier(class_count)).simulator
    images = torch.rand(20, 3, 8, 8, generator=create_generator(1))
    logits = 2 * torch.randn(20, class_count, generator=create_generator(2)).double()
    scores = defense.serve(StubModel(logits), images, None)
    recovered_logits = simulator.recover_logits(images, scores, simulator.solver_settings)
    expected, top_classes = logits.topk(2)
    actual = recovered_logits.gather(1, top_classes)
    torch.testing.assert_close(actual.diff(), expected.diff(), atol=0.01, rtol=0)


def test_recover_logits_near_tie_returns_all_logits():
    defense = InputKeyedGains()
    trial = Trial(defense=defense, attack=INVERSE_ATTACK)
    simulator = trial.build_attack_context(build_classifier(4)).simulator
    images = torch.rand(5, 3, 8, 8, generator=create_generator(1))
    expected = torch.tensor([2 + 1e-5, 2 - 1e-5, -1, -3], dtype=torch.float64).repeat(5, 1)
    scores = defense.serve(StubModel(expected), images, None)
    actual = simulator.recover_logits(images, scores, simulator.solver_settings)
    torch.testing.assert_close(actual, expected, atol=1e-6, rtol=0)


@pytest.mark.parametrize("bits", [None, 8])
def test_inverse_scores_input_keyed_gains_sends_undefended_queries(bits):
    def record_queries(attack, defense):
        model = RecordingModel(UnfoolableModel()).double()
        images = torch.randint(256, (2, 3, 8, 8), generator=create_generator()) / 255
        evaluate(model, images, [0, 0], attack=attack, defense=defense, queries=20, bits=bits)
        return model.inputs[-1]

    expected = record_queries(INVERSE_ATTACK.attack, None)
    torch.testing.assert_close(record_queries(INVERSE_ATTACK, InputKeyedGains()), expected)
    assert not torch.allclose(record_queries(INVERSE_ATTACK.attack, InputKeyedGains()), expected)


def test_spectral_simulated_quantizer_exceeds_undefended_optimum_with_counted_queries():
    linear = nn.Linear(16, 2).requires_grad_(False)
    linear.weight.zero_()[1] = torch.randn(16, generator=create_generator(1))
    image = torch.full((1, 1, 4, 4), 0.5)
    # The ε-ball raises the margin by at most EPS × the l1 norm of the weight.
    margin = linear.weight[1].sum() / 2 + 1.1 * EPS * linear.weight[1].abs().sum()
    linear.bias.zero_()[0] = margin
    model = RecordingModel(nn.Sequential(nn.Flatten(), linear))
    options = {"defense": RotatedQuantizer(), "queries": 130}
    assert evaluate(model, image, [0], attack=SpectralFD(eps=EPS), **options).asr == 0
    overhead_count = model.count - 130
    model.inputs.clear()
    result = evaluate(model, image, [0], attack=SpectralSimulated(eps=EPS), **options)
    assert result.asr == 100 and (result.adversarial - image).abs().max() <= EPS + 1e-6
    assert model.count == overhead_count + result.rows.queries.sum()


@pytest.mark.parametrize(
    ("attack_name", "defense", "expected_reason"),
    [
        ("inverse_scores", "none", "transforms the highest scores"),
        ("inverse_scores", "label_only", "cannot recover the logits"),
        ("inverse_scores", "gcd", "without its layers or gradients"),
        ("inverse_scores", "counter_samples", "needs a deterministic defense"),
        ("inverse_scores", DLD(random_branch=True), "needs a deterministic defense"),
        ("spectral_simulated", "dld", "transforms the input"),
        ("spectral_simulated", FlipAverage(), "calls the model once"),
    ],
)
def test_check_unsupported_defense_raises_reason(attack_name, defense, expected_reason):
    defense = load_defense_config(defense) if isinstance(defense, str) else defense
    with pytest.raises(AttackNotApplicableError, match=expected_reason):
        Trial(defense=defense, attack=load_attack_config(attack_name)).check(build_classifier())


def test_inverse_scores_tensor_setting_on_gpu_applies(gpu):
    class ClassOffsets(LogitDefense):
        offsets: torch.Tensor

        def reshape(self, logits, rng):
            return (logits + self.offsets).softmax(1)

    defense = ClassOffsets(offsets=torch.linspace(0, 1, 10))
    images = torch.rand(2, 3, 8, 8, generator=create_generator())
    options = {"attack": INVERSE_ATTACK, "defense": defense, "queries": 3, "device": "cuda"}
    with gpu("cuda"):
        rows = evaluate(UnfoolableModel(), images, [0, 0], **options).rows
    assert rows.queries.tolist() == [3, 3]


def test_canonicalize_label_attack_with_simulator_keeps_defense():
    class SimulatingRayS(RayS):
        needs: ClassVar[str] = "simulator"

    model = build_classifier()
    assert Trial(defense=DLD(), attack=SimulatingRayS()).canonicalize(model).defense == DLD()
    trial = Trial(defense=DLD(), attack=RayS())
    assert trial.canonicalize(model).defense == NoDefense()
    assert trial.build_attack_context(model).simulator is None


@pytest.mark.parametrize("attack", [RayS(), Transfer()])
def test_inverse_scores_unsupported_inner_attack_raises(attack):
    with pytest.raises(InputError, match="only the scores of its queries"):
        InverseScores(attack=attack)
