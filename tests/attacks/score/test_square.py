"""The Square attack, on synthetic losses."""

import pytest
import torch
from support.synthetic_losses import (
    compute_decreasing_loss,
    compute_increasing_loss,
    count_changed_pixels,
    make_gray_images,
)
from toy_models import trace_attack

from gcdbench.attacks import Square
from gcdbench.attacks.score.square import build_bump, build_bump_pair


def test_square_linf_first_query_is_vertical_stripes():
    initial_delta = (
        trace_attack(Square(eps=0.25), make_gray_images(), compute_decreasing_loss, 1)[0][0] - 0.5
    )
    assert (initial_delta.abs() == 0.25).all()
    assert (initial_delta == initial_delta[:, :, :1]).all()
    assert (initial_delta[:, 0] != initial_delta[:, 1]).any()


def test_square_linf_window_area_halves_on_schedule():
    queries, _ = trace_attack(
        Square(eps=0.25, p_init=0.25), make_gray_images(64), compute_decreasing_loss, 54
    )
    changed_row_counts = (queries[1:] != queries[0]).any(2).any(-1).sum(-1)
    assert changed_row_counts.amax(1).tolist() == [8] * 11 + [6] * 40 + [4] * 2
    assert changed_row_counts.min() > 0


def test_square_linf_consecutive_queries_differ():
    queries, _ = trace_attack(
        Square(eps=0.25, p_init=0.01), make_gray_images(32, (1, 4, 4)), compute_increasing_loss, 30
    )
    assert (count_changed_pixels(queries[1:], queries[:-1]) == 1).all()


def test_square_equal_loss_is_not_accepted():
    losses = [0.0, 0.0, 1.0, 0.5, 1.0]
    queries, s = trace_attack(Square(), make_gray_images(), lambda _, step: losses[step], 5)
    assert torch.equal(s.x, queries[2])


def test_square_l2_proposal_keeps_norm_and_changes_two_windows():
    queries, _ = trace_attack(
        Square(norm="l2", eps=0.7), make_gray_images(), compute_increasing_loss, 20
    )
    assert torch.allclose((queries - 0.5).flatten(2).norm(dim=2), torch.tensor(0.7), atol=1e-5)
    changed_counts = ((queries[1:] - queries[:-1]).abs() > 1e-5).any(2).sum((2, 3))
    assert 25 < changed_counts.max() <= 50


def test_build_bump_small_size_matches_formula():
    expected_bump = torch.tensor([[1.0, 1, 1], [1, 5, 1], [1, 1, 1]])
    assert torch.allclose(
        build_bump(3, 3, torch.device("cpu")), expected_bump / expected_bump.norm()
    )
    pattern = build_bump_pair(5, torch.device("cpu"))
    assert (pattern[:2] > 0).all()
    assert (pattern[2:] < 0).all()
    assert pattern[:2].norm() == pytest.approx(pattern[2:].norm())
