"""Gradients, layers and `allow_compilation`, as a user's defense reaches them."""

import re
from functools import cache
from pathlib import Path
from typing import ClassVar

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from toy_models import (
    build_small_network,
    create_generator,
    create_streams,
    generate_labeled_images,
)

from gcdbench import defend, evaluate, price
from gcdbench.contract import check_defense
from gcdbench.defenses import (
    AAA,
    GCD,
    Blacklight,
    Chain,
    Defense,
    LogitDefense,
    NoDefense,
    allow_compilation,
)
from gcdbench.defenses.pipeline import DefensePipeline
from gcdbench.errors import InputError
from gcdbench.randomness import StreamId, Streams
from gcdbench.runtime.autograd import DifferentiablePass
from gcdbench.runtime.classifier import Classifier
from gcdbench.runtime.readback import defer_reads

NETWORK = build_small_network().double()
IMAGES, LABELS = generate_labeled_images(NETWORK, 5)
EXAMPLE_NAMES = "GradientStep", "FeatureTemperature", "FeatureDropout"


@cache
def load_documented_examples():
    text = (Path(__file__).parents[2] / "docs/extending.md").read_text()
    section = text.partition("### Gradients and layers")[2].partition("\n## ")[0]
    namespace = {"__name__": __name__}
    exec("\n".join(re.findall(r"```python\n(.*?)```", section, re.DOTALL)), namespace)
    return namespace


def compute_expected_scores(name, network, images):
    images = images.to(next(network.parameters())).clone()
    features = network.features(images)
    if name == "GradientStep":
        (gradient,) = torch.autograd.grad(network(images.requires_grad_()).amax(1).sum(), images)
        logits = network(images + 0.01 * gradient.sign())
    elif name == "FeatureTemperature":
        logits = network(images) / (1 + features.flatten(1).std(1, keepdim=True))
    else:
        noise = create_streams(len(images)).uniform(*features.shape[1:])
        logits = network.head(features * (noise >= 0.1) / 0.9)
    return logits.detach().double().softmax(1)


def build_smooth_network():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        layers = nn.Conv2d(3, 2, 3, 2), nn.SiLU(inplace=True), nn.Flatten(), nn.Linear(18, 4)
        return nn.Sequential(*layers).double().eval()


@pytest.mark.parametrize("name", EXAMPLE_NAMES)
def test_documented_example_serves_expected_scores_everywhere(name):
    defense = load_documented_examples()[name]()
    check_defense(defense)
    pipeline = DefensePipeline(defense, Classifier(NETWORK, IMAGES, batch_size=2))
    with torch.inference_mode():
        scores = pipeline.query(IMAGES.double(), create_streams(5))
        served_scores = defend(NETWORK, Chain.of(Blacklight(), defense))(IMAGES.double())
    expected = compute_expected_scores(name, NETWORK, IMAGES)
    torch.testing.assert_close(scores, expected)
    assert torch.allclose(served_scores, expected) != defense.random
    assert evaluate(NETWORK, IMAGES, LABELS, defense=defense, queries=3).rows.attacked.all()


@pytest.mark.parametrize("name", EXAMPLE_NAMES)
def test_documented_example_on_onnx_is_compiled_and_equal(name):
    network = build_small_network()
    network.head[0] = nn.MaxPool2d(2)  # the gradient of its average pooling cannot be exported
    model = Classifier(network, IMAGES)
    model.hint_workload(10**9)
    scores = DefensePipeline(load_documented_examples()[name](), model).query(
        IMAGES, create_streams(5)
    )
    compiled_passes = list(model._backend.compiled.values())
    assert len(compiled_passes) == (2 if name == "GradientStep" else 1)
    assert all(compiled_passes), model._backend.fallback_reason
    assert torch.allclose(scores, compute_expected_scores(name, network, IMAGES), atol=1e-4)


@pytest.mark.parametrize("name", EXAMPLE_NAMES)
def test_documented_example_on_cuda_is_captured_and_equal(gpu, monkeypatch, name):
    defense, network = load_documented_examples()[name](), build_small_network()
    expected = compute_expected_scores(name, network, IMAGES)
    device_mode, run_backward = gpu("cuda"), DifferentiablePass.backward

    def run_emulated_backward(*args):  # autograd suspends the emulation
        with device_mode:
            return run_backward(*args)

    monkeypatch.setattr(DifferentiablePass, "backward", run_emulated_backward)
    with device_mode:
        model = Classifier(network.to("cuda"), IMAGES)
        for images in [1 - IMAGES] * 3 + [IMAGES]:
            rng = Streams.from_seed(0, StreamId.DEFENSE, range(5), model.device)
            with torch.inference_mode(), defer_reads(), model.use_graph_replay(exact=True):
                scores = DefensePipeline(defense, model).query(images.to("cuda"), rng).cpu()
    assert len(model._backend.compiled) == (2 if name == "GradientStep" else 1)
    assert all(model._backend.compiled.values()), model._backend.fallback_reason
    assert torch.allclose(scores, expected, atol=1e-4)


def test_model_second_derivative_equals_autograd_of_network():
    network = build_smooth_network()

    def differentiate_twice(model):
        images = IMAGES.double().requires_grad_()
        loss = model(images).logsumexp(1).sum()
        (gradient,) = torch.autograd.grad(loss, images, create_graph=True)
        return gradient, torch.autograd.grad(gradient.square().sum(), images)[0]

    model = Classifier(network, IMAGES, batch_size=2)
    torch.testing.assert_close(differentiate_twice(model), differentiate_twice(network))


@allow_compilation
def multiply_features(features, factors):
    return features * factors


@pytest.mark.parametrize("function", [multiply_features, torch.mul])
def test_layer_gradients_equal_autograd_of_network(function):
    network, images = build_smooth_network(), IMAGES.double().requires_grad_()
    factors = torch.rand(5, 2, 3, 3, generator=create_generator()).double().requires_grad_()
    model = Classifier(network, IMAGES, batch_size=2)
    actual = model.replace_layer(images, "0", function, factors), model.read_layer(images, "0")[1]
    expected = network[1:](network[0](images) * factors), network[0](images)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(
        *(
            torch.autograd.grad(logits.amax(1).sum() + features.square().sum(), (images, factors))
            for logits, features in (actual, expected)
        )
    )


@torch.no_grad()
def test_undeclared_functions_get_the_whole_batch():
    network, images = build_smooth_network(), IMAGES.double()
    model, g = Classifier(network, IMAGES, batch_size=2), torch.eye(5, 4).double()
    torch.testing.assert_close(
        model.replace_layer(images, "3:input", lambda x: x * g[:, :1]),
        network[3](network[:3](images) * g[:, :1]),
    )
    features = model.pool_layers(images, {"3": lambda x: x * g, "0": lambda x: x.amax((2, 3))})[1]
    torch.testing.assert_close(
        features, torch.cat([network(images) * g, network[0](images).amax((2, 3))], 1)
    )
    torch.testing.assert_close(
        model.differentiate(lambda J: J.vjp(g), images)[1],
        torch.autograd.functional.vjp(network, images, g)[1],
    )


def test_logit_defense_can_use_an_optimizer_step():
    class LogitDescent(LogitDefense):
        def reshape(self, logits, rng):
            with torch.enable_grad():
                logits.requires_grad_().square().sum().backward()
            return (logits - logits.grad / 4).softmax(1)

    with torch.inference_mode():
        scores = defend(NETWORK, LogitDescent())(IMAGES.double())
    torch.testing.assert_close(scores, (NETWORK(IMAGES.double()) / 2).softmax(1))


class RoundingLayer(nn.Module):
    def forward(self, images):
        return (images * 255).round() / 255


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda x: NETWORK(x.double()), "nn.Module"),
        (nn.Sequential(RoundingLayer(), NETWORK), "all 0"),
    ],
)
def test_gradient_defense_model_without_gradients_raises(model, message):
    with pytest.raises(InputError, match=message):
        price(model, IMAGES, LABELS, defense=load_documented_examples()["GradientStep"]())


def test_gradient_defense_without_enable_grad_names_the_fix():
    class MissingGradMode(Defense):
        def serve(self, model, images, rng):
            torch.autograd.grad(model(images.requires_grad_()).sum(), images)

    with pytest.raises(InputError, match=r"torch\.enable_grad"):
        price(NETWORK, IMAGES, LABELS, defense=MissingGradMode())


def test_layer_access_invalid_argument_raises():
    model = Classifier(NETWORK, IMAGES)
    with pytest.raises(InputError, match=r"no layer 'feature'.*features"):
        model.read_layer(IMAGES, "feature")
    with pytest.raises(InputError, match=r"each of the 5 images, got shape \[8, 1, 1\]"):
        model.replace_layer(IMAGES, "features", multiply_features, torch.ones(8, 1, 1))
    with pytest.raises(InputError, match="got None"):
        model.replace_layer(IMAGES, "features", lambda _: None)
    merged_batch = nn.Sequential(nn.Flatten(0, 1), nn.Unflatten(0, (-1, 3)), NETWORK).eval()
    with pytest.raises(InputError, match="first dimension is the batch"):
        Classifier(merged_batch, IMAGES).read_layer(IMAGES, "0")


def test_layer_defense_runs_on_a_random_model():
    class NoiseLayer(nn.Module):
        def forward(self, logits):
            return logits + 1e-6 * torch.randn_like(logits)

    defense = load_documented_examples()["FeatureTemperature"](layer="0.features")
    scores = defend(nn.Sequential(NETWORK, NoiseLayer()), defense)(IMAGES.double())
    expected = compute_expected_scores("FeatureTemperature", NETWORK, IMAGES)
    assert torch.allclose(scores, expected, atol=1e-4)


class DeclaredDefense(Defense):
    fault: str
    within_model: bool

    random: ClassVar[bool] = True
    state: ClassVar[dict] = {}

    def serve(self, model, images, rng):
        self.state["scale"] = float(rng.uniform()[0]) * 1e-4
        function = self.transform
        if self.fault == "anew":
            function = allow_compilation(lambda x: 2 * x)
        if self.within_model:
            return model.replace_layer(images, "features", function).softmax(1)
        return function(model(images)).softmax(1)

    @allow_compilation
    def transform(self, x):
        if self.fault == "changed":
            return x * (1 + self.state["scale"])
        if self.fault == "reads":
            return x if x.isfinite().all() else -x
        return x.mul_(2) if self.fault == "in place" else F.relu(x)


@pytest.mark.parametrize("within_model", [False, True])
@pytest.mark.parametrize("fault", ["anew", "changed", "reads", "in place"])
def test_false_compilation_declaration_is_named(fault, within_model):
    defense = DeclaredDefense(fault=fault, within_model=within_model)
    with pytest.raises(InputError, match=f"@allow_compilation, but .*{fault}"):
        defend(NETWORK, defense)(IMAGES)
    if within_model:
        with pytest.raises(AssertionError, match=f"@allow_compilation, but .*{fault}"):
            check_defense(defense)


def test_declared_function_that_mixes_rows_raises():
    class BatchCentering(LogitDefense):
        @allow_compilation
        def center_logits(self, logits):
            return logits - logits.mean(0)

        def reshape(self, logits, rng):
            return self.center_logits(logits).softmax(1)

    with pytest.raises(InputError, match="depends on the batch"):
        defend(NETWORK, BatchCentering())(IMAGES)


@pytest.mark.parametrize(
    ("builtin_class", "settings"),
    [(GCD, {}), (AAA, {"iterations": 2})],
)
def test_builtin_declarations_pass_as_a_users_subclass(builtin_class, settings):
    class UserDefense(builtin_class):
        pass

    scores = defend(NETWORK, UserDefense(**settings))(IMAGES)
    assert torch.equal(scores, defend(NETWORK, builtin_class(**settings))(IMAGES))


def test_declared_function_on_cuda_is_one_graph_per_defense(gpu):
    class Scaling(LogitDefense):
        factor: float

        @allow_compilation
        def compute_scores(self, logits):
            calls.append(self.factor)
            return (self.factor * logits).softmax(1)

        def reshape(self, logits, rng):
            return self.compute_scores(logits)

    calls, network, defenses = [], build_small_network(), [Scaling(factor=2), Scaling(factor=3)]
    expected = [(factor * network(IMAGES).detach().double()).softmax(1) for factor in (2, 3)]
    with gpu("cuda"):
        model = Classifier(network.to("cuda"), IMAGES)
        for images in 1 - IMAGES, IMAGES:
            calls.clear()
            with model.use_graph_replay(exact=True):
                scores = [
                    DefensePipeline(defense, model).query(images.to("cuda"), None).cpu()
                    for defense in defenses
                ]
    assert calls == []
    torch.testing.assert_close(scores, expected, atol=1e-4, rtol=0)


def test_check_defense_uses_the_given_model():
    defense = load_documented_examples()["FeatureTemperature"](layer="0")
    check_defense(defense, build_smooth_network(), IMAGES)
    with pytest.raises(InputError, match="no layer '0'"):
        check_defense(defense)


def fit_documented_mean_pull(network):
    return load_documented_examples()["MeanPull"]().fit(network, IMAGES, LABELS)


def compute_mean_pull_scores(network, images):
    with torch.no_grad():
        mean_features = network.features(IMAGES.to(images)).mean(0)
        features = 0.9 * network.features(images) + 0.1 * mean_features
        return network.head(features).double().softmax(1)


def test_documented_fitted_example_serves_expected_scores():
    check_defense(load_documented_examples()["MeanPull"]())
    images = 1 - IMAGES.double()
    scores = defend(NETWORK, fit_documented_mean_pull(NETWORK))(images)
    torch.testing.assert_close(scores, compute_mean_pull_scores(NETWORK, images))


@pytest.mark.parametrize("is_chained", [False, True])
def test_loaded_defense_on_cuda_gets_its_tensors_on_the_device(gpu, tmp_path, is_chained):
    network, path = build_small_network(), tmp_path / "defense.safetensors"
    fit_documented_mean_pull(network).save(path)
    defense = Chain.of(Defense.load(path), NoDefense()) if is_chained else Defense.load(path)
    expected = compute_mean_pull_scores(network, IMAGES)
    with gpu("cuda"):
        model = Classifier(network.to("cuda"), IMAGES)
        for images in [1 - IMAGES] * 3 + [IMAGES]:
            with torch.inference_mode(), defer_reads(), model.use_graph_replay(exact=True):
                scores = DefensePipeline(defense, model).query(images.to("cuda"), None).cpu()
        check_defense(defense, network, IMAGES)
    assert [bool(compiled) for compiled in model._backend.compiled.values()] == [True]
    assert torch.allclose(scores, expected, atol=1e-4)


def test_read_layer_unknown_name_lists_top_level_layers():
    with pytest.raises(InputError, match=r"top-level layers are: features, head\.$"):
        Classifier(NETWORK, IMAGES).read_layer(IMAGES, "layer2")
