"""Interrupted work repeats no answered request."""

from collections import Counter

import pytest
import torch
from support.http_service import IMAGES, LABELS, respond_with_scores

from gcdbench import Endpoint, audit, evaluate, price
from gcdbench.attacks import Square
from gcdbench.defenses import InputNoise
from gcdbench.models.endpoint import EndpointError, bypass_replay, replay_responses

OPTIONS = {"attack": Square(eps=12 / 255), "queries": 12}


def query_with_log(service, directory, images, **settings):
    endpoint = Endpoint(service.url, **settings)
    with replay_responses(endpoint, directory):
        return endpoint(images)


@pytest.mark.parametrize("deterministic", [True, False])
def test_evaluate_repeated_after_cap_resumes(service, deterministic):
    reference_endpoint = Endpoint(service.url, deterministic=deterministic)
    expected = evaluate(reference_endpoint, IMAGES, LABELS, **OPTIONS).rows
    assert expected.queries.min() < expected.queries.max() == OPTIONS["queries"]

    endpoint = Endpoint(service.url, deterministic=deterministic, max_requests=5)
    for max_requests in (
        20,
        reference_endpoint.sent,
        10_000,
    ):  # in the clean pass, in a step, near the end
        with pytest.raises(EndpointError, match="cap of") as error_info:
            evaluate(endpoint, IMAGES, LABELS, **OPTIONS)
        endpoint.max_requests = max_requests
    finished_rows = expected[expected.queries < OPTIONS["queries"]].reset_index(drop=True)
    assert error_info.value.rows.equals(finished_rows)
    assert evaluate(endpoint, IMAGES, LABELS, **OPTIONS).rows.equals(expected)
    assert (
        endpoint.sent == reference_endpoint.sent + 3
    )  # each resume verifies the log with one request


def test_evaluate_repeated_after_completion_replays_nothing(service):
    endpoint = Endpoint(service.url, deterministic=True)
    evaluate(endpoint, IMAGES, LABELS, **OPTIONS)
    first_request_count = endpoint.sent
    evaluate(endpoint, IMAGES, LABELS, **OPTIONS)
    assert endpoint.sent == 2 * first_request_count


def test_audit_repeated_with_new_endpoint_resumes_and_deletes_log(service, tmp_path):
    def run_audit(directory_name, max_requests=1000):
        endpoint = Endpoint(service.url, deterministic=True, max_requests=max_requests)
        options = {"attacks": {"square": OPTIONS["attack"]}, "queries": OPTIONS["queries"]}
        return (
            audit(endpoint, IMAGES, LABELS, results_dir=tmp_path / directory_name, **options)
            .runs[0]
            .rows
        )

    expected = run_audit("uninterrupted")
    request_count, service.requests = len(service.requests), []
    for max_requests in 5, request_count - 20:  # in the clean pass, and in the attack
        with pytest.raises(EndpointError, match="cap of"):
            run_audit("resumed", max_requests)
    assert run_audit("resumed").equals(expected)
    assert len(service.requests) == request_count + 2
    assert not list(tmp_path.rglob("*.responses"))


def test_price_repeated_after_cap_resumes(service):
    reference_endpoint, endpoint = (Endpoint(service.url, deterministic=True) for _ in range(2))
    expected = price(reference_endpoint, IMAGES, LABELS, defense=InputNoise())
    endpoint.max_requests = 40
    with pytest.raises(EndpointError, match="cap of 40"):
        price(endpoint, IMAGES, LABELS, defense=InputNoise())
    endpoint.max_requests = 1000
    assert price(endpoint, IMAGES, LABELS, defense=InputNoise())["brier"] == expected["brier"]
    assert endpoint.sent == reference_endpoint.sent + 1


def test_replay_failure_within_batch_keeps_later_responses(service, tmp_path):
    expected = Endpoint(service.url, workers=1)(IMAGES)
    bodies = [request.body for request in service.requests]
    service.requests = []

    def fail_first_image_last(body):
        if body != bodies[0]:
            return respond_with_scores(body)
        return (
            (401, "", {})
            if len({sent_request.body for sent_request in service.requests}) == 6
            else (503, "", {})
        )

    service.respond = fail_first_image_last
    with pytest.raises(EndpointError, match="HTTP 401"):
        query_with_log(service, tmp_path, IMAGES, retries=10_000)
    service.respond, service.requests = respond_with_scores, []
    assert torch.equal(query_with_log(service, tmp_path, IMAGES), expected)
    assert Counter(request.body for request in service.requests) == Counter(bodies[:2])


def test_replay_noisy_service_uses_each_response_once(service, tmp_path):
    service.respond = lambda _: (200, len(service.requests) / 100, {})
    images = IMAGES[[0] * 4]
    query_with_log(service, tmp_path, images[:2], workers=1)
    scores = query_with_log(service, tmp_path, images, workers=1)
    assert scores[:, 1].tolist() == pytest.approx([0.01, 0.02, 0.05, 0.06])


def test_replay_changed_deterministic_service_discards_log(service, tmp_path):
    for score in 0.2, 0.7:
        service.respond = lambda _, score=score: (200, score, {})
        scores = query_with_log(service, tmp_path, IMAGES, deterministic=True)
        assert scores[:, 1].tolist() == pytest.approx([score] * 6)


def test_replay_truncated_log_resends_only_lost_request(service, tmp_path):
    expected = query_with_log(service, tmp_path, IMAGES)
    (log_path,) = tmp_path.iterdir()
    log_path.write_bytes(log_path.read_bytes()[:-5])
    assert torch.equal(query_with_log(service, tmp_path, IMAGES), expected)
    assert len(service.requests) == 6 + 2


def test_bypass_replay_sends_logged_requests(service, tmp_path):
    query_with_log(service, tmp_path, IMAGES)
    endpoint = Endpoint(service.url)
    with replay_responses(endpoint, tmp_path), bypass_replay(endpoint):
        endpoint(IMAGES)
    assert endpoint.sent == 6
