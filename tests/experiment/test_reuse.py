"""Stored rows are reused if and only if recomputing them would give the same result."""

import json
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import torch
from commands import read_runs, run_cli, run_job
from toy_models import RecordingModel

from gcdbench import audit, evaluate
from gcdbench.attacks import EOT, RayS, SignHunter, Square
from gcdbench.defenses import GCD, LogitDefense, OutputNoise, RandomLogitScaling
from gcdbench.engine import loop
from gcdbench.engine.journal import Journal
from gcdbench.experiment.fingerprints import describe_settings, matches_description

WEAK_ATTACK = Square(eps=0.015)
RESULT_COLUMNS = [
    "image",
    "attacked",
    "success",
    "queries",
    "first_queries",
    "first_steps",
    "distance",
]


@pytest.fixture
def attacked_indices(monkeypatch):
    """The image indices of each engine request that stores rows, and therefore has a journal."""
    indices, original_run = [], loop.run_attacks

    def record_run(context, requests, *args, **options):
        indices.extend(request.image_indices.tolist() for request in requests if request.journal)
        return original_run(context, requests, *args, **options)

    monkeypatch.setattr(loop, "run_attacks", record_run)
    return indices


def read_latest_rows(directory="out"):
    return max(read_runs(directory), key=lambda run: run.manifest["created"]).rows


def test_run_more_samples_computes_only_new_images(user_directory, attacked_indices):
    run_job("defense=ornd", "samples=5")
    run_job("defense=ornd", "samples=9")
    run_job("defense=ornd", "samples=7")
    assert attacked_indices == [[0, 1, 2, 3, 4], [5, 6, 7, 8]]
    run_job("defense=ornd", "samples=7", "results_dir=fresh")
    assert read_latest_rows().equals(read_latest_rows("fresh"))


@pytest.mark.parametrize("attack", ["square_linf", "eot"])
def test_run_changed_budget_recomputes_only_failures_under_larger_budget(
    user_directory, attacked_indices, attack
):
    overrides = "defense=ornd", "defense.sigma=0.3", "attack.eps=0.02", f"attack={attack}"
    run_job(*overrides, "queries=45")
    failed_indices = read_latest_rows().query("attacked and not success").image.tolist()
    for budget, expected_indices in [(13, []), (70, [failed_indices])]:
        attacked_indices.clear()
        run_job(*overrides, f"queries={budget}")
        assert attacked_indices == expected_indices
        run_job(*overrides, f"queries={budget}", "results_dir=fresh", "rerun=true")
        assert read_latest_rows()[RESULT_COLUMNS].equals(read_latest_rows("fresh")[RESULT_COLUMNS])
    assert 0 < len(failed_indices) < 12


def test_rerun_computes_once_and_keeps_earlier_rows(user_directory, attacked_indices):
    for override in ("rerun=false", "rerun=true", "rerun=false"):
        run_cli(override)
    assert len(attacked_indices) == len(read_runs()) == 2


def test_audit_equivalent_runs_are_computed_once(net, data, attacked_indices):
    attacks = {"plain": WEAK_ATTACK, "eot": EOT(attack=WEAK_ATTACK, k=4), "rays": RayS(eps=0.02)}
    attacks |= {"sign": SignHunter(eps=0.01), "authors": SignHunter(eps=0.01, relative=True)}
    defenses = {"gcd": GCD(), "rls": RandomLogitScaling()}
    result = audit(net, *data, defenses=defenses, attacks=attacks, queries=50, race=False)
    assert len(attacked_indices) == 3 + 4
    for run in result.runs:
        names = run.manifest["names"]
        options = {"defense": defenses[names["defense"]], "attack": attacks[names["attack"]]}
        expected_rows = evaluate(net, *data, queries=50, **options).rows
        columns = [*RESULT_COLUMNS, "unbilled"]
        pd.testing.assert_frame_equal(run.rows[columns], expected_rows[columns])


def test_description_new_setting_at_default_matches_older_record():
    legacy_description = json.loads(json.dumps(describe_settings(EOT(attack=SignHunter()))))
    del legacy_description["attack"]["relative"]
    assert matches_description(legacy_description, describe_settings(EOT(attack=SignHunter())))
    assert not matches_description(
        legacy_description, describe_settings(EOT(attack=SignHunter(relative=True)))
    )
    assert not matches_description(
        legacy_description | {"version": 0}, describe_settings(EOT(attack=SignHunter()))
    )
    assert not matches_description(
        legacy_description | {"removed": 1}, describe_settings(EOT(attack=SignHunter()))
    )


def test_run_format_1_is_reused(user_directory, attacked_indices):
    run_job()
    (run,) = read_runs()
    added_keys = {"bits", "surrogates", "simplest", "repeats", "needs", "probes_outside"}
    added_keys |= {"refuses", "about", "sources"}
    legacy_manifest = {key: value for key, value in run.manifest.items() if key not in added_keys}
    (run.directory / "manifest.json").write_text(json.dumps(legacy_manifest | {"format": 1}))
    run.rows.loc[:, :"distance"].to_csv(run.directory / "rows.csv", index=False)
    run.directory.rename(run.directory.with_name("folder-custom-none-square_linf-0123456789abcdef"))
    run_job()
    assert len(read_runs()) == 1
    run_job("attack=eot")
    assert len(attacked_indices) == 1
    run_job("attack=eot", "results_dir=fresh")
    assert read_latest_rows()[RESULT_COLUMNS].equals(read_latest_rows("fresh")[RESULT_COLUMNS])


MODEL_SOURCE = """
import os
from gcdbench.contract import build_small_network

def build_model(key=None, table=None):
    network, min_pixel = build_small_network(), float(os.environ["MIN_PIXEL"])
    network.register_forward_pre_hook(lambda _, x: x[0].clamp_min(min_pixel))
    if os.environ.get("CRASH"):
        raise RuntimeError(f"the service refused {key}")
    return network
"""


@pytest.fixture
def user_model(user_directory, monkeypatch):
    Path("user_model.py").write_text(MODEL_SOURCE)
    monkeypatch.syspath_prepend(user_directory)
    monkeypatch.setenv("MIN_PIXEL", "0")
    yield "model.factory=user_model.build_model"
    del sys.modules["user_model"]


def test_model_changed_predictions_create_new_run(user_model, monkeypatch, capsys):
    for min_pixel, run_count, is_reused in [
        (0, 1, False),
        (0, 1, True),
        (0.05, 2, False),
        (0, 2, True),
    ]:
        monkeypatch.setenv("MIN_PIXEL", str(min_pixel))
        run_cli(user_model)
        assert len(read_runs()) == run_count
        assert ("rerun=true" in capsys.readouterr().err) == is_reused


def test_run_key_includes_file_named_by_setting(user_model):
    for content in ("1", "1", "2"):
        Path("table.txt").write_text(content)
        run_job(user_model, "+model.args.table=table.txt")
    assert len(read_runs()) == 2


class SignedLogitDefense(LogitDefense):
    def reshape(self, logits, rng):
        return (logits * LOGIT_SIGN).softmax(1)


LOGIT_SIGN = 1


def test_defense_changed_scores_create_new_run(net, data, tmp_path):
    options = {
        "defenses": {"user": SignedLogitDefense()},
        "attacks": {"square": WEAK_ATTACK},
        "queries": 5,
    }
    for sign, run_count in [(1, 1), (1, 1), (-1, 2)]:
        with mock.patch.dict(globals(), LOGIT_SIGN=sign):
            audit(net, *data, results_dir=tmp_path, **options)
        assert len(read_runs(tmp_path)) == run_count


class NoisyModel(torch.nn.Module):
    def __init__(self, network, sigma):
        super().__init__()
        self.network, self.sigma = network, sigma

    def forward(self, images):
        return self.network(images) + self.sigma * torch.randn(len(images), 10)


def test_random_model_unchanged_reuses_run(net, data, tmp_path):
    noisy_model = NoisyModel(net, 0.1)
    for _ in range(2):
        audit(noisy_model, *data, attacks={"square": WEAK_ATTACK}, queries=2, results_dir=tmp_path)
    assert len(read_runs(tmp_path)) == 1


def test_model_changed_noise_creates_new_run(net, data, tmp_path):
    for sigma, run_count in [(0, 1), (0.1, 2), (0.3, 3)]:
        audit(
            NoisyModel(net, sigma),
            *data,
            attacks={"square": WEAK_ATTACK},
            queries=2,
            results_dir=tmp_path,
        )
        assert len(read_runs(tmp_path)) == run_count


def test_functions_with_equal_clean_predictions_get_separate_runs(net, data, tmp_path):
    for function in (lambda x: net(x.double()), lambda x: net(x.double().clamp(-1, 2))):
        audit(function, *data, attacks={"square": WEAK_ATTACK}, queries=2, results_dir=tmp_path)
    assert len(read_runs(tmp_path)) == 2


def test_random_model_all_runs_attack_same_images(net, data, tmp_path):
    def predict_with_noise(images):
        return net(images.double()) + torch.randn(len(images), 10)

    torch.manual_seed(0)
    for attack in (WEAK_ATTACK, Square(eps=0.02), RayS()):
        audit(
            predict_with_noise, *data, attacks={"tested": attack}, queries=1, results_dir=tmp_path
        )
    first_mask, *other_masks = (run.rows.attacked for run in read_runs(tmp_path))
    assert 0 < first_mask.sum() < 12
    assert all(first_mask.equals(other_mask) for other_mask in other_masks)


def test_rerun_shards_complete_one_run(user_directory):
    run_cli()
    for shard in (0, 1):
        run_cli("rerun=true", "shards=2", f"shard={shard}")
    assert [run.complete for run in read_runs()] == [True, True]


def test_journal_other_checksum_is_not_cached(tmp_path):
    indices, journal = np.arange(2), Journal(tmp_path, np.arange(2))
    for step in range(2):
        journal.write(
            indices, step, np.array([0.5, 0.5]), np.ones((2, 3), np.uint64), np.ones((2, 1))
        )
    resumed_journal = Journal(tmp_path, indices)
    assert resumed_journal.get_cached_mask(indices, 0, np.array([0.5, 0.6])).tolist() == [
        True,
        False,
    ]
    assert resumed_journal.get_cached_mask(indices, 1, np.array([0.5, 0.5])).tolist() == [
        True,
        False,
    ]


def test_description_attack_edited_in_notebook_changes():
    def describe_definition(step):
        namespace = {"__name__": "a_notebook", "Square": Square}
        exec(f"class UserAttack(Square):\n  def first(self, s): return s.clean + {step}", namespace)
        return describe_settings(namespace["UserAttack"]())

    assert describe_definition(0.01) == describe_definition(0.01) != describe_definition(0.02)


@pytest.mark.parametrize(
    "override",
    [
        "table=${oc.env:SECRET_VALUE}",
        "key=hunter2-abc",
        "table='https://me:hunter2-abc@x/?a=1'",
        "table='https://x/?code=hunter2-abc'",
    ],
    ids=["environment", "name", "address", "query"],
)
def test_redaction_secret_is_neither_stored_nor_printed(user_model, monkeypatch, capsys, override):
    monkeypatch.setenv("SECRET_VALUE", "hunter2-abc")
    assert run_cli(user_model, f"+model.args.{override}") == 0
    monkeypatch.setenv("CRASH", "1")
    assert run_cli(user_model, "++model.args.key=${oc.env:SECRET_VALUE}", "seed=0,1") == 1
    output = "".join(capsys.readouterr())
    assert "the service refused" in output
    file_contents = [path.read_bytes() for path in Path("out").rglob("*") if path.is_file()]
    assert not any(b"hunter2" in content for content in [output.encode(), *file_contents])


def test_run_key_differs_by_environment_value(user_directory, monkeypatch):
    for shape in ("sine", "linear", "sine"):
        monkeypatch.setenv("SHAPE", shape)
        run_cli("defense=aaa_sine", "defense.shape=${oc.env:SHAPE}", "queries=2", "samples=2")
    assert len(read_runs()) == 2


class InterruptedModel(RecordingModel):
    """Raises KeyboardInterrupt after evaluating more than `max_count` images."""

    max_count = float("inf")

    def forward(self, images):
        if self.count > self.max_count:
            raise KeyboardInterrupt
        return super().forward(images)


@pytest.mark.parametrize("race", [False, True])
@pytest.mark.parametrize("defense", [GCD(), OutputNoise(sigma=0.3)], ids=str)
def test_audit_interrupted_resumes_with_same_rows(net, data, tmp_path, defense, race):
    attacks = {"square": WEAK_ATTACK, "eot": EOT(attack=WEAK_ATTACK, k=3), "rays": RayS(eps=0.015)}
    attacks["sign"] = SignHunter(eps=0.015, relative=True)
    options = {"defenses": {"tested": defense}, "attacks": attacks, "queries": 60, "race": race}
    options["white_box"] = False  # it resumes by batch, and here has only one
    model = InterruptedModel(net)
    reference_audit = audit(model, *data, **options)
    model.max_count, interrupt_count, result = 0.4 * model.count, 0, None
    while result is None and interrupt_count < 5:
        model.inputs.clear()
        try:
            result = audit(model, *data, results_dir=tmp_path, **options)
        except KeyboardInterrupt:
            interrupt_count += 1
    assert 2 <= interrupt_count <= 3
    for resumed_run, expected in zip(result.runs, reference_audit.runs, strict=True):
        pd.testing.assert_frame_equal(resumed_run.rows, expected.rows)
    assert race or not list(tmp_path.glob("progress/*/*"))
