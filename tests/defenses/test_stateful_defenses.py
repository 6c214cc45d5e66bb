"""Stateful defenses in runs, in the utility cost, in chains and in serving."""

import copy
from concurrent.futures import ThreadPoolExecutor
from typing import ClassVar

import pytest
import torch
from my_gate import NearDuplicates
from pydantic import PrivateAttr
from toy_models import RecordingModel, create_generator

from gcdbench import defend, evaluate, price
from gcdbench.attacks import EOT, Square
from gcdbench.contract import check_defense
from gcdbench.defenses import (
    GCD,
    Blacklight,
    Chain,
    InputNoise,
    LabelOnly,
    OutputNoise,
    Rounded,
    TopK,
)
from gcdbench.defenses.pipeline import DefensePipeline
from gcdbench.errors import InputError

GATE = NearDuplicates()


def get_rejected_mask(scores):
    return scores.isnan().all(1).tolist()


def darken_images(images, fraction=0.01):
    return images * (1 - fraction)


def test_example_gate_passes_contract_and_stops_square(net, data):
    check_defense(GATE)
    attack = Square(eps=0.01)
    undefended_rows, defended_rows = (
        evaluate(net, *data, attack=attack, defense=defense, queries=60).rows
        for defense in (None, GATE)
    )
    assert (
        defended_rows.success.sum()
        == (undefended_rows.success & (undefended_rows.queries == 1)).sum()
        < undefended_rows.success.sum()
    )
    assert (defended_rows.refused[~defended_rows.success] > 55).all()


def test_gate_in_run_matches_served_gate(net, data, monkeypatch):
    records, original_query = [], DefensePipeline.query

    def record_query(pipeline, points, *arguments):
        records.append((points.clone(), original_query(pipeline, points, *arguments)))
        return records[-1][1]

    monkeypatch.setattr(DefensePipeline, "query", record_query)
    gate, attack = NearDuplicates(radius=2e-4, capacity=5), EOT(attack=Square(eps=0.002), k=2)
    evaluate(net, data[0][:1], data[1][:1], attack=attack, defense=gate, queries=60)
    monkeypatch.undo()
    points, run_scores = map(torch.cat, zip(*records, strict=True))
    assert 0 < sum(get_rejected_mask(run_scores)) < len(run_scores)
    served_model = defend(net, gate)
    served_scores = torch.cat([served_model(point[None]) for point in points])
    assert torch.allclose(served_scores.double(), run_scores, equal_nan=True)


def test_gate_batch_equals_sequential_queries(net, data):
    first_image, second_image = data[0][:2]
    batch = torch.stack(
        [
            first_image,
            darken_images(first_image),
            second_image,
            first_image,
            darken_images(first_image),
            darken_images(second_image),
        ]
    )
    assert get_rejected_mask(defend(net, GATE)(batch)) == [False, True, False, False, True, True]


def test_repeat_gets_cached_scores_and_rejection_skips_model(net, data):
    served_model = defend(RecordingModel(net), Chain(first=GATE, then=OutputNoise()))
    first_scores = served_model(data[0])
    pass_count = served_model.model.count
    assert torch.equal(served_model(data[0]), first_scores)
    assert all(get_rejected_mask(served_model(darken_images(data[0]))))
    assert served_model.model.count == pass_count


def test_retry_after_model_error_is_accepted(net, data):
    pending_errors = []

    def call_flaky_model(images):
        if pending_errors:
            raise pending_errors.pop()
        return net(images.double())

    served_model = defend(call_flaky_model, GATE)
    served_model(data[0][:1])
    pending_errors.append(TimeoutError())
    with pytest.raises(TimeoutError):
        served_model(data[0][1:])
    assert not any(get_rejected_mask(served_model(data[0][1:])))


def test_history_at_capacity_evicts_oldest(net, data):
    images, served_model = data[0], defend(net, NearDuplicates(capacity=3))
    served_model(images[:5])
    assert get_rejected_mask(served_model(darken_images(images[[4, 3, 2, 1]]))) == [
        True,
        True,
        True,
        False,
    ]
    (history,) = served_model._histories._histories.values()
    assert len(history.responses) == len(history.buffers[0].rows) == 3


def test_rejected_queries_are_stored_only_if_declared(net, data):
    class RejectionStoringGate(NearDuplicates):
        remembers_refused: ClassVar[bool] = True

    queries = torch.cat([darken_images(data[0][:1], fraction) for fraction in (0, 0.04, 0.08)])
    assert get_rejected_mask(defend(net, GATE)(queries)) == [False, True, False]
    assert get_rejected_mask(defend(net, RejectionStoringGate())(queries)) == [False, True, True]


def test_client_limit_evicts_least_recent_client(net, data):
    image, served_model = data[0][:1], defend(net, GATE, clients=2)
    for client in (None, "alice", "bob", "alice", "carol"):
        assert get_rejected_mask(served_model(image, client=client)) == [False]
    rejected_flags = [
        get_rejected_mask(served_model(darken_images(image), client=client_id))[0]
        for client_id in (None, "alice", "carol", "bob")
    ]
    assert rejected_flags == [True, True, True, False]


def test_deepcopy_and_forget_clear_histories(net, data):
    served_model = defend(net, GATE)
    served_model(data[0])
    assert not any(get_rejected_mask(copy.deepcopy(served_model)(darken_images(data[0]))))
    served_model.forget()
    assert not any(get_rejected_mask(served_model(darken_images(data[0]))))


def test_concurrent_near_duplicates_accept_exactly_one(net, data):
    served_model = defend(net, GATE)
    with ThreadPoolExecutor(8) as pool:
        responses = pool.map(
            lambda index: served_model(darken_images(data[0], index / 2000)), range(24)
        )
    assert (~torch.stack(list(responses)).isnan().any(2)).sum(0).tolist() == [1] * 12


def test_price_excludes_rejected_images(net, data):
    images, labels = (
        torch.cat([data[0], darken_images(data[0][:4])]),
        [*data[1], *(9 - data[1][:4])],
    )
    metrics = price(net, images, labels, defense=GATE)
    assert [metrics[key] for key in ("refused", "accuracy", "acc_drop", "l1_max")] == [
        25,
        100,
        0,
        0,
    ]
    assert price(net, *data, defense=None)["refused"] == 0


def test_gate_with_hidden_state_raises_in_every_entry_point(net, data):
    class HiddenStateGate(NearDuplicates):
        _seen_fingerprints: list = PrivateAttr(default_factory=list)

        def refuses(self, fingerprint, remembered):
            self._seen_fingerprints.append(fingerprint)
            return super().refuses(fingerprint, torch.stack(self._seen_fingerprints)[:-1])

    for entry_point in (
        lambda defense: price(net, *data, defense=defense),
        lambda defense: evaluate(net, *data, defense=defense),
        lambda defense: defend(net, Chain(first=defense, then=TopK()))(data[0]),
    ):
        with pytest.raises(InputError, match="undeclared randomness or state"):
            entry_point(HiddenStateGate())


def test_chain_applies_all_gates_and_score_stages(net, data):
    images = data[0].double()
    served_model = defend(net, Chain.of(GATE, GCD(), Blacklight(), Rounded(decimals=1)))
    expected = Rounded(decimals=1).reshape(defend(net, GCD())(images).log(), None)
    assert torch.allclose(served_model(images), expected)
    assert all(get_rejected_mask(served_model(darken_images(images))))


def test_chain_combines_declarations_of_parts():
    noisy_chain, gcd_chain = (
        Chain(first=InputNoise(), then=LabelOnly()),
        Chain.of(GATE, GCD(), Blacklight()),
    )
    assert (noisy_chain.random, noisy_chain.preserves_label, noisy_chain.gates) == (True, False, ())
    assert (gcd_chain.random, gcd_chain.default_loss, len(gcd_chain.gates)) == (
        False,
        "prob_margin",
        2,
    )
    assert Chain(first=GCD(), then=TopK()).preserves_label
    with pytest.raises(InputError, match="GCD runs the model itself"):
        Chain(first=TopK(), then=GCD())


def test_blacklight_hash_ignores_window_position():
    levels = torch.randint(3, (1, 400), generator=create_generator()).numpy().astype("uint64")
    hashes = Blacklight(window=4, stride=3)._hash_windows(levels)[0].tolist()
    windows = [tuple(levels[0, start : start + 4]) for start in range(0, 397, 3)]
    pairs = set(zip(windows, hashes, strict=True))
    assert len(pairs) == len(set(windows)) == len(set(hashes)) < len(hashes)


def test_blacklight_matches_only_under_weak_noise(net):
    image = torch.rand(1, 3, 32, 32, generator=create_generator())
    noise = torch.randn(image.shape, generator=create_generator(1))
    noisy_images = [(image + sigma * noise).clamp(0, 1) for sigma in (0, 0.05, 0.001)]
    assert get_rejected_mask(defend(net, Blacklight())(torch.cat(noisy_images))) == [
        False,
        False,
        True,
    ]
    with pytest.raises(InputError, match="windows"):
        defend(net, Blacklight())(image[..., :4, :4])


def test_repeat_after_many_rejections_is_accepted(net, data):
    served_model, image = defend(net, NearDuplicates(capacity=3)), data[0][:1]
    first_scores = served_model(image)
    assert served_model(image * (1 - 1e-4 * torch.arange(1, 9).view(-1, 1, 1, 1))).isnan().all()
    assert torch.equal(served_model(image), first_scores)


def test_tensor_client_is_identified_by_value(net, data):
    served_model, image = defend(net, GATE), data[0][:1]
    served_model(image, client=torch.tensor(7))
    assert served_model(0.9999 * image, client=torch.tensor(7)).isnan().all()


def test_blacklight_shared_above_hashes_raises():
    with pytest.raises(InputError, match="never be reached"):
        Blacklight(hashes=20)
