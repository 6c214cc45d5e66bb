"""Convergence of decision-based attacks on a linear boundary."""

import pytest
from support.synthetic_losses import (
    EPS,
    GRAY_IMAGES,
    WEIGHTS,
    collect_queries,
    compute_true_loss,
    make_label_oracle,
    measure_best_loss,
)

from gcdbench.attacks import ADBA, HopSkipJump, OnLabels, SignFlip, Stairs, Weave


@pytest.mark.parametrize(
    "attack",
    [Stairs(eps=EPS, tile=5), OnLabels(attack=Weave(eps=EPS))],
    ids=lambda attack: type(attack).__name__,
)
def test_decision_attack_noisy_labels_reaches_boundary(attack):
    assert measure_best_loss(attack, make_label_oracle(0.6, noise_scale=0.03), 400) > 0.6


@pytest.mark.parametrize(
    "attack",
    [ADBA(eps=EPS), SignFlip(eps=EPS), HopSkipJump(eps=EPS), HopSkipJump(norm="l2", eps=0.7)],
    ids=lambda attack: f"{type(attack).__name__}-{attack.norm}",
)
def test_decision_attack_linear_boundary_approaches_minimum_distance(attack):
    points = collect_queries(attack, make_label_oracle(0.5), 900, GRAY_IMAGES[:1])[:, 0]
    min_distance = 0.5 * EPS * (1 if attack.norm == "linf" else WEIGHTS.norm(p=1) / WEIGHTS.norm())
    assert (
        attack.threat.distance(GRAY_IMAGES[:1], points[compute_true_loss(points) > 0.5]).min()
        < 1.3 * min_distance
    )
