"""The checks before a command's first attack, and its exit status."""

import json
from pathlib import Path

import pytest
from commands import read_runs, run_cli

from gcdbench.cli.cells import Cell
from gcdbench.storage.catalog import get_audit_suite

pytestmark = pytest.mark.usefixtures("user_directory")
AUDIT_OVERRIDES = ("experiment=audit", "samples=2", "queries=2")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["defense=none,lookalike"], "Lookalike"),
        (["defense=none,rfd", "defense.layer=nowhere"], "nowhere"),
        (["defense=none,gcd", "defense.xi=-1"], "xi=-1"),
        (["defense=none", "model.checkpoint=net.pt,missing.pt"], "missing.pt"),
    ],
)
def test_audit_with_predictable_failure_runs_no_attack(overrides, message, capsys):
    assert run_cli(*AUDIT_OVERRIDES, "attack=square_linf,sign_linf", *overrides) == 1
    error_output = capsys.readouterr().err
    assert "The audit was not started" in error_output
    assert message in error_output
    assert not read_runs()


def test_sweep_with_predictable_failure_reports_it_before_first_cell(monkeypatch, capsys):
    errors_before_cell = []
    monkeypatch.setattr(
        Cell, "run_jobs", lambda _: errors_before_cell.append(capsys.readouterr().err)
    )
    assert run_cli("samples=12,25") == 1
    (error_output,) = errors_before_cell
    assert "samples=25" in error_output
    assert "Running the other 1 of 2 cells" in error_output


def test_audit_with_runtime_failure_names_defense_in_report(monkeypatch, capsys):
    run_jobs = Cell.run_jobs

    def fail_for_top_k(cell):
        if cell.jobs[0].names["defense"] == "top_k":
            raise MemoryError("simulated failure")
        run_jobs(cell)

    monkeypatch.setattr(Cell, "run_jobs", fail_for_top_k)
    assert run_cli(*AUDIT_OVERRIDES, "defense=none,top_k", "fail_above=100") == 1
    assert "top_k" in Path("out/report.html").read_text(encoding="utf-8")
    assert json.loads(Path("out/verdicts.json").read_bytes())["passed"] is False
    (traceback_path,) = Path("out/logs").glob("*/traceback-*.txt")
    assert str(traceback_path) in capsys.readouterr().err
    assert "fail_for_top_k" in traceback_path.read_text()


@pytest.mark.parametrize(("fail_above", "expected_status"), [(100, 0), (0, 3)])
def test_audit_with_fail_above_exits_with_threshold_status(
    fail_above, expected_status, skip_report_page
):
    overrides = "defense=none", "attack.eps=0.5", "samples=4", f"fail_above={fail_above}"
    assert run_cli("experiment=audit", "queries=5", *overrides) == expected_status
    assert json.loads(Path("out/verdicts.json").read_bytes())["passed"] is (expected_status == 0)


def test_audit_passes_attack_list_to_jobs(monkeypatch):
    suites = []
    monkeypatch.setattr(Cell, "run_jobs", lambda cell: suites.append(cell.jobs[0].suite))
    run_cli(*AUDIT_OVERRIDES, "defense=none", "attack=square_linf,sign_linf")
    run_cli("queries=2")
    assert suites == [get_audit_suite(), None]
