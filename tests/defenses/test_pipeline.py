"""DefensePipeline: shared model passes, row selection and gates."""

import pytest
import torch
from my_gate import NearDuplicates
from toy_models import RecordingModel, create_streams

from gcdbench import defend, evaluate, price
from gcdbench.defenses import Chain, InputNoise, LogitDefense, OutputNoise, TopK
from gcdbench.defenses.pipeline import DefensePipeline
from gcdbench.errors import InputError
from gcdbench.runtime.classifier import Classifier


class InPlaceDefense(LogitDefense):
    def reshape(self, logits, rng):
        return logits.mul_(2).softmax(1)


class IndexedNoiseDefense(LogitDefense):
    def reshape(self, logits, rng):
        return (logits + rng[:].normal(1)).softmax(1)


class FlippedChain(Chain):
    def serve(self, model, images, rng):
        return super().serve(model, images, rng).flip(1)


def test_sample_scores_preserves_prepared_batch(net, data):
    pipeline = DefensePipeline(InPlaceDefense(), Classifier(net, data[0]))
    batch, expected = pipeline.prepare(data[0]), (2 * net(data[0].double())).softmax(1)
    for _ in range(2):
        scores = pipeline.sample_scores(batch)
        torch.testing.assert_close(scores, expected)


@pytest.mark.parametrize(
    ("defense", "pass_count"), [(Chain.of(OutputNoise(), TopK()), 1), (InputNoise(), 3)]
)
def test_samples_share_model_pass_only_for_logit_defenses(net, data, defense, pass_count):
    pipeline = DefensePipeline(defense, Classifier(recording_model := RecordingModel(net), data[0]))
    initial_pass_count, batch = recording_model.count, pipeline.prepare(data[0])
    samples = [pipeline.sample_scores(batch, create_streams(12, seed)) for seed in range(3)]
    assert recording_model.count - initial_pass_count == 12 * pass_count
    assert not torch.equal(samples[0], samples[1])


def test_query_uses_each_rows_history_and_stream(net, data):
    model = Classifier(net, data[0])
    pipeline = DefensePipeline(Chain.of(NearDuplicates(), OutputNoise()), model)
    images = torch.cat([data[0][:1] * scale for scale in (1, 0.99, 0.99)])
    first_history, second_history = pipeline.create_history(), pipeline.create_history()
    expected = DefensePipeline(OutputNoise(), model).query(images, create_streams(3))
    expected[1] = torch.nan
    scores = pipeline.query(
        images, create_streams(3), [first_history, first_history, second_history]
    )
    torch.testing.assert_close(scores, expected, equal_nan=True)


def test_query_undeclared_draw_from_indexed_rng_raises(net, data):
    pipeline = DefensePipeline(IndexedNoiseDefense(), Classifier(net, data[0]))
    with pytest.raises(InputError, match="IndexedNoiseDefense draws from rng"):
        pipeline.query(data[0], create_streams(12))


def test_query_runs_overridden_serve_of_nested_chain(net, data):
    defense = Chain.of(FlippedChain(first=TopK(), then=TopK()), TopK(k=1))
    scores = DefensePipeline(defense, Classifier(net, data[0])).query(data[0], create_streams(12))
    assert torch.equal(scores.argmax(1), 9 - data[1])


class RejectingModel:
    """Rejects the images whose first value exceeds `threshold`, as an endpoint can."""

    can_reject, deterministic, outputs = True, True, "probabilities"

    def __init__(self, network, threshold):
        self.network, self.threshold = network, threshold

    def __call__(self, images):
        scores = self.network(images.double()).softmax(1).detach()
        return scores.masked_fill(images[:, 0, 0, :1] > self.threshold, torch.nan)


@pytest.mark.parametrize(
    "defense", [TopK(), InputNoise(sigma=0), Chain.of(NearDuplicates(), OutputNoise())], ids=repr
)
def test_model_rejection_is_served_as_nan_and_counted(net, data, defense):
    images, labels = data[0].clone(), data[1]
    images[:, 0, 0, 0] = torch.tensor([0.0] * 9 + [1.0] * 3)
    model = RejectingModel(net, 0.5)
    assert defend(model, defense)(images).isnan().all(1).tolist() == [False] * 9 + [True] * 3
    metrics = price(model, images, labels, defense=defense)
    expected = price(net, images[:9], labels[:9], defense=defense)
    assert metrics["refused"] == 25
    assert metrics["accuracy"] == pytest.approx(expected["accuracy"])


def test_evidence_check_rejected_example_is_not_adversarial(net, data):
    evidence = evaluate(net, *data, queries=30).evidence
    threshold = evidence.adversarial[:, 0, 0, 0].median()
    expected = evidence.adversarial[:, 0, 0, 0] <= threshold
    assert not expected.all()
    assert evidence.check(RejectingModel(net, threshold)).fooled_share.tolist() == expected.tolist()
