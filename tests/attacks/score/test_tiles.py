"""The Tiles attack, on synthetic losses."""

import torch
from support.synthetic_losses import (
    EPS,
    build_logits,
    collect_queries,
    compute_true_loss,
    measure_best_loss,
)
from toy_models import create_generator

from gcdbench.attacks import Square, Tiles


def make_outlier_oracle():
    rng = create_generator()
    return lambda points, _: build_logits(
        (
            compute_true_loss(points) - 9 + 0.2 * torch.empty(len(points)).cauchy_(generator=rng)
        ).clamp(-25, 25)
    )


def test_tiles_outlier_noise_outperforms_square():
    assert measure_best_loss(Square(eps=EPS), make_outlier_oracle(), 300) < 0.7
    assert measure_best_loss(Tiles(eps=EPS, tile=5), make_outlier_oracle(), 300) > 0.85


def test_tiles_quantized_loss_needs_large_spread():
    def serve_quantized_logits(points, step):
        return build_logits((compute_true_loss(points) / 1.8).round() - 9)

    assert measure_best_loss(Tiles(eps=EPS), serve_quantized_logits, 200) < 0.6
    assert measure_best_loss(Tiles(eps=EPS, spread=4), serve_quantized_logits, 200) > 0.8


def test_tiles_rejected_query_leaves_distribution_unchanged():
    queries_after_rejections, queries_after_ties = (
        collect_queries(
            Tiles(),
            lambda x, t, odd_step_loss=odd_step_loss: build_logits(
                0 * compute_true_loss(x) + (odd_step_loss if t % 2 else -1)
            ),
            30,
        )
        for odd_step_loss in (torch.nan, -1)
    )
    assert torch.equal(queries_after_rejections, queries_after_ties)
