"""The losses of an Answer."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from toy_models import create_generator

from gcdbench.attacks import Answer
from gcdbench.attacks.losses import LOSSES, compute_log_margin, compute_scale_free_loss


def test_losses_known_scores_match_formulas():
    scores = torch.tensor([[0.4, 0.25, 0.2, 0.1, 0.04, 0.01]], dtype=torch.float64)
    log_scores, label = scores[0].log(), torch.tensor([0])
    assert {name: Answer(scores, label, loss=name).L.item() for name in LOSSES} == pytest.approx(
        {
            "log_margin": (log_scores[1] - log_scores[0]).item(),
            "prob_margin": -0.15,
            "reverse": 0.15,
            "cross_entropy": -log_scores[0].item(),
            "tail": log_scores[2:4].mean().item(),
            "scale_free": ((log_scores[1] - log_scores[0]) / log_scores.std()).item(),
        }
    )
    targeted_answer = Answer(scores, torch.tensor([3]), targeted=True, loss="prob_margin")
    assert targeted_answer.L.item() == pytest.approx(-0.3)


@given(st.floats(0.01, 10), st.integers(0, 1000))
def test_scale_free_loss_scaled_logits_is_invariant(scale, seed):
    logits = 5 * torch.randn(4, 10, dtype=torch.float64, generator=create_generator(seed))
    unscaled_answer, scaled_answer = (
        Answer(z.softmax(1), torch.arange(4)) for z in (logits, scale * logits)
    )
    assert torch.allclose(
        compute_scale_free_loss(unscaled_answer), compute_scale_free_loss(scaled_answer)
    )
    assert torch.allclose(
        scale * compute_log_margin(unscaled_answer), compute_log_margin(scaled_answer)
    )


@pytest.mark.parametrize("loss_name", LOSSES)
def test_losses_zero_or_tied_scores_are_finite(loss_name):
    scores = torch.stack([torch.eye(10)[0], torch.full((10,), 0.1)]).double()
    assert Answer(scores, torch.tensor([0, 0]), loss=loss_name).L.isfinite().all()
