"""What the console, the page, the notebook views and verdicts.json claim about an audit."""

import json
import re
from pathlib import Path

import pytest
from report_helpers import create_check, summarize_audit
from synthetic_runs import QUERY_BUDGET, SUITE, add_audit, add_run, assign_query

from gcdbench.report.__main__ import write_report
from gcdbench.report.audit.groups import build_verdict_frame, group_audits
from gcdbench.report.documents import notebook
from gcdbench.report.documents.audit_outputs import write_audit_outputs
from gcdbench.report.documents.console import describe_results
from gcdbench.report.documents.data import ReportData
from gcdbench.report.overview.page import render_overview
from gcdbench.report.results import load_results_frame
from gcdbench.storage.catalog import get_audit_suite
from gcdbench.storage.store import Store

ALL_IMAGES = range(20)
FAST_SUCCESSES = {image: 1 + image % 4 for image in ALL_IMAGES}
LOOKALIKE_DESCRIPTION = {"class": "Lookalike"}
EXTENDED_ATTACK_LIST = SUITE | {"always": [*SUITE["always"], "new_attack"]}


def set_attack_list(monkeypatch, attack_list):
    monkeypatch.setattr("gcdbench.report.audit.coverage.get_audit_suite", lambda norm: attack_list)


def get_summary_text(store):
    return " ".join(summarize_audit(store).to_text().split())


def add_transfer_run(store, defense, successes, surrogate="resnet18", attack="copy"):
    surrogates = [{"name": surrogate, "weights": "w"}]
    add_run(store, defense, attack, successes, needs="surrogates", surrogates=surrogates)


@pytest.mark.parametrize("attack", ["copy", "unlisted_attack"])
def test_headline_surrogate_attack_succeeds_reports_its_rate(store, attack):
    add_audit(store, "none", FAST_SUCCESSES)
    add_audit(store, "gcd", {})
    assert "from 0% to 100%" in summarize_audit(store).advice.conclusion
    add_transfer_run(store, "gcd", assign_query(30, range(13)), attack=attack)
    assert summarize_audit(store).advice.conclusion == (
        "Switch on “GCD”. It delays the tested attacks: their success rate is 65% with a surrogate "
        "model. Without a white-box reference, expect anything from 65% to 100% from a new attack."
    )


def test_recommendation_surrogate_breaks_defense_chooses_another(store):
    add_audit(store, "none", FAST_SUCCESSES)
    add_audit(store, "gcd", {})
    add_transfer_run(store, "gcd", assign_query(1, ALL_IMAGES))
    assert summarize_audit(store).advice.conclusion == (
        "No defense is recommended. “GCD” delays query-only attacks, but the attack success rate "
        "with a surrogate model is 100%."
    )
    add_audit(store, "label_only", assign_query(30, ALL_IMAGES))
    verdicts = json.loads(create_check(store).to_json())["verdicts"]
    assert [verdict["defense"] for verdict in verdicts if verdict["advised"]] == ["label_only"]


def test_headline_only_surrogate_succeeds_does_not_deny_success(store):
    add_audit(store, "none", {})
    add_transfer_run(store, "none", assign_query(1, range(5)))
    assert "No attack succeeded" not in summarize_audit(store).advice.conclusion


def test_verdict_frame_several_surrogates_reports_strongest(store):
    add_audit(store, "gcd", {})
    add_transfer_run(store, "gcd", assign_query(1, range(2)), "first")
    add_transfer_run(store, "gcd", assign_query(1, range(9)), "second")
    assert build_verdict_frame(store.read_runs()).asr_surrogate["gcd"] == 45


def test_summary_no_success_reports_no_query_count(store):
    add_audit(store, "none", {})
    add_audit(store, "gcd", {})
    assert "needs" not in get_summary_text(store)
    assert {row["Mean queries, capped"] for row in summarize_audit(store).table.rows} == {
        "no success"
    }
    assert f">{QUERY_BUDGET}<" not in notebook.render_audit_html(store.read_runs())
    verdicts = json.loads(create_check(store).to_json())["verdicts"]
    assert [verdict["avg_queries"] for verdict in verdicts] == [None, None]


def test_summary_some_failures_averages_only_successes(store):
    add_audit(store, "none", assign_query(7, range(10)))
    assert "the fastest needs 7 queries on average" in get_summary_text(store)


def test_page_failed_defense_is_named_also_when_regenerated(store):
    add_audit(store, "none", FAST_SUCCESSES)
    check = create_check(store, 100, {"blacklight": "Out of <memory>."})
    assert "The audit of blacklight failed." in write_audit_outputs(store, check)
    assert check.passed is False
    page_path = store.root / "report.html"
    page = page_path.read_text("utf-8")
    assert "blacklight failed in the last audit: Out of &lt;memory&gt;." in page
    page_path.unlink()
    write_report(store, "page")
    assert page_path.read_text("utf-8") == page


def test_page_every_defense_failed_replaces_earlier_page(store):
    (store.root / "report.html").write_text("Switch on")
    write_audit_outputs(store, create_check(store, None, {"gcd": "Broke."}))
    page = (store.root / "report.html").read_text("utf-8")
    assert "gcd failed" in page
    assert "Switch on" not in page


@pytest.mark.parametrize(
    "description",
    [
        LOOKALIKE_DESCRIPTION,
        {"class": "Chain", "first": LOOKALIKE_DESCRIPTION, "then": {"class": "TopK"}},
    ],
)
def test_experimental_defense_strongest_is_marked_and_never_recommended(store, description):
    add_audit(store, "none", FAST_SUCCESSES)
    add_audit(store, "guard", assign_query(9, range(2)), defense_settings=description)
    summary = summarize_audit(store)
    assert (summary.recommendation.choice, summary.code) == (None, "")
    assert "experimental: do not deploy it" in summary.advice.conclusion
    rendered_texts = summary.to_text(), notebook.render_audit_html(store.read_runs())
    for rendered_text in (*rendered_texts, render_overview({".": ReportData.from_source(store)})):
        assert "guard (experimental)" in rendered_text
        assert "≥ 10.0 (3-30)" in rendered_text
        assert "only a lower bound" in " ".join(rendered_text.split())
    assert "guard (experimental)" in "".join(describe_results(load_results_frame(store)))
    check = create_check(store, 50)
    assert check.passed is False
    assert [verdict["experimental"] for verdict in json.loads(check.to_json())["verdicts"]] == [
        False,
        True,
    ]


def test_audit_attack_list_extended_keeps_verdict_without_advice(store, monkeypatch):
    add_audit(store, "none", FAST_SUCCESSES)
    add_audit(store, "gcd", assign_query(40, range(2)))
    original_verdicts = build_verdict_frame(store.read_runs())
    assert create_check(store, 50).passed
    set_attack_list(monkeypatch, EXTENDED_ATTACK_LIST)
    extended_verdicts = build_verdict_frame(store.read_runs())
    assert extended_verdicts.compare(original_verdicts).columns.unique(0).tolist() == [
        "not_run",
        "earlier_attack_list",
    ]
    assert extended_verdicts.not_run.tolist() == ["new_attack"] * 2
    assert "earlier attack list" in summarize_audit(store).advice.conclusion
    assert summarize_audit(store).code == ""
    assert "0.05 (earlier attack list)" in render_overview({".": ReportData.from_source(store)})
    check = create_check(store, 50)
    assert check.passed is False
    assert not any(verdict["advised"] for verdict in json.loads(check.to_json())["verdicts"])


def test_audit_new_attack_added_becomes_current(store, monkeypatch):
    set_attack_list(monkeypatch, EXTENDED_ATTACK_LIST)
    add_audit(store, "gcd", {})
    add_run(store, "gcd", "new_attack", {}, attack_lists=[EXTENDED_ATTACK_LIST])
    assert summarize_audit(store).audit.is_current


def test_audit_own_list_incomplete_stays_partial(store, monkeypatch):
    set_attack_list(monkeypatch, EXTENDED_ATTACK_LIST)
    for attack in SUITE["always"][:2]:
        add_run(store, "gcd", attack, {})
    assert group_audits(load_results_frame(store))[0].is_partial


def test_stored_audits_of_formats_1_and_2_attack_list_replaced_keep_verdicts(monkeypatch):
    frame = load_results_frame(Store(Path(__file__).parents[1] / "data/stored/audits"))

    def collect_verdicts():
        return {
            (re.sub("^earlier-", "", audit.name), defense): worst_case.images.success.mean()
            for audit in group_audits(frame)
            if not audit.is_partial
            for defense, worst_case in audit.worst_cases.items()
        }

    expected = collect_verdicts()
    set_attack_list(monkeypatch, get_audit_suite() | {"always": ["new_attack"]})
    assert sorted(expected.values()) == pytest.approx([42 / 49, 47 / 49, 1])
    assert collect_verdicts() == expected
