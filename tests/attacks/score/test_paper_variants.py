"""The variants of Bandit and Square that the paper's code implements."""

import pytest
import torch
from toy_models import trace_attack

from gcdbench.attacks import Bandit, Square

GRAY_IMAGES = torch.full((2, 3, 30, 30), 0.5)


def trace_bandit(attack, first_probe_losses, step_count):
    def compute_loss(points, step):
        return 0 if step % 2 else first_probe_losses[step // 2]

    return trace_attack(attack, GRAY_IMAGES, compute_loss, 2 * step_count)


def test_float32_update_equals_exact_update_for_small_steps():
    _, exact_state = trace_bandit(Bandit(), [0.5, -0.3], 2)
    _, float32_state = trace_bandit(Bandit(float32_update=True), [0.5, -0.3], 2)
    torch.testing.assert_close(float32_state.prior, exact_state.prior)
    assert not float32_state.has_overflowed.any()


def test_float32_update_keeps_saturated_entries():
    attack = Bandit(float32_update=True, kappa=1)
    _, previous_state = trace_bandit(attack, [15], 1)
    _, next_state = trace_bandit(attack, [15, 15], 2)
    is_saturated = previous_state.prior.abs() == 1
    assert is_saturated.float().mean() > 0.3
    assert torch.equal(next_state.prior[is_saturated], previous_state.prior[is_saturated])


def test_float32_overflow_stops_image_after_one_partial_step():
    attack, losses = Bandit(float32_update=True, kappa=1), [100, 1, 1, 1]
    _, overflowed_state = trace_bandit(attack, losses, 1)
    queries, final_state = trace_bandit(attack, losses, 4)
    assert overflowed_state.has_overflowed.all()
    assert 0.7 < (overflowed_state.x != GRAY_IMAGES).float().mean() < 0.9  # P(100u < 88.7) = 0.81
    assert torch.equal(final_state.x, overflowed_state.x)
    assert queries.isfinite().all()
    assert not torch.equal(trace_bandit(Bandit(kappa=1), losses, 4)[1].x, overflowed_state.x)


@pytest.mark.parametrize("normalize_rows", [False, True])
def test_l2_start_tile_has_equal_row_norms_only_if_normalized(normalize_rows):
    attack = Square(norm="l2", normalize_rows=normalize_rows)
    queries, _ = trace_attack(attack, GRAY_IMAGES, lambda points, step: 0, 1)
    tile = (queries[0] - GRAY_IMAGES)[0, 0, :6, :6]
    norm_std = min(tile.norm(dim=axis).std() for axis in (0, 1))
    assert (norm_std < 1e-6) == normalize_rows


def test_normalized_rows_outweigh_old_perturbation_in_l2_proposals():
    def measure_old_weight(attack):
        """Return the mean cosine of a uniform perturbation and a proposal that replaces it."""
        _, s = trace_attack(attack, GRAY_IMAGES.repeat(32, 1, 1, 1), lambda points, step: 0, 1)
        s.x = s.clean + 1 / s.clean[0].numel() ** 0.5
        return (attack.propose(s) - s.clean).flatten(1).mean() * s.clean[0].numel() ** 0.5

    default_weight = measure_old_weight(Square(norm="l2", p_init=1))
    assert default_weight == pytest.approx(0.5**0.5, abs=0.08)
    paper_weight = measure_old_weight(Square(norm="l2", p_init=1, normalize_rows=True))
    assert paper_weight == pytest.approx(31**-0.5, abs=0.08)
