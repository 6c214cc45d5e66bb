"""Sparse-RS: its schedule, its colors, and a loss whose optimum is known."""

import pytest
import torch
from support.synthetic_losses import (
    build_logits,
    collect_queries,
    count_changed_pixels,
    make_gray_images,
    make_linear_loss,
)
from toy_models import load_attack_config, trace_attack

from gcdbench.attacks import SparseRS
from gcdbench.defenses import NoDefense
from gcdbench.engine.trial import Trial


@pytest.mark.parametrize(
    ("targeted", "expected_counts"),
    [(False, [12, 10, 7, 7, 6, 5, 4, 3]), (True, [4, 3, 2, 2, 2, 1, 1, 1])],
)
def test_sparse_rs_swap_count_follows_schedule(targeted, expected_counts):
    images = make_gray_images(1, (3, 24, 24))
    queries = collect_queries(
        SparseRS(k=201, schedule_length=20),
        lambda points, _: build_logits(torch.tensor([1.0 if targeted else -1.0])),
        18,
        images,
        targeted=targeted,
    )
    assert (count_changed_pixels(queries, images) == 201).all()
    assert set(queries.unique().tolist()) == {0, 0.5, 1}
    steps = [1, 2, 3, 4, 8, 12, 16, 17]
    assert (count_changed_pixels(queries[steps], queries[0])[:, 0] / 2).tolist() == expected_counts


def test_sparse_rs_single_swap_never_keeps_clean_color():
    images = torch.zeros(4, 3, 4, 4)
    queries, _ = trace_attack(SparseRS(k=1), images, lambda *_: -1, 40)
    assert (count_changed_pixels(queries[1:], images) == 1).all()
    assert len(queries[1:].sum((3, 4)).flatten(0, 1).unique(dim=0)) == 7


def test_sparse_rs_linear_loss_finds_best_pixels_and_colors():
    weights = torch.tensor([[[0.1, -3, 0.2], [0.3, 0.1, -0.1], [2, 0.2, -0.4]]])
    attack, compute_loss = SparseRS(k=2), make_linear_loss(weights)
    _, s = trace_attack(
        attack, make_gray_images(3, (1, 3, 3)), lambda *query: compute_loss(*query) - 5, 150
    )
    expected = torch.tensor([[[0.5, 0, 0.5], [0.5, 0.5, 0.5], [1, 0.5, 0.5]]])
    assert (attack.get_current_point(s) == expected).all()


@pytest.mark.parametrize(
    ("loss", "targeted", "expected_loss"),
    [(None, False, "log_margin"), (None, True, "cross_entropy"), ("reverse", True, "reverse")],
)
def test_sparse_rs_loss_defaults_to_authors(loss, targeted, expected_loss):
    trial = Trial(defense=NoDefense(), attack=SparseRS(loss=loss), queries=1, targeted=targeted)
    assert trial.loss == expected_loss


def test_sparse_rs_config_schedule_spans_query_budget():
    assert load_attack_config("sparse_rs_l0", "queries=5000").schedule_length == 5000
