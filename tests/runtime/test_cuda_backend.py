"""The CUDA backend matches the eager model."""

import logging

import commands
import numpy as np
import pytest
import torch
from pandas.testing import assert_frame_equal
from torch import nn
from toy_models import (
    UnfoolableModel,
    create_generator,
    generate_labeled_images,
    load_attack_config,
)

from gcdbench import defend, evaluate
from gcdbench.attacks import Square
from gcdbench.data.images import build_image_set
from gcdbench.defenses import AAA, GCD, InputNoise
from gcdbench.defenses.gcd import compute_margin_gram
from gcdbench.engine import loop
from gcdbench.engine.slot_block import AttackRequest
from gcdbench.engine.trial import Trial
from gcdbench.models.networks import build_cifar_resnet
from gcdbench.runtime import cuda_graphs
from gcdbench.runtime.backends import cuda
from gcdbench.runtime.classifier import Classifier
from gcdbench.runtime.context import EvaluationContext
from gcdbench.runtime.cuda_graphs import GraphCache
from gcdbench.runtime.devices import get_tf32_operations
from gcdbench.storage.store import Store


def build_resnet():
    torch.manual_seed(0)
    network = build_cifar_resnet((8, 16), depth=2, learn_shortcut=True)
    for layer in network.modules():
        if isinstance(layer, nn.BatchNorm2d):
            for tensor in (layer.running_mean, layer.running_var, layer.weight, layer.bias):
                tensor.data.uniform_(0.3, 1.2)
    return network


class CustomBodyModel(nn.Module):
    def __init__(self, body):
        super().__init__()
        torch.manual_seed(0)
        self.first_conv, self.second_conv = (
            nn.Conv2d(3, 8, 3, padding=1),
            nn.Conv2d(8, 8, 3, padding=1),
        )
        self.body, self.head = body, nn.Linear(8 * 64, 10)

    def forward(self, images):
        return self.head(self.body(self, self.first_conv(images)).flatten(1))


def run_in_place(model, x):
    y = model.second_conv(x.relu_())
    y += x
    return nn.functional.relu(y, inplace=True)


def overwrite_conv_input(model, x):
    y = model.second_conv(x)
    x.zero_()
    return y.relu()


MODEL_FACTORIES = {
    "resnet": build_resnet,
    "in place": lambda: CustomBodyModel(run_in_place),
    "used twice": lambda: CustomBodyModel(lambda model, x: model.second_conv(x.relu()) * x + x),
    "no relu": lambda: CustomBodyModel(lambda model, x: (model.second_conv(x) + x).tanh()),
    "viewed": lambda: CustomBodyModel(lambda model, x: x.relu().view(len(x), -1)),
    "overwritten": lambda: CustomBodyModel(overwrite_conv_input),
}


@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.parametrize("model_name", MODEL_FACTORIES)
def test_cuda_backend_replayed_passes_match_eager(gpu, model_name, exact):
    images, network = (
        torch.rand(70, 3, 8, 8, generator=create_generator()),
        MODEL_FACTORIES[model_name]().eval(),
    )
    eager_classifier = Classifier(network, images[:4], fast=False)
    expected = (
        eager_classifier(images),
        eager_classifier.differentiate(compute_margin_gram, images)[1],
    )
    with gpu("cuda"), torch.inference_mode():
        with torch.inference_mode(False):
            model = Classifier(network.to("cuda"), images[:4])
        for batch_size in (5, 5, 5, 70, 1):
            with model.use_graph_replay(exact):
                batch = images[-batch_size:].to("cuda")
                actual = model(batch), model.differentiate(compute_margin_gram, batch)[1]
            for output, reference in zip(actual, expected, strict=True):
                max_error = (output.cpu() - reference[-batch_size:]).abs().max()
                assert max_error <= (1e-3 if exact else 5e-2) * reference.abs().max()
        assert [type(graph_cache) for graph_cache in model._backend.compiled.values()] == [
            GraphCache,
            GraphCache,
        ]


def test_cuda_backend_half_precision_replay_does_not_overflow(gpu):
    network = nn.Sequential(nn.Conv2d(3, 3, 1), nn.ReLU(), nn.Flatten(), nn.Linear(192, 10))
    nn.init.constant_(network[0].weight, 1000)
    nn.init.constant_(network[0].bias, -1500)  # so that dark images have no derivative
    bright_images = 0.5 + torch.rand(4, 3, 8, 8) / 1000
    with gpu("cuda"):
        model = Classifier(network.eval().half().to("cuda"), bright_images)
        with model.use_graph_replay(True):
            for images in (bright_images / 2, bright_images / 2, bright_images / 2, bright_images):
                products = model.differentiate(compute_margin_gram, images.to("cuda"))[1]
        assert products.abs().max() > torch.finfo(torch.float16).max
        assert [type(graph_cache) for graph_cache in model._backend.compiled.values()] == [
            GraphCache
        ]


def test_cuda_backend_follows_weight_values_and_runs_hooks(gpu):
    images, hook_calls = torch.rand(4, 3, 8, 8, generator=create_generator()), []
    with gpu("cuda"):
        network = build_resnet().eval().to("cuda")
        model = Classifier(network, images)
        with model.use_graph_replay(exact=True):
            initial_logits = [model(images) for _ in range(4)][-1]
            network.bn1.bias.data += 1
            updated_logits = model(images)
            assert not updated_logits.allclose(initial_logits, atol=1e-2)
            with network.fc.register_forward_hook(lambda *_: hook_calls.append(1)):
                assert model(images).allclose(updated_logits, atol=1e-4)
    assert hook_calls == [1]


@pytest.mark.parametrize("defense", [AAA(iterations=2), GCD()])
def test_cuda_backend_captures_only_in_runs_with_fast_enabled(gpu, monkeypatch, defense):
    network, images, captures = (
        UnfoolableModel(),
        torch.rand(2, 3, 8, 8, generator=create_generator()),
        [],
    )
    with gpu("cuda"):
        original_capture = cuda_graphs.capture_graph
        monkeypatch.setattr(
            cuda_graphs,
            "capture_graph",
            lambda *args: captures.append(1) or original_capture(*args),
        )
        defend(network.to("cuda"), defense)(images)
        evaluate(network, images, [0, 0], defense=defense, queries=4, fast=False)
        assert not captures
        evaluate(network, images, [0, 0], defense=defense, queries=1)
        assert captures


def test_cuda_backend_synchronizing_model_runs_eagerly_and_warns_once(gpu, monkeypatch, caplog):
    monkeypatch.setattr(cuda, "FALLBACK_WARNING_CALLS", 4)
    network = CustomBodyModel(lambda model, x: x if x.sum() > 0 else -x)
    data, options = generate_labeled_images(network, 4), {"attack": Square(eps=1e-3), "queries": 9}
    expected = evaluate(network, *data, **options).rows
    with gpu("cuda"), caplog.at_level(logging.WARNING):
        assert_frame_equal(evaluate(network, *data, device="cuda", **options).rows, expected)
    assert caplog.text.count("without the fast path") == 1


def test_engine_nan_scores_during_run_raise(gpu):
    images, labels = generate_labeled_images(UnfoolableModel(), 4)[0], [0] * 4
    with gpu("cuda"):
        context = EvaluationContext(
            UnfoolableModel().eval().to("cuda"), build_image_set(images, labels)
        )
        checkpoints = loop.run_attacks(
            context, [AttackRequest(Trial(defense=GCD(), attack=Square()), np.arange(4))]
        )
        for _ in range(6):
            next(checkpoints)
        context.model.network.logit_offset.data.fill_(torch.nan)
        with pytest.raises(ValueError, match="NaN or infinite"):
            next(checkpoints)


@pytest.mark.parametrize(
    ("attack_name", "defense", "expects_tf32"),
    [("square_linf", None, True), ("bandit_l2", None, False), ("bandit_l2", InputNoise(), True)],
)
def test_evaluate_disables_tf32_only_for_small_probes(gpu, attack_name, defense, expects_tf32):
    network, observed_operations = UnfoolableModel(), []
    images = torch.rand(2, 3, 8, 8, generator=create_generator())
    with (
        gpu("cuda"),
        network.register_forward_hook(lambda *_: observed_operations.append(get_tf32_operations())),
    ):
        options = {"attack": load_attack_config(attack_name), "defense": defense, "queries": 3}
        evaluate(network.to("cuda"), images, [0, 0], **options)
    assert observed_operations[0] == ()
    assert observed_operations[-1] == ("convolutions",) * expects_tf32
    assert get_tf32_operations() == ("convolutions",)


def test_manifest_grown_run_records_each_device(gpu, user_directory):
    assert commands.run_cli("samples=2", "queries=4", "device=cpu") == 0
    with gpu("cuda"):
        assert commands.run_cli("samples=6", "queries=4", "device=cuda") == 0
    runs = Store(user_directory / "out").read_runs()
    initial_devices, extended_devices = sorted(
        (run.manifest["computed_on"] for run in runs), key=len
    )
    assert initial_devices == ["CPU"]
    assert len(extended_devices) == 2
    assert "CPU" in extended_devices
