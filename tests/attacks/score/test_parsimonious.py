"""The parsimonious attack, on losses whose optimum is known."""

import pytest
import torch
from support.synthetic_losses import make_gray_images, make_linear_loss
from torch import nn
from toy_models import create_generator, trace_attack

from gcdbench import evaluate
from gcdbench.attacks import EOT, Parsimonious
from gcdbench.attacks.score.parsimonious import Vertex, flip_best_blocks


def run_sweep(losses_by_flipped_set, block_count):
    """Return the sets of flipped blocks that one sweep queries, and the set that it ends with."""
    vertex = Vertex(
        make_gray_images(1, (1, 1, block_count)), torch.full((1, 1, 1, block_count), -0.1), 0
    )

    def name_flipped_blocks(point):
        return "".join("abcd"[index] for index in (point.flatten() > 0.5).nonzero())

    sweep = flip_best_blocks(vertex, [(0, 0, column, 1) for column in range(block_count)])
    queried_sets, loss = [], None
    with pytest.raises(StopIteration):
        while True:
            queried_sets.append(name_flipped_blocks(sweep.send(loss)))
            loss = losses_by_flipped_set[queried_sets[-1]]
    return queried_sets, name_flipped_blocks(vertex.build_point())


def test_flip_best_blocks_stale_gain_is_measured_again_and_put_back():
    losses = {"a": 5, "b": 4, "c": 3, "d": -2, "ab": 6, "ac": 8, "abc": 7}
    assert run_sweep(losses, 4) == (["a", "b", "c", "d", "ab", "ac", "abc"], "ac")


def test_flip_best_blocks_only_negative_gains_flips_best_block():
    assert run_sweep({"a": -2, "b": -1, "ab": -3}, 2) == (["a", "b", "ab"], "b")


def test_flip_best_blocks_rejected_query_is_not_flipped():
    assert run_sweep({"a": torch.nan, "b": 2, "c": 1, "bc": torch.nan}, 3)[1] == "b"


def test_parsimonious_linear_loss_reaches_exact_optimum():
    weights = torch.randn(2, 5, 6, generator=create_generator())
    queries, _ = trace_attack(
        Parsimonious(eps=0.1, side=2),
        make_gray_images(1, (2, 5, 6)),
        make_linear_loss(weights),
        220,
    )
    assert torch.allclose(queries[0], torch.tensor(0.4))
    assert ((queries - 0.5).sign() == weights.sign()).flatten(1).all(1).any()


@pytest.mark.parametrize(("image_side", "expected_side"), [(32, 4), (224, 32)])
def test_parsimonious_default_side_matches_authors(image_side, expected_side):
    images = make_gray_images(1, (3, image_side, image_side))
    queries, _ = trace_attack(Parsimonious(), images, lambda *_: 0, 2)
    assert (queries[0] != queries[1]).sum() == expected_side**2


def test_parsimonious_targeted_run_reaches_class_that_is_not_runner_up():
    linear = nn.Linear(4, 3).requires_grad_(False)
    linear.weight.copy_(torch.tensor([[0.0, 0, 0, 0], [0, 0, 0, 0], [10, -10, 10, -10]]))
    linear.bias.copy_(torch.tensor([0, -0.1, -3.9]))  # class 2 wins at one vertex only
    result = evaluate(
        nn.Sequential(nn.Flatten(), linear),
        make_gray_images(1, (1, 2, 2)),
        [0],
        attack=EOT(attack=Parsimonious(eps=0.1), k=1),
        targets=[2],
        queries=20,
    )
    assert result.trial.loss == "cross_entropy"
    assert result.adversarial.flatten().tolist() == pytest.approx([0.6, 0.4, 0.6, 0.4])
