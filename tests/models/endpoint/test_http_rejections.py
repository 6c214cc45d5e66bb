"""HTTP 403: the rejection of one image, or the loss of access."""

import pytest
import torch
from support.http_service import IMAGES, LABELS, decode_image, respond_with_scores

from gcdbench import Endpoint, evaluate, price
from gcdbench.attacks import Square
from gcdbench.defenses import AAA, InputNoise, LabelOnly
from gcdbench.models.endpoint import EndpointError

FORBIDDEN_RESPONSE = 403, "forbidden", {}
OPTIONS = {"attack": Square(eps=12 / 255), "queries": 12}


def reject_images(service, should_reject, rejection=FORBIDDEN_RESPONSE):
    service.respond = lambda body: (
        rejection if should_reject(decode_image(body)) else respond_with_scores(body)
    )


def is_perturbed(image):
    return (image - IMAGES).abs().flatten(1).amax(1).min() > 2 / 255


def test_endpoint_forbidden_image_returns_nan_row(service, capsys):
    reject_images(service, IMAGES[2].equal)
    scores = Endpoint(service.url)(IMAGES)
    assert scores.isnan().sum(1).tolist() == [0, 0, 10, 0, 0, 0]
    assert "rejects some images" in capsys.readouterr().err


@pytest.mark.parametrize("deterministic", [True, False])
@pytest.mark.parametrize("defense", [None, LabelOnly(), AAA(), InputNoise(sigma=1e-4)])
def test_evaluate_rejected_queries_are_counted_and_never_succeed(service, defense, deterministic):
    reject_images(service, is_perturbed)
    endpoint, attack = Endpoint(service.url, deterministic=deterministic), Square(eps=0.3)
    rows = evaluate(endpoint, IMAGES, LABELS, defense=defense, attack=attack, queries=2).rows
    assert rows.attacked.all()
    assert not rows.success.any()
    assert rows.refused.tolist() == rows.queries.tolist() == [2] * 6


def test_evaluate_rejected_clean_image_is_not_attacked(service):
    reject_images(service, IMAGES[0].equal)
    labels, endpoint = LABELS.clone(), Endpoint(service.url, deterministic=True)
    labels[0] = 0  # the argmax of a row without scores
    assert evaluate(endpoint, IMAGES, labels, **OPTIONS).rows.attacked.tolist() == [0] + [1] * 5
    cost = price(endpoint, IMAGES, labels, defense=None)
    assert (cost["refused"], cost["accuracy"]) == pytest.approx((100 / 6, 100))


def test_evaluate_expired_token_stops_and_resumes_with_same_rows(service):
    expected = evaluate(Endpoint(service.url, deterministic=True), IMAGES, LABELS, **OPTIONS).rows
    endpoint, service.requests = Endpoint(service.url, deterministic=True), []
    reject_images(service, lambda _: len(service.requests) > 20)
    with pytest.raises(EndpointError, match="403 for images that it answered before"):
        evaluate(endpoint, IMAGES, LABELS, **OPTIONS)
    service.respond = respond_with_scores
    assert evaluate(endpoint, IMAGES, LABELS, **OPTIONS).rows.equals(expected)


def test_endpoint_transient_forbidden_status_is_not_rejection(service):
    expected = Endpoint(service.url)(IMAGES)
    reject_images(service, lambda _: 10 <= len(service.requests) <= 12)
    assert torch.equal(Endpoint(service.url, workers=1)(IMAGES), expected)


@pytest.mark.parametrize(
    "rejection", [(403, "Quota exceeded", {}), (403, "", {"Retry-After": 3600}), (400, "", {})]
)
def test_evaluate_account_error_behind_cache_stops(service, rejection):
    reject_images(service, is_perturbed, rejection)
    with pytest.raises(EndpointError):
        evaluate(Endpoint(service.url), IMAGES, LABELS, **OPTIONS)
