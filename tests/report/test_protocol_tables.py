"""Tables name their protocol, solver and losses, and compare the two protocols."""

import pytest
from report_helpers import build_successes, find_each_table, find_tables
from scipy.stats import chi2_contingency
from synthetic_runs import add_audit, add_run

from gcdbench.report.statistics import run_two_proportion_test

GCD_LOSS_FIELDS = {"loss": "prob_margin", "usual_loss": "prob_margin"}


def test_paper_tables_name_protocol_solver_and_losses(store):
    add_run(store, "gcd", "square_linf", build_successes(5), judging="paper", **GCD_LOSS_FIELDS)
    add_run(store, "rls", "square_linf", build_successes(9), judging="paper")
    tables = find_each_table(store, "table1", "beside1", "comparison1", "agreement1", "vs-gcd")
    for table in tables:
        assert table.title.endswith("paper protocol")
        assert "GCD's solver: exact." in table.notes
        assert "Loss: log_margin against Logit scaling; prob_margin against GCD." in table.notes
    assert tables[0].grid[2][2] == "25.0 / 19"  # 10 queries and 9 steps


def test_audit_table_names_protocol_and_solver(store):
    add_audit(store, "gcd", build_successes(5), defense_settings={"solver": "trust_constr"})
    (table,) = find_tables(store, "audit")
    assert "strict protocol" in table.title
    assert "GCD's solver: trust_constr." in table.notes


def test_overflowed_cell_is_marked_with_its_share(store):
    row_overrides = {"overflow_query": [0] * 5 + [8] * 15}
    add_run(store, "rls", "bandit_linf", build_successes(5), judging="paper", rows=row_overrides)
    add_run(store, "gcd", "bandit_linf", build_successes(6), judging="paper")
    for table in find_each_table(store, "table1", "beside1", "comparison1"):
        assert ["†" in row[-1] for row in table.grid[1:] if row[0]] == [True, False]
        assert any(note.startswith("†") and note.endswith("75.0%.") for note in table.notes)
        assert "†" not in table.to_latex()


def test_two_proportion_test_equals_chi_squared_test():
    expected = chi2_contingency([[30, 70], [387, 577]], correction=False).pvalue
    assert run_two_proportion_test(0.3, 100, 387 / 964, 964) == pytest.approx(expected)
    assert run_two_proportion_test(1, 20, 1, 964) == 1


def test_agreement_allows_for_sampling_error_of_paper(store):
    # The published 30.7 lies outside the interval of 340 in 1000, and 47.3 far from 550 in 1000.
    add_run(store, "gcd", "square_linf", build_successes(340), samples=1000)
    add_run(store, "rls", "square_linf", build_successes(550), samples=1000)
    assert find_tables(store, "agreement1")[0].data.agreeing.tolist() == [1, 1]


def test_protocol_gaps_pair_attacked_images_and_judge_gcd_lead(store):
    success_counts = {
        "gcd": {"eot": (3, 3), "pendulum": (6, 16)},
        "rls": {"eot": (5, 6), "pendulum": (9, 7)},
    }
    for defense, counts_by_attack in success_counts.items():
        for attack, (paper_count, strict_count) in counts_by_attack.items():
            row_overrides = {"attacked": [False] * 2 + [True] * 18}
            add_run(
                store,
                defense,
                attack,
                build_successes(paper_count),
                judging="paper",
                rows=row_overrides,
            )
            add_run(store, defense, attack, build_successes(strict_count))
    add_run(store, "none", "eot", build_successes(20))
    (table,) = find_tables(store, "protocols")
    assert table.data.gap.tolist() == pytest.approx(
        [100 * count_difference / 18 for count_difference in (10, -2, 1, 0)]
    )
    assert table.grid[1][-3:] == ["22.2", "77.8", "+55.6, p = 0.002"]
    notes = " ".join(table.notes)
    assert "Under Max(EOT, Pendulum), the lead of GCD does not survive strict: it is +16.7" in notes
    assert "the lead of GCD survives strict: it is +11.1 points under paper and +16.7" in notes
