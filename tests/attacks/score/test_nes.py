"""The NES attack, on synthetic losses."""

import torch
from support.synthetic_losses import SMALL_BATCH, make_gray_images, make_linear_loss
from toy_models import trace_attack

from gcdbench.attacks import NES


def test_nes_after_2q_queries_takes_one_step():
    clean_images, compute_loss = make_gray_images(1, (1, 4, 4)), make_linear_loss(1)
    assert torch.equal(trace_attack(NES(q=3), clean_images, compute_loss, 5)[1].x, clean_images)
    assert torch.allclose(
        (trace_attack(NES(q=3), clean_images, compute_loss, 6)[1].x - clean_images).abs(),
        torch.tensor(0.01),
    )


def test_nes_pair_with_rejection_leaves_point_unchanged():
    _, s = trace_attack(
        NES(q=2), SMALL_BATCH, lambda _, step: torch.nan if step in (0, 3) else -1, 4
    )
    assert torch.equal(s.x, SMALL_BATCH)
