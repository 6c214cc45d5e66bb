"""Manifests of every format open with the fields of the current one."""

import json
import shutil
from pathlib import Path

import pytest
from commands import read_runs, run_cli

from gcdbench import audit
from gcdbench.attacks import Square
from gcdbench.report.audit.groups import build_verdict_frame
from gcdbench.report.results import load_results_frame
from gcdbench.storage.catalog import get_audit_suite
from gcdbench.storage.manifest import PROTOCOL_VERSION, Manifest, read_manifest, update_manifest
from gcdbench.storage.store import Store

STORED_DIRECTORY = Path(__file__).parents[1] / "data/stored"


@pytest.mark.parametrize("format_name", ["format1", "format2", "format3"])
def test_read_manifest_any_format_has_required_fields(format_name):
    store = Store(STORED_DIRECTORY / format_name)
    manifests = store.read_all_manifests().values()
    assert len(manifests) >= 4
    assert all(Manifest.__required_keys__ <= manifest.keys() for manifest in manifests)
    assert store.read_errors == []


@pytest.mark.parametrize(
    ("format_name", "attack_count", "last_attack"),
    [("format1", 12, "auto"), ("format2", 15, "adba")],
)
def test_read_manifest_old_format_infers_attack_list(format_name, attack_count, last_attack):
    for stored_run in Store(STORED_DIRECTORY / format_name).read_runs():
        (attack_list,) = stored_run.manifest["attack_lists"]
        assert len(attack_list["always"]) == attack_count
        assert attack_list["always"][-1] == last_attack


def test_store_format_3_loads_all_results():
    stored_runs = Store(STORED_DIRECTORY / "format3").read_runs()
    assert [stored_run.has_all_rows for stored_run in stored_runs] == [True] * 3
    manifest = stored_runs[0].manifest
    assert manifest["changed_settings"]["defense"] == {"xi": 0.25}
    assert manifest["precision"] == "float64"
    verdict = build_verdict_frame(stored_runs).loc["gcd"]
    assert (verdict.asr, round(verdict.effort)) == (pytest.approx(25), 82)


def test_update_manifest_preserves_unknown_and_inferred_fields(tmp_path):
    path = Path(shutil.copy(next(STORED_DIRECTORY.glob("format1/runs/*/manifest.json")), tmp_path))
    path.write_text(json.dumps(json.loads(path.read_text()) | {"later_field": 1}))
    original_manifest = read_manifest(path)
    update_manifest(path, superseded="now")
    assert read_manifest(path) == original_manifest | {"superseded": "now", "format": 3}
    assert original_manifest["later_field"] == 1


def test_run_manifest_stores_command_metadata(user_directory):
    overrides = "defense=gcd", "defense.xi=0.25", "attack=square_alt", "model.mean=0.01"
    assert run_cli(*overrides, "samples=2", "queries=2") == 0
    manifest = json.loads((read_runs()[0].directory / "manifest.json").read_text())
    assert manifest["attack_lists"] == [get_audit_suite()]
    assert manifest["configs"] == {"model": "custom", "defense": "gcd", "attack": "square_alt"}
    assert manifest["changed_settings"]["defense"] == {"xi": 0.25}
    assert (manifest["precision"], manifest["checkpoint_path"]) == ("float64", "net.pt")
    assert manifest["preprocessing"]["mean"][0] == pytest.approx(0.01)


def test_run_earlier_protocol_stays_current_and_is_labeled(net, data, tmp_path, monkeypatch):
    options = {"attacks": {"square": Square()}, "queries": 2, "results_dir": tmp_path}
    audit(net, *data, **options)
    for module in ("experiment.reuse", "report.results"):
        monkeypatch.setattr(f"gcdbench.{module}.PROTOCOL_VERSION", PROTOCOL_VERSION + 1)
    audit(net, *data, **options)
    frame = load_results_frame(Store(tmp_path)).query("kind == 'run'")
    assert frame.current.tolist() == [True, True]
    new_group, old_group = frame.model_dataset
    assert (old_group.title, old_group.earlier) == (
        f"{new_group.title} (protocol version {PROTOCOL_VERSION})",
        False,
    )
    assert old_group.name == f"{new_group.name}-protocol{PROTOCOL_VERSION}"
