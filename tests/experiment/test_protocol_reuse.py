"""Rows are reused within a protocol, and never across protocols."""

import pytest
from commands import read_runs, run_cli, run_job

from gcdbench.cli.compose import compose_job
from gcdbench.errors import InputError
from gcdbench.report.audit.groups import build_verdict_frame


def read_rows_by_key(directory):
    field_names = "judging", "queries", "repeats"
    return {
        tuple(map(run.manifest.get, field_names)): run.rows.to_csv() for run in read_runs(directory)
    }


@pytest.mark.parametrize("defense", ["none", "ornd"])
def test_shared_store_gives_rows_of_separate_stores(user_directory, defense):
    commands = [
        ("protocol=strict", "attack=square_linf", "queries=45"),
        ("protocol=paper", "attack=eot", "attack.k=4", "queries=47"),
        ("protocol=paper", "attack=square_linf", "queries=12"),
        ("protocol=paper", "attack=eot", "attack.k=4", "queries=26"),
        ("protocol=strict", "attack=square_linf", "queries=12"),
    ]
    expected = {}
    for index, command in enumerate(commands):
        overrides = f"defense={defense}", "attack.eps=0.02", "samples=6", *command
        run_job(*overrides)
        run_job(*overrides, f"results_dir=fresh{index}")
        expected |= read_rows_by_key(f"fresh{index}")
    assert read_rows_by_key("out") == expected
    assert len(expected) == len(commands)


def test_paper_runs_join_no_audit(user_directory):
    assert run_cli("protocol=paper", "attack=square_linf,pendulum", "samples=4") == 0
    assert build_verdict_frame(read_runs()).empty
    with pytest.raises(InputError, match="protocol=strict"):
        compose_job("experiment=audit", "protocol=paper")


@pytest.mark.parametrize("table_number", [1, 2, 4])
def test_paper_tables_default_to_paper_protocol(table_number):
    assert compose_job(f"experiment=table{table_number}").protocol == "paper"
    assert compose_job().protocol == "strict"
