"""The GFCS attack, on synthetic losses."""

import pytest
from support.synthetic_losses import (
    EPS,
    GRAY_IMAGES,
    build_logits,
    collect_queries,
    compute_true_loss,
    run_surrogate,
)
from toy_models import build_small_network

from gcdbench.attacks import GFCS


@pytest.mark.parametrize(("sign", "step_count"), [(1, 6), (-1, 11)], ids=["aligned", "opposed"])
def test_gfcs_aligned_or_opposed_surrogate_increases_loss(sign, step_count):
    def serve_logits(points, step):
        return build_logits(sign * compute_true_loss(points) - 9)

    points = collect_queries(
        GFCS(eps=EPS, eta=0.02), serve_logits, step_count, surrogates=(run_surrogate,)
    )
    assert compute_true_loss(points[-1]).tolist() == pytest.approx([sign] * 6, abs=1e-4)


def test_gfcs_cached_jacobian_gives_same_queries(monkeypatch):
    network, forward_calls = build_small_network(classes=6), []

    def run_counting_surrogate(points):
        forward_calls.append(1)
        return network(points.expand(-1, 3, -1, -1))

    def collect_stalled_queries():
        return collect_queries(
            GFCS(eps=EPS),
            lambda query_points, _: build_logits(0 * compute_true_loss(query_points) - 9),
            60,
            surrogates=(run_counting_surrogate,),
        )

    points = collect_stalled_queries()
    assert len(forward_calls) == 12 * len(GRAY_IMAGES)
    monkeypatch.setattr("gcdbench.attacks.transfer.gfcs.MAX_JACOBIAN_CLASSES", 0)
    assert collect_stalled_queries().equal(points)
