"""The total memory limit of a served stateful defense, and its eviction policy."""

import gc
import tracemalloc

import pytest
import torch
from my_gate import NearDuplicates
from torch import nn

from gcdbench import defend
from gcdbench.defenses import Blacklight, Chain, OutputNoise
from gcdbench.errors import InputError

MAX_BYTES = 2**20
ignore_capacity_warning = pytest.mark.filterwarnings("ignore:A query history holds")


class PixelGate(NearDuplicates):
    """Stores whole images."""

    def fingerprint(self, model, images):
        return images.flatten(1)


def build_network(class_count=10):
    return nn.Sequential(nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(12, class_count))


def is_rejected(served_model, image, client):
    return bool(served_model(image, client=client).isnan().all())


def measure_history_bytes(served_model, send_requests):
    """Return the memory that `forget` frees after `send_requests`."""
    served_model(torch.rand(1, 3, 16, 16))
    tracemalloc.start()
    try:
        send_requests()
        gc.collect()
        initial_bytes = tracemalloc.get_traced_memory()[0]
        served_model.forget()
        return initial_bytes - tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()


@ignore_capacity_warning
@pytest.mark.parametrize("client_count", [1, 6])
@pytest.mark.parametrize(
    "defense",
    [PixelGate(), Chain.of(Blacklight(), OutputNoise()), Chain.of(PixelGate(), Blacklight())],
    ids=["large_fingerprints", "cached_scores", "two_gates"],
)
def test_histories_stay_within_max_history_bytes(defense, client_count):
    served_model = defend(build_network(1000), defense, max_history_bytes=MAX_BYTES)

    def send_requests():
        for index in range(12):  # at least 1.8 MB without a limit
            served_model(torch.rand(50, 3, 16, 16), client=index % client_count)

    assert MAX_BYTES / 8 < measure_history_bytes(served_model, send_requests) <= MAX_BYTES


@ignore_capacity_warning
def test_byte_count_bounds_many_small_histories():
    served_model = defend(build_network(), NearDuplicates(), max_history_bytes=2**17)

    def send_requests():
        for client in range(120):
            served_model(torch.rand(1, 3, 16, 16), client=client)

    assert 2**15 < measure_history_bytes(served_model, send_requests) <= 2**17


@ignore_capacity_warning
def test_failed_requests_do_not_grow_history():
    served_model = defend(build_network(), Blacklight(), max_history_bytes=2**16)

    def send_requests():
        for _ in range(10):
            with pytest.raises(InputError, match="windows"):
                served_model(torch.rand(200, 3, 4, 4))

    assert measure_history_bytes(served_model, send_requests) <= 2**16


def test_default_limit_reduces_capacity_for_large_images():
    served_model = defend(build_network(), PixelGate())
    with pytest.warns(UserWarning, match="holds 445 queries of 602112 bytes.*capacity=10000"):
        served_model(torch.rand(1, 3, 224, 224))


def test_eviction_drops_idle_client_and_keeps_active_and_shared_histories():
    served_model = defend(build_network(), PixelGate(capacity=60), max_history_bytes=MAX_BYTES)
    image = torch.rand(1, 3, 16, 16)
    for client in None, "idle", "active":
        served_model(image, client=client)
    for client in range(8):  # 0.2 MB each
        served_model(torch.rand(60, 3, 16, 16), client=client)
        served_model(image, client="active")
    rejected_flags = [
        is_rejected(served_model, 0.99 * image, key) for key in (None, "active", "idle")
    ]
    assert rejected_flags == [True, True, False]


@ignore_capacity_warning
def test_one_client_cannot_evict_other_histories():
    served_model = defend(build_network(), PixelGate(), max_history_bytes=MAX_BYTES)
    served_model(image := torch.rand(1, 3, 16, 16), client="idle")
    for _ in range(10):
        served_model(torch.rand(60, 3, 16, 16), client="flooding")
    assert is_rejected(served_model, 0.99 * image, "idle")


def test_repeat_under_deterministic_defense_gets_scores_of_current_weights():
    served_model, image = defend(build_network(), NearDuplicates()), torch.rand(1, 3, 16, 16)
    assert torch.equal(served_model(image), served_model(image))
    served_model.model.load_state_dict(build_network().state_dict())
    torch.testing.assert_close(served_model(image), served_model.model(image).softmax(1))


def test_fingerprint_above_limit_raises():
    served_model = defend(build_network(), PixelGate(capacity=1), max_history_bytes=2**14)
    with pytest.raises(InputError, match="one fingerprint of 12288 bytes"):
        served_model(torch.rand(1, 3, 32, 32))


@pytest.mark.parametrize("max_bytes", [0, None, "1GB", float("nan")])
def test_defend_invalid_limit_raises(max_bytes):
    with pytest.raises(InputError, match="max_history_bytes="):
        defend(build_network(), Blacklight(), max_history_bytes=max_bytes)
