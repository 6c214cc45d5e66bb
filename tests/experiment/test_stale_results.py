"""A stored result is reused only while it is valid, and a change supersedes all affected runs."""

import json
import shutil

import pandas as pd
import pytest
import torch
from torch import nn

from gcdbench import audit
from gcdbench.attacks import SignHunter, Square
from gcdbench.defenses import GCD, LabelOnly, LogitDefense, Rounded
from gcdbench.errors import InputError
from gcdbench.experiment.row_verification import _have_rows_changed
from gcdbench.storage.rows import Row
from gcdbench.storage.store import Store

EPS = 8 / 255
SQUARE_ATTACKS, SIGN_ATTACKS = {"square": Square(eps=EPS)}, {"sign": SignHunter(eps=EPS)}
LABELS = torch.arange(12) % 4
IMAGES = (0.125 + 0.25 * LABELS).view(-1, 1, 1, 1).expand(-1, 3, 8, 8).clone()
ROBUST_THRESHOLD, VULNERABLE_THRESHOLD, INACCURATE_THRESHOLD = 0.75, 0.874, 0.9
"""Thresholds between classes 2 and 3. Only the last changes a clean prediction."""

hidden_state = {}
"""State that no fingerprint covers."""


@pytest.fixture(autouse=True)
def reset_hidden_state():
    hidden_state.update(
        threshold=ROBUST_THRESHOLD, evaluated=0, limit=float("inf"), sign=1, step=0.0
    )


def classify_images(images):
    hidden_state["evaluated"] += len(images)
    if hidden_state["evaluated"] > hidden_state["limit"]:
        raise KeyboardInterrupt
    thresholds = torch.tensor([0.25, 0.5, hidden_state["threshold"]])
    return 5.0 * torch.eye(4)[torch.bucketize(images.mean((1, 2, 3)), thresholds)]


classify_images.deterministic = True


class ThresholdModule(nn.Module):
    def forward(self, images):
        return classify_images(images)


class SignedDefense(LogitDefense):
    def reshape(self, logits, rng):
        return (logits * hidden_state["sign"]).softmax(1)


class ShiftAttack(Square):
    def first(self, s):
        return s.clean - hidden_state["step"]


@pytest.fixture
def run_audit(tmp_path):
    def run(model, attacks=SQUARE_ATTACKS, image_count=12, queries=5, **options):
        hidden_state["evaluated"] = 0
        data = IMAGES[:image_count], LABELS[:image_count]
        options |= {"attacks": attacks, "queries": queries, "results_dir": tmp_path}
        return audit(model, *data, outputs="logits", **options)

    return run


@pytest.fixture
def list_current(tmp_path):
    def list_runs(*columns):
        summary = pd.read_csv(tmp_path / "summary.csv").query("current")
        return sorted(summary[list(columns)].astype(str).agg(" ".join, axis=1))

    return list_runs


def get_run_directories(result):
    return [run.directory for run in result.runs]


def test_function_finished_audit_is_recomputed_with_notice(run_audit, capsys):
    first_audit = run_audit(classify_images, SIGN_ATTACKS)
    assert "reuse=true" not in capsys.readouterr().err
    hidden_state.update(threshold=VULNERABLE_THRESHOLD, limit=0)
    with pytest.raises(KeyboardInterrupt):
        run_audit(classify_images, SIGN_ATTACKS)
    assert "reuse=true" in capsys.readouterr().err
    hidden_state["limit"] = float("inf")
    assert first_audit.verdicts.asr.tolist() == [0]
    assert run_audit(classify_images, SIGN_ATTACKS).verdicts.asr.tolist() == [25]


def test_function_with_reuse_evaluates_only_the_first_images(run_audit):
    first_audit = run_audit(classify_images)
    assert get_run_directories(run_audit(classify_images, reuse=True)) == get_run_directories(
        first_audit
    )
    assert hidden_state["evaluated"] < 12


def test_function_interrupted_audit_keeps_its_finished_defenses(run_audit, tmp_path):
    defenses = {"none": None, "rounded": Rounded()}
    run_audit(classify_images, defenses=defenses, queries=20)
    evaluation_count = hidden_state["evaluated"]
    hidden_state["limit"] = evaluation_count - 30
    with pytest.raises(KeyboardInterrupt):
        run_audit(classify_images, defenses=defenses, queries=20)
    resumed_audit = run_audit(classify_images, defenses=defenses, queries=20)
    assert hidden_state["evaluated"] < 100 < evaluation_count / 4
    assert all(run.complete for run in resumed_audit.runs)
    assert len(Store(tmp_path).read_runs()) == 4
    hidden_state["limit"] = float("inf")
    run_audit(classify_images, defenses=defenses, queries=20)
    assert len(Store(tmp_path).read_runs()) == 6


@pytest.mark.parametrize("model", [classify_images, ThresholdModule()], ids=["function", "module"])
def test_adding_attacks_images_or_queries_supersedes_nothing(run_audit, list_current, model):
    run_audit(model, SIGN_ATTACKS, image_count=8)
    run_audit(model, SQUARE_ATTACKS, image_count=8)
    run_audit(model, SQUARE_ATTACKS, image_count=12)
    run_audit(model, SQUARE_ATTACKS, image_count=8, queries=7)
    expected = ["sign 8 5", "square 12 5", "square 8 5", "square 8 7"]
    assert list_current("attack", "samples", "queries") == expected


@pytest.mark.parametrize("rerun", [False, True])
def test_function_audit_recomputed_supersedes_all_runs(run_audit, list_current, rerun):
    run_audit(classify_images, SIGN_ATTACKS, defenses={"none": None, "label_only": LabelOnly()})
    run_audit(classify_images, SQUARE_ATTACKS)
    run_audit(classify_images, SQUARE_ATTACKS, rerun=rerun)
    assert list_current("defense", "attack") == ["none square"]
    run_audit(classify_images, SIGN_ATTACKS, reuse=True)
    assert hidden_state["evaluated"] > 12 * 5
    assert list_current("defense", "attack") == ["none sign", "none square"]


def test_function_audit_recomputed_with_added_attack_supersedes_unnamed_attack(
    run_audit, list_current
):
    run_audit(classify_images, SIGN_ATTACKS)
    run_audit(classify_images, SQUARE_ATTACKS)
    run_audit(classify_images, SQUARE_ATTACKS | {"wide": Square(eps=EPS, p_init=0.5)})
    assert list_current("attack") == ["square", "wide"]


def test_module_rerun_supersedes_only_the_audited_defense(run_audit, list_current):
    model = ThresholdModule()
    run_audit(model, SIGN_ATTACKS, defenses={"none": None, "label_only": LabelOnly()})
    for seed in (0, 1):
        run_audit(model, SQUARE_ATTACKS, rerun=True, seed=seed)
    expected = ["label_only sign 0", "none square 0", "none square 1"]
    assert list_current("defense", "attack", "seed") == expected


@pytest.mark.parametrize("model", [classify_images, ThresholdModule()], ids=["function", "module"])
def test_changed_clean_prediction_supersedes_unnamed_attacks(run_audit, list_current, model):
    run_audit(model, SIGN_ATTACKS)
    hidden_state["threshold"] = INACCURATE_THRESHOLD
    assert run_audit(model, SQUARE_ATTACKS).verdicts.accuracy.tolist() == [75]
    assert list_current("attack") == ["square"]


@pytest.mark.parametrize("initial_threshold", [ROBUST_THRESHOLD, VULNERABLE_THRESHOLD])
def test_module_changed_outside_clean_images_gets_new_rows(
    run_audit, list_current, initial_threshold
):
    model, defenses = ThresholdModule(), {"label_only": LabelOnly()}
    hidden_state["threshold"] = initial_threshold
    run_audit(model, SQUARE_ATTACKS, defenses=defenses)
    run_audit(model, SIGN_ATTACKS, defenses=defenses)
    hidden_state["threshold"] = ROBUST_THRESHOLD + VULNERABLE_THRESHOLD - initial_threshold
    result = run_audit(model, SIGN_ATTACKS, defenses=defenses)
    assert result.verdicts.asr.tolist() == [25 if initial_threshold == ROBUST_THRESHOLD else 0]
    assert list_current("attack") == ["sign"]


def test_module_change_detected_by_later_defense_recomputes_earlier_runs(run_audit, list_current):
    model, stored_defenses = ThresholdModule(), {"label_only": LabelOnly()}
    run_audit(model, SIGN_ATTACKS, defenses=stored_defenses)
    hidden_state["threshold"] = VULNERABLE_THRESHOLD
    run_audit(model, SIGN_ATTACKS, defenses={"rounded": Rounded()} | stored_defenses)
    assert list_current("defense", "asr") == ["label_only 25", "rounded 25"]


def test_module_changed_at_an_adversarial_example_supersedes_its_runs(run_audit, list_current):
    hidden_state["threshold"] = VULNERABLE_THRESHOLD
    run_audit(ThresholdModule(), SIGN_ATTACKS)
    hidden_state["threshold"] = ROBUST_THRESHOLD
    run_audit(ThresholdModule(), SQUARE_ATTACKS)
    assert list_current("attack") == ["square"]


def test_module_unchanged_recomputes_only_a_few_rows(run_audit):
    first_audit = run_audit(ThresholdModule(), queries=50)
    evaluation_count = hidden_state["evaluated"]
    assert get_run_directories(run_audit(ThresholdModule(), queries=50)) == get_run_directories(
        first_audit
    )
    assert 12 + 3 * 50 <= hidden_state["evaluated"] < evaluation_count / 3


def test_defense_changed_supersedes_only_its_own_runs(run_audit, list_current):
    model = ThresholdModule()
    run_audit(model, SIGN_ATTACKS, defenses={"none": None, "own": SignedDefense()})
    hidden_state["sign"] = 2
    run_audit(model, SQUARE_ATTACKS, defenses={"own": SignedDefense()})
    assert list_current("defense", "attack") == ["none sign", "own square"]


def test_attack_changed_gets_a_new_run_and_supersedes_no_other(run_audit, list_current):
    hidden_state["threshold"] = 0.85  # only a shift of every pixel crosses it
    attacks = {"own": ShiftAttack(eps=EPS)} | SQUARE_ATTACKS
    for step, expected_asr in [(0.0, 0), (EPS, 25), (EPS, 25)]:
        hidden_state["step"] = step
        result = run_audit(ThresholdModule(), attacks, queries=1, race=False)
        assert result.verdicts.asr.tolist() == [expected_asr]
    assert len(list(result.runs[0].directory.parent.iterdir())) == 3
    assert list_current("attack", "asr") == ["own 25", "square 0"]


@pytest.mark.parametrize(
    ("model", "options"), [(classify_images, {"reuse": True}), (ThresholdModule(), {})]
)
def test_format_2_run_of_users_code_is_reused(run_audit, tmp_path, model, options):
    first_audit = run_audit(model)
    shutil.rmtree(tmp_path / "predictions")
    for path in [*tmp_path.glob("runs/*/manifest.json"), *tmp_path.glob("clean/*.json")]:
        fields = json.loads(path.read_text()) | {"format": 2}
        fields["model"]["behaviour"] = "0123456789abcdef"
        new_names = ("pending", "forced", "rerun", "superseded")
        path.write_text(
            json.dumps({key: value for key, value in fields.items() if key not in new_names})
        )
    assert get_run_directories(run_audit(model, **options)) == get_run_directories(first_audit)
    shutil.rmtree(tmp_path / "predictions")
    hidden_state["threshold"] = INACCURATE_THRESHOLD
    assert run_audit(model).verdicts.accuracy.tolist() == [75]


@pytest.mark.parametrize(
    ("recomputed_queries", "dtype", "expected"),
    [
        ([20, 300, 500], torch.float64, False),
        ([20, 300, 700], torch.float32, False),
        ([20, 300, 700], torch.float64, True),
        ([20, 400, 700], torch.float32, True),
        ([21, 300, 500], torch.float32, True),
    ],
)
def test_row_comparison_tolerates_only_rounding(recomputed_queries, dtype, expected):
    stored_rows, recomputed_rows = (
        [
            Row(0, 0, attacked=True, success=True, queries=query_count)
            for query_count in query_counts
        ]
        for query_counts in ([20, 300, 500], recomputed_queries)
    )
    assert _have_rows_changed(stored_rows, recomputed_rows, dtype) == expected


def test_audit_with_an_unusable_defense_runs_no_attack(run_audit, tmp_path):
    with pytest.raises(InputError, match="gradients"):
        run_audit(classify_images, defenses={"none": None, "gcd": GCD()})
    assert not (tmp_path / "runs").exists()
