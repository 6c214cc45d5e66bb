"""Convergence of score-based attacks on a linear loss."""

import pytest
import torch
from support.synthetic_losses import make_gray_images, make_linear_loss
from toy_models import create_generator, trace_attack

from gcdbench.attacks import NES, Bandit, SimBA, Square


@pytest.mark.parametrize(
    "attack",
    [
        Bandit(eps=0.1, prior_size=4, kappa=1, delta=1, sigma=0.1),
        Bandit(norm="l2", eps=0.5, eta=0.03, prior_size=4, kappa=10, sigma=0.1),
        NES(eps=0.1, eta=0.02, q=10),
        NES(norm="l2", eps=0.5, eta=0.1, q=10),
        SimBA(eps=0.5, eta=0.1),
        Square(norm="l2", eps=0.5),
    ],
    ids=lambda attack: f"{type(attack).__name__}-{attack.norm}",
)
def test_score_attack_linear_loss_approaches_optimum(attack):
    weights = torch.randn(1, 4, 4, generator=create_generator())
    compute_loss = make_linear_loss(weights)
    queries, s = trace_attack(attack, make_gray_images(8, (1, 4, 4)), compute_loss, 400)
    optimum = attack.eps * weights.norm(p=1 if attack.norm == "linf" else 2)
    assert compute_loss(s.x, 0).mean() > 0.7 * optimum
    assert attack.threat.contains(make_gray_images(3200, (1, 4, 4)), queries.flatten(0, 1)).all()
