"""The Pendulum attack, on synthetic losses."""

import torch
from support.synthetic_losses import compute_decreasing_loss, make_gray_images
from toy_models import trace_attack

from gcdbench.attacks import Pendulum, Square


def test_pendulum_after_k_failures_reverses_and_accepts():
    attack = Pendulum(attack=Square(), k=3)
    queries, s = trace_attack(attack, make_gray_images(), compute_decreasing_loss, 4)
    assert torch.equal(s.inner.x, queries[0])
    queries, s = trace_attack(attack, make_gray_images(), compute_decreasing_loss, 5)
    assert torch.equal(s.inner.x, queries[4])
    assert (s.direction == -1).all()
