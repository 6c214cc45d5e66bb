"""Tables, figures and the page, from synthetic rows."""

import csv
import io
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from report_helpers import build_successes, find_each_table, find_tables
from safetensors.numpy import save_file
from scipy.stats import binomtest, spearmanr
from synthetic_runs import SUITE, add_audit, add_run, assign_query

from gcdbench.errors import InputError
from gcdbench.report.__main__ import write_report
from gcdbench.report.audit.groups import group_audits
from gcdbench.report.comparison_group import format_eps
from gcdbench.report.documents import notebook
from gcdbench.report.documents.audit_summary import AuditSummary
from gcdbench.report.documents.console import describe_results
from gcdbench.report.documents.data import ReportData
from gcdbench.report.documents.figure_set import FigureSet
from gcdbench.report.documents.page import write_page
from gcdbench.report.documents.run_summary import build_run_summary, collect_warnings
from gcdbench.report.overview.page import render_overview
from gcdbench.report.results import load_results_frame
from gcdbench.report.tables.table import Bold, Table
from gcdbench.storage.records import read_record, write_record


def get_column(table, index):
    return [row[index] for row in table.grid[1:]]


def test_table1_complete_runs_lists_them_beside_published_values(store):
    add_run(store, "gcd", "square_linf", build_successes(5))
    add_run(store, "none", "square_linf", build_successes(20))
    add_run(store, "irnd", "square_linf", build_successes(5), stopped={7: 3})
    table, comparison = find_each_table(store, "table1", "comparison1")
    assert table.name == "table1-cifar10-resnet20"
    assert table.grid[1:] == [["No defense", "0.0", "100.0 / 10"], ["GCD", "0.0", "25.0 / 10"]]
    assert [isinstance(cell, Bold) for cell in get_column(table, 2)] == [False, True]
    assert r"\textbf{25.0 / 10}" in table.to_latex()
    assert get_column(comparison, 2)[2:] == ["25.0 (11-47) / 10", "30.7 / 11"]


def test_clean_metrics_remeasured_replace_earlier_values(store):
    (run_directory, *_) = add_audit(store, "gcd", build_successes(5))
    add_audit(store, "none", build_successes(5))
    original_record = read_record(store.get_record_path("clean", run_directory.name))
    for sample_count, latency in [(100, 2), (10, 3)]:
        price = original_record["price"] | {"clean_samples": sample_count, "latency": latency}
        rerun_record = original_record | {"samples": sample_count, "price": price, "rerun": "2030"}
        write_record(store.get_record_path("clean", f"again{sample_count}"), rerun_record)
    (utility_table,), (audit,) = (
        find_tables(store, "prices"),
        group_audits(load_results_frame(store)),
    )
    assert (
        utility_table.data.latency.tolist()
        == sorted(verdict.latency for verdict in audit.ranking)
        == [1, 2]
    )


def test_clean_metrics_other_dataset_leave_run_unchanged(store):
    original_record = read_record(
        store.get_record_path(
            "clean", add_run(store, "gcd", "square_linf", build_successes(5)).name
        )
    )
    changed_fields = {
        "dataset": "others",
        "created": "2100",
        "price": original_record["price"] | {"accuracy": 50.0},
    }
    write_record(store.get_record_path("clean", "other"), original_record | changed_fields)
    assert [price["accuracy"] for price in ReportData.from_source(store).cells.price] == [90]


def test_table1_several_sizes_uses_largest_complete(store):
    for sample_count, defenses in [(10, ["none", "gcd"]), (15, ["none", "gcd"]), (20, ["gcd"])]:
        for defense in defenses:
            add_run(store, defense, "square_linf", build_successes(5), samples=sample_count)
    (table,) = find_tables(store, "table1")
    assert table.data.samples.tolist() == [15, 15]


def test_table1_sparse_grid_keeps_complete_subgrid(store):
    for defense in ("none", "irnd", "gcd"):
        add_run(store, defense, "square_linf", build_successes(5))
    add_run(store, "gcd", "sign_linf", build_successes(5))
    assert np.shape(find_tables(store, "table1")[0].grid) == (4, 3)


def test_partial_audit_has_no_table1_or_recommendation(store):
    add_run(store, "gcd", "square_linf", build_successes(5))
    add_run(store, "gcd", "resend", {})
    assert not find_tables(store, "table1")
    assert find_tables(store, "audit")[0].title.startswith("Verdicts (partial)")
    assert "| GCD" not in render_overview({".": ReportData.from_source(store)})
    assert "Switch on" not in notebook.render_audit_html(store.read_runs())


def test_table_names_separate_norm_from_eps(store):
    add_audit(store, "gcd", {}, threat={"norm": "l2", "eps": 1.0})
    names = [table.name for table in find_tables(store, ("audit", "attacks"))]
    assert names == [f"{kind}-cifar10-resnet20-n20-q50-l2_1" for kind in ("audit", "attacks")]


def test_attack_table_isolated_early_stopping_run_is_omitted(store):
    add_run(store, "gcd", "reverse", build_successes(20), race=SUITE["always"])
    assert not find_tables(store, "attacks")
    add_run(store, "gcd", "resend", {}, race=SUITE["always"])
    assert len(find_tables(store, "attacks")[0].data) == 2


def test_table1_attack_variants_prefers_config_settings(store):
    add_run(store, "gcd", "sign_linf", build_successes(5), rows={"unbilled": 7})
    add_run(store, "gcd", "sign_linf", build_successes(9), settings={"class": "SignHunter"})
    (table,) = find_tables(store, "table1")
    assert table.rows[0]["SignHunter"] == "25.0 / 10"
    assert "SignHunter also makes 7 calls per image outside the budget." in table.notes


def test_table4_adaptive_attacks_end_with_maximum(store):
    for attack, success_count in [("square_linf", 19), ("eot", 2), ("pendulum", 8)]:
        add_run(store, "gcd", attack, build_successes(success_count))
    assert find_tables(store, "table4")[0].grid[1][2:] == [
        "95.0 / 10",
        "10.0 / 10",
        "40.0 / 10",
        "40.0",
    ]


def add_table1_runs(store, **fields):
    """The paper has 99.4, 80.5, 47.3 and 30.7 under Square, and 99.0, 66.5, 21.1 and 14.5."""
    counts_by_defense = {"none": (20, 20), "irnd": (16, 4), "rls": (9, 2), "gcd": (6, 10)}
    for defense, success_counts in counts_by_defense.items():
        for attack, count in zip(["square_linf", "sign_linf"], success_counts, strict=True):
            add_run(store, defense, attack, build_successes(count), **fields)


def test_paper_comparison_appears_in_overview_and_console(store):
    add_table1_runs(store, queries=1000)
    add_run(
        store,
        "gcd",
        "square_linf",
        build_successes(1),
        queries=1000,
        defense_settings={"solver": "trust_constr"},
    )
    (table,) = find_tables(store, "beside1")
    assert table.grid[3:] == [
        ["Logit scaling", "45.0 vs 47.3", "10.0 vs 21.1"],
        ["GCD", "30.0 vs 30.7", "50.0 vs 14.5"],
    ]
    assert "| GCD | **30.0 vs 30.7** | 50.0 vs 14.5 |" in render_overview(
        {".": ReportData.from_source(store)}
    )
    assert table.to_text() in "".join(describe_results(load_results_frame(store)))


def test_paper_comparison_other_query_budget_is_not_printed(store):
    add_table1_runs(store)
    assert "published" not in "".join(describe_results(load_results_frame(store)))


def test_paper_comparison_other_eps_is_not_built(store):
    add_table1_runs(store, eps=8 / 255, queries=1000)
    assert "published" not in "".join(describe_results(load_results_frame(store)))
    names = [table.name for table in find_tables(store, ("table1", "beside", "compar", "agree"))]
    assert names == ["table1-cifar10-resnet20"]


def test_paper_comparison_one_attack_at_other_eps_omits_its_column(store):
    for defense in "none", "gcd":
        add_run(store, defense, "square_linf", build_successes(5))
        add_run(store, defense, "sign_linf", build_successes(5), eps=0.1)
    (table,) = find_tables(store, "beside1")
    assert table.grid[0] == ["Defense", "Square-ℓ∞"]
    assert "Left out, since its ε is not the paper's: SignHunter." in table.notes


def test_to_latex_two_seeds_sets_deviation_without_spaces(store):
    for seed, success_count in enumerate([4, 6]):
        add_run(store, "gcd", "square_linf", build_successes(success_count), seed=seed)
    (table,) = find_tables(store, "table1")
    assert r"25.0$\pm$7.1 / 10$\pm$0" in table.to_latex()


def test_to_latex_heading_wider_than_its_cells_is_wrapped():
    row = {"Defense": "GCD", "Robust accuracy, %": "1.0", "Fastest attack": "a long attack name"}
    latex = Table("name", "Title", [], [row], pd.DataFrame()).to_latex()
    wrapped_heading = r"\begin{tabular}[b]{@{}r@{}}Robust\\accuracy, \%\end{tabular}"
    assert rf"Defense & {wrapped_heading} & Fastest attack \\ \midrule" in latex


def test_to_latex_negative_number_has_minus_sign(store):
    add_run(store, "gcd", "square_linf", build_successes(5), price={"acc_drop": -0.8})
    (table,) = find_tables(store, "table1")
    assert "GCD & $-$0.8 &" in table.to_latex()
    assert "ResNet-20" in table.to_latex()


def test_agreement_table_counts_cells_and_ranks_defenses(store):
    add_table1_runs(store)
    (table,) = find_tables(store, "agreement1")
    square_row, sign_row, total_row = table.data.itertuples()
    assert (square_row.agreeing, sign_row.agreeing, total_row.agreeing, total_row.cells) == (
        4,
        2,
        6,
        8,
    )
    assert sign_row.gap == pytest.approx(np.mean([100 - 98.97, 20 - 66.49, 10 - 21.06, 50 - 14.53]))
    assert total_row.gap == pytest.approx((square_row.gap + sign_row.gap) / 2)
    assert sign_row.rank_correlation == pytest.approx(spearmanr([4, 2, 10], [66, 21, 14]).statistic)
    assert table.grid[3][4:6] == ["0.25", "1 of 2"]
    assert "theirs: Input noise under SignHunter, 20.0 vs 66.5; GCD under" in table.notes[0]


def test_agreement_table_ignores_unconfirmed_misclassifications(store):
    add_run(store, "gcd", "square_linf", build_successes(6))
    add_run(store, "none", "square_linf", build_successes(6), rows={"first_queries": 3})
    assert find_tables(store, "agreement1")[0].data.agreeing.tolist() == [1, 1]


def test_contrast_tables_compare_with_gcd_and_square(store):
    for attack, success_count in [("square_linf", 2), ("eot", 3), ("pendulum", 14)]:
        add_run(store, "gcd", attack, build_successes(success_count))
        add_run(
            store,
            "gcd",
            attack,
            assign_query(10, range(1, 9)),
            defense_settings={"solver": "trust_constr"},
        )
    add_run(store, "gcd", "eot", build_successes(20), eps=0.1)
    defense_table, attack_table = find_each_table(store, "vs-gcd", "vs-square")
    assert defense_table.grid[0][2:] == ["GCD (solver=trust_constr)"]
    assert get_column(defense_table, 0)[-1] == "Max(EOT, Pendulum)"
    assert defense_table.data.gap.tolist() == [30, 25, -30, -30]
    assert defense_table.data.p[0] == pytest.approx(binomtest(1, 8).pvalue)
    assert get_column(attack_table, 2) == ["+5.0, p = 1", "+60.0, p < 0.001"]
    assert [isinstance(cell, Bold) for cell in get_column(attack_table, 2)] == [False, True]


def test_contrast_tables_unequal_seeds_use_shared_seeds(store):
    for seed, success_count in enumerate([2, 20, 20]):
        add_run(store, "irnd", "square_linf", build_successes(success_count), seed=seed)
    add_run(store, "gcd", "square_linf", build_successes(2))
    add_run(store, "rls", "square_linf", build_successes(20), seed=5)
    (table,) = find_tables(store, "vs-gcd")
    assert table.data[["gap", "p"]].to_numpy().tolist() == [[0, 1]]


def test_surrogate_table_reports_paired_test(store):
    add_audit(store, "gcd", build_successes(5))
    surrogate_fields = {"needs": "surrogates", "surrogates": [{"name": "resnet18", "weights": "w"}]}
    add_run(store, "gcd", "copy", assign_query(1, range(3, 15)), **surrogate_fields)
    (table,) = find_tables(store, "surrogate")
    assert table.grid[1][1:3] == ["25.0 (11-47)", "75.0 (53-89)"]
    assert table.data.p_fooled[0] == pytest.approx(2 * binomtest(0, 10).pvalue)
    assert table.title in ReportData.from_source(store).render_markdown()


def test_summary_unrecommended_defense_shows_surrogate_rate(store):
    add_audit(store, "gcd", build_successes(5))
    surrogate_fields = {"needs": "surrogates", "surrogates": [{"name": "resnet18", "weights": "w"}]}
    add_run(store, "gcd", "copy", assign_query(1, range(3, 15)), **surrogate_fields)
    text = AuditSummary(group_audits(load_results_frame(store))[0]).to_text()
    assert "25.0 (11-47)" in text and "75.0 (53-89)" in text
    add_audit(store, "rls", build_successes(4))
    text = " ".join(AuditSummary(group_audits(load_results_frame(store))[0]).to_text().split())
    assert "75.0 (53-89)" in text and "surrogate model of their own" in text


def test_table1_several_devices_stays_one_table(store):
    add_run(store, "none", "square_linf", build_successes(5))
    add_run(store, "gcd", "square_linf", build_successes(5), computed_on=["a CPU", "a GPU, TF32"])
    assert build_run_summary(load_results_frame(store)).computed_on.tolist() == [
        "",
        "a CPU; a GPU, TF32",
    ]
    assert [len(table.rows) for table in find_tables(store, "table1")] == [2]


def test_table1_several_seeds_reports_mean_and_deviation(store):
    for seed, success_count in enumerate([4, 6, 8]):
        add_run(store, "gcd", "square_linf", build_successes(success_count), seed=seed)
    (table,) = find_tables(store, "table1")
    assert get_column(table, 2) == ["30.0 ± 10.0 / 10 ± 0"]


def test_sweeps_numeric_settings_are_sorted(store):
    for levels in (16, 2, 8):
        add_run(store, "gcd", "square_linf", build_successes(levels), eps=levels / 255)
    for sigma in (10, 2, 0.01):
        price = {"accuracy": 90.0 - sigma}
        add_run(
            store,
            "irnd",
            "square_linf",
            build_successes(10 - int(sigma)),
            defense_settings={"sigma": sigma},
            price=price,
        )
    eps_table, tradeoff_table = find_each_table(store, "eps", "tradeoff")
    assert get_column(eps_table, 2) == ["2/255", "8/255", "16/255"]
    expected_titles = ["Input noise", "Input noise (sigma=2)", "Input noise (sigma=10)"]
    assert get_column(tradeoff_table, 0) == expected_titles
    figures = FigureSet(ReportData.from_source(store)).figures["sweeps"].values()
    eps_line, tradeoff_line = (figure.axes[0].lines[0] for figure in figures)
    assert list(eps_line.get_ydata()) == [10, 40, 80]
    assert tradeoff_line.get_xydata().tolist() == [[89.99, 50], [88, 60], [80, 100]]
    assert [format_eps(eps) for eps in (0.2, 0.05, 0.03137)] == ["0.2", "0.05", "8/255"]


def test_labels_changed_code_mark_earlier_revision(store):
    add_run(store, "mine", "square_linf", {}, defense_settings={"code": "old"})
    add_run(store, "mine", "square_linf", {}, defense_settings={"code": "new"})
    add_run(store, "gcd", "square_linf", {}, defense_settings={"solver": "trust_constr"})
    add_run(store, "gcd", "square_linf", {}, weights="second")
    frame = load_results_frame(store).query("kind == 'run'")
    expected_labels = ["gcd", "gcd (solver=trust_constr)", "mine", "mine (earlier 1)"]
    assert list(map(str, frame.defense)) == expected_labels
    assert ["earlier" in model_dataset.title for model_dataset in frame.model_dataset] == [
        False,
        True,
        True,
        True,
    ]
    assert "typed" not in "".join(describe_results(frame))


def test_labels_other_checkpoint_or_dataset_are_not_earlier(store):
    for weights, directory in [("a.pt", "cats"), ("b.pt", "cats"), ("b.pt", "dogs")]:
        sources = {"model": weights, "dataset": directory}
        add_run(
            store, "gcd", "square_linf", {}, weights=weights, dataset=directory, sources=sources
        )
    titles = {table.title.partition("ResNet-20 ")[2][:14] for table in find_tables(store, "table1")}
    assert titles == {"(a.pt) on cats", "(b.pt) on cats", "(b.pt) on dogs"}


def test_labels_other_precision_is_not_earlier(store):
    add_run(store, "gcd", "square_linf", {}, weights="whole")
    add_run(store, "gcd", "square_linf", {}, weights="rounded", precision="bfloat16")
    titles = {
        model_dataset.title.partition(" on ")[0]
        for model_dataset in load_results_frame(store).model_dataset
    }
    assert titles == {"ResNet-20", "ResNet-20 (precision=bfloat16)"}


def test_warnings_report_outside_queries_and_live_model(store):
    add_run(store, "gcd", "careless", {}, rows={"outside": 40})
    endpoint_description = {"class": "Endpoint", "live": True}
    add_run(
        store,
        "gcd",
        "probing",
        {},
        rows={"outside": 3},
        probes_outside=True,
        model=endpoint_description,
    )
    outside_warning, live_model_warning = collect_warnings(load_results_frame(store))
    assert outside_warning.startswith("careless sent 800 of its 1000 queries outside")
    assert store.read_runs()[1].manifest["created"][:10] in live_model_warning


def test_outputs_user_supplied_name_is_escaped(store):
    name = "=a_b&c%,<b>$x$|"
    add_audit(store, "none", assign_query(1, range(20)), class_names=[r"$\broken$"] * 10)
    directory, *_ = add_audit(store, name, build_successes(5), about={"defense": "<i>blurs"})
    images = {
        key: np.random.default_rng(0).random((1, 3, 4, 4)) for key in ("clean", "adversarial")
    }
    (directory / "adversarial").mkdir()
    evidence_arrays = images | {"image": np.array([0]), "scores": np.eye(10)[[3]]}
    save_file(evidence_arrays, directory / "adversarial/000000.safetensors")
    write_report(store, "tables")
    write_page(store.read_runs(), store.root / "report.html")
    (stem,) = (path.with_suffix("") for path in store.root.glob("tables/audit-*.csv"))
    texts_by_suffix = {
        suffix: Path(f"{stem}.{suffix}").read_text() for suffix in ("csv", "tex", "md")
    }
    assert next(csv.DictReader(io.StringIO(texts_by_suffix["csv"])))["defense"] == f"'{name}"
    assert r"=a\_b\&c\%,\textless{}b\textgreater{}\$x\$\textbar{} &" in texts_by_suffix["tex"]
    assert r"| =a_b\&c%,\<b\>\$x\$\| |" in texts_by_suffix["md"]
    for page in (
        (store.root / "report.html").read_text(),
        notebook.render_audit_html(store.read_runs()),
    ):
        assert "Switch on “=a_b&amp;c%,&lt;b&gt;$x$|”" in page
        assert name not in page
        assert "<i>" not in page
    labels = [axes.get_xlabel() for axes in notebook.plot_audit_examples(store.read_runs()).axes]
    assert labels[:2] == [r"clean: $\broken$", r"adversarial: $\broken$"]


def test_notebook_result_renders_table_curve_and_examples(store):
    add_run(store, "gcd", "square_linf", build_successes(5))
    rows, images = store.read_runs()[0].rows, np.zeros((6, 1, 4, 4))
    assert "25.0 (11-47)" in notebook.render_result_html(rows)
    assert notebook.plot_result_curve(rows, 50).axes[0].lines[0].get_ydata()[8:10].tolist() == [
        0,
        25,
    ]
    figure = notebook.plot_result_examples(
        images, images + 0.1, np.zeros(6), np.ones(6), ["a", "b, c"]
    )
    labels = [axes.get_xlabel() for axes in figure.axes]
    assert labels == ["clean: a", "adversarial: b", "difference, × 5"] * 4


def add_angle_record(store, angles):
    record = json.loads(
        next((Path(__file__).parents[1] / "data/stored/format1/angles").iterdir()).read_text()
    )
    record |= {"images": [0], "angle": [angles]}
    record |= {"accepted": [[1, 0, 1]], "would_accept": [[1, 1, 1]]}
    (store.root / "angles").mkdir()
    (store.root / "angles/one.json").write_text(json.dumps(record))


def test_angle_figures_without_gradient_are_written(store):
    add_angle_record(store, [float("nan")] * 3)
    write_report(store, "figures")
    assert (
        sorted(path.suffix for path in store.root.glob("figures/*")) == [".pdf"] * 3 + [".png"] * 3
    )


def test_angle_table_reports_angles_and_flip_rates(store):
    add_angle_record(store, [90, 10, 30])
    (table,) = find_tables(store, "angles")
    assert table.grid[1][1:] == ["43.3", "90.0", "30.0", "50.0", "50.0", "1 of 1"]


def test_table1_defense_at_other_size_is_named_and_gets_own_table(store, capsys):
    for sample_count, defenses in [(20, ["none", "gcd"]), (10, ["none", "gcd", "mine"])]:
        for defense in defenses:
            add_run(store, defense, "square_linf", build_successes(5), samples=sample_count)
    large_table, small_table = find_tables(store, "table1")
    assert small_table.name == f"{large_table.name}-n10-q50"
    assert get_column(small_table, 0) == ["No defense", "GCD", "mine"]
    write_report(store, "tables")
    path = store.root / f"tables/{large_table.name}.tex"
    assert "attack settings: mine." in path.read_text()
    assert f"{large_table.name}: Left out" in capsys.readouterr().err
    write_report(store, "tables", (10, None))
    assert "mine & 0.0 & " in path.read_text()
    with pytest.raises(InputError, match="--samples 10 --queries 50; --samples 20"):
        write_report(store, "tables", (15, None))


def test_table1_defense_at_other_eps_is_named(store):
    add_run(store, "gcd", "square_linf", {})
    add_run(store, "mine", "square_linf", {}, eps=0.1)
    assert find_tables(store, "table1")[0].omissions[0].endswith(": mine.")


def test_table3_user_defense_has_row_or_is_named(store):
    for defense, sample_count in [("gcd", 100), ("mine", 100), ("other", 10)]:
        add_run(store, defense, "square_linf", {}, price={"clean_samples": sample_count})
    (table,) = find_tables(store, "table3")
    assert get_column(table, 0) == ["GCD", "mine"]
    assert table.omissions[0].endswith(": other.")


def test_labels_later_runs_leave_earlier_labels_unchanged(store):
    expected = ["Mine", "Mine (t=1)", "Mine (t=5)", "Mine (t=5, u=2)", "copy"]
    for index, (name, t, u, change) in enumerate(
        [
            ("mine", 10, 1, ""),
            ("mine", 1, 1, "t=1"),
            ("mine", 5, 1, ""),  # an edited config
            ("mine", 5, 2, "t=5"),
            ("copy", 3, 1, ""),
        ]
    ):
        fields = {"changes": {"defense": change}, "about": {"defense": "Mine: text"}}
        add_run(store, name, "square_linf", {}, defense_settings={"t": t, "u": u}, **fields)
        runs = load_results_frame(store).query("kind == 'run'")
        assert [defense.title for defense in runs.defense[::-1]] == expected[: index + 1]
    assert "Mine has t=10, u=1." in find_tables(store, "table1")[0].notes


@pytest.mark.parametrize(("cost", "label"), [("ece", "calibration error"), ("l1_avg", "ℓ1 shift")])
def test_tradeoff_constant_accuracy_uses_other_cost(store, cost, label):
    for xi, success_count in [(0.25, 10), (1, 5)]:
        fields = {"defense_settings": {"xi": xi}, "price": {cost: 8 * xi}}
        add_run(store, "gcd", "square_linf", build_successes(success_count), **fields)
    (figure,) = FigureSet(ReportData.from_source(store)).figures["sweeps"].values()
    assert figure.axes[0].lines[0].get_xydata().tolist() == [[2, 50], [8, 75]]
    assert label in figure.axes[0].get_xlabel()


def test_attack_table_marks_only_our_attacks(store):
    for attack in ("square_linf", "reverse", "weave"):  # this `weave` has a user's class
        add_run(store, "gcd", attack, {})
    (table,) = find_tables(store, "attacks")
    assert table.grid[0][2:] == ["Square-ℓ∞", "Square, reversed [ours]", "weave"]
    assert "are gcdbench's own" in table.to_latex()
