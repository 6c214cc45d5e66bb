"""Verdicts, the recommendation that follows from them, and the CI check."""

import json
import re

import numpy as np
import pandas as pd
import pytest
from report_helpers import summarize_audit
from scipy.stats import binomtest, wilcoxon
from synthetic_runs import QUERY_BUDGET, SUITE, add_audit, add_run, assign_query

from gcdbench import defenses
from gcdbench.cli.command import Command
from gcdbench.cli.output import print_results
from gcdbench.report import statistics
from gcdbench.report.audit.groups import build_verdict_frame
from gcdbench.report.documents.run_summary import build_run_summary
from gcdbench.report.results import load_results_frame
from gcdbench.report.tables.table import format_csv
from gcdbench.storage.store import Store

ALL_IMAGES = range(20)
FAST_SUCCESSES = {image: 1 + image % 4 for image in ALL_IMAGES}
SLOW_SUCCESSES = {image: 20 + image for image in ALL_IMAGES}


def test_verdict_several_attacks_takes_fastest_success_per_image(store):
    add_run(store, "gcd", "square_linf", assign_query(10, range(4)))
    add_run(store, "gcd", "reverse", assign_query(5, range(2, 10)))
    add_run(store, "gcd", "resend", {})
    add_run(store, "gcd", "square_linf", assign_query(1, ALL_IMAGES), eps=0.3)
    add_run(store, "gcd", "square_linf", assign_query(1, ALL_IMAGES), bits=8)
    verdict = build_verdict_frame(store.read_runs()).query("not partial").loc["gcd"]
    assert (verdict.asr, verdict.best_attack, verdict.best_attack_wins) == (50, "reverse", 8)
    assert verdict.effort == (2 * 10 + 8 * 5 + 10 * QUERY_BUDGET) / 20


def test_verdict_early_stopping_equals_full_runs(store, tmp_path):
    query_counts, stopped_store = (
        np.random.default_rng(0).integers(1, 150, (3, 20)),
        Store(tmp_path / "stopped"),
    )
    for attack, attack_queries in zip(SUITE["always"], query_counts, strict=True):
        successes, min_queries = (
            {
                image: query_count
                for image, query_count in enumerate(attack_queries)
                if query_count <= QUERY_BUDGET
            },
            query_counts.min(0),
        )
        add_run(store, "gcd", attack, successes)
        stop_queries = {
            image: min_query
            for image, min_query in enumerate(min_queries)
            if min_query < min(attack_queries[image], QUERY_BUDGET)
        }
        add_run(
            stopped_store,
            "gcd",
            attack,
            {
                image: query_count
                for image, query_count in successes.items()
                if image not in stop_queries
            },
            stop_queries,
        )
    full_verdicts, stopped_verdicts = (
        build_verdict_frame(source.read_runs()).drop(columns="billed")
        for source in (store, stopped_store)
    )
    pd.testing.assert_frame_equal(full_verdicts, stopped_verdicts)
    assert full_verdicts.effort.item() == query_counts.min(0).clip(max=QUERY_BUDGET).mean()
    assert build_run_summary(load_results_frame(stopped_store)).empty
    assert build_verdict_frame(stopped_store.read_runs()[1:]).empty


def test_comparison_extra_attack_uses_shared_attacks(store):
    add_audit(store, "none", FAST_SUCCESSES)
    add_audit(store, "gcd", SLOW_SUCCESSES)
    assert summarize_audit(store).recommendation.choice.name == "gcd"
    add_run(store, "gcd", "extra", assign_query(1, ALL_IMAGES))
    verdict = build_verdict_frame(store.read_runs()).loc["gcd"]
    assert (verdict.effort, verdict.harder) == (1, pytest.approx(29.5 / 2.5))
    assert summarize_audit(store).recommendation.choice is None


def test_comparison_stopped_by_unshared_attack_has_no_outcome(store):
    add_audit(store, "none", FAST_SUCCESSES)
    add_audit(store, "gcd", {}, stopped=assign_query(9, ALL_IMAGES))
    add_run(store, "gcd", "extra", assign_query(9, ALL_IMAGES))
    verdict = build_verdict_frame(store.read_runs()).loc["gcd"]
    assert (verdict.effort, verdict.against_undefended) == (9, "")


def test_verdict_stateful_defense_requires_evasion_attacks(store):
    add_audit(store, "none", FAST_SUCCESSES)
    add_audit(store, "guard", {}, refuses=True)
    assert build_verdict_frame(store.read_runs()).not_run.to_dict() == {
        "none": "",
        "guard": "evasion",
    }
    add_run(store, "guard", "evasion", assign_query(10, ALL_IMAGES), refuses=True, needs="refusals")
    assert build_verdict_frame(store.read_runs()).harder["guard"] == 4


def test_verdict_surrogate_attack_has_separate_column(store):
    add_audit(store, "gcd", assign_query(9, range(5)))
    surrogate_fields = {"needs": "surrogates", "surrogates": [{"name": "resnet18", "weights": "w"}]}
    add_run(store, "gcd", "copy", assign_query(1, range(3, 15)), **surrogate_fields)
    assert build_verdict_frame(store.read_runs()).loc["gcd", ["asr", "asr_surrogate"]].tolist() == [
        25,
        75,
    ]


def test_verdict_several_seeds_averages_latest_runs(store):
    for seed, success_count in enumerate([4, 8]):
        add_audit(store, "gcd", assign_query(9, range(success_count)), seed=seed)
    add_run(store, "gcd", "square_linf", assign_query(9, range(2)), rerun="2030")
    verdict = build_verdict_frame(store.read_runs()).loc["gcd"]
    assert (verdict.asr, verdict.asr_sd, verdict.seeds) == (
        25,
        pytest.approx(np.std([10, 40], ddof=1)),
        2,
    )


def build_image_frame(successes, effort):
    return pd.DataFrame({"success": successes, "effort": effort})


def test_comparison_p_value_is_corrected_mcnemar():
    first_images, second_images = (
        build_image_frame(np.arange(20) < 1, 5.0),
        build_image_frame(np.arange(20) > 7, 5.0),
    )
    assert statistics.compare_defenses(first_images, second_images, 1, 1000)["p"] == pytest.approx(
        2 * binomtest(1, 13).pvalue
    )
    assert [
        statistics.compare_defenses(first_images, second_images, pair_count, 1000)["outcome"]
        for pair_count in (1, 9)
    ] == [
        "stronger",
        statistics.NOT_SIGNIFICANT,
    ]
    extreme_result = statistics.compare_defenses(
        build_image_frame([0] * 2000, 9.0), build_image_frame([1] * 2000, 1.0), 1, 1000
    )
    assert float(format_csv(pd.DataFrame([extreme_result])[["p"]]).split()[1]) > 0


def test_comparison_few_outliers_is_not_significant():
    first_queries, second_queries = (
        [1] * 34 + outliers for outliers in ([13, 61, 126, 200], [5, 27, 81, 56])
    )
    result = statistics.compare_defenses(
        build_image_frame(1, first_queries), build_image_frame(1, second_queries), 1, 1000
    )
    assert (result["outcome"], result["p"]) == (statistics.NOT_SIGNIFICANT, 0.25)
    assert np.isnan(result["harder_low"])


def test_comparison_effort_p_value_matches_wilcoxon():
    first_queries, second_queries = np.random.default_rng(0).integers(1, [[40], [25]], (2, 60))
    result = statistics.compare_defenses(
        build_image_frame(1, first_queries), build_image_frame(1, second_queries), 1, 1000
    )
    assert result["p_effort"] == pytest.approx(
        2 * wilcoxon(first_queries, second_queries, method="approx").pvalue
    )


def test_recommendation_equal_strength_prefers_lowest_utility_cost(store, monkeypatch):
    add_audit(store, "none", FAST_SUCCESSES)
    add_audit(store, "label_only", assign_query(8, ALL_IMAGES))
    add_audit(store, "gcd", SLOW_SUCCESSES, defense_settings={"xi": 0.25})
    add_audit(store, "irnd", SLOW_SUCCESSES, price={"acc_drop": 1.0})
    add_audit(store, "costly", {}, price={"acc_drop": 5.0})
    add_audit(store, "rejecting", {}, price={"refused": 5.0})
    summary, namespace = summarize_audit(store), {"model": None}
    assert summary.advice.conclusion.startswith("Switch on “GCD (xi=0.25)”. It delays")
    monkeypatch.setattr("gcdbench.defend", lambda model, defense: defense, raising=False)
    exec(summary.code, namespace)
    assert namespace["served"] == defenses.GCD(xi=0.25)


def test_deployment_fitted_chain_omits_learned_settings(store):
    def describe_chain(threshold):
        gate = {"class": "Gate", "mean": f"{threshold:016x}", "threshold": threshold}
        first_stage = {
            "class": "Guard",
            "module": "mine",
            "code": 16 * "c",
            "size": 5,
            "gate": gate,
        }
        return {"class": "Chain", "first": first_stage, "then": {"class": "TopK", "k": 3}}

    add_audit(store, "none", FAST_SUCCESSES)
    for threshold in (1, 2):
        add_audit(store, "label_only", SLOW_SUCCESSES, defense_settings=describe_chain(threshold))
    assert list(build_verdict_frame(store.read_runs()).index) == [
        "none",
        "label_only",
        "label_only (earlier 1)",
    ]
    assert summarize_audit(store).code.splitlines()[1:3] == [
        "from gcdbench.defenses import Chain, TopK",
        "from mine import Guard",
    ]
    assert re.findall("(?m)^defense = (.*)", summarize_audit(store).code) == [
        "Chain(first=Guard(size=5), then=TopK(k=3))",
        "defense.fit(model, held_out_images, held_out_labels)",
    ]


@pytest.mark.parametrize(
    ("undefended_successes", "defended_successes", "sample_count", "expected"),
    [
        (FAST_SUCCESSES, FAST_SUCCESSES, 20, "None of these defenses helps"),
        (
            assign_query(4, ALL_IMAGES),
            assign_query(4, ALL_IMAGES) | assign_query(49, range(5)),
            20,
            "too few images",
        ),
        (FAST_SUCCESSES, SLOW_SUCCESSES, 5, "too few images"),
        ({}, {}, 20, "No attack succeeded"),
        (FAST_SUCCESSES, {}, 20, "delays the tested attacks"),
    ],
)
def test_headline_without_surrogate_matches_rows(
    store, undefended_successes, defended_successes, sample_count, expected
):
    add_audit(store, "none", undefended_successes, samples=sample_count)
    add_audit(store, "gcd", defended_successes, samples=sample_count)
    assert expected in summarize_audit(store).to_text().splitlines()[2]


def test_comparison_near_chance_is_never_stronger(store):
    add_audit(store, "none", FAST_SUCCESSES)
    add_audit(store, "constant", {}, price={"accuracy": 12.0, "acc_drop": 78.0})
    assert set(summarize_audit(store).audit.pairs.outcome) == {"near chance"}
    assert summarize_audit(store).recommendation.choice is None


@pytest.fixture
def run_check(store, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "gcdbench.report.documents.audit_outputs.render_page", lambda *_, **__: "page"
    )

    def get_exit_status(directories, fail_above, *extra_outcomes, worker_error=None):
        outcomes = [{"cell": "a", "stored": str(directory)} for directory in directories] + list(
            extra_outcomes
        )
        outcomes += [{"cell": "b", "failed": str(worker_error)}] if worker_error else []
        command = Command([], [[]], store.root, tmp_path / "logs", True, fail_above)
        status = print_results(command, [outcome | {"defense": "gcd"} for outcome in outcomes])
        assert json.loads((store.root / "verdicts.json").read_text())["passed"] == (status == 0)
        return status

    return get_exit_status


def test_threshold_check_defense_requested_ignores_baseline(store, run_check, capsys):
    undefended_directories, defended_directories = (
        add_audit(store, "none", FAST_SUCCESSES),
        add_audit(store, "gcd", assign_query(9, range(5))),
    )
    notice = {"cell": "a", "stored": str(undefended_directories[0]), "notice": "Reused."}
    assert run_check(undefended_directories + defended_directories, 25, notice, notice) == 0
    output = capsys.readouterr()
    assert "Switch on “GCD”" in output.out
    assert output.err == "Note: Reused.\n"
    assert (store.root / "report.html").exists()
    assert [
        run_check(undefended_directories + defended_directories, 24),
        run_check(undefended_directories, 99),
    ] == [3, 3]
    constant_directories = add_audit(store, "constant", {}, price={"accuracy": 10.0})
    assert run_check(constant_directories, 50) == 3


def test_threshold_check_incomplete_audit_returns_error(store, run_check):
    run_directories = add_audit(store, "gcd", {})
    assert run_check(run_directories, 50) == 0
    assert run_check(run_directories[:2], 50) == run_check([], 50) == 1
    assert run_check(run_directories, 50, {"cell": "b", "failed": "Broke."}) == 1
    assert run_check(run_directories, 50, worker_error=RuntimeError()) == 1
    assert run_check(add_audit(store, "irnd", {}, stopped={0: 3}), 50) == 1
    assert run_check(add_audit(store, "label_only", {}, rows={"attacked": False}), 50) == 1
    assert (
        run_check([add_run(store, "few", "reverse", {}, skipped=["square_linf", "resend"])], 50)
        == 0
    )
    rows_path = run_directories[0] / "rows.csv"
    rows_path.write_text("".join(rows_path.read_text().splitlines(True)[:-1]))
    assert run_check(run_directories, 50) == 1


def test_recommendation_few_extra_queries_is_ineffective(store):
    add_audit(store, "none", assign_query(1, ALL_IMAGES))
    add_audit(store, "irnd", assign_query(3, ALL_IMAGES))
    assert summarize_audit(store).advice.conclusion.startswith("None of these defenses helps")


def test_verdict_high_rejection_rate_is_near_chance(store):
    add_audit(store, "none", FAST_SUCCESSES)
    add_audit(store, "rejecting", {}, price={"refused": 95.0})
    assert build_verdict_frame(store.read_runs()).against_undefended["rejecting"] == "near chance"
