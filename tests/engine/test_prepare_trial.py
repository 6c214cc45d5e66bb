"""The validation that every entry point runs before an attack."""

import pytest
import torch
from toy_models import build_small_network, create_generator

from gcdbench import evaluate
from gcdbench.attacks import EOT, NES, Bandit, Square
from gcdbench.defenses import NoDefense
from gcdbench.engine.trial import AttackNotApplicableError, Trial, prepare_trial
from gcdbench.runtime.classifier import Classifier

IMAGES = torch.rand(4, 3, 32, 32, generator=create_generator())


def build_classifier(dtype=torch.float32):
    return Classifier(build_small_network().to(dtype), IMAGES, fast=False)


@pytest.mark.parametrize(
    ("dtype", "attack"),
    [
        (torch.bfloat16, Bandit()),
        (torch.bfloat16, EOT(attack=Bandit())),
        (torch.float16, NES(sigma=1e-4)),
    ],
)
def test_evaluate_probes_below_model_precision_raises_not_applicable(dtype, attack):
    with pytest.raises(
        AttackNotApplicableError, match=f"vanish in {str(dtype).removeprefix('torch.')}"
    ):
        evaluate(build_small_network().to(dtype), IMAGES, [0, 1, 2, 3], attack=attack, queries=2)


@pytest.mark.parametrize(
    ("dtype", "attack"),
    [(torch.bfloat16, Square()), (torch.float16, NES()), (torch.float32, NES(sigma=1e-4))],
)
def test_prepare_trial_probes_above_model_precision_returns_trial(dtype, attack):
    trial = Trial(defense=NoDefense(), attack=attack)
    assert prepare_trial(trial, build_classifier(dtype)) == trial


def test_prepare_trial_same_defense_and_model_validates_once(monkeypatch):
    checked_models = []
    monkeypatch.setattr(NoDefense, "check", lambda _, model: checked_models.append(model))
    defense, first_model, second_model = NoDefense(), build_classifier(), build_classifier()
    for model, attack in [(first_model, Square()), (first_model, NES()), (second_model, Square())]:
        prepare_trial(Trial(defense=defense, attack=attack), model)
    assert checked_models == [first_model, second_model]
