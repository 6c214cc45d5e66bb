"""The Auto attack, on synthetic losses."""

import pytest
import torch
from support.synthetic_losses import (
    EPS,
    build_logits,
    collect_queries,
    compute_true_loss,
    measure_best_loss,
)
from toy_models import create_generator

from gcdbench.attacks import Auto, Square
from gcdbench.attacks.adaptive.auto import PROBE_SCALES


def compute_noise_sensitive_loss(points):
    """Return a loss that also increases with the perturbation magnitude, as a real model's does."""
    return compute_true_loss(points) + (points - 0.5).abs().mean((1, 2, 3)) / EPS - 12


def make_random_scale_oracle():
    rng = create_generator()
    return lambda x, _: (
        build_logits(compute_noise_sensitive_loss(x))
        * (0.5 + 2 * torch.rand(len(x), 1, generator=rng))
    )


@pytest.mark.parametrize(
    ("serve_logits", "patience"),
    [
        (make_random_scale_oracle(), 1000),
        (
            lambda x, _: build_logits(
                0 * compute_true_loss(x) - 1, tail_offset=compute_noise_sensitive_loss(x)
            ),
            1000,
        ),
        (lambda x, _: build_logits(-24 - compute_noise_sensitive_loss(x)), 1000),
        (
            lambda x, t: build_logits(
                compute_noise_sensitive_loss(x)
                if t < len(PROBE_SCALES)
                else -24 - compute_noise_sensitive_loss(x)
            ),
            15,
        ),
    ],
    ids=["noise", "tail", "reversed", "reversed after the probes"],
)
def test_auto_distorted_scores_selects_informative_loss(serve_logits, patience):
    assert (
        measure_best_loss(Auto(attack=Square(eps=EPS), patience=patience), serve_logits, 300) > 0.8
    )


def test_auto_stall_on_correct_loss_keeps_loss():
    def serve_logits(points, step):
        return build_logits(compute_noise_sensitive_loss(points) + 9.5)

    queries = collect_queries(Auto(attack=Square(eps=EPS), patience=3), serve_logits, 300)
    points = queries[-50:].flatten(0, 1)
    assert compute_true_loss(points[(points - 0.5).abs().amax((1, 2, 3)) < 1.01 * EPS]).mean() > 0.7
