"""The rows do not depend on the window length, and a window stays on the device."""

from functools import partial
from itertools import islice

import numpy as np
import pytest
import torch
from toy_models import (
    RecordingModel,
    UnfoolableModel,
    build_small_network,
    generate_labeled_images,
    get_required_options,
    load_attack_config,
    load_defense_config,
)

from gcdbench.attacks import EOT, Bandit, SignHunter, Square
from gcdbench.data.images import build_image_set
from gcdbench.defenses import FeatureNoise, InputNoise, NoDefense, OutputNoise
from gcdbench.engine import loop, scheduler
from gcdbench.engine.early_stopping import EarlyStopping
from gcdbench.engine.journal import Journal
from gcdbench.engine.slot_block import AttackRequest
from gcdbench.engine.trial import Trial
from gcdbench.runtime.context import EvaluationContext
from gcdbench.storage.catalog import get_audit_suite

IMAGE_INDICES = np.arange(8)
SMALL_BUDGETS = "dataset.tuned.eps_linf=0.02", "dataset.tuned.eps_l2=0.25", "dataset.tuned.pixels=1"
TABLE_1_ATTACKS = "bandit_l2", "bandit_linf", "square_l2", "square_linf", "sign_linf", "brusle_l0"
TABLE_1_DEFENSES = "irnd", "ornd", "rfd", "rls", "aaa_sine", "gcd"


def create_context(network, batch_size=None):
    dataset = build_image_set(*generate_labeled_images(build_small_network().double(), 8))
    return EvaluationContext(network.eval(), dataset, batch_size=batch_size)


def create_requests(trials, directory=None):
    journals = [
        directory and Journal(directory / str(index), IMAGE_INDICES) for index in range(len(trials))
    ]
    return [
        AttackRequest(trial, IMAGE_INDICES, journal=journal)
        for trial, journal in zip(trials, journals, strict=True)
    ]


def compute_rows(context, trials, directory=None, early_stopping=None):
    requests = create_requests(trials, directory)
    checkpoints = loop.run_attacks(context, requests, early_stopping=early_stopping)
    results = [result for checkpoint in checkpoints for result in checkpoint]
    return sorted((requests.index(result.request), result.row) for result in results)


def set_window_length(monkeypatch, length):
    def choose_length(model, blocks):
        if any(
            block.request.journal and block.request.journal.has_cached_steps for block in blocks
        ):
            return 1
        return min(length, *(block.budget - block.query_count for block in blocks))

    monkeypatch.setattr(scheduler, "choose_window_length", choose_length)


@pytest.mark.parametrize("defense_name", ["none", "irnd", "ornd"])
@pytest.mark.parametrize("stops_early", [False, True])
def test_rows_are_equal_for_all_window_lengths(net, monkeypatch, defense_name, stops_early):
    attack_names = ["square_linf", "sign_linf", "eot", "weave_labels", "adba"]
    attack_names += [] if stops_early else ["bandit_l2", "brusle_l0"]  # other threat models
    defense, context = load_defense_config(defense_name), create_context(net, batch_size=30)
    trials = [
        Trial(defense=defense, attack=load_attack_config(name, *SMALL_BUDGETS), queries=45)
        for name in attack_names
    ]
    rows_by_length = []
    for length in (1, 7, 45):
        set_window_length(monkeypatch, length)
        early_stopping = EarlyStopping(8) if stops_early else None
        rows_by_length.append(compute_rows(context, trials, early_stopping=early_stopping))
    assert any(row.success and row.queries > 1 for _, row in rows_by_length[0])
    assert any(row.stopped for _, row in rows_by_length[0]) == stops_early
    assert rows_by_length[1] == rows_by_length[0]
    assert rows_by_length[2] == rows_by_length[0]


@pytest.mark.parametrize("defense_name", ["none", "irnd", "gcd"])
@pytest.mark.parametrize("fast", [False, True])
def test_gpu_rows_equal_cpu_rows_in_float64(net, gpu, defense_name, fast):
    trials = [Trial(defense=load_defense_config(defense_name), attack=Square(eps=0.02), queries=60)]
    context = create_context(net)
    expected = compute_rows(context, trials)
    with gpu("cuda"):
        gpu_context = EvaluationContext(net.to("cuda"), context.images, fast=fast)
        assert compute_rows(gpu_context, trials) == expected


@pytest.mark.parametrize(
    "attack", [SignHunter(eps=0.01, relative=True), EOT(attack=Square(eps=0.01), k=3)]
)
def test_resume_after_window_gives_same_rows_without_its_queries(
    net, monkeypatch, tmp_path, attack
):
    trials = [Trial(defense=OutputNoise(sigma=0.1), attack=attack, queries=30)]
    context = create_context(model := RecordingModel(net))
    context.logits(8)
    initial_count, expected = model.count, compute_rows(context, trials)
    uninterrupted_count = model.count - initial_count
    set_window_length(monkeypatch, 7)
    list(islice(loop.run_attacks(context, create_requests(trials, tmp_path)), 4))
    set_window_length(monkeypatch, 1)
    initial_count = model.count
    assert compute_rows(context, trials, tmp_path) == expected
    assert model.count - initial_count < uninterrupted_count / 2


def test_logit_defenses_share_passes_with_unchanged_rows(net):
    trials = [
        Trial(defense=load_defense_config(name), attack=Square(eps=0.02), queries=20)
        for name in ("none", "ornd", "rls", "aaa_sine")
    ]
    network, batch_sizes = net.double(), []
    expected = [
        row for trial in trials for _, row in compute_rows(create_context(network), [trial])
    ]
    context = create_context(network)
    context.logits(len(IMAGE_INDICES))
    with network.register_forward_pre_hook(lambda _, inputs: batch_sizes.append(len(inputs[0]))):
        assert [row for _, row in compute_rows(context, trials)] == expected
    assert len(batch_sizes) == 20
    assert sum(batch_sizes) == sum(row.queries for row in expected)


def test_function_on_gpu_gets_only_counted_queries(net, gpu):
    dataset = create_context(net).images
    with gpu("cuda"):
        model = RecordingModel(build_small_network().to("cuda"))
        function = partial(model)
        function.deterministic = True
        context = EvaluationContext(function, dataset, device=torch.device("cuda", 0))
        context.logits(8)
        initial_count = model.count
        trial = Trial(defense=NoDefense(), attack=Square(eps=0.015), queries=200)
        rows = [row for _, row in compute_rows(context, [trial])]
    assert any(row.success and row.queries > 2 * scheduler.STEPS_PER_WINDOW_STEP for row in rows)
    assert model.count - initial_count == sum(row.queries for row in rows)


def count_step_transfers(gpu, monkeypatch, trials, directory=None):
    """Return the number of reads and uploads in each step, on an emulated device."""
    transfer_counts, run_step = [], scheduler.run_step

    def count_transfers(blocks_by_oracle):
        previous_counts = device.counts.copy()
        steps = run_step(blocks_by_oracle)
        step_counts = device.counts - previous_counts
        transfer_counts.append(step_counts["reads"] + step_counts["copies"])
        return steps

    monkeypatch.setattr(scheduler, "run_step", count_transfers)
    dataset = build_image_set(torch.rand(8, 3, 8, 8), [0] * 8)
    with gpu("cuda", emulated=True) as device:
        context = EvaluationContext(UnfoolableModel().eval().to("cuda"), dataset)
        checkpoints = list(loop.run_attacks(context, create_requests(trials, directory)))
    assert len(checkpoints) < 0.8 * trials[0].queries
    return transfer_counts


@pytest.mark.parametrize(
    ("attack_name", "defense_name"),
    [(name, "none") for name in dict.fromkeys([*TABLE_1_ATTACKS, *get_audit_suite()["always"]])]
    + [("sign_linf", name) for name in TABLE_1_DEFENSES],
)
def test_window_has_no_transfer_before_its_checkpoint(
    gpu, monkeypatch, tmp_path, attack_name, defense_name
):
    attack = load_attack_config(attack_name, *(["attack.scouting=2"] * (attack_name == "ruler")))
    defense = load_defense_config(defense_name)
    if defense_name == "rfd":
        defense = FeatureNoise(layer="network.features", sigma=0.1)
    if attack.needs == "simulator":
        defense = get_required_options(attack)["defense"]
    # Past the calibration, or the first optimized candidate
    query_count = {"ruler": 76, "inverse_margin": 145, "spectral_simulated": 42}.get(
        attack_name, 40
    )
    trial = Trial(defense=defense, attack=attack, queries=query_count)
    transfer_counts = count_step_transfers(gpu, monkeypatch, [trial], tmp_path)
    # The first steps capture the model, and upload constants.
    assert transfer_counts[22:] == [0] * (trial.queries - 22)


class PrecisionDependentModel(UnfoolableModel):
    """Misclassifies every perturbed image in float16, and none in float32."""

    def forward(self, images):
        logits = super().forward(images)
        return logits.roll(1, 1) if images.dtype == torch.float16 else logits


@pytest.mark.parametrize("defense", [NoDefense(), OutputNoise(sigma=0.1), InputNoise()])
def test_mixed_precision_counts_only_float32_successes(defense):
    dataset = build_image_set(torch.rand(8, 3, 8, 8), [0] * 8)
    context = EvaluationContext(PrecisionDependentModel().eval(), dataset, is_mixed_precision=True)
    rows = compute_rows(context, [Trial(defense=defense, attack=Square(), queries=5)])
    assert [(row.success, row.queries) for _, row in rows] == [(False, 5)] * 8
    assert context.half_model.evaluation_count >= 8 * 5


def test_mixed_precision_keeps_small_probes_in_float32():
    network, dataset = build_small_network().eval(), create_context(build_small_network()).images
    trials = [
        Trial(defense=NoDefense(), attack=attack, queries=20)
        for attack in (Bandit(eps=0.03, sigma=0.005), Square(eps=0.03))
    ]
    context = EvaluationContext(network, dataset, is_mixed_precision=True)
    initial_count, rows = context.half_model.evaluation_count, compute_rows(context, trials)
    assert rows[:8] == compute_rows(EvaluationContext(network, dataset), trials[:1])
    assert any(row.success for _, row in rows[8:])
    square_query_count = sum(row.queries for _, row in rows[8:])
    assert context.half_model.evaluation_count - initial_count == square_query_count
