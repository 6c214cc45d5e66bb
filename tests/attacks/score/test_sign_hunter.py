"""The SignHunter attack, on synthetic losses."""

import torch
from support.synthetic_losses import build_answer, make_gray_images, make_linear_loss, start_attack
from toy_models import create_generator, trace_attack

from gcdbench.attacks import SignHunter


def test_sign_hunter_tied_losses_flip_blocks_in_hwc_order():
    queries, _ = trace_attack(
        SignHunter(eps=0.25), make_gray_images(1, (2, 2, 2)), lambda *_: 0.0, 5
    )
    signs = (queries[:, 0] - 0.5).sign().permute(0, 2, 3, 1).flatten(1)
    assert signs.tolist() == [
        [1] * 8,
        [-1] * 8,
        [1] * 4 + [-1] * 4,
        [1] * 8,
        [-1] * 2 + [1] * 6,
    ]


def test_sign_hunter_linear_loss_reaches_optimum():
    weights = torch.randn(3, 3, 3, generator=create_generator())
    _, s = trace_attack(
        SignHunter(eps=0.25), make_gray_images(1, (3, 3, 3)), make_linear_loss(weights), 70
    )
    assert torch.equal(s.x[0], 0.5 + 0.25 * weights.sign())


def test_sign_hunter_relative_subtracts_clean_loss():
    attack = SignHunter(relative=True)
    s = start_attack(attack)
    for L, clean_losses in ([-5, -5, -5], [-6, -6, -6]), ([-4, -4, -6], [-6, -4, -8]):
        queries = attack.ask(s)
        attack.tell(s, build_answer(L, clean_scores=build_answer(clean_losses).scores))
        s.t += 1
    assert (s.x == queries).all((1, 2, 3)).tolist() == [True, False, True]
