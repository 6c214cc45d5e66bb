"""The statement of a command's workload, and its progress bar."""

import io
import re
import sys
from types import SimpleNamespace

import pytest
from commands import read_runs, run_cli, wait_until

import gcdbench
from gcdbench.attacks import Camouflage, Square
from gcdbench.defenses import LabelOnly, LogitDefense, Lookalike
from gcdbench.experiment import progress_bar, workload
from gcdbench.experiment.progress_bar import CellProgress, ProgressBar
from gcdbench.experiment.task import Task
from gcdbench.experiment.workload import Workload
from gcdbench.progress import track_stage
from gcdbench.runtime.classifier import Classifier


@pytest.fixture
def bars(monkeypatch):
    """Collect the progress bars that are created."""
    created_bars, show = [], ProgressBar.show
    monkeypatch.setattr(ProgressBar, "show", lambda bar: created_bars.append(bar) or show(bar))
    return created_bars


@pytest.fixture
def fast_refresh(monkeypatch):
    monkeypatch.setattr(progress_bar, "REFRESH_INTERVAL_SECONDS", 0.002)
    monkeypatch.setattr(progress_bar, "LOG_INTERVAL_SECONDS", 0.002)


def test_command_states_workload_and_counts_queries_then_reuses_without_timing(
    user_directory, capsys, bars, monkeypatch
):
    overrides = "defense=none,irnd", "attack=square_linf,nes_linf", "samples=4", "queries=5"
    assert run_cli(*overrides, "clean_samples=10") == 0
    # 6 uncached clean images, 10 samples of 10 images under iRND, 2 latency timings, 4 runs
    utility_count = 6 + 100 + 2 * 60
    statement = rf"4 cells of custom \(defenses: none, irnd\): at most {utility_count + 80} queries"
    assert re.search(rf"{statement}\. Estimated duration: (from )?\d+ s", capsys.readouterr().err)
    query_count = utility_count + sum(run.rows.queries.sum() for run in read_runs())
    assert bars[0].describe() == (1, f"{query_count}/{query_count} queries, 4/4 cells")

    monkeypatch.delattr(workload._QueryTimer, "_time_function")
    assert run_cli(*overrides, "clean_samples=10") == 0
    assert "(defenses: none, irnd), with stored results." in capsys.readouterr().err


def test_audit_without_terminal_logs_each_defense(net, data, capsys, fast_refresh, monkeypatch):
    log_text = ""

    def has_logged_stage():
        nonlocal log_text
        log_text += capsys.readouterr().err
        return re.search(r"Progress: .* cells, \w+: attacks\n\Z", log_text)

    def report_and_wait(*counts):
        gcdbench.progress.report_queries(*counts)
        nonlocal log_text
        log_text += capsys.readouterr().err + "-"
        wait_until(has_logged_stage, interval=0.002)

    monkeypatch.setattr("gcdbench.engine.loop.report_queries", report_and_wait)
    defenses, attacks = {"plain": None, "labels": LabelOnly()}, {"square": Square(eps=1e-4)}
    gcdbench.audit(net, *data, defenses=defenses, attacks=attacks, queries=3)
    assert "2 cells of Sequential (defenses: plain, labels): at most" in log_text
    assert "0/2 cells, plain: attacks" in log_text
    assert "1/2 cells, labels: attacks" in log_text


def test_audit_other_defense_or_images_under_same_name_are_not_stored(net, data, tmp_path, capsys):
    def is_stated_as_stored(defense, images):
        options = {"attacks": {"square": Square()}, "queries": 1, "white_box": False}
        gcdbench.audit(
            net, images, data[1], defenses={"a": defense}, results_dir=tmp_path, **options
        )
        return "with stored results" in capsys.readouterr().err

    assert not is_stated_as_stored(None, data[0])
    assert is_stated_as_stored(None, data[0])
    assert not is_stated_as_stored(LabelOnly(), data[0])
    assert not is_stated_as_stored(None, 0.999 * data[0])


@pytest.mark.parametrize(("model_seconds", "expected_row_count"), [(0, 12), (0.5, 1)])
def test_time_query_slow_first_call_of_defense_is_not_counted(
    net, data, monkeypatch, model_seconds, expected_row_count
):
    clock, row_counts = SimpleNamespace(seconds=0.0), []

    def advance_clock(module, inputs):
        clock.seconds += model_seconds * len(inputs[0])

    class WarmingDefense(LogitDefense):
        def reshape(self, logits, rng):
            clock.seconds += 0.01 * len(logits) if row_counts else 60
            row_counts.append(len(logits))
            return logits.softmax(1)

    monkeypatch.setattr(workload, "perf_counter", lambda: clock.seconds)
    net.register_forward_pre_hook(advance_clock)
    timer = workload._QueryTimer(Classifier(net, data[0][:4]), dataset_size=12)
    assert timer.time_query(WarmingDefense()) == pytest.approx(model_seconds + 0.01)
    assert row_counts == [expected_row_count] * 2


def test_describe_workloads_states_sums_and_range():
    cells = [[SimpleNamespace(names={"model": "net", "defense": name})] for name in "abc"]
    workloads = [Workload(), Workload(1000, 20, 3600), Workload(500, 25, 5400)]
    assert workload.describe_workloads(cells, workloads) == (
        "3 cells of net (defenses: a, b, c), 1 of them stored or skipped: at most 1,500 queries. "
        "Estimated duration: from 45 s if every attack succeeds at once, to 2.5 h if none does."
    )


def test_describe_weights_remaining_queries_by_each_cell_timing(monkeypatch):
    model = SimpleNamespace(evaluation_count=0)
    cells = [
        CellProgress("none", Workload(200, 0, 2, 0.01)),
        CellProgress("gcd", Workload(100, 0, 5, 0.05)),
    ]
    bar = ProgressBar(cells)
    with cells[0].counter.activate(), track_stage("attacks", 200, model):
        monkeypatch.setattr(progress_bar, "monotonic", lambda: 0)
        assert bar.describe() == (0, "0/300 queries, 0/2 cells, none: attacks")
        model.evaluation_count = 100
        monkeypatch.setattr(progress_bar, "monotonic", lambda: 10)
        assert bar.describe()[1] == "100/300 queries, up to 60 s left, 0/2 cells, none: attacks"


@pytest.mark.parametrize(
    ("max_seconds", "expected"), [(50, "up to 45 s left"), (100, "up to 90 s left")]
)
def test_describe_cheap_first_stage_is_not_extrapolated(monkeypatch, max_seconds, expected):
    model = SimpleNamespace(evaluation_count=0)
    cell = CellProgress("gcd", Workload(10_000, 0, max_seconds, 0.005))
    bar = ProgressBar([cell])
    with cell.counter.activate(), track_stage("clean images", 1000, model):
        monkeypatch.setattr(progress_bar, "MIN_RATE_WINDOW_SECONDS", 1)
        monkeypatch.setattr(progress_bar, "monotonic", lambda: 0)
        bar.describe()
        model.evaluation_count = 1000
        monkeypatch.setattr(progress_bar, "monotonic", lambda: 1)
        assert expected in bar.describe()[1]


def test_show_in_terminal_erases_bar_before_other_output(monkeypatch, fast_refresh):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr(sys, "stderr", terminal)
    with ProgressBar([CellProgress("none", Workload(200))]).show():
        wait_until(lambda: terminal.getvalue().count("0/200 queries") > 1)
        print("Note", file=sys.stderr)
    assert re.search(r"cells *\r +\rNote\n", terminal.getvalue())
    assert sys.stderr is terminal


@pytest.mark.parametrize(("defense", "expected"), [(Lookalike(), 20), (LabelOnly(), 0)])
def test_count_attack_queries_evasion_counts_only_behind_future_gates(defense, expected):
    settings = dict.fromkeys(["targeted", "race", "rerun"], False) | {"seed": 0, "names": {}}
    settings |= {"bits": None, "clean_samples": None, "results_dir": "out"}
    task = Task(defense=defense, attack=Camouflage(), samples=4, queries=5, **settings)
    assert workload.count_attack_queries([task], has_surrogates=False) == expected
