"""Hydra's flags and settings, none of which may hide a failure or move the results."""

from pathlib import Path

import pytest
import yaml
from commands import read_runs, run_cli

from gcdbench.errors import InputError

pytestmark = pytest.mark.usefixtures("user_directory")


@pytest.mark.parametrize(
    "flag", ["--run", "-r", "--multirun", "-m", "hydra.mode=RUN", "hydra.mode=MULTIRUN"]
)
def test_run_flag_with_failure_exits_with_error(flag, capsys):
    assert run_cli(flag, "model.checkpoint=missing.pt") == 1
    assert "missing.pt" in capsys.readouterr().err


def test_run_flag_before_overrides_prints_results(capsys):
    assert run_cli("--run", "defense=none,rls", "queries=1") == 0
    assert "Stored in out" in capsys.readouterr().out
    assert len(read_runs()) == 2


@pytest.mark.parametrize(
    "flags",
    [
        ["--config-name", "config"],
        ["--config-path=elsewhere"],
        ["--experimental-rerun", "out"],
        ["--shell-completion"],
        ["--ru"],
        ["--resolve"],
        ["--package", "model"],
        ["--cfg", "job", "--info"],
    ],
)
def test_unsupported_flag_raises_input_error(flags):
    with pytest.raises(InputError, match=flags[0].partition("=")[0]):
        run_cli(*flags)
    assert not Path("out").exists()


def test_cfg_flag_prints_config_and_runs_nothing(capsys):
    assert run_cli("defense=gcd", "defense.xi=0.3", "--cfg", "job", "--resolve") == 0
    assert yaml.safe_load(capsys.readouterr().out)["defense"]["xi"] == 0.3
    assert not Path("out").exists()


@pytest.mark.parametrize(
    "override", ["hydra.job.chdir=true", "++hydra.job.chdir=true", "hydra.sweep.subdir=cell"]
)
def test_hydra_directory_setting_keeps_results_in_results_dir(override):
    assert run_cli(override, "queries=1") == 0
    assert [path.parts[:2] for path in Path().rglob("rows.csv")] == [("out", "runs")]


@pytest.mark.parametrize("flag", ["--hydra-help", "--version"])
def test_information_flag_prints_text_and_runs_nothing(flag, capsys):
    with pytest.raises(SystemExit, match="0"):
        run_cli(flag)
    assert "Hydra" in capsys.readouterr().out
    assert not Path("out").exists()


def test_env_set_applies_to_checks_and_jobs():
    assert run_cli("+hydra.job.env_set.BUDGET=3", "queries=${oc.env:BUDGET}") == 0
    assert read_runs()[0].manifest["queries"] == 3


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("seed=interval(0,3)", "list of values"),
        ("seed=range(0,0)", "no values"),
        ("hydra/launcher=basic,joblib", "cannot be swept"),
    ],
)
def test_invalid_sweep_raises_input_error(override, message):
    with pytest.raises(InputError, match=message):
        run_cli(override)


def test_glob_and_range_sweeps_run_every_combination():
    assert run_cli("defense=glob(aaa*)", "seed=range(2)", "queries=1") == 0
    combinations = {(run.manifest["names"]["defense"], run.manifest["seed"]) for run in read_runs()}
    assert combinations == {(name, seed) for name in ("aaa_linear", "aaa_sine") for seed in (0, 1)}
