"""How an audit computes, stores, reuses and raises its white-box reference."""

import json
from math import isnan
from pathlib import Path

import numpy as np
import pytest
import torch
from commands import run_cli

import gcdbench
from gcdbench.attacks import Square
from gcdbench.defenses import InputNoise, LabelOnly
from gcdbench.engine import white_box
from gcdbench.errors import InputError


@pytest.fixture
def attacked_indices(monkeypatch):
    """Replace APGD by an attack that fools the even images, and record what it is given."""
    recorded_indices = []

    def fool_even_images(context, trial, indices):
        recorded_indices.extend(indices.tolist())
        return indices % 2 == 0

    monkeypatch.setattr(white_box, "run_apgd", fool_even_images)
    return recorded_indices


@pytest.fixture
def run_audit(net, data, tmp_path):
    def audit_first_images(image_count=12, eps=1e-6, model=net, labels=data[1], **options):
        options = {"queries": 3, "results_dir": tmp_path} | options
        images = data[0][:image_count], labels[:image_count]
        return gcdbench.audit(model, *images, attacks={"square": Square(eps=eps)}, **options)

    return audit_first_images


def test_reference_repeated_audits_attack_each_image_once(run_audit, attacked_indices):
    verdicts = run_audit(5, defenses={"none": None, "labels": LabelOnly()}).verdicts
    assert verdicts.asr_white_box.tolist() == [60, 60]
    assert run_audit(8, seed=1, queries=2).verdicts.asr_white_box.item() == 50
    assert run_audit(1).verdicts.asr_white_box.item() == 100
    assert attacked_indices == list(range(8))


@pytest.mark.parametrize(
    "options", [{"eps": 2e-6}, {"bits": 8}, {"targeted": True}, {"rerun": True}]
)
def test_reference_other_threat_or_rerun_is_computed_once_more(
    run_audit, attacked_indices, options
):
    run_audit(2)
    run_audit(2, defenses={"none": None, "labels": LabelOnly()}, **options)
    assert attacked_indices == [0, 1, 0, 1]


def test_reference_interrupted_resumes_after_last_batch(run_audit, attacked_indices, monkeypatch):
    fool_even_images = white_box.run_apgd

    def interrupt_second_batch(context, trial, indices):
        if indices[0]:
            raise KeyboardInterrupt
        return fool_even_images(context, trial, indices)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(white_box, "run_apgd", interrupt_second_batch)
        run_audit(4, batch_size=2, rerun=True)
    assert run_audit(4, rerun=True).verdicts.asr_white_box.item() == 50
    assert attacked_indices == [0, 1, 2, 3]


def test_reference_corrupt_record_is_recomputed(run_audit, attacked_indices, tmp_path):
    run_audit(2)
    next(tmp_path.glob("white_box/*.json")).write_text("{")
    assert run_audit(2).verdicts.asr_white_box.item() == 50


def test_reference_disabled_is_nan(run_audit, attacked_indices):
    assert isnan(run_audit(2, white_box=False).verdicts.asr_white_box.item())
    assert not attacked_indices


def test_verdict_misclassified_images_count_only_in_robust_accuracy(
    run_audit, attacked_indices, data
):
    labels = torch.cat([(data[1][:1] + 1) % 10, data[1][1:]])
    verdict = run_audit(5, labels=labels).verdicts.iloc[0]
    assert (verdict.asr, verdict.asr_white_box, verdict.robust_accuracy) == (0, 50, 80)


@pytest.mark.parametrize("defense", [None, InputNoise(sigma=1e-9)])
def test_reference_black_box_success_on_missed_image_raises_it(
    run_audit, attacked_indices, defense
):
    audit = run_audit(eps=0.2, queries=20, defenses={"defense": defense})
    is_fooled = audit.runs[0].rows.success | (np.arange(12) % 2 == 0)
    assert is_fooled[9::2].any()  # beyond the images whose examples every run saves
    assert audit.verdicts.asr_white_box.item() == pytest.approx(100 * is_fooled.mean())


def test_reference_success_due_to_defense_does_not_raise_it(run_audit, attacked_indices):
    verdict = run_audit(queries=20, defenses={"noise": InputNoise(sigma=3)}).verdicts.iloc[0]
    assert verdict.asr > 50
    assert verdict.asr_white_box == 50


def test_reference_function_has_none_and_says_why(run_audit, net):
    audit = run_audit(2, 0.5, lambda images: net(images.double()))
    assert isnan(audit.verdicts.asr_white_box.item())
    assert "no white-box reference: APGD needs the gradients" in " ".join(repr(audit).split())


def test_audit_l2_completes_verdict_with_reference(net, data):
    audit = gcdbench.audit(net, data[0][:2], data[1][:2], norm="l2", eps=10, queries=2)
    assert {run.manifest["threat"]["norm"] for run in audit.runs} == {"l2"}
    assert audit.verdicts.loc["none", ["partial", "asr_white_box"]].tolist() == [False, 100]
    with pytest.raises(InputError, match="`norm` must be"):
        gcdbench.audit(net, *data, norm="l1")


def test_command_l2_audit_passes_check_and_linf_audit_points_to_it(user_directory):
    with pytest.raises(InputError, match="experiment=audit_l2 for l2"):
        run_cli("experiment=audit", "attack.norm=l2")
    overrides = "defense=none", "samples=2", "queries=2", "attack.eps=10", "fail_above=100"
    assert run_cli("experiment=audit_l2", *overrides) == 0
    (verdict,) = json.loads(Path("out/verdicts.json").read_text())["verdicts"]
    assert (verdict["norm"], verdict["asr_white_box"]) == ("l2", 100)


def test_command_rerun_in_separate_shards_recomputes_whole_reference(
    user_directory, attacked_indices, skip_report_page
):
    overrides = "experiment=audit", "defense=none", "attack=square_linf", "samples=4", "queries=1"
    for shard_overrides in [], *(["rerun=true", "shards=2", f"shard={n}"] for n in (0, 1)):
        assert run_cli(*overrides, "attack.eps=1e-6", *shard_overrides) == 0
    assert attacked_indices == [0, 1, 2, 3, 0, 2, 1, 3]
    (verdict,) = json.loads(Path("out/verdicts.json").read_text())["verdicts"]
    assert verdict["asr_white_box"] == 50
