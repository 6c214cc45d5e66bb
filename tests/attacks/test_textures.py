"""Texture initialization in Weave and Tiles."""

import pytest
from support.synthetic_losses import EPS, build_logits, collect_queries

from gcdbench.attacks import Tiles, Weave


@pytest.mark.parametrize("attack", [Weave(eps=EPS), Tiles(eps=EPS, opening=8)], ids=repr)
def test_initial_texture_row_sensitive_model_keeps_row_stripes(attack):
    def compute_row_contrast(points):
        return points.diff(dim=-2).mean(-1).abs().mean((-2, -1)).double() / (2 * EPS)

    points = collect_queries(
        attack, lambda points, _: build_logits(compute_row_contrast(points) - 9), 40
    )
    assert compute_row_contrast(points[30:]).mean() > 0.6
