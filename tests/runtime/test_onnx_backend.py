"""The ONNX Runtime backend matches the eager model, or falls back to it."""

from copy import deepcopy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.modules import module as torch_module
from toy_models import build_small_network, create_generator, generate_labeled_images

from gcdbench import evaluate
from gcdbench.attacks import Square
from gcdbench.defenses import GCD, FeatureNoise
from gcdbench.defenses.feature_noise import add_noise
from gcdbench.defenses.gcd import compute_margin_gram
from gcdbench.metrics.gradient_angles import compute_gradient_cosines
from gcdbench.models import networks
from gcdbench.runtime.backends.onnx_runtime import backend, export, session, winograd
from gcdbench.runtime.classifier import Classifier


def build_residual_network():
    """Includes every layer type that has a rule, and one that is wide enough for Winograd."""
    torch.manual_seed(0)
    network = nn.Sequential(
        nn.Conv2d(3, 64, 3, padding=1),
        nn.ReLU(),
        nn.MaxPool2d(3, 2, 1),
        networks.ResidualBlock(64, 64, learn_shortcut=True),
        networks.ResidualBlock(64, 128, learn_shortcut=True),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(128, 10),
    )
    network(torch.rand(8, 3, 32, 32))  # updates the running statistics
    return networks.NormalizeWrapper(network, [0.5], [0.25]).eval()


def create_classifier_pair(network, images):
    eager_model, fast_model = Classifier(network, images, fast=False), Classifier(network, images)
    fast_model.hint_workload(10**12)
    return eager_model, fast_model


def list_export_results(classifier):
    return [compiled_pass is not None for compiled_pass in classifier._backend.compiled.values()]


def is_close(actual, expected, tolerance):
    return (actual - expected).abs().max() <= tolerance * expected.abs().max()


@pytest.fixture
def images():
    return torch.rand(5, 3, 32, 32, generator=create_generator())


def test_onnx_backend_every_pass_matches_eager_and_preserves_weights(images):
    network = build_residual_network()
    initial_weights = deepcopy(network.state_dict())
    eager_model, fast_model = create_classifier_pair(network, images)
    noise = torch.randn(5, 128, 8, 8, generator=create_generator())
    assert is_close(fast_model(images), eager_model(images), 1e-5)
    assert is_close(fast_model(images[:1]), eager_model(images[:1]), 1e-5)
    assert is_close(
        fast_model.replace_layer(images, "4", add_noise, noise),
        eager_model.replace_layer(images, "4", add_noise, noise),
        1e-5,
    )
    (z, product), (expected_z, expected_product) = (
        model.differentiate(compute_margin_gram, images) for model in (fast_model, eager_model)
    )
    assert is_close(z, expected_z, 1e-5)
    assert is_close(product, expected_product, 2e-3)
    g = torch.randn(5, 10, generator=create_generator())
    assert is_close(
        *(
            model.differentiate(compute_gradient_cosines, images, g)[1]
            for model in (fast_model, eager_model)
        ),
        2e-3,
    )
    assert list_export_results(fast_model) == [True] * 4
    assert initial_weights.keys() == network.state_dict().keys()
    assert all(
        torch.equal(initial_weights[key], value) for key, value in network.state_dict().items()
    )


@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("size", [(8, 12), (7, 5), (4, 4), (3, 4)], ids=str)
def test_winograd_rewrite_matches_direct_convolution(size, has_bias, monkeypatch):
    monkeypatch.setattr(winograd, "MIN_MULTIPLICATIONS", 0)
    layer = nn.Conv2d(64, 70, 3, padding=1, bias=has_bias)
    x = torch.randn(3, 64, *size, generator=create_generator())
    rewritten_graph = winograd.rewrite_convolutions(export.export_graph(layer, (x[:1],)))
    assert "Conv" not in {node.op_type for node in rewritten_graph.nodes}
    (y,) = rewritten_graph.create_session(1).run(None, {"input0": x.numpy()})
    assert is_close(torch.from_numpy(y), layer(x), 1e-5)


def test_winograd_max_pool_ties_match_eager_derivatives(images):
    network = build_residual_network()
    network.wrapped[1] = nn.Sequential(nn.ReLU(), nn.Conv2d(64, 64, 3, padding=1))
    eager_model, fast_model = create_classifier_pair(network, images)
    fast_model.differentiate(compute_margin_gram, images)
    padded_images = F.pad(images[..., 8:24, 8:24], [8] * 4, value=1)
    assert list_export_results(fast_model) == [True]
    assert is_close(
        *(
            model.differentiate(compute_margin_gram, padded_images)[1]
            for model in (fast_model, eager_model)
        ),
        1e-3,
    )


@pytest.mark.parametrize("thread_count", [2, 3])
def test_parallel_session_any_batch_size_preserves_row_order(thread_count, monkeypatch):
    monkeypatch.setattr(session, "LARGE_MODEL_BYTES", 0)
    images = torch.rand(37, 3, 32, 32, generator=create_generator())
    eager_model, fast_model = create_classifier_pair(build_residual_network(), images[:2])
    torch.set_num_threads(thread_count)
    try:
        assert all(
            is_close(fast_model(images[:batch_size]), eager_model(images[:batch_size]), 1e-5)
            for batch_size in (1, 2, 5, 37)
        )
    finally:
        torch.set_num_threads(1)


def test_onnx_backend_small_workload_exports_nothing(images):
    classifier = Classifier(build_residual_network(), images)
    classifier.hint_workload(100)
    classifier(images)
    assert list_export_results(classifier) == []


class DataDependentModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.network = build_small_network()

    def forward(self, images):
        return self.network(images if images.mean() < 0.9 else 1 - images)


def test_onnx_backend_untraceable_model_runs_eagerly(images):
    eager_model, fast_model = create_classifier_pair(DataDependentModel().eval(), images)
    for batch in (images, torch.ones_like(images)):
        assert torch.equal(fast_model(batch), eager_model(batch))
    assert list_export_results(fast_model) == [False]


def test_onnx_backend_failed_export_prints_nothing(images, capfd):
    eager_model, fast_model = create_classifier_pair(build_small_cnn(nn.LogSigmoid), images)
    assert torch.equal(fast_model(images), eager_model(images))
    assert list_export_results(fast_model) == [False]
    assert capfd.readouterr() == ("", "")


def test_linearize_unsupported_operator_falls_back_to_autograd(images):
    eager_model, fast_model = create_classifier_pair(
        nn.Sequential(nn.Tanh(), build_small_network()).eval(), images
    )
    assert torch.equal(
        *(
            model.differentiate(compute_margin_gram, images)[1]
            for model in (eager_model, fast_model)
        )
    )
    assert list_export_results(fast_model) == [False]


FALLBACK_TRIGGERS = {
    "hooks": lambda net: net[1].register_forward_hook(lambda *_: None),
    "float32": lambda net: net.double(),
    "no rule for tanh": lambda net: net.insert(0, nn.Tanh()),
}


@pytest.mark.parametrize("reason", FALLBACK_TRIGGERS)
def test_onnx_backend_fallback_warns_once_with_reason(reason, images, caplog):
    FALLBACK_TRIGGERS[reason](network := build_small_cnn())
    classifier = Classifier(network.eval(), images)
    classifier.differentiate(compute_margin_gram, images)
    assert not caplog.messages
    classifier.hint_workload(10**12)
    for _ in range(2):
        classifier(images), classifier.differentiate(compute_margin_gram, images)
    (message,) = caplog.messages
    assert reason in message


def build_small_cnn(activation_type=nn.ReLU):
    torch.manual_seed(0)
    layers = (
        nn.Conv2d(3, 8, 3),
        activation_type(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(8, 10),
    )
    return nn.Sequential(*layers).eval()


def clip_activations(activations):
    """Dark images stay below the limit, so verification on them cannot detect its omission."""
    return activations.clamp(max=0.3)


class ClippingReLU(nn.ReLU):
    def forward(self, x):
        return clip_activations(x.relu())


class ClippedBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.is_below_limit = x < 0.3
        return x * 1

    @staticmethod
    def backward(ctx, cotangent):
        return cotangent * ctx.is_below_limit


def restrict_to_linear(hook):
    return lambda layer, *args: hook(*args) if isinstance(layer, nn.Linear) else None


MODIFICATIONS = {
    "hook": lambda net: net[1].register_forward_hook(lambda _, x, y: clip_activations(y)),
    "pre-hook": lambda net: net[2].register_forward_pre_hook(lambda _, x: clip_activations(x[0])),
    "backward hook": lambda net: net[3].register_full_backward_hook(lambda _, g, h: (2 * g[0],)),
    "global hook": lambda net: torch_module.register_module_forward_pre_hook(
        restrict_to_linear(lambda x: clip_activations(x[0]))
    ),
    "layer's forward": lambda net: setattr(net[1], "forward", lambda x: clip_activations(x.relu())),
    "model's forward": lambda net: setattr(
        net, "forward", lambda x: nn.Sequential.forward(net, clip_activations(x))
    ),
    "own backward": lambda net: setattr(
        net[1], "forward", lambda x: ClippedBackward.apply(x.relu())
    ),
    "subclass": lambda net: setattr(net[1], "__class__", ClippingReLU),
    "layer": lambda net: net.__setitem__(1, ClippingReLU()),
    "attribute": lambda net: setattr(net[0], "stride", (4, 4)),
    "weights": lambda net: net[4].weight.data.mul_(2),
}


@pytest.mark.parametrize("after_export", [False, True], ids=["before", "after the export"])
@pytest.mark.parametrize("modification", MODIFICATIONS)
def test_onnx_backend_modified_model_matches_eager(modification, after_export):
    network, images = build_small_cnn(), torch.rand(3, 3, 8, 8, generator=create_generator())
    hook_handle = None if after_export else MODIFICATIONS[modification](network)
    try:
        eager_model, fast_model = create_classifier_pair(network, images / 20)
        fast_model(images / 20), fast_model.differentiate(compute_margin_gram, images / 20)
        if after_export:
            assert list_export_results(fast_model) == [True, True]
            hook_handle = MODIFICATIONS[modification](network)
        assert is_close(fast_model(images), eager_model(images), 1e-5)
        assert is_close(
            *(
                model.differentiate(compute_margin_gram, images)[1]
                for model in (fast_model, eager_model)
            ),
            1e-4,
        )
    finally:
        if isinstance(hook_handle, torch.utils.hooks.RemovableHandle):
            hook_handle.remove()


def test_onnx_backend_stateful_model_runs_eagerly(images):
    class CountingReLU(nn.ReLU):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return x.relu()

    network = build_small_cnn(CountingReLU)
    fast_model = create_classifier_pair(network, images)[1]
    fast_model(images)
    initial_call_count = network[1].calls
    fast_model(images)
    assert network[1].calls == initial_call_count + 1


def test_linearize_in_place_operators_and_views_match_autograd(images):
    class InPlaceModel(nn.Module):
        def __init__(self):
            super().__init__()
            self.first_conv, self.second_conv = nn.Conv2d(3, 4, 3), nn.Conv2d(4, 4, 3, padding=1)
            self.norm, self.head = nn.BatchNorm2d(4), nn.Linear(4, 3)

        def forward(self, x):
            x = F.relu(self.first_conv(2 * x - 1), inplace=True)
            y = self.norm(self.second_conv(x))
            y += x
            y.relu_()
            y = F.adaptive_avg_pool2d(y, (1, 1))
            return self.head(F.dropout(y.view(y.size(0), -1), training=False))

    eager_model, fast_model = create_classifier_pair(InPlaceModel().eval(), images)
    assert is_close(
        *(
            model.differentiate(compute_margin_gram, images)[1]
            for model in (fast_model, eager_model)
        ),
        1e-3,
    )
    assert list_export_results(fast_model) == [True]


def test_linearize_slicing_and_padding_match_autograd(images):
    class SlicingModel(nn.Module):
        def __init__(self):
            super().__init__()
            self.widening_conv, self.head = nn.Conv2d(3, 8, 3, 2), nn.Linear(8, 3)

        def forward(self, x):
            y = F.relu(
                self.widening_conv(x) + F.pad(x[:, :, 1:-1:2, 2::2], (0, 0, 0, 0, 1, 4), value=0.5)
            )
            y = F.avg_pool2d(y, y.size()[3])
            return self.head(y.view(y.size(0), -1))

    eager_model, fast_model = create_classifier_pair(SlicingModel().eval(), images)
    assert is_close(
        *(
            model.differentiate(compute_margin_gram, images)[1]
            for model in (fast_model, eager_model)
        ),
        1e-4,
    )
    assert list_export_results(fast_model) == [True]


@pytest.mark.parametrize("defense", [None, GCD(), FeatureNoise(layer="1", sigma=0.01)], ids=str)
def test_evaluate_onnx_backend_matches_eager_rows(defense, monkeypatch):
    network, batch_sizes, original_call = build_small_cnn(), [], backend.OnnxPass.__call__
    with torch.no_grad():
        network[4].weight *= 50
        network[4].bias -= network(generate_labeled_images(network, 64)[0]).mean(0)

    def record_batch_size(self, images, *args, **options):
        batch_sizes.append(len(images))
        return original_call(self, images, *args, **options)

    monkeypatch.setattr(backend, "EXPORT_FLOPS", -1e12)
    monkeypatch.setattr(backend.OnnxPass, "__call__", record_batch_size)
    options = {"defense": defense, "attack": Square(eps=0.01), "queries": 15}
    eager_result, fast_result = (
        evaluate(network, *generate_labeled_images(network, 12), fast=is_fast, **options)
        for is_fast in (False, True)
    )
    assert 0 < fast_result.asr < 100
    assert sum(batch_sizes) >= fast_result.calls["billed"]
    assert fast_result.rows.equals(eager_result.rows)
    assert fast_result.calls == eager_result.calls
