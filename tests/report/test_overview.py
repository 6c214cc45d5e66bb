"""The results page: the runs that it shows, its conclusions, and the committed copy."""

import re
from itertools import product
from pathlib import Path

import pytest
from synthetic_runs import SUITE, add_audit, add_reference, add_run, assign_query

from gcdbench.errors import InputError
from gcdbench.report.documents.data import ReportData
from gcdbench.report.documents.figure_set import FigureSet
from gcdbench.report.documents.run_summary import build_run_summary
from gcdbench.report.overview.leaderboard import plot_leaderboard, select_rankings
from gcdbench.report.overview.page import read_footer, render_overview, write_overview
from gcdbench.report.overview.selection import Candidate, select_candidate
from gcdbench.report.tables.table import format_csv
from gcdbench.storage.store import Store

RESULTS_DIRECTORY = Path(__file__).parents[2] / "results"
PUBLISHED_RATES = {"none": 99, "irnd": 80, "rls": 47, "gcd": 31}
"""Table 1's Square-ℓ∞ column."""


@pytest.fixture(autouse=True)
def set_attack_list(monkeypatch, request):
    if "tmp_path" in request.fixturenames:
        monkeypatch.setattr("gcdbench.report.audit.coverage.get_audit_suite", lambda norm: SUITE)


def load_sources(*directories):
    return {path.name: ReportData.from_source(Store(path)) for path in directories}


def add_column(directory, rates, samples=100, queries=1000, **fields):
    for defense, rate in rates.items():
        successes = assign_query(10, range(rate * samples // 100))
        add_run(
            Store(directory),
            defense,
            "square_linf",
            successes,
            samples=samples,
            queries=queries,
            **fields,
        )


@pytest.mark.parametrize(
    ("changed_rates", "fields", "expected"),
    [
        ({}, {}, "reproduces**: 4 of 4 cells agree"),
        ({"gcd": 5}, {}, "reproduces in its best defense, not in its rates**: 3 of 4"),
        ({"gcd": 5, "rls": 5}, {}, "does not reproduce in its rates, and ties leave"),
        ({"gcd": 70}, {}, "does not reproduce**: 3 of 4"),
        ({}, {"queries": 300}, "is not settled by a run with 300 queries"),
        ({}, {"samples": 20}, "is not settled by 20 attacked images"),
        ({}, {"eps": 8 / 255}, "has not been run"),
    ],
)
def test_outcome_follows_from_rows(tmp_path, changed_rates, fields, expected):
    add_column(tmp_path, PUBLISHED_RATES | changed_rates, **fields)
    assert f"**Table 1 {expected}" in render_overview(load_sources(tmp_path))


def test_table_smaller_paper_protocol_run_is_named_but_not_shown(tmp_path):
    add_column(tmp_path / "old", {"rls": 47, "gcd": 5}, protocol=1, model_name="resnet18")
    add_column(tmp_path / "new", {"rls": 48, "gcd": 30}, 50, judging="paper", model_name="resnet18")
    page = render_overview(load_sources(tmp_path / "new", tmp_path / "old"))
    assert "| GCD | **5.0 vs 30.7** |" in page and "30.0 vs" not in page
    assert "100 images, strict protocol](<old/tables/README.md>)" in page
    assert "In a smaller run under the paper's protocol, 2 of 2 cells agree" in page
    assert "Also run: [ResNet-18, 50 images, paper protocol](<new/tables/README.md>)" in page


@pytest.mark.parametrize(
    ("rates", "fields", "expected_setting", "expected_result"),
    [
        ({"gcd": 30}, {}, "ResNet-18, 100 images", "1 cell"),
        ({"rls": 47, "gcd": 30}, {"queries": 200}, "ResNet-18, 100 images, 200 queries", "2 cells"),
        (
            {"rls": 47, "gcd": 30},
            {"model_name": "resnet20"},
            "ResNet-20, 100 images",
            "the paper's best defense is also ours in 1 of 1 columns",
        ),
    ],
)
def test_table_incomparable_newer_run_is_linked_without_agreement(
    tmp_path, rates, fields, expected_setting, expected_result
):
    add_column(tmp_path / "old", {"rls": 47, "gcd": 5}, protocol=1, model_name="resnet18")
    add_column(tmp_path / "new", rates, judging="paper", **{"model_name": "resnet18"} | fields)
    page = render_overview(load_sources(tmp_path / "new", tmp_path / "old"))
    link = f"[{expected_setting}, paper protocol](<new/tables/README.md>)"
    assert f"Also run: {link} ({expected_result})." in page
    assert "In a smaller run" not in page


def test_protocol_gaps_of_several_directories_use_each_cells_largest_run(tmp_path):
    for judging, rates in {"paper": (10, 20, 30), "strict": (90, 50, 35)}.items():
        add_column(tmp_path / "small", {"gcd": rates[0], "rls": rates[1]}, 20, judging=judging)
        add_column(tmp_path / "large", {"gcd": rates[2]}, judging=judging)
    page = render_overview(load_sources(*tmp_path.iterdir()))
    assert re.findall(r"\| ResNet-20 \| (.+?) \|.* ([+-]\S+), p", page) == [
        ("Logit scaling", "+30.0"),
        ("GCD", "+5.0"),
    ]


@pytest.mark.parametrize(
    ("new_size", "is_preferred", "expected"),
    [((50, 1000), True, "new"), ((100, 200), True, "old"), ((100, 1000), False, "old")],
)
def test_candidate_is_replaced_only_by_one_of_its_size(new_size, is_preferred, expected):
    candidates = [
        Candidate("new", "", is_preferred, new_size, recency=(2,)),
        Candidate("old", "", True, (50, 1000), recency=(1,)),
    ]
    assert select_candidate(candidates).content == expected


def test_leaderboard_joins_audit_reference_and_paper_attacks(tmp_path):
    store = Store(tmp_path / "audit")
    fields = add_reference(store, range(19), 20) | {"eps": 8 / 255, "race": SUITE["always"]}
    add_run(store, "gcd", "reverse", assign_query(4, range(15)), price={"latency": 3.5}, **fields)
    add_run(store, "gcd", "square_linf", {}, {0: 4}, price={"latency": 3.5}, **fields)
    add_run(store, "gcd", "resend", {}, price={"latency": 3.5}, **fields)
    add_column(tmp_path / "table", {"gcd": 30}, queries=50)
    add_column(tmp_path / "other_weights", {"gcd": 60}, 200, 50, weights="other")
    sources = load_sources(*sorted(tmp_path.iterdir()))
    page = render_overview(sources)
    assert "| GCD | 90.0 | 30.0 | 75.0 (53-89) | 16 | 3.5 |" in page
    assert "| White-box reference |  |  | 95.0 (76-99) |  |  |" in page
    assert "attacks: Square-ℓ∞, at ℓ∞ ε = 0.05 on 100 images" in page
    lines = plot_leaderboard(select_rankings(sources)).axes[0].lines
    assert [line.get_xdata()[0] for line in lines] == [30, 75, 95]
    (audit_figure,) = FigureSet(sources["audit"]).figures["audits"].values()
    assert list(audit_figure.axes[0].lines[-1].get_ydata()) == [95, 95]


def add_model_audit(store, model_name, fooled_count, successes_by_defense):
    fields = add_reference(store, range(fooled_count), 20, model_name)
    for defense, successes in successes_by_defense.items():
        add_audit(store, defense, successes, eps=8 / 255, model_name=model_name, **fields)


def test_overview_two_models_get_columns_and_advice(tmp_path):
    store = Store(tmp_path)
    fast_successes, slow_successes = assign_query(2, range(20)), assign_query(40, range(20))
    add_model_audit(store, "resnet18", 20, {"none": fast_successes, "label_only": slow_successes})
    add_model_audit(store, "resnet20_robust", 9, {"none": assign_query(2, range(9)), "gcd": {}})
    page = render_overview(load_sources(tmp_path))
    assert "| Label only | 90.0 | 100.0 | 100.0 (84-100) | 40 | 1.0 | – | – | – | – | – |" in page
    assert "| White-box reference |  |  | 100.0 (84-100) |  |  |  |  | 45.0 (26-66) |  |  |" in page
    training, standard, robust = page.partition("## What to deploy\n\n")[2].splitlines()[:3]
    assert "adversarially**" in training and "ASR of 45% (white-box: 45%), against 100%" in training
    assert standard.startswith("- **On ResNet-18, no defense suffices**")
    assert "deploy “Label only”" in standard and "need 40 queries, up from 2." in standard
    assert "deploy “GCD”**: its worst-case ASR is 0%, and the white-box reference is 45%" in robust


def test_leaderboard_paper_attacks_at_audit_eps_are_preferred(tmp_path):
    store, fields = Store(tmp_path / "audit"), {"queries": 50}
    for defense, attack in product(PUBLISHED_RATES, SUITE["always"]):
        successes, stops = ({0: 4}, {}) if attack == "reverse" else ({}, {0: 4})
        add_run(store, defense, attack, successes, stops, eps=8 / 255)
    add_column(tmp_path / "table", PUBLISHED_RATES, **fields)
    add_column(tmp_path / "same_eps", {"gcd": 11, "rls": 12, "irnd": 13}, eps=8 / 255, **fields)
    rankings = select_rankings(load_sources(*tmp_path.iterdir()))
    assert rankings[0].paper_cells.eps.tolist() == [8 / 255] * 3


def test_leaderboard_partial_audit_is_not_shown(tmp_path):
    (*_, last_directory) = add_audit(Store(tmp_path), "gcd", {})
    (last_directory / "rows.csv").unlink()
    assert "No complete audit is stored." in render_overview(load_sources(tmp_path))


def test_overview_one_defense_claims_no_ranking(tmp_path):
    add_column(tmp_path, {"none": 99, "gcd": 31})
    page = render_overview(load_sources(tmp_path))
    assert "2 of 2 cells agree" in page and "0 columns" not in page


def test_overview_directory_without_complete_run_has_no_summary_link(tmp_path):
    add_run(Store(tmp_path / "stopped"), "gcd", "square_linf", {}, stopped={0: 4})
    add_column(tmp_path / "complete", {"gcd": 31})
    page = render_overview(load_sources(*tmp_path.iterdir()))
    assert re.findall(r"\w+/summary\.csv", page) == ["complete/summary.csv"]


def test_overview_corrupt_archive_raises_and_keeps_page(tmp_path):
    (tmp_path / "runs.tar.xz").write_text("truncated")
    (page_path := tmp_path / "README.md").write_text("earlier page")
    with pytest.raises(InputError, match=r"runs\.tar\.xz"):
        write_overview([tmp_path], page_path)
    assert page_path.read_text() == "earlier page"


def test_committed_pages_match_committed_rows():
    """If this fails, `make tables` brings them up to date."""
    sources = load_sources(*sorted({path.parent for path in RESULTS_DIRECTORY.glob("*/*.tar.xz")}))
    expected_texts = {"README.md": render_overview(sources) + read_footer(RESULTS_DIRECTORY)}
    for name, report_data in sources.items():
        if report_data.frame.complete.any():
            expected_texts[f"{name}/summary.csv"] = format_csv(build_run_summary(report_data.frame))
        expected_texts[f"{name}/tables/README.md"] = report_data.render_markdown()
    for name, expected_text in expected_texts.items():
        assert (RESULTS_DIRECTORY / name).read_text("utf-8") == expected_text, name
    assert len(expected_texts["README.md"].splitlines()) <= 120
