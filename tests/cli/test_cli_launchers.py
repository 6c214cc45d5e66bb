"""The lifetime of workers and of queued jobs."""

import os
import signal
from pathlib import Path

import pytest
from commands import CommandProcess, build_arguments, read_runs, run_cli, wait_until
from filelock import FileLock
from submitit import Job
from submitit.core.utils import DelayedSubmission, UncompletedJobError

from gcdbench.errors import InputError

pytestmark = pytest.mark.usefixtures("user_directory")

BLOCKING_ATTACK_SOURCE = """
import os, time
from pathlib import Path
from filelock import FileLock
from gcdbench.attacks import Square

class Blocking(Square):
    def ask(self, s):
        with FileLock("worker.lock"):
            Path("worker.pid").write_text(str(os.getpid()))
            time.sleep(120)
"""


@pytest.fixture
def slurm_overrides(user_directory, monkeypatch):
    """Install mock Slurm commands, which accept jobs and never run them."""
    scripts = {
        "sbatch": 'grep -q nowhere "$1" && echo invalid partition specified >&2 && exit 1\n'
        "echo Submitted batch job 77",
        "scancel": f'echo "$@" >> {user_directory}/cancelled',
        "sacct": "printf 'JobID|State|NodeList\\n77_0|OUT_OF_MEMORY|n1\\n77_1|PENDING|None\\n'",
        "srun": "",
    }
    for name, script in scripts.items():
        Path(name).write_text(f"#!/bin/sh\n{script}\n")
        Path(name).chmod(0o755)
    monkeypatch.setenv("PATH", str(user_directory), prepend=os.pathsep)
    return "hydra/launcher=submitit_slurm", "defense=none,gcd", "queries=2"


def test_slurm_lost_job_leaves_queued_job_runnable(slurm_overrides, monkeypatch, capsys):
    def simulate_job(job):
        if job.job_id == "77_0":
            return UncompletedJobError("out of memory")
        monkeypatch.setenv("SUBMITIT_EXECUTOR", "slurm")
        monkeypatch.setenv("SLURM_JOB_ID", job.job_id)
        return DelayedSubmission.load(job.paths.submitted_pickle).result()

    monkeypatch.setattr(Job, "exception", simulate_job)
    assert run_cli(*slurm_overrides) == 1
    assert [run.manifest["names"]["defense"] for run in read_runs()] == ["gcd"]
    error_output = capsys.readouterr().err
    assert "A worker was lost (job 77_0 ended in state OUT_OF_MEMORY" in error_output
    assert "defense=none" in error_output
    assert not Path("cancelled").exists()
    assert not list(Path("out").rglob("*.pkl"))


def test_slurm_interrupt_cancels_jobs(slurm_overrides, monkeypatch, capsys):
    monkeypatch.setattr(Job, "wait", lambda _: signal.default_int_handler(signal.SIGINT, None))
    with pytest.raises(KeyboardInterrupt):
        run_cli(*slurm_overrides)
    assert "Submitted 2 jobs, from 77_0" in capsys.readouterr().err
    assert Path("cancelled").read_text().split() == ["77_0", "77_1"]
    assert not list(Path("out").rglob("*.pkl"))


def test_slurm_invalid_partition_raises_input_error(slurm_overrides):
    with pytest.raises(InputError, match="not accepted: invalid partition"):
        run_cli(*slurm_overrides, "hydra.launcher.partition=nowhere")
    assert not list(Path("out").rglob("*.pkl"))


@pytest.mark.parametrize(
    ("launcher_overrides", "signal_number", "expected_status"),
    [
        (["hydra/launcher=joblib", "hydra.launcher.n_jobs=2"], signal.SIGKILL, -9),
        (["hydra/launcher=submitit_local"], signal.SIGKILL, -9),
        (["hydra/launcher=submitit_local"], signal.SIGTERM, 143),
    ],
)
def test_worker_exits_when_parent_is_killed(launcher_overrides, signal_number, expected_status):
    Path("blocking.py").write_text(BLOCKING_ATTACK_SOURCE)
    command = CommandProcess(
        *build_arguments("attack._target_=blocking.Blocking", *launcher_overrides)
    )
    try:
        wait_until(lambda: Path("worker.pid").exists() or not command.process.is_alive())
        assert Path("worker.pid").exists(), command.wait_for_exit()
    finally:
        if command.process.is_alive():
            os.kill(command.process.pid, signal_number)
    with FileLock("worker.lock", timeout=50):
        assert int(Path("worker.pid").read_text()) != command.process.pid
    assert command.wait_for_exit(timeout=60)[0] == expected_status
