"""CGBA on linear decision boundaries, whose nearest point is known."""

import pytest
import torch
from scipy.fft import dctn
from support.synthetic_losses import build_logits, collect_queries, make_gray_images
from toy_models import create_generator

from gcdbench.attacks import CGBA
from gcdbench.attacks.dct import invert_dct
from gcdbench.attacks.decision.cgba import search_semicircle
from gcdbench.attacks.threat import normalize_l2


def test_invert_dct_matches_scipy():
    coefficients = torch.randn(1, 2, 3, 2, generator=create_generator())
    spectrum = dctn(invert_dct(coefficients, 6, 5).numpy(), axes=(2, 3), norm="ortho")
    expected = torch.nn.functional.pad(coefficients, (0, 3, 0, 3))
    assert spectrum == pytest.approx(expected.numpy(), abs=1e-5)


def test_search_semicircle_exact_normal_returns_nearest_boundary_point():
    clean, normal = make_gray_images(1, (1, 1, 2)), torch.tensor([[[[3.0, 0]]]])
    search = search_semicircle(clean, clean + torch.tensor([0.1, 0.3]), normal)
    with pytest.raises(StopIteration) as stop:
        point = next(search)
        while True:
            point = search.send(bool(point.flatten()[0] > 0.6))
    assert stop.value.value.flatten().tolist() == pytest.approx([0.6, 0.5], abs=1e-4)


def test_cgba_low_frequency_boundary_approaches_minimum_distance():
    images = make_gray_images(1, (3, 8, 8))
    normal = normalize_l2(invert_dct(torch.randn(1, 3, 2, 2, generator=create_generator()), 8, 8))

    def compute_margin(points):
        return ((points - 0.5) * normal).sum((1, 2, 3)) - 0.1

    points = collect_queries(
        CGBA(), lambda points, _: build_logits(compute_margin(points).sign()), 500, images
    )[:, 0]
    distances = CGBA().threat.distance(images, points[compute_margin(points) > 0])
    assert distances[0] > 0.3
    assert distances.min() == pytest.approx(0.1, rel=0.05)
