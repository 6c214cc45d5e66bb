"""The SimBA attack, on synthetic losses."""

import pytest
import torch
from support.synthetic_losses import (
    compute_decreasing_loss,
    compute_increasing_loss,
    make_gray_images,
)
from toy_models import trace_attack

from gcdbench.attacks import SimBA


def test_simba_positive_step_follows_only_failed_negative_step():
    clean_images = make_gray_images(1, (1, 4, 4))
    failed_steps = (
        trace_attack(SimBA(), clean_images, compute_decreasing_loss, 5)[0][1:] - clean_images
    ).flatten(1)
    assert failed_steps.sum(1).tolist() == pytest.approx([-0.2, 0.2, -0.2, 0.2])
    assert torch.allclose(failed_steps[0], -failed_steps[1])
    accepted_points = trace_attack(SimBA(), clean_images, compute_increasing_loss, 4)[0]
    assert (accepted_points < clean_images).flatten(1).sum(1).tolist() == [0, 1, 2, 3]
