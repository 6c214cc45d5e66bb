"""The conversion of l∞ attacks to l2."""

import pytest
import torch
from support.synthetic_losses import make_gray_images
from toy_models import create_generator, trace_attack

from gcdbench.attacks import EOT, InL2, OARSSquare, OnLabels, Square, Weave
from gcdbench.errors import InputError


@pytest.mark.parametrize("eps", [0.002, 0.5])
def test_in_l2_vertex_query_uses_whole_budget_despite_clipping(eps):
    images = torch.rand(3, 1, 16, 16, generator=create_generator()).mul(0.8).add(0.1)
    images[:, :, :8] = 0
    attack = InL2(attack=Weave(opening=2), eps=eps)
    queries, _ = trace_attack(attack, images, lambda _, step: -step, 8)
    for points in queries:
        assert attack.threat.contains(images, points).all()
        assert attack.threat.distance(images, points).tolist() == pytest.approx([eps] * 3, rel=1e-3)


def test_in_l2_scaled_query_keeps_its_scale():
    images, attack = make_gray_images(), InL2(attack=OnLabels(attack=Weave()), eps=0.5)
    queries, _ = trace_attack(attack, images, lambda *_: -1, 1)
    assert attack.labels_only
    assert attack.threat.distance(images, queries[0]).tolist() == pytest.approx([1] * 4, rel=1e-4)


def test_in_l2_evasion_attack_queries_are_unchanged():
    images = make_gray_images(1, (1, 10, 10))
    queries, _ = trace_attack(InL2(attack=OARSSquare(), eps=2), images, lambda *_: -1, 3)
    expected, _ = trace_attack(OARSSquare(eps=0.2), images, lambda *_: -1, 3)
    assert torch.allclose(queries, expected)


def test_in_l2_eps_of_outer_wrapper_is_l2_budget():
    threat = EOT(attack=InL2(attack=Square()), eps=5).threat
    assert (threat.norm, threat.eps) == ("l2", 5)


def test_in_l2_inner_l2_attack_raises():
    with pytest.raises(InputError, match="must have norm=linf, got norm=l2"):
        InL2(attack=Square(norm="l2"))
