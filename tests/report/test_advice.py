"""The claims that rest on the white-box reference, in every output."""

import json
import re
from html import unescape

import pytest
from report_helpers import create_check, find_each_table
from synthetic_runs import SUITE, add_audit, add_reference, add_run, assign_query

from gcdbench.report.audit.advice import Advice, format_percent
from gcdbench.report.audit.groups import group_audits
from gcdbench.report.documents import notebook
from gcdbench.report.documents.audit_outputs import write_audit_outputs
from gcdbench.report.results import load_results_frame

SAMPLES = {"samples": 40}


def add_effective_defense(store, fooled_count, apgd_indices=None):
    """The black-box attacks fool 16 of 40 images without the defense, and 2 with it."""
    fields = dict(SAMPLES)
    if fooled_count is not None:
        fields |= add_reference(store, apgd_indices or range(fooled_count), 40)
    add_audit(store, "none", assign_query(1, range(16)), **fields)
    add_audit(store, "gcd", assign_query(30, range(2)), **fields)


def get_advice(store):
    return Advice(group_audits(load_results_frame(store))[0])


def strip_markup(html):
    return " ".join(unescape(re.sub("<[^>]+>", " ", html)).split())


@pytest.mark.parametrize(
    ("fooled_count", "effect", "range_text"),
    [
        (19, "holds", "from 5% (this audit) to 48% (the white-box reference)"),
        (20, "delays", "from 5% (this audit) to 50% (the white-box reference)"),
        (None, "delays", "from 5% to 100%"),
    ],
)
def test_conclusion_reference_decides_effect(store, fooled_count, effect, range_text):
    add_effective_defense(store, fooled_count)
    advice = get_advice(store)
    assert f"It {effect} " in advice.conclusion
    assert range_text in advice.conclusion
    assert ("91.7% to 73.1%" in advice.next_step) == (effect == "delays")
    check = create_check(store, 49)
    effects = {row["defense"]: row["effect"] for row in json.loads(check.to_json())["verdicts"]}
    assert effects == {"none": None, "gcd": effect}
    assert check.passed
    assert bool(check.warnings) == (effect == "delays")


def test_conclusion_every_image_fooled_gives_no_empty_range(store):
    add_audit(store, "none", assign_query(1, range(20)))
    add_audit(store, "gcd", assign_query(30, range(20)))
    assert get_advice(store).conclusion.endswith("their success rate is still 100%.")


def test_conclusion_masked_gradients_only_delays(store):
    add_effective_defense(store, 3, apgd_indices=[0, 1, 39])
    advice = get_advice(store)
    assert advice.audit.verdicts[advice.recommendation.choice].asr_white_box == 100 * 17 / 40
    assert "It delays" in advice.conclusion
    assert "at least 42%" in advice.exposure


def test_reference_surrogate_run_outside_audit_raises_it(store):
    add_audit(store, "none", assign_query(1, range(4)), **add_reference(store, range(10), 20))
    surrogates = [{"name": "resnet18", "weights": "w"}]
    add_run(store, "none", "copy", assign_query(1, range(12)), surrogates=surrogates)
    assert re.findall(r"\d+%", get_advice(store).exposure) == ["60%", "60%"]


@pytest.mark.parametrize("cost", [{"acc_drop": 0.3}, {"refused": 0.3}])
def test_recommendation_equal_strength_prefers_free_defense(store, cost):
    add_audit(store, "none", assign_query(1, range(20)))
    add_audit(store, "irnd", assign_query(30, range(2)), price=cost | {"l1_avg": 0.01})
    add_audit(store, "label_only", assign_query(30, range(2)))
    assert get_advice(store).recommendation.choice.name == "label_only"


@pytest.mark.parametrize(
    ("cost", "expected"), [({"refused": 40}, 60), ({"accuracy": 45}, 50), ({"accuracy": 89}, 90)]
)
def test_robust_accuracy_is_capped_by_accuracy_behind_defense(store, cost, expected):
    add_audit(store, "irnd", assign_query(30, range(2)), price=cost)
    (verdict,) = get_advice(store).audit.verdicts.values()
    assert verdict.robust_accuracy == pytest.approx(expected)


def test_reference_incomplete_record_is_not_reported(store):
    add_audit(store, "none", {}, **add_reference(store, [], 19))
    assert get_advice(store).audit.reference.missing_reason


def test_outputs_no_defense_helps_open_with_exposure_and_end_with_next_step(store):
    fields = add_reference(store, range(19), 20)
    add_audit(store, "none", assign_query(1, range(18)), **fields)
    add_audit(store, "gcd", assign_query(1, range(18)), price={"latency": 4.5}, **fields)
    advice, check = get_advice(store), create_check(store)
    assert re.findall(r"\d+%", advice.exposure) == ["90%", "95%"]
    assert "Train the model adversarially" in advice.next_step
    console_text = write_audit_outputs(store, check).rpartition("\n\nWrote")[0]
    page = (store.root / "report.html").read_text("utf-8")
    first_page = page[page.index("<h1>") : page.index("</section>")]
    for output in (console_text, first_page, notebook.render_audit_html(store.read_runs())):
        text = strip_markup(output)
        assert text.startswith(advice.exposure)
        assert text.endswith(advice.next_step)
        assert "Accuracy, % Latency, ×" in text
        assert " 90.0 4.5 " in text
    assert json.loads(check.to_json())["advice"][0]["next_step"] == advice.next_step


def test_next_step_no_black_box_success_on_exposed_model_is_adversarial_training(store):
    add_audit(store, "none", {}, **add_reference(store, range(20), 20))
    assert "Train the model adversarially" in get_advice(store).next_step


def test_text_required_attack_skipped_gives_reason(store):
    reasons = {"evasion": "There are 3 spare images.", "copy": "It has no surrogate."}
    fields = {"skipped": list(reasons), "skip_reasons": reasons}
    add_audit(store, "none", {}, **fields)
    add_audit(store, "guard", {}, refuses=True, **fields)
    text = " ".join(notebook.render_audit_text(store.read_runs()).split())
    assert "The attack evasion does not apply against guard: There are 3 spare images." in text
    assert "no surrogate" not in text


def test_skipped_general_attack_has_its_reason_only_in_the_details(store):
    name = SUITE["always"][-1]
    add_audit(store, "none", {})
    fields = {"skipped": [name], "skip_reasons": {name: "It needs a transform."}}
    for attack in SUITE["always"][:-1]:
        add_run(store, "guard", attack, {}, **fields)
    text = " ".join(notebook.render_audit_text(store.read_runs()).split())
    assert "details name the attacks that do not apply" in text
    assert "needs a transform" not in text
    (table,) = find_each_table(store, "audit")
    assert f"The attack {name} does not apply against guard: It needs a transform." in table.notes


def test_text_partial_audit_without_baseline_states_exposure(store):
    add_run(store, "gcd", "reverse", assign_query(1, range(5)))
    advice = get_advice(store)
    assert advice.exposure.startswith("Behind “GCD”, black-box attacks fool the model on 25%")
    assert "experiment=audit" in advice.next_step


def test_format_percent_near_a_threshold_keeps_decimals():
    percents = [0, 0.2, 49.8, 50, 62.4, 99.9, 100]
    expected = ["0%", "0.20%", "49.80%", "50%", "62%", "99.90%", "100%"]
    assert list(map(format_percent, percents)) == expected
