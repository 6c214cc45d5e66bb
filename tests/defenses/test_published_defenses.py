"""DLD, UniG and Counter-Samples, against known values and direct transcriptions."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from toy_models import build_small_network, create_streams, generate_labeled_images

from gcdbench import defend
from gcdbench.cli.compose import compose_job
from gcdbench.defenses import DLD, CounterSamples, Defense, UniG
from gcdbench.defenses.pipeline import DefensePipeline
from gcdbench.errors import InputError
from gcdbench.randomness import StreamId, Streams
from gcdbench.runtime.classifier import Classifier
from gcdbench.runtime.readback import defer_reads

NETWORK = build_small_network().double()
IMAGES = generate_labeled_images(NETWORK, 124)[0].double()
QUERIES, HELD_OUT_IMAGES, HELD_OUT_LABELS = IMAGES[:4], IMAGES[4:], torch.arange(120) % 10


def serve_queries(defense, network=NETWORK):
    with torch.inference_mode():
        return DefensePipeline(defense, Classifier(network, QUERIES)).query(
            QUERIES, create_streams(4)
        )


def serve_margins(defense, margins):
    margins = torch.as_tensor(margins, dtype=torch.float64)
    logits = torch.stack([0 * margins + 2, margins + 2, 0 * margins - 1], 1)
    log_scores = defense.reshape(logits, create_streams(len(margins))).log()
    assert (log_scores[:, 0] - log_scores[:, 2]).tolist() == pytest.approx([3] * len(margins))
    return log_scores[:, 1] - log_scores[:, 0]


def test_dld_known_margins_give_known_values():
    assert serve_margins(DLD(), [1.0, 1.15, 7.0]).tolist() == pytest.approx([1.5, 2.605, 7.5])


def test_dld_random_branch_rises_with_high_share():
    defense = DLD(random_branch=True, high_share=0.2)
    margins = serve_margins(defense, [1.0] * 2000).round(decimals=6)
    assert defense.random
    assert margins.unique().tolist() == [1.5, 2.5]
    assert (margins == 2.5).double().mean() == pytest.approx(0.2, abs=0.03)


def test_dld_tied_logits_keep_the_label():
    assert DLD().reshape(torch.tensor([[0.0, 1, 1]]).double(), None).argmax() == 1


def test_counter_samples_linear_model_follows_the_closed_form():
    network = nn.Sequential(nn.Flatten(), nn.Linear(192, 3)).double().eval()
    points = (QUERIES + 0.01 * create_streams(4).normal(3, 8, 8).double()).flatten(1)
    for _ in range(10):
        p = network(points).softmax(1)
        points = points - 0.03 * (p - F.one_hot(p.argmax(1), 3)) @ network[1].weight
    torch.testing.assert_close(serve_queries(CounterSamples(), network), network(points).softmax(1))


def run_unig_batch(images, stored_labels, A, delta, rate, steps):
    """Return the first image's scores, by double backpropagation through the head."""
    head, features = NETWORK.head[2], NETWORK.head[:2](NETWORK.features(images)).detach()
    labels = torch.cat([head(features[:1]).argmax(1), stored_labels])
    for step in range(steps):
        A, features = A.detach().requires_grad_(), features.requires_grad_()
        loss = F.cross_entropy(head(A * features), labels)
        (G,) = torch.autograd.grad(loss, features, create_graph=True)
        if step == 0:
            low, high = G.min().item(), G.max().item()
        G = (G - low) / (high - low)
        (gradient,) = torch.autograd.grad(sum((G[i] - G[i + 1]).norm() for i in range(5)), A)
        A = (A - rate * (gradient + 5e-4 * A)).clamp(1 - delta, 1 + delta)
    return head(A * features)[0].softmax(0)


@pytest.mark.parametrize(("delta", "rate", "steps"), [(0.5, 10, 1), (0.4, 0.1, 3), (0.5, 10, 0)])
def test_unig_saved_and_loaded_equals_per_query_batches(tmp_path, delta, rate, steps):
    defense = UniG(delta=delta, rate=rate, steps=steps)
    defense.fit(NETWORK, HELD_OUT_IMAGES, HELD_OUT_LABELS).save(path := tmp_path / "unig")
    rng = create_streams(4)
    offsets, factors = rng.integers(100, 1)[:, 0], 1 + 0.5 * rng.normal(6, 128).double()
    expected = []
    for query, offset, A in zip(QUERIES, offsets, factors, strict=True):
        rows = slice(offset, offset + 5)
        batch = torch.cat([query[None], HELD_OUT_IMAGES[rows]])
        expected.append(run_unig_batch(batch, HELD_OUT_LABELS[rows], A, delta, rate, steps))
    torch.testing.assert_close(serve_queries(Defense.load(path)), torch.stack(expected))


def test_unig_invalid_fit_raises():
    with pytest.raises(InputError, match="must be fitted"):
        defend(NETWORK, UniG())(QUERIES)
    with pytest.raises(InputError, match="at least 5"):
        UniG().fit(NETWORK, HELD_OUT_IMAGES[:4], HELD_OUT_LABELS[:4])
    defense = UniG().fit(NETWORK, HELD_OUT_IMAGES[:5], HELD_OUT_LABELS[:5])
    for network in (
        nn.Sequential(nn.Sigmoid(), NETWORK),
        nn.Sequential(nn.Flatten(), nn.Linear(192, 10)),
    ):
        with pytest.raises(InputError, match="another model"):
            defend(network, defense)(QUERIES)


def test_unig_logits_scaled_after_the_head_raise():
    network = nn.Sequential(NETWORK, nn.Softsign()).eval()
    defense = UniG().fit(network, HELD_OUT_IMAGES[:5], HELD_OUT_LABELS[:5])
    with pytest.raises(InputError, match="changes them afterwards"):
        defend(network, defense)(QUERIES)


def test_unig_config_on_imagenet_has_the_authors_settings():
    assert compose_job("dataset=imagenet", "defense=unig").defense == UniG(delta=0.1, rate=1)


@pytest.mark.parametrize("defense", [DLD(), UniG(), CounterSamples(steps=2)], ids=repr)
def test_defense_on_cuda_matches_cpu_without_transfers(gpu, defense):
    network, queries = build_small_network(), QUERIES.float()
    defense = defense.fit(network, HELD_OUT_IMAGES, HELD_OUT_LABELS)
    expected = DefensePipeline(defense, Classifier(network, queries)).query(
        queries, create_streams(4)
    )
    with gpu("cuda", emulated=True) as device:
        model, queries = Classifier(network.to("cuda"), queries), queries.to("cuda")
        for _ in range(4):
            rng = Streams.from_seed(0, StreamId.DEFENSE, range(4), model.device)
            with torch.inference_mode(), defer_reads(), model.use_graph_replay(exact=True):
                device.counts.clear()
                scores = DefensePipeline(defense, model).query(queries, rng)
                transfer_count = device.counts["reads"] + device.counts["copies"]
    assert transfer_count == 0
    torch.testing.assert_close(scores, expected, atol=1e-4, rtol=0)
