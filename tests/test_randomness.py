"""Random draws are reproducible, correctly distributed, and independent where they must be."""

import numpy as np
import pytest
import torch
from scipy import stats

from gcdbench.randomness import GeneratorStreams, StreamId, Streams

CPU = torch.device("cpu")


def create_streams(image_ids, seed=0, role=StreamId.ATTACK, device=CPU):
    return Streams.from_seed(seed, role, image_ids, device)


@pytest.mark.parametrize("shape", [(), (0,), (7,), (3, 32, 32), (3, 41, 29)])
def test_draw_row_does_not_depend_on_batch(shape):
    batch_samples = create_streams(range(9)).fold_in(4).normal(*shape)
    assert batch_samples.shape == (9, *shape)
    assert batch_samples.is_contiguous()
    assert (
        create_streams([7, 2]).fold_in(np.array([4, 4])).normal(*shape).equal(batch_samples[[7, 2]])
    )


@pytest.mark.parametrize("distribution", ["uniform", "normal"])
def test_draw_is_identical_on_cpu_and_gpu(gpu, distribution):
    def draw_samples(device):
        streams = create_streams(range(20), device=torch.device(device)).fold_in(np.arange(20))
        return getattr(streams, distribution)(3, 41, 29).cpu()

    expected = draw_samples("cpu")
    with gpu("cuda"):
        assert draw_samples("cuda").equal(expected)


@pytest.mark.parametrize(
    ("distribution", "scipy_name"), [("uniform", "uniform"), ("normal", "norm")]
)
@pytest.mark.parametrize(("image_count", "sample_count"), [(100_000, 1), (40, 2500)])
def test_draw_has_its_distribution(distribution, scipy_name, image_count, sample_count):
    samples = getattr(create_streams(range(image_count)), distribution)(sample_count)
    assert stats.kstest(samples.flatten(), scipy_name).pvalue > 0.01


@pytest.mark.parametrize("axis", ["image", "step", "call", "seed", "role"])
def test_draws_at_adjacent_counters_are_independent(axis):
    image_ids = np.arange(50_000)
    streams = create_streams(image_ids).fold_in(0)
    other_streams = {
        "image": create_streams(image_ids + 1).fold_in(0),
        "step": create_streams(image_ids).fold_in(1),
        "call": streams[:],
        "seed": create_streams(image_ids, seed=1).fold_in(0),
        "role": create_streams(image_ids, role=StreamId.DEFENSE).fold_in(0),
    }[axis]
    cell_indices = 16 * streams.integers(16) + other_streams.integers(16)
    assert stats.chisquare(cell_indices.bincount(minlength=256)).pvalue > 0.01


def test_long_draws_are_uncorrelated_across_images_and_steps():
    streams = create_streams(range(30))
    sample_rows = torch.cat([streams.fold_in(step).normal(3072) for step in range(30)])
    correlations = sample_rows.corrcoef().fill_diagonal_(0) * 3072**0.5
    assert correlations.std() == pytest.approx(1, abs=0.02)
    # Two rows share one of their six table slices with probability 6e-6, which gives about 9.
    assert (correlations.abs() > 5.5).sum() <= 2 * 8


def test_generator_streams_draw_from_the_generator():
    streams = GeneratorStreams(np.random.default_rng(3), 4, CPU)
    expected = np.random.default_rng(3).standard_normal((2, 5), np.float32)
    assert np.array_equal(streams[np.array([0, 3])].normal(5), expected)
