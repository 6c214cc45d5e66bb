"""Runs the command line on the `user_directory` fixture's model and images."""

import multiprocessing
import os
import sys
import time
from functools import cache
from pathlib import Path

import pandas as pd

from gcdbench.cli import main
from gcdbench.cli.compose import compose_job
from gcdbench.experiment.execution import execute_tasks
from gcdbench.experiment.resources import load_resources
from gcdbench.storage.records import get_timestamp
from gcdbench.storage.store import Store

DEFAULT_OVERRIDES = [
    "dataset=folder",
    "dataset.path=photos",
    "model.factory=gcdbench.contract.build_small_network",
    "model.checkpoint=net.pt",
    "precision=float64",
    "samples=12",
    "queries=30",
    "attack.eps=0.01",
    "results_dir=out",
]


def build_arguments(*overrides):
    overridden_keys = {override.partition("=")[0] for override in overrides}
    return [
        *(
            default_override
            for default_override in DEFAULT_OVERRIDES
            if default_override.partition("=")[0] not in overridden_keys
        ),
        *overrides,
    ]


def run_cli(*overrides):
    """Run a command in this process, and return its exit status."""
    return main.run(build_arguments(*overrides))


compose_cached_job = cache(compose_job)


def run_job(*overrides):
    """Store one cell's results as `run_cli` does, without the cost of a sweep and a summary."""
    job = compose_cached_job(*build_arguments(*overrides))
    (status,) = execute_tasks([job], load_resources(job), get_timestamp())
    Store(job.results_dir).finish_command([Path(status["stored"])])


class CommandProcess:
    """Runs a command line in a process of its own.

    It is forked from a server that has imported torch, which would take most of its time.
    """

    def __init__(self, *arguments):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload([__name__, "gcdbench.report.documents.console"])
        self._reader, writer = context.Pipe(duplex=False)
        self.process = context.Process(target=_run_main, args=(arguments, dict(os.environ), writer))
        with writer:
            self.process.start()

    def wait_for_exit(self, timeout=240):
        """Return the exit status and the output, once the command's workers have ended too."""
        output = b""
        with self._reader:
            while True:
                assert self._reader.poll(timeout), output.decode()
                if not (chunk := os.read(self._reader.fileno(), 2**16)):
                    break
                output += chunk
        self.process.join(timeout)
        return self.process.exitcode, output.decode()


def _run_main(arguments, environment, writer):
    with writer:
        for descriptor in (1, 2):
            os.dup2(writer.fileno(), descriptor)
    # The inherited streams assume that their descriptors are still seekable.
    sys.stdout, sys.stderr = (os.fdopen(descriptor, "w", 1, closefd=False) for descriptor in (1, 2))
    os.environ.clear()
    os.environ.update(environment)
    sys.argv = ["gcdbench", *arguments]
    sys.path.insert(0, str(Path.cwd()))  # as `python -m` does
    main.main()


def wait_until(condition, timeout=180, interval=0.05):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(interval)


def read_runs(directory="out"):
    return Store(Path(directory)).read_runs()


def read_rows(directory="out"):
    """Return the rows of each stored run as CSV text."""
    return {
        stored_run.directory.name: stored_run.rows.to_csv() for stored_run in read_runs(directory)
    }


def read_summary(directory="out"):
    return pd.read_csv(f"{directory}/summary.csv")
