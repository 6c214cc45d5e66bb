"""The coverage of the query ratio's confidence interval, by seeded simulation."""

import numpy as np
import pytest

from gcdbench.report.statistics import compute_ratio_interval

BUDGET = 1000
TRIAL_COUNT = 200


def create_population(distribution):
    """Return paired query counts of a defended and an undefended model."""
    rng, size = np.random.default_rng(0), 20_000
    if distribution == "rare_hard_images":
        undefended_queries = np.where(rng.random(size) < 0.03, 900, 2)
        defended_queries = np.full(size, BUDGET)
    elif distribution == "pareto":
        undefended_queries = np.ceil(rng.pareto(0.9, size))
        defended_queries = undefended_queries * rng.lognormal(2, 1, size)
    else:
        undefended_queries = rng.lognormal(2, 2, size)
        defended_queries = np.where(rng.random(size) < 0.7, BUDGET, undefended_queries + 1)
    return (
        counts.round().clip(1, BUDGET).astype(float)
        for counts in (defended_queries, undefended_queries)
    )


@pytest.mark.parametrize("image_count", [18, 100])
@pytest.mark.parametrize("distribution", ["rare_hard_images", "pareto", "lognormal"])
def test_ratio_interval_heavy_tails_covers_true_ratio(distribution, image_count):
    defended_queries, undefended_queries = create_population(distribution)
    true_ratio = defended_queries.mean() / undefended_queries.mean()
    sample_indices = np.random.default_rng(1).integers(
        len(defended_queries), size=(TRIAL_COUNT, image_count)
    )
    lower_bounds, upper_bounds = np.transpose(
        [
            compute_ratio_interval(defended_queries[indices], undefended_queries[indices], BUDGET)
            for indices in sample_indices
        ]
    )
    assert np.isfinite(lower_bounds).all()
    assert np.mean(lower_bounds > true_ratio) <= 0.025
    assert np.mean(upper_bounds < true_ratio) <= 0.025


def test_ratio_interval_large_sample_is_narrow():
    defended_queries, undefended_queries = create_population("lognormal")
    true_ratio = defended_queries.mean() / undefended_queries.mean()
    low, high = compute_ratio_interval(defended_queries, undefended_queries, BUDGET)
    assert 0.85 * true_ratio < low < true_ratio < high < 1.15 * true_ratio


def test_ratio_interval_strong_defense_has_lower_bound_above_one():
    low, _ = compute_ratio_interval(np.full(100, 1000.0), np.full(100, 4.0), BUDGET)
    assert 15 < low < 250
