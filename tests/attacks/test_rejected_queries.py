"""Attack behavior on rejected queries."""

import pytest
import torch
from support.synthetic_losses import (
    GRAY_IMAGES,
    LABELS,
    SMALL_BATCH,
    build_logits,
    collect_queries,
    compute_true_loss,
    run_surrogate,
)
from toy_models import trace_attack

from gcdbench.attacks import (
    ADBA,
    GFCS,
    NES,
    Answer,
    Auto,
    Bandit,
    BruSLe,
    HopSkipJump,
    Pendulum,
    RayS,
    Ruler,
    SignFlip,
    SignHunter,
    SimBA,
    SpectralFD,
    SpectralLabels,
    SpectralNES,
    SpectralRefine,
    Square,
    Stairs,
    State,
    Tiles,
    Weave,
)
from gcdbench.attacks.losses import LOSSES


def iterate_tensors(s):
    for value in vars(s).values():
        if isinstance(value, State):
            yield from iterate_tensors(value)
        elif isinstance(value, torch.Tensor):
            yield value


RANDOM_SEARCHES = [Square(), SignHunter(), SimBA(), Pendulum(attack=Square(), k=1)]


@pytest.mark.parametrize(
    "attack",
    [
        Tiles(opening=3),
        Stairs(),
        SpectralRefine(estimation_steps=30),
        SpectralFD(),
        SpectralLabels(),
        SpectralNES(),
        Weave(opening=3),
        Ruler(attack=Weave(), scouting=2),
        ADBA(),
        SignFlip(),
        HopSkipJump(probes=3),
        GFCS(),
    ],
    ids=lambda attack: type(attack).__name__,
)
def test_ask_after_rejections_returns_valid_images(attack):
    def serve_logits(points, step):
        return build_logits(compute_true_loss(points) * (torch.nan if step % 3 == 0 else 1))

    points = collect_queries(attack, serve_logits, 80, GRAY_IMAGES[:2], surrogates=(run_surrogate,))
    assert ((points >= 0) & (points <= 1)).all()


@pytest.mark.parametrize("loss", LOSSES)
def test_answer_rejected_query_is_not_adversarial_and_has_lowest_loss(loss):
    scores = torch.cat([torch.full((1, 6), torch.nan), torch.eye(6)[:2]]).double()
    answer = Answer(scores, LABELS + 1, loss=loss)
    assert answer.refused.tolist() == [True, False, False]
    assert answer.fooled.tolist() == [False, True, False]
    assert -torch.inf < answer.L[0] < answer.L[1:].min()


@pytest.mark.parametrize(
    "attack",
    [*RANDOM_SEARCHES, Bandit(), NES(q=2), BruSLe(), RayS(), Auto(attack=Square())],
    ids=lambda attack: type(attack).__name__,
)
def test_state_after_rejections_is_finite(attack):
    queries, s = trace_attack(
        attack, SMALL_BATCH, lambda _, step: -1 - step if step % 3 else torch.nan, 30
    )
    assert queries.isfinite().all()
    assert all(tensor.isfinite().all() for tensor in iterate_tensors(s))


@pytest.mark.parametrize("attack", RANDOM_SEARCHES, ids=lambda attack: type(attack).__name__)
def test_random_search_rejected_proposal_is_not_accepted(attack):
    queries, s = trace_attack(attack, SMALL_BATCH, lambda *_: torch.nan, 8)
    assert torch.equal(getattr(s, "inner", s).x, queries[0])
