"""Graph capture, its emulation, and when the CUDA backend stops replaying."""

import pytest
import torch
from toy_models import build_small_network, create_generator

from gcdbench.defenses.gcd import compute_margin_gram
from gcdbench.runtime import cuda_graphs
from gcdbench.runtime.change_detection import ModelChangeDetector
from gcdbench.runtime.classifier import Classifier
from gcdbench.runtime.readback import defer_reads

IMAGES = torch.rand(4, 3, 8, 8, generator=create_generator())


class ScaledModel(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.network, self.scale = build_small_network(), 1.0

    def forward(self, images):
        return self.scale * self.network(images)


def create_warm_classifier():
    """Return a classifier on the GPU whose logits pass is replayed, and its logits."""
    classifier = Classifier(ScaledModel().eval().to("cuda"), IMAGES)
    for _ in range(5):
        with classifier.use_graph_replay(exact=True):
            logits = classifier(IMAGES)
    assert all(classifier._backend.compiled.values())
    return classifier, logits


def test_capture_graph_replay_follows_buffers_but_not_python_values(gpu):
    with gpu("cuda"):
        buffer, factors = torch.ones(2, device="cuda"), [2.0]
        graph = cuda_graphs.capture_graph(lambda: (buffer * factors[0],), buffer.device)
        factors[0] = 100.0
        buffer.fill_(3)
        assert graph.replay()[0].tolist() == [6, 6]


def test_capture_graph_host_read_raises(gpu):
    with gpu("cuda"):
        buffer = torch.ones(2, device="cuda")
        with pytest.raises(RuntimeError, match="synchroniz"):
            cuda_graphs.capture_graph(lambda: (buffer * buffer.sum().item(),), buffer.device)


def test_cuda_backend_warm_window_checks_model_once_and_reads_once(gpu, monkeypatch):
    with gpu("cuda", emulated=True) as device:
        classifier, images = create_warm_classifier()[0], IMAGES.to("cuda")
        for _ in range(5):
            with classifier.use_graph_replay(exact=True):
                classifier.differentiate(compute_margin_gram, images)
        change_checks, original_has_changed = [], ModelChangeDetector.has_changed
        monkeypatch.setattr(
            ModelChangeDetector,
            "has_changed",
            lambda self: change_checks.append(1) or original_has_changed(self),
        )
        counts_before = device.counts.copy()
        with defer_reads(), classifier.use_graph_replay(exact=True):
            for _ in range(8):
                classifier(images), classifier.differentiate(compute_margin_gram, images)
        counts = device.counts - counts_before
    assert (len(change_checks), counts["reads"], counts["copies"]) == (1, 1, 0)


def test_cuda_backend_model_changed_between_windows_is_captured_again(gpu):
    with gpu("cuda"):
        classifier, logits = create_warm_classifier()
        classifier.network.scale = 2.0
        for _ in range(5):
            with classifier.use_graph_replay(exact=True):
                assert classifier(IMAGES).allclose(2 * logits, atol=1e-4)
        assert [type(graph_cache) for graph_cache in classifier._backend.compiled.values()] == [
            cuda_graphs.GraphCache
        ]


def test_cuda_backend_model_changed_around_each_call_is_never_replayed_stale(gpu):
    with gpu("cuda"):
        classifier, logits = create_warm_classifier()
        classifier.reset_workload()
        original_scale = classifier.network.scale
        for _ in range(4):
            with classifier.use_graph_replay(exact=True):
                for scale in (2.0, 3.0, 4.0):
                    classifier.network.scale = scale
                    assert classifier(IMAGES).allclose(scale * logits, atol=1e-4)
                    classifier.network.scale = original_scale
