"""The validation of a user's declarations, and the use of overridden methods."""

import random
from typing import ClassVar

import numpy as np
import pytest
import torch
from my_defense import Blend
from pydantic import PrivateAttr
from toy_models import RecordingModel

from gcdbench import defend, evaluate, price
from gcdbench.attacks import Square
from gcdbench.defenses import AAA, GCD, Defense, LogitDefense, NoDefense, RandomLogitScaling
from gcdbench.defenses.validation import check_preserves_label, check_stateless
from gcdbench.errors import InputError
from gcdbench.runtime.classifier import Classifier

HIDDEN_GENERATOR = np.random.default_rng(0)


class GlobalNoise(LogitDefense):
    def reshape(self, logits, rng):
        return (logits + torch.randn_like(logits)).softmax(1)


class HiddenNoiseOnLabels(LogitDefense):
    def reshape(self, logits, rng):
        noisy_logits = logits + 0.05 * torch.from_numpy(HIDDEN_GENERATOR.normal(size=logits.shape))
        return torch.zeros_like(logits).scatter(1, noisy_logits.argmax(1, keepdim=True), 1)


class GlobalInputNoise(Defense):
    def serve(self, model, images, rng):
        return model(images * random.uniform(0.99, 1)).softmax(1)


class HiddenStateDefense(Defense):
    """Caches its scores, so that an exact repeat does not reveal its state."""

    _cache: list = PrivateAttr(default_factory=list)

    def serve(self, model, images, rng):
        return torch.stack([self.get_scores(model, image) for image in images])

    def get_scores(self, model, image):
        for cached_image, scores in self._cache:
            if torch.equal(cached_image, image):
                return scores
        is_near_duplicate = any(
            (cached_image - image).abs().max() < 0.05 for cached_image, _ in self._cache
        )
        self._cache.append((image, (model(image[None])[0] * (not is_near_duplicate)).softmax(0)))
        return self._cache[-1][1]


class FlippedScoresDefense(LogitDefense):
    def reshape(self, logits, rng):
        return logits.softmax(1)

    def serve(self, model, images, rng):
        return super().serve(model, images, rng).flip(1)


class FalseLabelClaimDefense(AAA):
    preserves_label: ClassVar[bool] = True


class UserGCD(GCD): ...


class UserLogitScaling(RandomLogitScaling): ...


@pytest.fixture(params=["module", "function"])
def model(request, net, data):
    return Classifier(net if request.param == "module" else lambda x: net(x.double()), data[0])


@pytest.mark.parametrize(
    "defense_class", [GlobalNoise, HiddenNoiseOnLabels, GlobalInputNoise, HiddenStateDefense]
)
def test_undeclared_noise_or_state_raises(defense_class, model, data):
    with pytest.raises(InputError, match="undeclared randomness or state"):
        check_stateless(defense_class(), model, data[0])


@pytest.mark.parametrize("defense_class", [Blend, UserGCD, UserLogitScaling, FlippedScoresDefense])
def test_true_declarations_pass(defense_class, model, data):
    check_stateless(defense_class(), model, data[0])
    check_preserves_label(defense_class(), model, data[0])


def test_false_label_declaration_raises_near_boundary(model, data):
    with pytest.raises(InputError, match="preserves_label"):
        check_preserves_label(FalseLabelClaimDefense(), model, data[0])


def test_price_false_label_declaration_raises(net, data):
    class FalseLabelClaimFlip(FlippedScoresDefense):
        preserves_label: ClassVar[bool] = True

    with pytest.raises(InputError, match="preserves_label"):
        price(net, *data, defense=FalseLabelClaimFlip())


def test_checks_skip_function_models_and_builtin_defenses(net, data):
    recording_model = RecordingModel(net)
    function_classifier, module_classifier = (
        Classifier(network, data[0])
        for network in (lambda x: recording_model(x.double()), recording_model)
    )
    initial_pass_count = recording_model.count
    for check_declaration in check_stateless, check_preserves_label:
        check_declaration(UserLogitScaling(), function_classifier, data[0])
        check_declaration(NoDefense(), module_classifier, data[0])
    assert recording_model.count == initial_pass_count


def test_overridden_serve_is_used_by_every_entry_point(net, data):
    images, labels = data
    assert price(net, *data, defense=FlippedScoresDefense())["accuracy"] == 0
    assert torch.equal(defend(net, FlippedScoresDefense())(images).argmax(1), 9 - labels)
    rows = evaluate(
        net, *data, attack=Square(eps=1e-6), defense=FlippedScoresDefense(), queries=3
    ).rows
    assert rows.success.all()


def test_hidden_state_after_many_queries_raises(net, data):
    class QueryCountingDefense(Defense):
        _queries: list = PrivateAttr(default_factory=list)

        def serve(self, model, images, rng):
            self._queries += [None] * len(images)
            return (model(images) * (len(self._queries) < 500)).softmax(1)

    with pytest.raises(ValueError, match="undeclared randomness or state"):
        evaluate(net, *data, defense=QueryCountingDefense(), queries=1)
