"""Cells of a sweep share batches, and mixed precision is a run of its own."""

from itertools import product
from unittest import mock

import pytest
from commands import read_rows, read_runs, run_cli, run_job
from hydra.experimental.callback import Callback

from gcdbench.defenses import OutputNoise
from gcdbench.engine import loop

pytestmark = pytest.mark.usefixtures("user_directory")


def read_rows_by_cell(directory):
    return {
        tuple(run.manifest["names"].values()): run.rows.to_csv() for run in read_runs(directory)
    }


def test_sweep_shares_batches_with_unchanged_rows(monkeypatch):
    defense_names, attack_names = ["none", "irnd", "ornd"], ["square_linf", "sign_linf"]
    request_counts, run_attacks = [], loop.run_attacks
    for defense, attack in product(defense_names, attack_names):
        run_job(f"defense={defense}", f"attack={attack}", "results_dir=separate")

    def count_requests(context, requests, **options):
        request_counts.append(len(requests))
        return run_attacks(context, requests, **options)

    monkeypatch.setattr(loop, "run_attacks", count_requests)
    assert run_cli(f"defense={','.join(defense_names)}", f"attack={','.join(attack_names)}") == 0
    assert request_counts == [4, 2]  # input noise makes its own passes
    assert len(read_rows_by_cell("out")) == 6
    assert read_rows_by_cell("out") == read_rows_by_cell("separate")


def test_merged_cells_error_is_reported_for_each_cell(monkeypatch, capsys):
    run_attacks = loop.run_attacks

    def fail_merged_run(context, requests, **options):
        if len(requests) > 1:
            raise OSError("The disk is full.")
        return run_attacks(context, requests, **options)

    monkeypatch.setattr(loop, "run_attacks", fail_merged_run)
    assert run_cli("defense=none,irnd,ornd", "attack=square_linf") != 0
    error_text = capsys.readouterr().err
    assert all(text in error_text for text in ("disk is full", "defense=none", "defense=ornd"))
    assert "defense=irnd" not in error_text


def test_merged_cells_invalid_setting_fails_only_its_cell(capsys):
    with mock.patch.object(OutputNoise, "reshape", autospec=True) as reshape:
        reshape.side_effect = lambda _, logits, rng: logits.softmax(1) * (1 + (len(logits) == 7))
        assert run_cli("defense=none,ornd", "samples=7", "clean_samples=12", "queries=3") != 0
    assert "defense=none" not in capsys.readouterr().err
    assert {run.manifest["names"]["defense"]: run.has_all_rows for run in read_runs()} == {
        "none": True,
        "ornd": False,
    }


def test_sweep_seed_interpolated_from_defense_gives_unmerged_rows():
    overrides = "defense=ornd", "seed=${defense.sigma}", "attack.eps=0.1", "samples=4"
    assert run_cli(*overrides, "defense.sigma=0,1") == 0
    assert run_cli(*overrides, "defense.sigma=0,1", "race=true", "results_dir=separate") == 0
    assert list(read_rows().values()) == list(read_rows("separate").values())


def test_sweep_skipped_attack_is_recorded_only_under_its_threat_model():
    assert run_cli("attack=square_linf,transfer_l2", "queries=2") == 0
    (run,) = read_runs()
    assert not run.manifest.get("skipped")


@pytest.mark.filterwarnings("ignore:hydra.utils.instantiate")
def test_sweep_with_callback_calls_it_for_each_cell():
    override = "+hydra.callbacks.recorder._target_=hydra.experimental.callback.Callback"
    with mock.patch.object(Callback, "on_job_end") as on_job_end:
        assert run_cli("defense=none,ornd", "queries=2", override) == 0
    assert on_job_end.call_count == 2


def test_mixed_precision_has_its_own_key():
    assert run_cli("precision=float32,mixed", "queries=3") == 0
    manifests = {run.manifest["precision"]: run.manifest for run in read_runs()}
    assert manifests["mixed"]["model"] == manifests["float32"]["model"] | {"precision": "mixed"}
    assert not any(manifest["superseded"] for manifest in manifests.values())
