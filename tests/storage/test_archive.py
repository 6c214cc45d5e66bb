"""Archives hold a store's finished results, and reports read them like a store."""

import pytest
from synthetic_runs import add_run, assign_query

from gcdbench.report.results import load_results_frame
from gcdbench.storage.archive import add_to_archive, read_archive
from gcdbench.storage.store import Store


def test_archive_extended_keeps_finished_runs_and_costs(tmp_path):
    store, path = Store(tmp_path / "store"), tmp_path / "packed/runs.tar.xz"
    first_directory = add_run(store, "gcd", "square_linf", assign_query(3, range(5)))
    add_to_archive(path, [store])
    add_run(store, "rls", "square_linf", assign_query(3, range(8)), price={"accuracy": 80.0})
    (add_run(store, "irnd", "square_linf", {}) / "rows.csv").unlink()
    (first_directory / "manifest.json").unlink()
    add_to_archive(path, [store])
    runs = load_results_frame(Store(path.parent)).query("kind == 'run'")
    assert [(str(run.defense), run.asr, run.price["accuracy"]) for run in runs.itertuples()] == [
        ("rls", 40, 80),
        ("gcd", 25, 90),
    ]


def test_archive_same_results_give_same_bytes(tmp_path):
    store, path = Store(tmp_path), tmp_path / "runs.tar.xz"
    add_run(store, "gcd", "square_linf", {})
    add_to_archive(path, [store])
    expected = path.read_bytes()
    add_to_archive(path, [store])
    assert path.read_bytes() == expected
    assert len(read_archive(path).runs) == (load_results_frame(store).kind == "run").sum() == 1


@pytest.mark.parametrize("kept_fraction", [0, 0.1, 0.9])
def test_archive_truncated_is_reported_as_corrupt(tmp_path, kept_fraction):
    store, path = Store(tmp_path), tmp_path / "runs.tar.xz"
    add_run(store, "gcd", "square_linf", {})
    add_to_archive(path, [store])
    path.write_bytes(path.read_bytes()[: int(kept_fraction * path.stat().st_size)])
    assert len(load_results_frame(store)) == 2
    assert store.read_errors[0].startswith(f"{path} is corrupt")
