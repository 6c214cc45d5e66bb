"""The spectral basis, and the attacks that estimate a gradient in it."""

import pytest
import torch
from support.synthetic_losses import (
    EPS,
    GRAY_IMAGES,
    build_logits,
    collect_queries,
    compute_true_loss,
    make_label_oracle,
    measure_best_loss,
)
from toy_models import create_generator

from gcdbench.attacks import SpectralFD, SpectralLabels, SpectralNES, SpectralRefine, Square
from gcdbench.attacks.spectral_basis import get_spectral_basis

CPU = torch.device("cpu")


def serve_true_logits(points, step):
    return build_logits(compute_true_loss(points) - 9)


@pytest.mark.parametrize("shape", [(3, 4, 6), (1, 1, 1), (2, 3, 40)])
def test_basis_any_shape_is_orthonormal_and_matches_synthesis(shape):
    basis = get_spectral_basis(shape, CPU)
    ranks = range(len(basis.order))
    vectors = torch.stack([basis.build_vector(rank) for rank in ranks])
    coefficients = torch.stack([basis.ranks == rank for rank in ranks]).float()
    assert len(vectors) == shape[0] * shape[1] * min(shape[2], 32)
    torch.testing.assert_close(vectors.flatten(1) @ vectors.flatten(1).T, torch.eye(len(vectors)))
    torch.testing.assert_close(basis.synthesize_images(coefficients), vectors)


def test_basis_first_vector_is_gray_and_largest_at_center():
    vector = get_spectral_basis((3, 9, 9), CPU).build_vector(0)
    torch.testing.assert_close(vector[0], vector[2])
    assert vector.min() > 0 and vector[0].argmax() == 40


def test_spectral_fd_linear_loss_reaches_optimum_after_one_probe_per_dimension():
    attack = SpectralFD(eps=EPS, first_sweep_length=64)
    assert measure_best_loss(attack, serve_true_logits, 81) == pytest.approx(1)


def test_spectral_fd_rejected_queries_do_not_corrupt_estimate():
    def reject_some_queries(points, step):
        return serve_true_logits(points, step) * (torch.nan if step in (0, 16, 40) else 1)

    assert measure_best_loss(SpectralFD(eps=EPS), reject_some_queries, 250) > 0.9


def test_spectral_fd_random_offsets_cancel_with_matched_references():
    rng = create_generator()

    def serve_logits(points, step):
        offsets = 2 * torch.randint(3, (len(points),), generator=rng)
        return build_logits(compute_true_loss(points) - 9 - offsets)

    settings = {"eps": EPS, "probes_per_candidate": 64}
    assert measure_best_loss(SpectralFD(**settings), serve_logits, 66) < 0.5
    # The optimum is not reached: the outlier test also discards some large true slopes.
    assert measure_best_loss(SpectralFD(**settings, reference_count=20), serve_logits, 85) > 0.75


def test_spectral_fd_flat_best_rival_attacks_reachable_class():
    def serve_logits(points, step):
        logits = serve_true_logits(points, step) + torch.tensor([0, 8.4, 0, 0, 0, 0])
        return logits.index_fill(1, torch.tensor([2]), -0.1)

    assert measure_best_loss(SpectralFD(eps=EPS, rival_count=1), serve_logits, 81) < 0.6
    assert measure_best_loss(SpectralFD(eps=EPS), serve_logits, 81) == pytest.approx(1)


def test_spectral_fd_targeted_run_maximizes_target_margin():
    def serve_logits(points, step):
        return build_logits(9 - compute_true_loss(points))

    points = collect_queries(SpectralFD(eps=EPS), serve_logits, 81, targeted=True)
    assert compute_true_loss(points[-1]).tolist() == pytest.approx([1] * 6)


def test_spectral_search_first_candidate_reduces_contrast():
    stripes = torch.tensor([0.3, 0.7]).repeat(2, 1, 8, 4)
    points = collect_queries(SpectralNES(eps=EPS), lambda x, _: torch.zeros(2, 6), 12, stripes)
    torch.testing.assert_close(points[-1], stripes.clamp(0.4, 0.6))


def test_spectral_nes_strong_noise_outperforms_square():
    def make_noisy_oracle():
        rng = create_generator()
        return lambda points, _: build_logits(
            compute_true_loss(points) - 9 + torch.randn(len(points), generator=rng)
        )

    attack = SpectralNES(eps=EPS, probe_scale=4, bandwidth_rate=0.1)
    assert measure_best_loss(Square(eps=EPS), make_noisy_oracle(), 300) < 0.6
    assert measure_best_loss(attack, make_noisy_oracle(), 300) > 0.7


def test_spectral_nes_increasing_map_of_loss_leaves_queries_unchanged():
    def serve_cubed_logits(points, step):
        return build_logits(compute_true_loss(points) ** 3 - 9)

    expected = collect_queries(SpectralNES(eps=EPS), serve_true_logits, 30)
    assert torch.equal(collect_queries(SpectralNES(eps=EPS), serve_cubed_logits, 30), expected)


def test_spectral_refine_greedy_phase_improves_estimate_within_ball():
    attack = SpectralRefine(eps=EPS, estimation_steps=60)
    points = collect_queries(attack, serve_true_logits, 200)[60:]
    losses = torch.stack([compute_true_loss(batch) for batch in points])
    assert all(attack.threat.contains(GRAY_IMAGES, batch).all() for batch in points)
    assert (losses.amax(0) - losses[0]).mean() > 0.05


def test_spectral_labels_noisy_labels_reaches_boundary():
    oracle = make_label_oracle(0.7, noise_scale=0.03)
    assert measure_best_loss(SpectralLabels(eps=EPS), oracle, 400) > 0.7
