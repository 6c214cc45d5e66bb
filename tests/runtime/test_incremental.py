"""Recomputing only a changed window matches the full model."""

import pytest
import torch
from torch import nn
from toy_models import create_generator

from gcdbench import defend, evaluate
from gcdbench.attacks import Square
from gcdbench.defenses import FeatureNoise
from gcdbench.models.networks import NormalizeWrapper, ResidualBlock
from gcdbench.runtime.backends.onnx_runtime import backend, incremental
from gcdbench.runtime.backends.onnx_runtime.stages import ReceptiveField
from gcdbench.runtime.classifier import Classifier


class ParallelBranches(nn.Module):
    def __init__(self, combine_outputs, *branches):
        super().__init__()
        self.combine_outputs, self.branches = combine_outputs, nn.ModuleList(branches)

    def forward(self, x):
        return self.combine_outputs(*(branch(x) for branch in self.branches))


def build_conv(*geometry, **kwargs):
    return nn.Conv2d(8, 8, *geometry, **kwargs)


# Each follows a first convolution. The number is the expected stage count.
BODIES = {
    "blocks": (3, lambda: [ResidualBlock(8, 8, True), ResidualBlock(8, 16, True)]),
    "stem": (2, lambda: [build_conv(7, 2, 3), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]),
    "unpadded": (3, lambda: [build_conv(4), nn.MaxPool2d(2), build_conv(3, 2)]),
    "ceil mode": (2, lambda: [build_conv(3), nn.MaxPool2d(3, 2, ceil_mode=True)]),
    "dilated": (2, lambda: [build_conv(3, 1, 2, 2, groups=8), nn.SiLU()]),
    "stride above kernel": (2, lambda: [build_conv(1, 3)]),
    "dense": (
        2,
        lambda: [
            ParallelBranches(
                lambda *xs: torch.cat(xs, 1), nn.AvgPool2d(3, 1, 1), build_conv(5, 1, 2)
            )
        ],
    ),
    "squeezed": (
        1,
        lambda: [ParallelBranches(torch.mul, build_conv(3, 1, 1), nn.AdaptiveAvgPool2d(1))],
    ),
    "position-dependent": (
        1,
        lambda: [ParallelBranches(lambda x: x * torch.linspace(0, 1, 45), build_conv(3, 1, 1))],
    ),
    "stacked": (
        1,
        lambda: [
            ParallelBranches(lambda *xs: torch.cat(xs, 2), build_conv(1), build_conv(3, 1, 1))
        ],
    ),
    "rectangular kernel": (1, lambda: [build_conv((1, 5))]),
    "normalised": (2, lambda: [build_conv(3), nn.GroupNorm(2, 8)]),
}


def build_network(build_body):
    """The head reads every position, so that pooling cannot hide a wrong value."""
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 8, 3, 1, 1), nn.ReLU(), *build_body(), nn.Flatten(), nn.LazyLinear(3)
    network = NormalizeWrapper(nn.Sequential(*layers), [0.4, 0.5, 0.6], [0.2])
    network(torch.rand(4, 3, 38, 45))
    return network.eval().requires_grad_(False)


@pytest.fixture(autouse=True)
def patched_entries(monkeypatch):
    """Force incremental execution for every model, and return the entries that it computes."""
    entries, update_window = [], incremental.IncrementalExecutor._update_window
    monkeypatch.setattr(backend, "EXPORT_FLOPS", -1e12)
    monkeypatch.setattr(incremental, "STAGE_OVERHEAD_FLOPS", -1)
    monkeypatch.setattr(incremental, "MIN_SAVED_FLOPS_FRACTION", 0)
    monkeypatch.setattr(
        incremental.IncrementalExecutor,
        "_update_window",
        lambda *args: entries.append(args[1]) or update_window(*args),
    )
    return entries


def create_warm_classifier(build_body=BODIES["blocks"][1]):
    images = torch.rand(6, 3, 38, 45, generator=create_generator())
    model = Classifier(build_network(build_body), images)
    model.hint_workload(1)
    model(images)
    (onnx_pass,) = model._backend.compiled.values()
    return model, images, onnx_pass.incremental_executor


def perturb_windows(images, generator):
    """Randomize one window per image, with a side of up to 8, often at an edge or a corner."""
    perturbed_images = images.clone()
    for image in perturbed_images:
        side_length = int(torch.randint(1, 9, (), generator=generator))
        top, left = (
            int(torch.randint(-9, size + 9, (), generator=generator).clamp(0, size - side_length))
            for size in image.shape[1:]
        )
        image[:, top : top + side_length, left : left + side_length].uniform_(generator=generator)
    return perturbed_images


def matches_eager(model, images):
    return torch.allclose(model(images).float(), model.network(images), atol=1e-5)


@pytest.mark.parametrize("body_name", BODIES)
def test_incremental_executor_random_search_matches_full_model(body_name, patched_entries):
    (model, images, executor), generator = (
        create_warm_classifier(BODIES[body_name][1]),
        create_generator(1),
    )
    assert len(executor.stages) == BODIES[body_name][0]
    for step in range(25):
        proposals = perturb_windows(images, generator)
        assert matches_eager(model, proposals)
        images[step % 3 :: 3] = proposals[step % 3 :: 3]
    assert len(patched_entries) == 1 + 25 * len(images)  # the first is the verification
    assert len(executor.entries_by_base) <= 2 * len(images)


def test_incremental_executor_mixed_batch_preserves_row_order(patched_entries):
    (model, images, _), generator = create_warm_classifier(), create_generator(1)
    perturbed_images = perturb_windows(images.repeat(2, 1, 1, 1), generator)
    batch = torch.cat([perturbed_images, 1 - images, images])
    assert matches_eager(model, batch[torch.randperm(len(batch), generator=generator)])
    assert matches_eager(model, perturb_windows(perturbed_images, generator))
    assert len(patched_entries) >= 2 * len(perturbed_images)


def test_incremental_executor_change_with_equal_sums_is_detected():
    model, images, _ = create_warm_classifier()
    images = (4 * images).round() / 4
    model(images)
    images[:, :, 5, 5] += 0.25
    images[:, :, 30:32, 30:32] += torch.tensor([[0.25, -0.25], [-0.25, 0.25]])
    assert matches_eager(model, images)


def test_incremental_executor_failed_verification_disables_stages():
    model, images, executor = create_warm_classifier()
    executor.stages[1].receptive_field = ReceptiveField()
    assert matches_eager(model, perturb_windows(images, create_generator()))
    assert not executor.stages


def test_incremental_executor_cache_is_bounded_and_cleared_by_reset(patched_entries):
    (model, images, executor), generator = create_warm_classifier(), create_generator(1)
    executor.capacity = 4
    for _ in range(5):
        assert matches_eager(model, perturb_windows(images, generator))
        assert len(executor.entries_by_base) == 4
    model.reset_workload()
    assert not executor.entries_by_base
    assert not executor.unmatched_entries


def test_defend_incremental_executor_caches_no_images(patched_entries):
    defended_model, images = (
        defend(build_network(BODIES["blocks"][1]), None),
        torch.rand(2, 3, 38, 45),
    )
    defended_model(images), defended_model(perturb_windows(images, create_generator()))
    (onnx_pass,) = defended_model._classifier._backend.compiled.values()
    assert onnx_pass.incremental_executor.stages
    assert not onnx_pass.incremental_executor.unmatched_entries
    assert not patched_entries


@pytest.mark.parametrize("defense", [None, FeatureNoise(layer="3", sigma=0.001)], ids=str)
def test_evaluate_incremental_executor_matches_eager_rows(defense, patched_entries):
    network = build_network(BODIES["blocks"][1])
    images = torch.rand(12, 3, 38, 45, generator=create_generator())
    options = {"defense": defense, "attack": Square(eps=0.05), "queries": 40}
    eager_result, fast_result = (
        evaluate(network, images, network(images).argmax(1), fast=is_fast, **options)
        for is_fast in (False, True)
    )
    assert 0 < fast_result.asr < 100
    assert len(patched_entries) > fast_result.calls["billed"] / 2
    assert fast_result.rows.equals(eager_result.rows)
