"""Bands and LabelBands on a linear loss, whose optimum in the l2 ball is known."""

import pytest
import torch
from support.synthetic_losses import build_logits, collect_queries, make_gray_images
from toy_models import create_generator, trace_attack

from gcdbench.attacks import Bands, LabelBands, SlopeBands
from gcdbench.attacks.dct import invert_dct
from gcdbench.attacks.threat import normalize_l2

EPS = 0.5
IMAGES = make_gray_images(4, (3, 12, 12))


def build_gray_gradient(frequencies):
    coefficients = torch.zeros(1, 1, 12, 12)
    coefficients[..., frequencies, frequencies] = torch.randn(3, 3, generator=create_generator())
    return normalize_l2(invert_dct(coefficients, 12, 12).expand(1, 3, 12, 12))


def compute_relative_loss(points, gradient):
    """Return the linear loss: 0 at the clean image, and 1 at the optimum."""
    return ((points - 0.5) * gradient).sum((-3, -2, -1)).double() / EPS


@pytest.mark.parametrize("frequencies", [slice(0, 3), slice(9, 12)], ids=["low", "high"])
def test_bands_narrowband_gradient_outperforms_isotropic_sampling(frequencies):
    gradient, attack = build_gray_gradient(frequencies), Bands(eps=EPS)
    queries, _ = trace_attack(
        attack, IMAGES, lambda points, _: compute_relative_loss(points, gradient), 200
    )
    assert attack.threat.distance(IMAGES, queries[-1]).tolist() == pytest.approx([EPS] * 4)
    isotropic_bound = (200 / IMAGES[0].numel()) ** 0.5
    assert compute_relative_loss(queries[-1], gradient).mean() > isotropic_bound


def test_slope_bands_sine_of_loss_passes_local_maxima_that_stall_bands():
    gradient = build_gray_gradient(slice(9, 12))

    def serve_loss(points, step):
        return (20 * compute_relative_loss(points, gradient).abs()).sin()

    stalled_loss, corrected_loss = (
        compute_relative_loss(trace_attack(attack, IMAGES, serve_loss, 250)[0][-1], gradient).abs()
        for attack in (Bands(eps=EPS, sigma=0.06), SlopeBands(eps=EPS))
    )
    assert corrected_loss.mean() > 0.6 > stalled_loss.mean()


def test_label_bands_noisy_labels_crosses_boundary_within_ball():
    gradient, attack, rng = (
        build_gray_gradient(slice(0, 3)),
        LabelBands(eps=EPS),
        create_generator(),
    )

    def serve_logits(points, step):
        noise = 0.02 * torch.randn(len(points), generator=rng)
        return build_logits((compute_relative_loss(points, gradient) - 0.5 + noise).sign())

    points = collect_queries(attack, serve_logits, 600, IMAGES)[9::10]
    assert attack.threat.contains(IMAGES, points[-1]).all()
    assert compute_relative_loss(points, gradient).amax(0).median() > 0.5


@pytest.mark.parametrize(
    "attack", [Bands(), LabelBands(), SlopeBands()], ids=["scores", "labels", "slope"]
)
def test_band_strategy_rejected_probes_leave_direction_unchanged(attack):
    queries, s = trace_attack(attack, IMAGES, lambda _, step: torch.nan if step else 1, 40)
    assert torch.allclose(queries[19], queries[39], atol=1e-6)
    assert not torch.equal(queries[39], IMAGES)
    assert not s.sample_counts.any()
