"""Paired tests and confidence intervals for two defenses attacked on the same images."""

import sys
from math import log, nan, sqrt

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.special import bdtr, ndtr, stdtrit

from gcdbench.storage.records import Record

SIGNIFICANCE_LEVEL = 0.05
MIN_IMAGES = 10
"""The query ratio gets an interval only if the query counts differ on this many images."""
NOT_SIGNIFICANT = "cannot be told apart"
"""The value that CSV files and verdicts.json store for this outcome."""
BET_FRACTIONS = 0.5 ** np.arange(6)
BET_LOG_WEIGHTS = np.log(BET_FRACTIONS / BET_FRACTIONS.sum())
BISECTION_STEPS = 30


def compare_defenses(
    first_images: pd.DataFrame, second_images: pd.DataFrame, pair_count: int, budget: int
) -> Record:
    """Test whether the first defense is stronger than the second.

    Args:
        first_images: One row per image, with `success` and `effort`: the queries to success,
            capped at `budget`.
        second_images: The same for the other defense.
        pair_count: The number of comparisons for which the p-values are corrected.
        budget: The query budget.

    Returns:
        The columns of the `pairs` table.
    """
    first_images, second_images = first_images.align(second_images, join="inner")
    only_second_count, only_first_count, p_success = run_mcnemar_test(
        first_images.success, second_images.success
    )
    ratio = first_images.effort.mean() / second_images.effort.mean()
    first_efforts = first_images.effort.to_numpy(float)
    second_efforts = second_images.effort.to_numpy(float)
    low, high = compute_ratio_interval(first_efforts, second_efforts, budget)
    p_effort = _run_wilcoxon_test(first_efforts - second_efforts)
    p_success, p_effort = (
        _apply_bonferroni_correction(p_value, 2 * pair_count) for p_value in (p_success, p_effort)
    )
    is_stronger = (
        only_second_count > only_first_count if p_success < SIGNIFICANCE_LEVEL else ratio > 1
    )
    p_value = min(p_success, p_effort)
    direction = "stronger" if is_stronger else "weaker"
    return {
        "only_defense_fooled": only_first_count,
        "only_other_fooled": only_second_count,
        "harder": ratio,
        "harder_low": low,
        "harder_high": high,
        "p_fooled": p_success,
        "p_effort": p_effort,
        "p": p_value,
        "outcome": NOT_SIGNIFICANT if p_value >= SIGNIFICANCE_LEVEL else direction,
    }


def run_mcnemar_test(
    first_successes: pd.Series, second_successes: pd.Series
) -> tuple[int, int, float]:
    """Count the images that only the second, and only the first, fooled; add the two-sided p."""
    differences = first_successes.to_numpy(float) - second_successes.to_numpy(float)
    negative_count, positive_count = int((differences < 0).sum()), int((differences > 0).sum())
    one_sided_p = bdtr(min(negative_count, positive_count), negative_count + positive_count, 0.5)
    return negative_count, positive_count, _apply_bonferroni_correction(one_sided_p, 2)


def run_two_proportion_test(
    first_rate: float, first_count: float, second_rate: float, second_count: float
) -> float:
    """Return the two-sided p of the pooled z-test, for rates in [0,1] of independent samples."""
    pooled_rate = (first_rate * first_count + second_rate * second_count) / (
        first_count + second_count
    )
    variance = pooled_rate * (1 - pooled_rate) * (1 / first_count + 1 / second_count)
    return (
        1.0 if variance <= 0 else float(2 * ndtr(-abs(first_rate - second_rate) / sqrt(variance)))
    )


def compute_ci_half_width(standard_deviation: float, sample_count: float) -> float:
    """Return half the width of the 95% t interval of a mean of `sample_count` values."""
    return (
        standard_deviation
        / sqrt(sample_count)
        * stdtrit(sample_count - 1, 1 - SIGNIFICANCE_LEVEL / 2)
        if sample_count > 1
        else nan
    )


def compute_ratio_interval(
    first: NDArray[np.float64], second: NDArray[np.float64], budget: int
) -> tuple[float, float]:
    """Return a 95% confidence interval of E[first] / E[second], for paired counts in [1, budget].

    Each end holds with probability at least 97.5%, for any distribution and any sample size.
    Query counts are heavy-tailed: a rare image can dominate a mean and be absent from the sample,
    which the delta method and the bootstrap cannot allow for.
    """
    if np.count_nonzero(first != second) < MIN_IMAGES:
        return nan, nan
    lower_bound = _compute_ratio_lower_bound(first, second, budget)
    return lower_bound, 1 / _compute_ratio_lower_bound(second, first, budget)


def _compute_ratio_lower_bound(
    numerator: NDArray[np.float64], denominator: NDArray[np.float64], budget: int
) -> float:
    """Find the largest ratio r that a test by betting rejects as too small.

    If the true ratio is at most r, then x = (numerator / r - denominator) / budget has E[x] <= 0
    and x > -1. So prod(1 + f * x) has expectation at most 1 for each fraction f in [0, 1], and so
    has a weighted mean of those products. By Markov's inequality that mean reaches 1 / alpha with
    probability at most alpha. It decreases in r, which permits bisection.
    """
    low, high = 1 / budget, float(budget)
    for _ in range(BISECTION_STEPS):
        ratio = sqrt(low * high)
        payoffs = (numerator / ratio - denominator) / budget
        log_wealth = np.log1p(np.outer(BET_FRACTIONS, payoffs)).sum(1)
        if np.logaddexp.reduce(log_wealth + BET_LOG_WEIGHTS) >= -log(SIGNIFICANCE_LEVEL / 2):
            low = ratio
        else:
            high = ratio
    return low


def _run_wilcoxon_test(differences: NDArray[np.float64]) -> float:
    """Return the signed-rank test's p. Unlike a t-test, it is robust to a few large counts."""
    differences = differences[differences != 0]
    ranks = pd.Series(abs(differences)).rank().to_numpy() * np.sign(differences)
    if ranks.sum() * differences.sum() <= 0:  # the ranks and the mean must have the same sign
        return 1.0
    z_score = abs(ranks.sum()) / sqrt((ranks**2).sum())
    return 2 * max(ndtr(-z_score), 0.5 ** len(ranks))


def _apply_bonferroni_correction(p_value: float, test_count: int) -> float:
    """Correct `p_value` for `test_count` tests. An underflowed p becomes the least float."""
    return float(min(1.0, max(p_value * test_count, sys.float_info.min)))
