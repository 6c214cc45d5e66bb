"""The contract test for every config, and its detection of violations."""

import re
from functools import partial
from typing import ClassVar

import pytest
import torch
from my_attack import Speckle
from my_defense import Blend
from toy_models import (
    ATTACKS,
    DEFENSES,
    ConstantModel,
    build_small_network,
    generate_labeled_images,
    get_required_options,
    load_attack_config,
    load_defense_config,
)

from gcdbench import evaluate
from gcdbench.attacks import NormAttack
from gcdbench.attacks.wrapper import replace_eps
from gcdbench.contract import check_attack, check_defense
from gcdbench.defenses import LogitDefense

# These configs change only another one's loss. Square's variants cover each loss.
LOSS_VARIANT_PATTERN = r"_(alt|reverse|tail|scale_free)"
DISTINCT_ATTACKS = [name for name in ATTACKS if not re.search(LOSS_VARIANT_PATTERN, name)]
# Distill needs a budget of 36 queries, so test_distill.py has its edge cases. The other names
# change only a loss or a magnitude.
EDGE_CASE_ATTACKS = [
    name
    for name in DISTINCT_ATTACKS
    if not re.search(r"distill|reverse|tail|scale_free|_wide|_high_decay", name)
]
# An attack sees only answers: exact ones in its contract test, and else zeros, noise or rejections.
DEFENSE_PER_ANSWER_TYPE = "label_only", "ornd", "blacklight"
# A defense is reached by plain, repeated, clean, decision-based, single and evasive queries.
ATTACK_PER_QUERY_TYPE = "square_linf", "eot", "sign_linf", "rays_linf", "transfer", "blinded"


@pytest.mark.parametrize("attack_name", DISTINCT_ATTACKS)
def test_attack_config_passes_contract(attack_name):
    check_attack(load_attack_config(attack_name))


@pytest.mark.parametrize("defense_name", DEFENSES)
def test_defense_config_passes_contract(defense_name):
    check_defense(load_defense_config(defense_name))


def test_documented_examples_pass_contract():
    check_attack(Speckle())
    check_defense(Blend())


@pytest.mark.parametrize("defense_name", DEFENSES)
def test_attack_against_defense_succeeds_or_uses_its_budget(net, defense_name):
    data = generate_labeled_images(net, 2)
    names = EDGE_CASE_ATTACKS if defense_name in DEFENSE_PER_ANSWER_TYPE else ATTACK_PER_QUERY_TYPE
    for attack in map(load_attack_config, names):
        options = get_required_options(attack) | {"defense": load_defense_config(defense_name)}
        if attack.needs == "refusals" and not options["defense"].gates:
            continue
        if attack.needs == "simulator":  # test_defense_simulator.py covers where it applies
            continue
        rows = evaluate(net, *data, attack=attack, queries=14, **options).rows
        assert (rows.success | (rows.queries == attack.get_query_budget(14))).all()


@pytest.mark.parametrize("attack_name", EDGE_CASE_ATTACKS)
def test_attack_supports_unusual_shapes_and_partial_batches(attack_name):
    for shape, image_count in [((1, 8, 32), 1), ((3, 33, 17), 3), ((3, 4, 4), 3), ((1, 1, 1), 1)]:
        network = build_small_network(channels=shape[0])
        images, labels = generate_labeled_images(network, image_count, shape)
        attack = load_attack_config(attack_name)
        options = get_required_options(attack, channels=shape[0]) | {"queries": 25, "batch_size": 2}
        result = evaluate(network, images, labels, attack=attack, **options)
        assert result.adversarial.shape == images.shape
        assert result.rows.queries.between(1, 25).all()


@pytest.mark.parametrize("attack_name", EDGE_CASE_ATTACKS)
def test_attack_handles_constant_scores_zero_eps_and_one_query(net, attack_name):
    attack, data = load_attack_config(attack_name), generate_labeled_images(net, 2)
    run_evaluation = partial(evaluate, attack=attack, **get_required_options(attack))
    assert run_evaluation(ConstantModel([0.0] * 10), data[0], [0, 0], queries=70).asr == 0
    assert (run_evaluation(net, *data, queries=1).rows.queries == 1).all()
    if attack.threat.norm != "l0":
        assert run_evaluation(net, *data, attack=replace_eps(attack, 0), queries=25).asr == 0


class GlobalRandomnessAttack(NormAttack):
    def ask(self, s):
        return self.threat.project(s.clean, torch.rand_like(s.clean))


class BatchDependentAttack(NormAttack):
    def ask(self, s):
        return self.threat.project(s.clean, s.clean.mean(0).expand_as(s.clean))


class UnclippedAttack(NormAttack):
    def ask(self, s):
        return s.clean + self.eps * s.rng.signs(*s.clean.shape[1:])


class LogitServingDefense(LogitDefense):
    def reshape(self, logits, rng):
        return logits


class BatchDependentDefense(LogitDefense):
    random: ClassVar[bool] = True

    def reshape(self, logits, rng):
        return (logits * (1 + 9 * rng.uniform()[0])).softmax(1)


class UndeclaredNoiseDefense(Blend):
    random: ClassVar[bool] = False


@pytest.mark.parametrize(
    ("check_contract", "method_class", "message"),
    [
        (check_attack, GlobalRandomnessAttack, "same seed"),
        (check_attack, UnclippedAttack, "outside the ε-ball"),
        (check_attack, BatchDependentAttack, "other images"),
        (check_defense, LogitServingDefense, "not a distribution"),
        (check_defense, BatchDependentDefense, "other images"),
        (check_defense, UndeclaredNoiseDefense, "random = True"),
    ],
)
def test_contract_violation_is_named(check_contract, method_class, message):
    with pytest.raises(AssertionError, match=message):
        check_contract(method_class())


@pytest.mark.parametrize(
    ("method_class", "message"),
    [(LogitServingDefense, "negative"), (UndeclaredNoiseDefense, "random = True")],
)
def test_evaluate_invalid_defense_raises(net, data, method_class, message):
    with pytest.raises(ValueError, match=message):
        evaluate(net, *data, defense=method_class())
