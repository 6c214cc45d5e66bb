"""Delegation to a wrapped attack."""

from typing import ClassVar

import numpy as np
import pytest
import torch
from support.synthetic_losses import SMALL_BATCH
from toy_models import trace_attack

from gcdbench.attacks import EOT, BruSLe, Pendulum, RayS, SignHunter, Square
from gcdbench.attacks.context import AttackContext
from gcdbench.errors import InputError


def test_wrapper_same_field_name_keeps_inner_state_separate():
    class InstrumentedAttack(Square):
        def first(self, s):
            s.failure_count = torch.arange(len(s.clean)) + 70
            return super().first(s)

    _, s = trace_attack(
        Pendulum(attack=InstrumentedAttack()), SMALL_BATCH, lambda _, step: -step, 5
    )
    s.select_rows(np.array([1]))
    assert (s.inner.failure_count.tolist(), s.failure_count.tolist(), s.inner.t) == ([71], [4], 5)


def test_wrapper_eps_sets_innermost_attack():
    wrapper = EOT(attack=Pendulum(attack=Square(p_init=0.3)), eps="1/4")
    assert wrapper == EOT(attack=Pendulum(attack=Square(p_init=0.3, eps=0.25)))
    assert wrapper.eps == 0.25
    with pytest.raises(InputError, match="0-255"):
        EOT(attack=Square(), eps=8)
    with pytest.raises(InputError, match="no setting 'eps'"):
        EOT(attack=BruSLe(), eps=0.1)


def test_wrapper_declarations_equal_inner_declarations():
    class SurrogateSquare(Square):
        needs: ClassVar = "surrogates"

    decision_attack = EOT(attack=RayS())
    assert (
        decision_attack.labels_only
        and decision_attack.probes_outside
        and not decision_attack.can_target
    )
    assert EOT(attack=SurrogateSquare()).needs == "surrogates"
    assert "needs at least one surrogate" in EOT(attack=SurrogateSquare()).get_skip_reason(
        AttackContext(10)
    )
    relative_attack = Pendulum(attack=SignHunter(relative=True))
    assert relative_attack.needs_clean_scores
    assert relative_attack.simplify_for_deterministic_oracle() == Pendulum(attack=SignHunter())
