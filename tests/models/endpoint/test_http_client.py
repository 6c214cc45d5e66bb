"""Requests, headers, retries and limits."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.http_service import IMAGES, NETWORK, respond_with_scores

from gcdbench import Endpoint
from gcdbench.models.endpoint import EndpointError


@pytest.mark.parametrize(
    ("status", "payload", "message"),
    [
        (200, "dog", "dog.*list them all"),
        (200, [0.5, 0.5], "2 scores, but there are 3"),
        (200, [20, 70, 10], "percent"),
        (200, [0.5, None, 0.5], "Cannot read"),
        (200, {"error": "busy"}, "busy"),
        (200, [], "Cannot read"),
        (200, {"label": "open-sesame"}, r"label '\*\*\*' is not"),
        (401, "bad token open-sesame", r"HTTP 401.*bad token \*\*\*"),
        (403, "bad token open-sesame", r"HTTP 403 for every image.*bad token \*\*\*"),
        (307, "", "HTTP 307"),
    ],
)
def test_endpoint_permanent_error_is_reported_without_retry(service, status, payload, message):
    service.respond = lambda _: (status, payload, {"Location": service.url})
    endpoint = Endpoint(
        service.url, classes=["ant", "bee", "cow"], headers={"X-Key": "open-sesame"}
    )
    with pytest.raises(EndpointError, match=message):
        endpoint(IMAGES[:1])
    assert len(service.requests) == 1


def test_endpoint_concurrent_requests_keep_order(service):
    barrier = threading.Barrier(3, timeout=20)
    service.respond = lambda body: (barrier.wait(), respond_with_scores(body))[1]
    expected = NETWORK(IMAGES.double()).softmax(1)
    actual = Endpoint(service.url, workers=3)(IMAGES)
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=0)


def test_endpoint_rate_spaces_requests(service):
    start_time = time.monotonic()
    Endpoint(service.url, rate=50)(IMAGES)
    assert service.requests[-1].time - start_time >= 5 / 50


def test_endpoint_retry_after_delays_retry(service):
    service.respond = lambda body: (
        respond_with_scores(body) if service.requests[1:] else (429, "", {"Retry-After": 1})
    )
    Endpoint(service.url)(IMAGES[:1])
    assert service.requests[1].time - service.requests[0].time >= 1


def test_endpoint_timeout_retries_request(service):
    retry_event = threading.Event()

    def respond(body):
        retry_event.set() if service.requests[1:] else retry_event.wait(20)
        return respond_with_scores(body)

    service.respond = respond
    service.handle_error = lambda *_: None  # the first response finds its connection closed
    assert Endpoint(service.url, timeout=0.5)(IMAGES[:1]).shape == (1, 10)
    assert len(service.requests) >= 2


def test_endpoint_max_requests_counts_retries(service):
    service.respond = lambda _: (503, "", {})
    with pytest.raises(EndpointError, match="cap of 7"):
        Endpoint(service.url, max_requests=7)(IMAGES)
    assert len(service.requests) == 7


def test_share_request_count_parallel_endpoints_share_cap_and_rate(service, tmp_path):
    def send_until_cap(_):
        endpoint = Endpoint(service.url, max_requests=20, rate=100)
        endpoint.share_request_count(tmp_path)
        with pytest.raises(EndpointError, match="cap of 20"):
            while True:
                endpoint(IMAGES[:1])
        return endpoint.sent

    start_time = time.monotonic()
    with ThreadPoolExecutor(3) as pool:
        assert sum(pool.map(send_until_cap, range(3))) == len(service.requests) == 20
    assert service.requests[-1].time - start_time >= 19 / 100


def test_endpoint_field_sends_multipart_form(service):
    service.respond = lambda _: (200, [0.5, 0.5], {})
    Endpoint(service.url, field="file")(IMAGES[:1])
    assert b'name="file"; filename="image.png"' in service.requests[0].body


@pytest.mark.parametrize(
    ("login", "headers", "expected"),
    [
        ("", {"Authorization": "Bearer example"}, "Bearer example"),
        ("me:example@", {}, "Basic bWU6ZXhhbXBsZQ=="),
        ("", {"X-Key": "example"}, None),
    ],
)
def test_endpoint_netrc_login_is_never_sent(
    service, tmp_path, monkeypatch, login, headers, expected
):
    (netrc_path := tmp_path / "netrc").write_text("default login other password other\n")
    monkeypatch.setenv("NETRC", str(netrc_path))
    Endpoint(service.url.replace("//", f"//{login}"), headers=headers)(IMAGES[:1])
    assert service.requests[0].headers["Authorization"] == expected


def test_endpoint_url_login_and_authorization_header_raises(service):
    with pytest.raises(ValueError, match="Remove one"):
        Endpoint(service.url.replace("//", "//me:example@"), headers={"authorization": "Bearer x"})
