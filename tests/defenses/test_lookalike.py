"""Fitting, Lookalike, and the attacks that evade stateful defenses."""

from functools import cache
from typing import ClassVar

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from my_gate import NearDuplicates
from torch import Tensor, nn
from toy_models import (
    ConstantModel,
    RecordingModel,
    build_small_network,
    create_generator,
    generate_labeled_images,
)

from gcdbench import defend, evaluate, price
from gcdbench.attacks import Blinded, Camouflage, OARSSquare, Square
from gcdbench.attacks.evasion.gate_simulator import GateSimulator
from gcdbench.data.images import ArrayImages
from gcdbench.defenses import GCD, Blacklight, Chain, Defense, FeatureNoise, Lookalike, NoDefense
from gcdbench.defenses.stateful.lookalike.features import extract_features
from gcdbench.defenses.stateful.lookalike.fitting import _estimate_threshold
from gcdbench.errors import InputError
from gcdbench.experiment.fingerprints import describe_settings
from gcdbench.experiment.fitting import count_evaluation_images, load_or_fit_defense
from gcdbench.runtime.context import EvaluationContext


def generate_smooth_images(image_count, seed):
    """Generate low-frequency images, in which a fine texture is anomalous."""
    coarse_noise = torch.rand(image_count, 3, 3, 3, generator=create_generator(seed))
    return F.interpolate(coarse_noise, 16, mode="bilinear")


@cache
def get_deep_network():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        layers = [nn.Conv2d(3, 24, 3), nn.ReLU(), nn.Conv2d(24, 24, 3, 2), nn.ReLU()]
    for layer in layers[::2]:
        layer.weight.data.sub_(layer.weight.mean((2, 3), keepdim=True), alpha=0.9).mul_(10)
    return nn.Sequential(*layers, build_small_network(channels=24)).eval()


def generate_dataset(image_count, seed):
    images = generate_smooth_images(image_count, seed)
    return images, get_deep_network()(images).argmax(1)


@cache
def get_fitted_lookalike():
    return Lookalike(refusals=2).fit(get_deep_network(), *generate_dataset(1000, 0))


@pytest.fixture
def short_training(monkeypatch):
    """For tests that need no trained detector. They must not call `get_fitted_lookalike`."""
    monkeypatch.setattr("gcdbench.defenses.stateful.lookalike.fitting.DETECTOR_STEP_COUNT", 2)


def compute_rejection_rate(scores):
    return 100 * scores.isnan().any(1).float().mean()


def test_lookalike_meets_false_positive_target_and_keeps_scores():
    metrics = price(get_deep_network(), *generate_dataset(1000, 1), defense=get_fitted_lookalike())
    assert 0.3 < metrics["refused"] < 4
    assert metrics["l1_max"] == metrics["acc_drop"] == 0
    assert get_fitted_lookalike().capacity == 1000


def test_lookalike_rejects_texture_at_first_query():
    checkerboard = (torch.arange(16)[:, None] + torch.arange(16)) % 2 * 2 - 1
    images = (generate_smooth_images(40, 2) + 0.03 * checkerboard).clamp(0, 1)
    assert compute_rejection_rate(defend(get_deep_network(), get_fitted_lookalike())(images)) > 90


def test_recognition_rejects_brightness_shift_that_outline_accepts():
    images = 0.1 + 0.7 * generate_smooth_images(40, 2)
    lookalike_model, outline_model = (
        defend(get_deep_network(), defense)
        for defense in (get_fitted_lookalike(), get_fitted_lookalike().outline)
    )
    for served_model in lookalike_model, outline_model:
        served_model(images)
    assert compute_rejection_rate(outline_model(images + 0.15)) < 20
    assert compute_rejection_rate(lookalike_model(images + 0.15)) > 60


def test_served_lookalike_runs_model_once_per_image(short_training):
    recording_model = RecordingModel(get_deep_network())
    served_model = defend(
        recording_model, Lookalike().fit(recording_model, *generate_dataset(60, 0))
    )
    served_model(generate_smooth_images(1, 3))
    initial_pass_count = served_model.model.count
    assert compute_rejection_rate(served_model(generate_smooth_images(10, 4))) < 100
    assert served_model.model.count - initial_pass_count == 10


def test_lookalike_unfitted_or_on_other_model_raises():
    images, labels = generate_dataset(4, 1)
    with pytest.raises(InputError, match="must be fitted first"):
        evaluate(get_deep_network(), images, labels, defense=Lookalike())
    with pytest.raises(InputError, match="held-out images"):
        Lookalike().fit(get_deep_network(), images, labels)
    served_model = defend(get_deep_network(), get_fitted_lookalike())
    served_model.model[0].weight.data.neg_()
    with pytest.raises(InputError, match="another model"):
        served_model(images)


def test_lookalike_without_layers_warns_and_skips_model(caplog, short_training):
    recording_model = RecordingModel(get_deep_network())
    pixel_defense = Lookalike().fit(lambda x: recording_model(x), *generate_dataset(100, 0))
    assert "pixels alone" in caplog.text
    assert recording_model.count == 4
    assert pixel_defense.recognition.layers == ()


def test_spectrum_after_use_in_inference_mode_is_differentiable():
    image = torch.rand(1, 3, 13, 11)  # no other test caches DCT matrices of these sizes
    with torch.inference_mode():
        extract_features(None, (), image)
    _, features = extract_features(None, (), image.requires_grad_())
    assert torch.autograd.grad(features.sum(), image)[0].any()


def test_threshold_estimate_extrapolates_beyond_sample():
    samples = torch.empty(200, 250).exponential_(generator=create_generator())
    assert np.median([_estimate_threshold(sample, 0.001) for sample in samples]) == pytest.approx(
        np.log(1000), 0.05
    )


def test_fitted_defense_round_trips_and_changes_key(tmp_path):
    chain = Chain(first=get_fitted_lookalike(), then=GCD(xi=0.3))
    chain.save(path := tmp_path / "guard.safetensors")
    assert Defense.load(path) == chain
    assert describe_settings(Defense.load(path)) == describe_settings(chain)
    shifted_gate = get_fitted_lookalike().recognition.model_copy(
        update={"centre": get_fitted_lookalike().recognition.centre + 1}
    )
    assert describe_settings(
        get_fitted_lookalike().model_copy(update={"recognition": shifted_gate})
    ) != describe_settings(get_fitted_lookalike())
    with pytest.raises(InputError, match="holds a Chain"):
        Lookalike.load(path)
    path.write_bytes(path.read_bytes().replace(b"gcdbench.defenses.gcd", b"this.is.never.fetched"))
    with pytest.raises(InputError, match="Import that class"):
        Defense.load(path)
    torch.save(chain, path)
    with pytest.raises(InputError, match="not a saved defense"):
        Defense.load(path)


class ImageRecordingDefense(NoDefense):
    fitted_images: Tensor | None = None

    learned: ClassVar[tuple[str, ...]] = ("fitted_images",)
    fit_sizes: ClassVar[list] = []

    def learn(self, model, held_out):
        self.fit_sizes.append(len(held_out))
        return {"fitted_images": held_out.load(np.arange(len(held_out)))}


def test_sweep_fits_once_on_last_half(net, data, tmp_path):
    context = EvaluationContext(net, ArrayImages(*data))
    for evaluated_count in 2, 6:
        assert torch.equal(
            load_or_fit_defense(
                ImageRecordingDefense(), context, evaluated_count, tmp_path, "a"
            ).fitted_images,
            data[0][6:],
        )
    assert ImageRecordingDefense.fit_sizes == [6]
    load_or_fit_defense(ImageRecordingDefense(), context, 2, tmp_path, "another model")
    assert ImageRecordingDefense.fit_sizes == [6, 6]
    with pytest.raises(InputError, match="only the first 6"):
        load_or_fit_defense(ImageRecordingDefense(), context, 7, tmp_path, "a")
    assert count_evaluation_images(GCD(), 50_000) == 50_000
    assert count_evaluation_images(ImageRecordingDefense(), 50_000) == 45_000


def test_feature_noise_fit_selects_layer_and_meets_drop():
    network = build_small_network()
    images, labels = generate_labeled_images(network, 3000)
    fitted_defense = FeatureNoise(drop=5).fit(network, images[500:], labels[500:])
    assert fitted_defense.layer == "head.0"
    metrics = price(network, images[:500], labels[:500], defense=fitted_defense)
    assert metrics["acc_drop"] == pytest.approx(5, abs=1.5)
    preset_defense = FeatureNoise(layer="features", sigma=0.3)
    assert preset_defense.fit(network, images[:4], labels[:4]) == preset_defense


def test_oars_outperforms_square_against_blacklight(net):
    data = generate_labeled_images(net, 3, (3, 16, 16))
    square_rows, oars_rows = (
        evaluate(net, *data, defense=Blacklight(), attack=attack_class(eps=0.03), queries=300).rows
        for attack_class in (Square, OARSSquare)
    )
    assert square_rows.refused.sum() > 0.9 * square_rows.queries.sum()
    assert oars_rows.success.sum() > square_rows.success.sum()


def test_blinded_evades_gate_that_stops_square(net):
    images = generate_smooth_images(2, 5)
    data, gate = (images, net(images.double()).argmax(1)), NearDuplicates(radius=0.06)
    square_rows, blinded_rows = (
        evaluate(net, *data, defense=gate, attack=attack, queries=121).rows
        for attack in (Square(eps=0.05), Blinded(eps=0.05, finals=[120]))
    )
    assert blinded_rows.refused.sum() < 0.1 * blinded_rows.queries.sum()
    assert blinded_rows.success.sum() > square_rows.success.sum()


def test_gate_simulator_evades_by_gradient_and_omits_model_gates():
    image, gate = generate_smooth_images(1, 6), NearDuplicates(radius=0.02)
    simulator = GateSimulator([gate, get_fitted_lookalike().recognition], image)
    assert simulator.gates == [gate]
    simulator.record_query(image)
    near_duplicate = image + 0.005 * torch.randn(image.shape, generator=create_generator())
    assert not simulator.would_accept(near_duplicate, image[:0])
    assert simulator.would_accept(
        simulator.perturb_to_evade_gates(near_duplicate, image[:0], torch.clone), image[:0]
    )


def test_camouflage_flushes_small_history_between_candidates(data):
    def count_accepted_candidates(capacity):
        gate, attack = (
            NearDuplicates(radius=0.07, capacity=capacity),
            Camouflage(eps=0.03, scouts=0, patience=10),
        )
        rows = evaluate(
            ConstantModel([2.0, 0.0]), data[0], [0] * 12, defense=gate, attack=attack, queries=33
        ).rows
        return (rows.queries - rows.outside - rows.refused).max()

    assert (count_accepted_candidates(10), count_accepted_candidates(11)) == (3, 1)


def test_camouflage_sends_only_queries_that_public_gate_accepts():
    class CheckerboardGate(NearDuplicates):
        def fingerprint(self, model, images):
            return images.diff(dim=2).diff(dim=3).abs().mean((1, 2, 3))[:, None]

        def refuses(self, fingerprint, remembered):
            return bool(fingerprint > 0.01)

    gray_image, recording_model = (
        torch.full((1, 3, 8, 8), 0.5),
        RecordingModel(ConstantModel([2.0, 0.0])),
    )
    attack = Camouflage(eps=0.03, scouts=0)
    result = evaluate(
        recording_model, gray_image, [0], defense=CheckerboardGate(), attack=attack, queries=1
    )
    assert result.rows.refused.sum() == 0
    assert torch.allclose((recording_model.inputs[-1] - gray_image).abs(), torch.tensor(0.03))


def test_lookalike_fit_ignores_duplicate_images(short_training):
    images = generate_smooth_images(120, 1)
    duplicated_images = torch.cat([images, images[:6], (images[6:12] + 0.002).clamp(0, 1)])
    baseline_defense, deduplicated_defense = (
        Lookalike().fit(get_deep_network(), x, [0] * len(x)) for x in (images, duplicated_images)
    )
    assert (deduplicated_defense.capacity, deduplicated_defense.outline.radius) == (
        120,
        baseline_defense.outline.radius,
    )


def test_fitted_chain_can_be_refitted(short_training):
    chain = Chain.of(Lookalike(), GCD()).fit(
        get_deep_network(), generate_smooth_images(60, 1), [0] * 60
    )
    assert (
        chain.fit(get_deep_network(), generate_smooth_images(50, 2), [0] * 50).first.capacity == 50
    )


def test_camouflage_gives_each_tuned_grating_its_own_history(data):
    gate, attack = NearDuplicates(radius=1), Camouflage(eps=0.03)  # it accepts one query a history
    rows = evaluate(
        ConstantModel([2.0, 0.0]), data[0], [0] * 12, defense=gate, attack=attack, queries=21
    ).rows
    assert rows.outside.eq(8).all() and rows.refused.eq(8).all()
