"""The Bandit attack, on synthetic losses."""

import torch
from support.synthetic_losses import make_gray_images
from toy_models import trace_attack

from gcdbench.attacks import Bandit


def test_bandit_first_step_matches_formula():
    attack = Bandit(eps=0.25, prior_size=2, kappa=0.5, sigma=0.1, eta=0.02)
    queries, s = trace_attack(
        attack, make_gray_images(1, (1, 4, 4)), lambda _, step: [3.0, 1.0][step], 2
    )
    upsampled_noise = s.noise.repeat_interleave(2, 2).repeat_interleave(2, 3)
    probe = 0.1 * upsampled_noise / upsampled_noise.norm()
    assert torch.allclose(queries, torch.stack([0.5 + probe, 0.5 - probe]))
    assert torch.allclose(s.prior, torch.tanh(0.5 * 2 * s.noise))
    assert torch.allclose(s.x, 0.5 + 0.02 * upsampled_noise.sign())
