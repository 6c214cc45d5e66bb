"""`baselines` adds defenses to a command, which then writes their table."""

from pathlib import Path

import pytest
from commands import read_runs, run_cli

from gcdbench.cli.command import build_command
from gcdbench.errors import InputError


def test_command_with_baselines_writes_table_with_all_rows(user_directory):
    overrides = "defense=ornd", "defense.sigma=3", "baselines=none,ornd", "samples=4", "queries=5"
    assert run_cli(*overrides) == 0
    (path,) = Path("out/tables").glob("table1-*-n4-q5.tex")
    titles = [line.partition(" &")[0] for line in path.read_text().splitlines() if " & " in line]
    assert titles == ["Defense", "No defense", "Logit noise", "Logit noise (sigma=3.0)"]
    assert len(read_runs()) == 3


def test_command_unknown_baseline_is_rejected():
    with pytest.raises(InputError, match="There is no defense 'gdc'"):
        build_command(["baselines=gdc"], None)
