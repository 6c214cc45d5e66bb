"""Stored runs survive interruptions, resume with the same rows, and open in every format."""

import errno
import json
import shutil
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from commands import (
    CommandProcess,
    build_arguments,
    read_rows,
    read_runs,
    read_summary,
    run_cli,
    run_job,
    wait_until,
)
from PIL import Image

from gcdbench import Evidence
from gcdbench.contract import build_small_network
from gcdbench.engine import loop
from gcdbench.experiment.code_fingerprints import fingerprint_code
from gcdbench.report.audit.groups import build_verdict_frame
from gcdbench.report.documents.data import ReportData
from gcdbench.report.documents.run_summary import build_run_summary
from gcdbench.report.results import build_results_frame, load_results_frame
from gcdbench.settings import import_object
from gcdbench.storage.row_file import RowWriter
from gcdbench.storage.rows import Row
from gcdbench.storage.store import Run, Store

pytestmark = pytest.mark.usefixtures("user_directory")
FORMAT_1_DIRECTORY = Path(__file__).parents[1] / "data/stored/format1"


def test_run_already_stored_is_not_recomputed():
    assert run_cli("defense=gcd") == 0
    original_rows = read_rows()
    with mock.patch.object(loop, "run_attacks", wraps=loop.run_attacks) as run_engine:
        assert run_cli("defense=gcd", "batch_size=3", "device=cpu", "fast=false") == 0
    # The model is a user's module, so three of its rows are verified.
    assert [len(call.args[1][0].image_indices) for call in run_engine.call_args_list] == [3]
    assert read_rows() == original_rows


def test_run_key_changes_with_every_relevant_setting():
    overrides = ["seed=0", "seed=1", "queries=29", "samples=11", "attack.eps=0.02", "targeted=true"]
    overrides += ["loss=prob_margin", "precision=float32", "model.mean=0.01", "attack.p_init=0.1"]
    for override in overrides:
        run_job(override)
    assert len(read_runs()) == len(overrides)

    weights = torch.load("net.pt")
    weights["head.2.bias"][0] += 1e-3
    torch.save(weights, "net.pt")
    run_job()
    assert len(read_runs()) == len(overrides) + 1

    for path in Path("photos").glob("*/*.png"):
        Image.open(path).point(lambda value: value ^ 1).save(path)
    run_job()
    assert len(read_runs()) == len(overrides) + 2


@pytest.mark.parametrize(
    "source",
    [
        "from .constants import T\nclass Method: pass",
        "from . import constants\nclass Method: pass",
        "import importlib\nmodule = importlib.import_module('plugin.constants')\nclass Method: ...",
        "class Method:\n  def f(self):\n    import plugin.constants, plugin.unused.part, absent.a",
    ],
)
def test_fingerprint_code_edited_import_changes_hash(user_directory, monkeypatch, source):
    Path("plugin").mkdir()
    sources_by_module = {"__init__": "", "constants": "T = 1", "unused": "exit()", "method": source}
    for name, text in sources_by_module.items():
        Path(f"plugin/{name}.py").write_text(text)
    monkeypatch.syspath_prepend(user_directory)
    with mock.patch.dict(sys.modules):
        method = import_object("plugin.method.Method")
        original_hash = fingerprint_code([method])
        assert fingerprint_code([method]) == original_hash
        Path("plugin/constants.py").write_text("T = -1")
        assert fingerprint_code([method]) != original_hash


def test_results_frame_latest_weights_are_not_marked_earlier():
    def get_current_weights():
        frame = build_results_frame(read_runs())
        assert [model_dataset.earlier for model_dataset in frame.model_dataset] == [False, True]
        return frame.record[0]["model"]["weights"]

    checkpoint_bytes, weights = Path("net.pt").read_bytes(), torch.load("net.pt")
    run_job()
    original_weights = read_runs()[0].manifest["model"]["weights"]
    torch.save({key: 2 * value for key, value in weights.items()}, "net.pt")
    run_job()
    assert get_current_weights() != original_weights
    Path("net.pt").write_bytes(checkpoint_bytes)
    run_job()
    assert get_current_weights() == original_weights
    manifests = [run.manifest for run in read_runs()]
    run_job()
    assert [run.manifest for run in read_runs()] == manifests


def test_run_truncated_last_row_is_recomputed():
    run_job("defense=irnd")
    original_rows, path = read_rows(), read_runs()[0].directory / "rows.csv"
    content = path.read_bytes()
    for length, zero_count in [(len(content) - 2, 0), (len(content) // 2, 4096), (9, 0)]:
        path.write_bytes(content[:length] + bytes(zero_count))
        assert not read_runs()[0].complete
        run_job("defense=irnd")
        assert read_rows() == original_rows


def test_run_full_disk_keeps_finished_rows(monkeypatch, capsys):
    run_job("results_dir=reference")
    original_append = RowWriter.append

    def append_until_full(writer, rows):
        if len(Run(writer.path.parent).rows) >= 2:
            raise OSError(errno.ENOSPC, "No space left on device")
        original_append(writer, rows)

    with monkeypatch.context() as patch:
        patch.setattr(RowWriter, "append", append_until_full)
        assert run_cli("batch_size=1") == 1
    assert "No space left" in capsys.readouterr().err
    assert 2 <= len(read_runs()[0].rows) < 12
    assert run_cli() == 0
    assert read_rows() == read_rows("reference")


def test_shards_merge_and_unfinished_run_has_no_summary():
    run_cli("results_dir=unsharded")
    run_cli("shards=3", "shard=0,2")
    assert len(read_runs()[0].rows) == 8
    assert not Path("out/summary.csv").exists()
    run_cli("shards=3", "shard=1")
    assert read_rows() == read_rows("unsharded")
    assert read_summary().equals(read_summary("unsharded"))


def test_sweep_killed_resumes_in_parallel_without_duplicates():
    overrides = ["defense=ornd,gcd", "samples=24", "queries=40", "batch_size=2"]

    def count_rows():
        return sum(path.read_bytes().count(b"\n") - 1 for path in Path().glob("out/runs/*/*.csv"))

    killed_command = CommandProcess(*build_arguments(*overrides))
    wait_until(lambda: count_rows() >= 3 or not killed_command.process.is_alive())
    killed_command.process.kill()
    killed_command.wait_for_exit()
    assert 3 <= sum(len(run.rows) for run in read_runs()) < 48
    commands = [CommandProcess(*build_arguments(*overrides)) for _ in range(2)]
    run_cli(*overrides[:-1], "results_dir=reference")
    assert [command.wait_for_exit()[0] for command in commands] == [0, 0]
    assert read_rows() == read_rows("reference")


def test_row_writer_duplicate_image_keeps_first_row(user_directory):
    first_writer, second_writer = RowWriter(user_directory), RowWriter(user_directory)
    first_writer.append([Row(0, 5), Row(1, 5)])
    second_writer.append([Row(1, 6), Row(2, 6)])
    first_writer.append([Row(2, 5), Row(3, 5)])
    assert Run(user_directory).rows.label.tolist() == [5, 5, 6, 5]


def test_save_adversarial_stored_run_adds_evidence_and_keeps_rows():
    run_job("samples=24", "attack.eps=0.03")
    original_rows = read_rows()
    run_job("samples=24", "attack.eps=0.03", "save_adversarial=true")
    (stored_run,) = read_runs()
    verification = Evidence.load(stored_run.directory / "adversarial").check(
        build_small_network().double()
    )
    assert verification.image.tolist() == stored_run.rows.image[stored_run.rows.success].tolist()
    assert verification.image.max() > 8
    assert verification.in_threat_set.all()
    assert (verification.fooled_share == 1).all()
    assert read_rows() == original_rows


def test_store_format_1_loads_all_results():
    store = Store(FORMAT_1_DIRECTORY)
    summary, expected = (
        build_run_summary(load_results_frame(store)),
        read_summary(FORMAT_1_DIRECTORY),
    )
    for column in ("asr", "avg_queries", "asr_first", "avg_queries_paper", "acc_drop"):
        assert summary[column].tolist() == pytest.approx(expected[column].tolist(), abs=1e-3)
    assert all(
        ReportData.from_source(store).tables[topic] for topic in ("verdicts", "prices", "angles")
    )


def test_store_format_2_loads_all_results():
    stored_runs = Store(FORMAT_1_DIRECTORY.with_name("format2")).read_runs()
    assert [run.has_all_rows for run in stored_runs] == [True] * 3
    assert not any(run.complete for run in stored_runs)
    verdict = build_verdict_frame(stored_runs).loc["gcd"]
    assert (verdict.asr, round(verdict.effort)) == (pytest.approx(500 / 12), 82)


def test_store_newer_format_is_reported():
    store = Store(Path(shutil.copytree(FORMAT_1_DIRECTORY, "copy")))
    path = store.read_runs()[0].directory / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 99}))
    assert len(store.read_runs()) == 2
    assert "newer gcdbench" in store.read_errors[0]


@pytest.mark.parametrize(
    ("file_name", "corrupt_text"),
    [
        ("manifest.json", lambda text: "{"),
        ("manifest.json", lambda text: "{}"),
        ("manifest.json", lambda text: "[]"),
        ("rows.csv", lambda text: text.replace(",", ";")),
        ("rows.csv", lambda text: text.replace("True", "yes")),
    ],
)
def test_store_corrupt_run_is_reported_and_others_load(file_name, corrupt_text):
    store = Store(Path(shutil.copytree(FORMAT_1_DIRECTORY, "copy")))
    path = store.read_runs()[0].directory / file_name
    path.write_text(corrupt_text(path.read_text()))
    assert len(store.read_runs()) == 2
    assert store.read_errors[0].startswith(f"{path} is corrupt")


def test_run_duplicate_rows_is_incomplete_and_resumes():
    run_job()
    original_rows, path = read_rows(), read_runs()[0].directory / "rows.csv"
    first_half = "".join(path.read_text().splitlines(keepends=True)[:7])
    path.write_text(2 * first_half)
    assert not read_runs()[0].complete
    run_job()
    assert read_rows() == original_rows
    assert len(path.read_text().splitlines()) == 13


def test_row_writer_format_1_file_accepts_new_rows():
    directory = Store(Path(shutil.copytree(FORMAT_1_DIRECTORY, "copy"))).read_runs()[0].directory
    *kept_lines, last_line = (directory / "rows.csv").read_text().splitlines(keepends=True)
    (directory / "rows.csv").write_text("".join(kept_lines))
    RowWriter(directory).append([Row(int(last_line.partition(",")[0]), 0, outside=3)])
    assert Run(directory).complete
    assert Run(directory).rows.outside.dropna().tolist() == [3]
