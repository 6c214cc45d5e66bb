"""Query counting, success and confirmation, tested through `evaluate`."""

import random

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.stats import binomtest
from toy_models import ConstantModel, RecordingModel, create_generator, generate_labeled_images

from gcdbench import evaluate
from gcdbench.attacks import (
    EOT,
    Bandit,
    BruSLe,
    NormAttack,
    OnLabels,
    RayS,
    Resend,
    SignHunter,
    Square,
    Stairs,
    Weave,
)
from gcdbench.defenses import (
    GCD,
    InputNoise,
    LabelOnly,
    OutputNoise,
    RandomLogitScaling,
    Rounded,
    TopK,
)
from gcdbench.engine.quantization import quantize_points
from gcdbench.storage.rows import Row, compute_rate_interval, rows_to_frame, summarize_rows

WEAK_ATTACK = Square(eps=0.02)
DETERMINISM_CHECK_CALLS = 1  # a module gets its first image twice, to detect randomness


def test_module_evaluations_equal_queries_plus_clean_pass(net, data):
    images, labels = data
    labels[0] = (labels[0] + 1) % 10
    model = RecordingModel(net)
    result = evaluate(model, images, labels, attack=WEAK_ATTACK, queries=50)
    rows = result.rows
    assert 0 < rows.success.sum() < rows.attacked.sum()
    assert (
        model.count
        == len(images) + DETERMINISM_CHECK_CALLS + rows.queries.sum()
        == result.calls["evaluated"]
    )
    assert (rows.attacked[0], rows.queries[0]) == (False, 0)
    assert (rows.queries[rows.attacked & ~rows.success] == 50).all()


def test_function_evaluations_equal_counted_calls(net, data):
    model = RecordingModel(net)
    result = evaluate(lambda x: model(x.double()).numpy(), *data, attack=WEAK_ATTACK, queries=50)
    calls = result.calls
    assert calls["confirming"] == 12 * result.rows.success.sum() > 0
    assert model.count == calls["billed"] + calls["clean"] + calls["confirming"]


def test_repeats_and_confirmation_share_one_model_pass(net, data):
    model = RecordingModel(net)
    result = evaluate(
        model, *data, defense=OutputNoise(), attack=EOT(attack=WEAK_ATTACK), queries=100
    )
    assert result.calls["confirming"] > 0
    assert (
        model.count
        == len(data[0]) + DETERMINISM_CHECK_CALLS + np.ceil(result.rows.queries / 10).sum()
    )


@pytest.mark.parametrize("defense", [None, GCD(), InputNoise(), OutputNoise(sigma=0.1)], ids=str)
def test_rows_are_independent_of_batch_size_and_other_images(net, data, defense):
    def compute_rows(image_count, **options):
        images, labels = (tensor[:image_count] for tensor in data)
        options |= {"defense": defense, "attack": WEAK_ATTACK, "queries": 30}
        return evaluate(net, images, labels, **options).rows

    expected = compute_rows(12)
    assert expected.queries.nunique() > 2
    pd.testing.assert_frame_equal(expected, compute_rows(12, batch_size=1))
    pd.testing.assert_frame_equal(expected, compute_rows(12, batch_size=5))
    pd.testing.assert_frame_equal(expected[:7], compute_rows(7))


def test_seed_changes_rows_and_preserves_global_generators(net, data):
    def get_generator_states():
        return torch.get_rng_state().tolist(), str(np.random.get_state()), random.getstate()

    initial_states = get_generator_states()
    first_rows, second_rows = (
        evaluate(net, *data, defense=InputNoise(), attack=WEAK_ATTACK, queries=30, seed=seed).rows
        for seed in (0, 1)
    )
    assert get_generator_states() == initial_states
    assert not first_rows.equals(second_rows)


@pytest.mark.parametrize(
    ("attack", "norm_order", "eps"),
    [(WEAK_ATTACK, np.inf, 0.02), (Square(norm="l2", eps=0.3), 2, 0.3), (BruSLe(k=1), 0, 3)],
)
def test_success_is_within_budget_and_misclassified(net, data, attack, norm_order, eps):
    images, labels = data
    result = evaluate(net, images, labels, defense=GCD(), attack=attack, queries=40)
    is_success = result.rows.success.to_numpy()
    perturbations = (result.adversarial.double() - images).flatten(1).numpy()
    assert is_success.any()
    assert np.linalg.norm(perturbations, norm_order, axis=1).max() <= eps * (1 + 1e-5)
    assert 0 <= result.adversarial.min() <= result.adversarial.max() <= 1
    assert ((net(result.adversarial.double()).argmax(1) != labels).numpy() == is_success).all()
    assert not perturbations[~is_success].any()


def test_misclassification_outside_ball_is_counted_without_success(net, data):
    class OutOfBallAttack(NormAttack):
        def ask(self, s):
            return s.clean.neg_().add_(1)  # this modifies its copy of the clean image in place

    images, labels = data
    assert (net(1 - images.double()).argmax(1) != labels).any()
    with pytest.warns(UserWarning, match="36 of 60 queries lay outside"):
        rows = evaluate(net, images, labels, attack=OutOfBallAttack(), queries=5).rows
    assert (rows.queries == 5).all()
    assert (rows.outside == 3).all()  # every second query undoes the move
    assert not rows.success.any()
    assert not rows.first_queries.any()


def test_noise_induced_misclassification_is_not_success():
    model = ConstantModel([1.0, 0.0, -50.0, -50.0])
    images, labels = torch.rand(200, 1, 4, 4, generator=create_generator()), [0] * 200
    result = evaluate(model, images, labels, defense=OutputNoise(), attack=Resend())
    assert result.asr < 5
    assert result.summary["asr_first"] > 99


def test_mostly_misclassified_point_is_confirmed():
    model = ConstantModel([0.01, 0.0, 0.0, 0.0, 0.0])
    images, labels = torch.rand(50, 1, 4, 4, generator=create_generator()), [0] * 50
    result = evaluate(model, images, labels, defense=OutputNoise(), attack=Resend(), queries=20)
    assert result.asr == 100
    assert result.rows.confirm_draws.min() >= 12


@pytest.mark.parametrize("generator", [None, create_generator()], ids=["global", "private"])
def test_random_model_requires_confirmation(generator):
    class NoisyModel(ConstantModel):
        def forward(self, images):
            return super().forward(images) + torch.randn(len(images), 2, generator=generator)

    torch.manual_seed(0)
    images = torch.rand(40, 1, 4, 4)
    result = evaluate(NoisyModel([2.0, 0.0]), images, [0] * 40, attack=Resend(), queries=200)
    assert (result.asr, result.summary["asr_first"]) == (0, 100)


def test_rays_rows_are_equal_for_label_preserving_defenses(net, data):
    def compute_rows(defense):
        result = evaluate(net, *data, defense=defense, attack=RayS(eps=0.02), queries=80)
        return result.rows.drop(columns="confirm_draws")

    undefended_rows = compute_rows(None)
    assert 0 < undefended_rows.success.sum() < len(undefended_rows)
    label_preserving_defenses = (
        GCD(),
        GCD(jacobian="head"),
        RandomLogitScaling(),
        LabelOnly(),
        Rounded(),
        TopK(),
    )
    for defense in label_preserving_defenses:
        pd.testing.assert_frame_equal(compute_rows(defense), undefended_rows)


@pytest.mark.parametrize("defense", [None, OutputNoise(sigma=0.01)])
def test_eot_never_exceeds_query_budget(defense):
    images = torch.rand(2, 3, 4, 4, generator=create_generator())
    attack = EOT(attack=Square(), k=10)
    result = evaluate(
        ConstantModel([5.0, 0.0]), images, [0, 0], defense=defense, attack=attack, queries=25
    )
    assert result.rows.queries.tolist() == [25, 25]


@pytest.mark.parametrize("attack", [Square(eps=0.1), Bandit(eps=0.1, eta=0.03, prior_size=4)])
def test_targeted_success_predicts_target(net, attack):
    images, labels = generate_labeled_images(net, 40)
    result = evaluate(net, images, labels, attack=attack, targeted=True, queries=150)
    rows = result.rows
    predictions = net(result.adversarial.double()).argmax(1).numpy()
    assert (rows.target != rows.label).all()
    assert rows.target.nunique() > 5
    assert result.asr > 50
    assert ((predictions == rows.target) == rows.success).all()


def test_explicit_targets_are_used(net, data):
    targets = (data[1] + 3) % 10
    assert evaluate(net, *data, targets=targets, queries=2).rows.target.tolist() == targets.tolist()
    with pytest.raises(ValueError, match="other than the label"):
        evaluate(net, *data, targets=data[1])


def test_summary_reports_both_counting_conventions():
    rows = [
        Row(0, 0, None, True, True, queries=10, first_queries=4, first_steps=3),
        Row(1, 0, None, True, True, queries=30, first_queries=30, first_steps=29),
        Row(2, 0, None, True, False, queries=100, first_queries=2, first_steps=1),
        Row(3, 0, None, True, False, queries=100),
        Row(4, 0),
    ]
    metrics = summarize_rows(rows_to_frame(rows))
    expected = {"attacked": 4, "asr": 50, "avg_queries": 20, "asr_first": 75}
    assert {key: metrics[key] for key in expected} == expected
    assert metrics["avg_queries_paper"] == (7 + 59 + 3) / 3


@pytest.mark.parametrize(
    ("success_count", "trial_count"), [(0, 10), (3, 10), (91, 91), (420, 1000)]
)
def test_asr_interval_matches_scipy_wilson(success_count, trial_count):
    actual, reference = (
        compute_rate_interval(success_count, trial_count),
        binomtest(success_count, trial_count),
    )
    expected = [100 * bound for bound in reference.proportion_ci(method="wilson")]
    assert [actual["asr_low"], actual["asr_high"]] == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize("is_on_grid", [True, False])
@pytest.mark.parametrize(
    "attack", [Square(eps=0.05), Square(eps=8 / 255), Square(norm="l2", eps=0.2)], ids=str
)
def test_quantized_queries_are_on_grid_and_inside_ball(net, data, attack, is_on_grid):
    images = (255 * data[0]).round() / 255 if is_on_grid else data[0]
    model, labels = RecordingModel(net), net(images.double()).argmax(1)
    result = evaluate(model, images, labels, attack=attack, queries=20, bits=8)
    levels = 255 * torch.cat(model.inputs)[-result.calls["billed"] :]
    assert (levels - levels.round()).abs().max() < 1e-4
    assert not result.rows.outside.any()
    assert result.rows.distance.max() > 0.9 * attack.eps


def test_quantization_does_not_project_outside_point():
    clean_images, threat = torch.full((2, 1, 1, 1), 100 / 255), Square(eps=0.05).threat
    points = clean_images + torch.tensor([12.75, 12.9]).view(2, 1, 1, 1) / 255
    assert (
        255 * quantize_points(points, clean_images, threat, 8)
    ).flatten().tolist() == pytest.approx([112, 113])


def test_sign_hunter_uncounted_calls_are_reported_separately(net, data):
    model, attack = RecordingModel(net), SignHunter(eps=0.01, relative=True)
    result = evaluate(model, *data, defense=InputNoise(), attack=attack, queries=20)
    assert result.rows.unbilled.tolist() == result.rows.queries.tolist()
    extra_call_count = model.count - sum(
        result.calls[kind] for kind in ("billed", "clean", "confirming")
    )
    assert 0 <= extra_call_count - result.summary["unbilled"] < 10


@pytest.mark.parametrize("attack", [Stairs(eps=0.1), OnLabels(attack=Weave(eps=0.1))], ids=str)
def test_decision_based_targeted_attack_succeeds(net, data, attack):
    options = {"defense": LabelOnly(), "attack": attack, "targeted": True}
    assert evaluate(net, *data, queries=200, **options).asr > 30
