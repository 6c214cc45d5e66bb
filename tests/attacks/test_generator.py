"""Attacks written as one generator per image."""

import numpy as np
import pytest
import torch
from support.synthetic_losses import build_answer, start_attack

from gcdbench.attacks import OneImageAttack
from gcdbench.errors import InputError


class BranchingAttack(OneImageAttack):
    def search(self, s):
        answer = yield s.clean + s.t / 100
        if answer.fooled:
            yield s.clean - 0.25


def test_one_image_attack_branching_search_runs_per_image_and_restarts():
    attack, queries = BranchingAttack(), []
    s = start_attack(attack)
    for _ in range(3):
        queries.append(attack.ask(s)[:, 0, 0, 0] - 0.5)
        attack.tell(s, build_answer([1, -1, -1]))
    expected = torch.tensor([[0, 0, 0], [-0.25, 0.01, 0.01], [0.02, 0.02, 0.02]])
    assert torch.allclose(torch.stack(queries), expected, atol=1e-6)
    s.select_rows(np.array([1, 0]))
    assert (attack.ask(s)[:, 0, 0, 0] - 0.5).tolist() == pytest.approx([0.03, -0.25], abs=1e-6)


def test_one_image_attack_empty_search_raises():
    class EmptyAttack(OneImageAttack):
        def search(self, s):
            yield from ()

    with pytest.raises(InputError, match="without yielding"):
        EmptyAttack().ask(start_attack(EmptyAttack()))
