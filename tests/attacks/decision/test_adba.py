"""The batched ADBA, against a sequential form of its pseudocode."""

from itertools import cycle

import pytest
import torch
from support.synthetic_losses import GRAY_IMAGES, collect_queries, make_label_oracle
from toy_models import CPU, create_generator

from gcdbench.attacks import ADBA, OneImageAttack
from gcdbench.attacks.decision.adba import A, B, D, E, estimate_median_radius, get_block_pairs


def bisect_median_radius(low, high, radius):
    def integrate_density(reduction):
        return A * (reduction + D) ** (1 - B) / (1 - B) + E * reduction

    lower_bound, upper_bound, reduction = 1 - high / radius, 1 - low / radius, 0.0
    median_mass = (integrate_density(lower_bound) + integrate_density(upper_bound)) / 2
    while upper_bound - lower_bound > 1 / 600:
        reduction = (lower_bound + upper_bound) / 2
        is_below = integrate_density(reduction) < median_mass
        lower_bound, upper_bound = (
            (reduction, upper_bound) if is_below else (lower_bound, reduction)
        )
    return (1 - reduction) * radius


def filter_adversarial_directions(s, directions, radius):
    adversarial_directions = []
    for direction in directions:
        if (yield (s.clean + radius * direction).clamp(0, 1)).fooled:
            adversarial_directions.append(direction)
    return adversarial_directions


def compare_directions(s, pair, radius):
    low, high = 0.0, radius
    for round_index in range(8):
        middle = bisect_median_radius(low, high, radius)
        adversarial_directions = yield from filter_adversarial_directions(s, pair, middle)
        if len(adversarial_directions) == 1:
            return adversarial_directions[0], middle
        low, high = (low, middle) if adversarial_directions else (middle, high)
        if round_index >= 4 and high - low <= 2e-4:
            break
    return pair[0], high


class SequentialADBA(OneImageAttack):
    def search(self, s):
        signs, radius = torch.ones_like(s.clean), 1.0
        for start, middle, stop in cycle(get_block_pairs(signs.numel(), CPU).tolist()):
            pair = [signs.clone(), signs.clone()]
            pair[0].view(-1)[start:middle] *= -1
            pair[1].view(-1)[middle:stop] *= -1
            adversarial_directions = yield from filter_adversarial_directions(s, pair, radius)
            if len(adversarial_directions) == 2:
                signs, radius = yield from compare_directions(s, pair, radius)
            elif adversarial_directions:
                signs = adversarial_directions[0]


def test_block_pairs_odd_size_are_breadth_first_halves():
    assert get_block_pairs(3, CPU).tolist() == [[0, 2, 3], [0, 1, 2]]
    assert get_block_pairs(5, CPU).tolist() == [[0, 3, 5], [0, 2, 3], [3, 4, 5], [0, 1, 2]]


def test_median_radius_unit_interval_has_known_value():
    low, high, radius = torch.tensor([[0.0], [1], [1]], dtype=torch.float64)
    assert estimate_median_radius(low, high, radius).item() == 0.9326171875


def test_median_radius_any_interval_equals_bisection():
    radius, position, exponent = torch.rand(
        3, 300, dtype=torch.float64, generator=create_generator()
    )
    high = radius * position
    low = high * (1 - 1e-4**exponent)
    low[0], low[1] = high[0], radius[1]  # an empty and an inverted interval
    expected = list(map(bisect_median_radius, low.tolist(), high.tolist(), radius.tolist()))
    assert estimate_median_radius(low, high, radius).tolist() == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize(("threshold", "noise"), [(0.5, 0), (0.5, 0.3), (-9, 0), (0, 5)])
def test_adba_batch_queries_same_points_as_sequential_form(threshold, noise):
    clean_images = torch.rand(GRAY_IMAGES.shape, generator=create_generator())
    batched_queries, sequential_queries = (
        collect_queries(attack, make_label_oracle(threshold, noise), 300, clean_images)
        for attack in (ADBA(), SequentialADBA())
    )
    assert torch.equal(batched_queries, sequential_queries)
