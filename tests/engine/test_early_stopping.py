"""Early stopping across attacks gives the verdict of the full runs with fewer queries."""

import numpy as np
import pandas as pd
import pytest
from commands import read_runs, run_cli
from torch import nn
from toy_models import build_small_network

from gcdbench import audit
from gcdbench.attacks import EOT, Pendulum, RayS, Square
from gcdbench.defenses import GCD, LabelOnly, OutputNoise

EPS = 0.015
ATTACKS = {
    "square": Square(eps=EPS),
    "reverse": Square(eps=EPS, loss="reverse"),
    "eot": EOT(attack=Square(eps=EPS), k=3),
    "pendulum": Pendulum(attack=Square(eps=EPS), k=3),
    "rays": RayS(eps=EPS),
}
DEFENSES = {"none": None, "gcd": GCD(), "noise": OutputNoise(sigma=0.3), "label": LabelOnly()}


def get_success_queries(stored_runs):
    """Return the queries to success, indexed by (defense, image), with a column per attack."""
    rows = pd.concat(
        stored_run.rows.assign(**stored_run.manifest["names"]) for stored_run in stored_runs
    )
    return rows[rows.success].pivot(index=["defense", "image"], columns="attack", values="queries")


def get_fastest_attacks(stored_runs):
    queries = get_success_queries(stored_runs)
    return queries.where(queries.eq(queries.min(axis=1), axis=0)).stack().dropna()


@pytest.mark.parametrize("batch_size", [None, 7])
def test_early_stopping_preserves_fastest_attacks(net, data, batch_size):
    options = {"defenses": DEFENSES, "attacks": ATTACKS, "queries": 60}
    early_stopped_audit = audit(net, *data, batch_size=batch_size, **options)
    full_audit = audit(net, *data, race=False, **options)
    assert get_fastest_attacks(early_stopped_audit.runs).equals(
        get_fastest_attacks(full_audit.runs)
    )
    assert get_fastest_attacks(full_audit.runs).nunique() > 10
    assert early_stopped_audit.calls["evaluated"] < 0.8 * full_audit.calls["evaluated"]
    for column in ("asr", "effort"):
        assert early_stopped_audit.verdicts[column].equals(full_audit.verdicts[column])
    assert 0 < early_stopped_audit.verdicts.asr.min() < 100


def test_stopped_rows_are_completed_without_early_stopping(net, data, tmp_path, monkeypatch):
    options = {"defenses": {"noise": DEFENSES["noise"]}, "attacks": ATTACKS, "queries": 40}
    early_stopped_audit = audit(net, *data, results_dir=tmp_path, **options)
    assert all(stored_run.has_all_rows for stored_run in early_stopped_audit.runs)
    assert not all(stored_run.complete for stored_run in early_stopped_audit.runs)
    monkeypatch.setattr("gcdbench.experiment.row_verification.CHECKED_ROW_COUNT", 0)
    repeated_audit = audit(net, *data, results_dir=tmp_path, **options)
    assert repeated_audit.calls["evaluated"] < 50
    completed_audit = audit(net, *data, results_dir=tmp_path, race=False, **options)
    full_audit = audit(net, *data, race=False, **options)
    for actual, expected in zip(completed_audit.runs, full_audit.runs, strict=True):
        pd.testing.assert_frame_equal(actual.rows, expected.rows)


class SurrogateSquare(Square):
    """Declares that it needs a surrogate."""

    needs = "surrogates"


def test_surrogate_attack_does_not_stop_other_attacks(net, data):
    query_attacks = {"square": ATTACKS["square"], "rays": ATTACKS["rays"]}
    all_attacks = query_attacks | {"assisted": SurrogateSquare(eps=EPS, p_init=0.5)}
    surrogate = nn.Sequential(nn.AvgPool2d(3, 1, 1), build_small_network())
    baseline_runs = audit(net, *data, attacks=query_attacks, queries=60).runs
    *query_runs, surrogate_run = audit(
        net, *data, attacks=all_attacks, queries=60, surrogates=[surrogate]
    ).runs
    assert get_fastest_attacks(query_runs).equals(get_fastest_attacks(baseline_runs))
    assert "assisted" in get_fastest_attacks([*query_runs, surrogate_run]).index.get_level_values(
        "attack"
    )
    assert surrogate_run.rows.stopped.any()


@pytest.mark.parametrize(
    ("surrogate", "message"),
    [(build_small_network(), "just as the model"), (build_small_network(3), "same classes")],
)
def test_invalid_surrogate_raises(net, data, surrogate, message):
    with pytest.raises(ValueError, match=message):
        audit(net, *data, attacks=ATTACKS, surrogates=[surrogate])


def test_audit_false_label_declaration_raises(net, data):
    class FalseLabelClaimDefense(LabelOnly):
        def reshape(self, logits, rng):
            return super().reshape(logits + 0.01 * logits.new_tensor(np.arange(10)), rng)

    with pytest.raises(ValueError, match="preserves_label"):
        audit(net, *data, defenses={"liar": FalseLabelClaimDefense()}, attacks=ATTACKS, queries=2)


def test_command_line_early_stopping_applies_overrides(user_directory):
    overrides = (
        "defense=gcd",
        "attack=square_linf,reverse,pendulum",
        "attack.eps=0.03",
        "attack.k=4",
    )
    assert run_cli(*overrides, "race=true") == 0
    assert run_cli(*overrides, "results_dir=full") == 0
    assert any(stored_run.rows.stopped.any() for stored_run in read_runs())
    assert [stored_run.directory.name for stored_run in read_runs()] == [
        stored_run.directory.name for stored_run in read_runs("full")
    ]
    assert get_fastest_attacks(read_runs()).equals(get_fastest_attacks(read_runs("full")))
