"""Step counts and skip reasons."""

from typing import ClassVar

import pytest

from gcdbench.attacks import EOT, NES, Bandit, BruSLe, HopSkipJump, Square, Tiles
from gcdbench.attacks.context import AttackContext


@pytest.mark.parametrize(
    ("attack", "expected_step_count"),
    [(Square(), 60), (Bandit(), 31), (NES(q=30), 2), (BruSLe(), 51), (EOT(attack=Square()), 6)],
)
def test_count_steps_61_queries_matches_paper(attack, expected_step_count):
    assert attack.count_steps(61) == expected_step_count


@pytest.mark.parametrize(
    ("attack", "is_applicable"),
    [(HopSkipJump(), False), (Bandit(), False), (NES(), True), (NES(sigma=1e-3), False)],
)
def test_skip_reason_probes_below_bit_depth_is_reported(attack, is_applicable):
    assert attack.get_skip_reason(AttackContext(10)) is None
    assert (attack.get_skip_reason(AttackContext(10, bits=8)) is None) == is_applicable


def test_declaration_subclass_constant_overrides_derived_value():
    class AnnotatedTiles(Tiles):
        probes_outside: ClassVar[bool] = True

    class UnannotatedTiles(Tiles):
        probes_outside = True

    assert (Tiles().probes_outside, Tiles(spread=2).probes_outside) == (False, True)
    for cls in AnnotatedTiles, UnannotatedTiles:
        assert cls().probes_outside is True
        assert "probes_outside" not in cls.model_fields
