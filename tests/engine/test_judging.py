"""protocol=paper: which points are judged, which images count, and what is sent to the model."""

from itertools import islice
from typing import ClassVar

import pytest
import torch
from test_loop import (
    SMALL_BUDGETS,
    TABLE_1_ATTACKS,
    compute_rows,
    count_step_transfers,
    create_context,
    create_requests,
    set_window_length,
)
from torch import nn
from toy_models import (
    ConstantModel,
    RecordingModel,
    UnfoolableModel,
    load_attack_config,
    load_defense_config,
)

from gcdbench import evaluate
from gcdbench.attacks import EOT, Bandit, BruSLe, NormAttack, Pendulum, SignHunter, Square
from gcdbench.attacks.random_search import RandomSearch
from gcdbench.data.images import build_image_set
from gcdbench.defenses import (
    Chain,
    InputNoise,
    LogitDefense,
    NoDefense,
    OutputNoise,
    RandomLogitScaling,
)
from gcdbench.defenses.stateful.lookalike.gates import Outline
from gcdbench.engine import loop
from gcdbench.engine.trial import Trial
from gcdbench.errors import InputError
from gcdbench.runtime.context import EvaluationContext

GRAY_IMAGES, ZERO_LABELS = torch.full((4, 3, 8, 8), 0.5), [0] * 4


class BrightnessModel(nn.Module):
    """Predicts class 1 if and only if the mean pixel exceeds 0.6."""

    def forward(self, images):
        margin = 10 * (images.mean((1, 2, 3)) - 0.6)
        return torch.stack([-margin, margin], 1)


class ScriptedSearch(RandomSearch):
    """Proposes uniform images of the given levels, and then repeats the last."""

    levels: tuple[float, ...]
    eps: float = 0.5

    def first(self, s):
        return torch.full_like(s.clean, self.levels[0])

    def propose(self, s):
        return torch.full_like(s.clean, self.levels[min(s.t, len(self.levels) - 1)])


class ScriptedAttack(NormAttack):
    levels: tuple[float, ...]
    eps: float = 0.5

    def ask(self, s):
        return torch.full_like(s.clean, self.levels[min(s.t, len(self.levels) - 1)])


def evaluate_brightness_model(attack, protocol="paper", **options):
    options = {"attack": attack, "protocol": protocol, "queries": 8} | options
    return evaluate(BrightnessModel(), GRAY_IMAGES, ZERO_LABELS, **options)


def test_misclassified_proposal_that_reversed_pendulum_rejects_is_no_success():
    attack = Pendulum(attack=ScriptedSearch(levels=(0.5, 0.4, 0.3, 0.7, 0.1, 0.05, 0.01)), k=1)
    assert evaluate_brightness_model(attack, "strict", queries=7).rows.queries.tolist() == [4] * 4
    assert evaluate_brightness_model(attack, queries=7).asr == 0


def test_misclassified_start_point_succeeds_after_first_proposal():
    result = evaluate_brightness_model(ScriptedSearch(levels=(0.75, 0.5)))
    assert result.rows.queries.tolist() == [2] * 4
    assert result.summary["avg_queries_paper"] == 3
    assert (result.adversarial == 0.75).all()
    assert (result.evidence.scores.argmax(1) == 1).all()
    assert result.rows.distance.tolist() == [0.25] * 4


def test_eot_is_judged_after_last_repeat_of_first_proposal():
    result = evaluate_brightness_model(EOT(attack=ScriptedSearch(levels=(0.75, 0.5)), k=3))
    assert result.rows.queries.tolist() == [6] * 4


def test_bandit_is_judged_on_iterate_and_not_on_probes():
    attack = Bandit(eps=0.5, sigma=50, eta=1e-4, prior_size=1)
    assert evaluate_brightness_model(attack, "strict", queries=20).asr == 100
    assert evaluate_brightness_model(attack, queries=20).asr == 0
    result = evaluate_brightness_model(Bandit(eps=0.5, eta=0.2, prior_size=1), queries=40)
    assert result.asr == 100
    assert (result.rows.queries % 2 == 0).all()


@pytest.mark.parametrize(
    ("levels", "expected_query_count"), [((0.75,), 1), ((0.5, 0.4, 0.75, 0.5), 3)]
)
def test_attack_without_current_point_is_judged_on_last_query(levels, expected_query_count):
    result = evaluate_brightness_model(ScriptedAttack(levels=levels))
    assert result.rows.queries.tolist() == [expected_query_count] * 4


def test_current_point_outside_threat_model_is_no_success():
    with pytest.warns(UserWarning, match="outside"):
        assert evaluate_brightness_model(ScriptedSearch(levels=(0.75,), eps=0.1)).asr == 0


def test_rejected_query_is_no_success():
    attack, defense = ScriptedAttack(levels=(0.5999, 0.6001)), Outline(radius=0.005)
    result = evaluate_brightness_model(
        attack, defense=Chain(first=defense, then=OutputNoise(sigma=1e-6))
    )
    assert result.rows.refused.tolist() == [7] * 4
    assert result.asr == 0


def test_search_that_moves_to_unqueried_point_must_declare_it():
    class DriftingSearch(ScriptedSearch):
        def tell(self, s, answer):
            s.x = s.x + 0.04

    class DeclaredSearch(DriftingSearch):
        holds_queried_point: ClassVar[bool] = False

    with pytest.raises(InputError, match="holds_queried_point = False"):
        evaluate_brightness_model(DriftingSearch(levels=(0.5,)))
    assert evaluate_brightness_model(DeclaredSearch(levels=(0.5,))).rows.queries.tolist() == [3] * 4


def test_noise_gives_one_unconfirmed_answer_per_image_and_per_step():
    images, flip_rate = torch.rand(2000, 3, 8, 8), 0.1587  # a margin of one standard deviation
    options = {"defense": OutputNoise(sigma=0.5**0.5), "queries": 3, "protocol": "paper"}
    rows = evaluate(ConstantModel([3.0, 2.0]), images, [0] * 2000, **options).rows
    assert rows.attacked.mean() == pytest.approx(1 - flip_rate, abs=0.025)
    assert rows.success[rows.attacked].mean() == pytest.approx(1 - (1 - flip_rate) ** 2, abs=0.035)
    assert rows.confirm_draws.sum() == 0


def test_images_count_by_defended_answer():
    class ClassSwapDefense(LogitDefense):
        def reshape(self, logits, rng):
            return logits.flip(1).softmax(1)

    arguments, options = (BrightnessModel(), GRAY_IMAGES, [0, 1, 1, 0]), {"queries": 2}
    rows = evaluate(*arguments, defense=ClassSwapDefense(), protocol="paper", **options).rows
    assert rows.attacked.tolist() == [False, True, True, False]


@pytest.mark.parametrize(
    ("attack", "defense", "extra_pass_count"),
    [
        (Square(), NoDefense(), 0),
        (BruSLe(), NoDefense(), 0),
        (SignHunter(), RandomLogitScaling(), 1),  # the clean image
        (Pendulum(attack=Square()), OutputNoise(), 0),
        (Bandit(), NoDefense(), 10),
        (Square(), InputNoise(), 1 + 19),
    ],
)
def test_model_gets_only_passes_that_protocol_needs(attack, defense, extra_pass_count):
    dataset = build_image_set(torch.rand(8, 3, 8, 8), [0] * 8)
    context = EvaluationContext((model := RecordingModel(UnfoolableModel())).eval(), dataset)
    context.logits(8)
    initial_count = model.count
    compute_rows(context, [Trial(defense=defense, attack=attack, queries=20, protocol="paper")])
    assert model.count - initial_count == 8 * (20 + extra_pass_count)


def create_trials(defense_name, attack_names=(*TABLE_1_ATTACKS, "eot", "pendulum", "weave_labels")):
    settings = {"defense": load_defense_config(defense_name), "queries": 40, "protocol": "paper"}
    return [
        Trial(attack=load_attack_config(name, *SMALL_BUDGETS), **settings) for name in attack_names
    ]


@pytest.mark.parametrize("defense_name", ["none", "irnd", "rls"])
def test_rows_are_equal_for_all_window_lengths_and_after_resume(
    net, monkeypatch, tmp_path, defense_name
):
    trials, context = create_trials(defense_name), create_context(net, batch_size=36)
    expected = compute_rows(context, trials)
    assert any(row.success and row.queries > 14 for _, row in expected)
    set_window_length(monkeypatch, 7)
    assert compute_rows(context, trials) == expected
    list(islice(loop.run_attacks(context, create_requests(trials, tmp_path)), 3))
    assert compute_rows(context, trials, tmp_path) == expected


@pytest.mark.parametrize("defense_name", ["none", "irnd", "ornd"])
def test_window_has_no_transfer_before_its_checkpoint(gpu, monkeypatch, defense_name):
    trials = create_trials(defense_name, ["bandit_linf", "square_l2", "brusle_l0"])
    transfer_counts = count_step_transfers(gpu, monkeypatch, trials)
    assert transfer_counts[-18:] == [0] * 18


def test_overflow_is_recorded_only_under_paper_protocol(net, data):
    options = {"attack": Bandit(eps=0.002, kappa=1e9), "queries": 6}
    rows = evaluate(net, *data, protocol="paper", **options).rows
    assert set(rows.overflow_query[rows.attacked]) == {2}
    assert set(evaluate(net, *data, **options).rows.overflow_query) == {0}


@pytest.mark.parametrize(
    ("attack", "expected"),
    [
        (Bandit(), Bandit(float32_update=True)),
        (EOT(attack=Square(norm="l2")), EOT(attack=Square(norm="l2", normalize_rows=True))),
        (SignHunter(), SignHunter(relative=True)),
        (Square(), Square()),
    ],
)
def test_paper_protocol_selects_reference_variant_of_attack(attack, expected):
    assert Trial(defense=NoDefense(), attack=attack, protocol="paper").attack == expected
    assert Trial(defense=NoDefense(), attack=attack).attack == attack
