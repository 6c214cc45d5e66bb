"""Responses in which one part holds scores, or their order, that the rest does not show."""

import json

import pytest

from gcdbench.models.endpoint.decoding import ResponseDecoder

SCORES = [0.7, 0.2, 0.1]


def decode(response, **settings):
    return ResponseDecoder(["cat", "dog", "fox"], None, **settings).decode_value(response)


@pytest.mark.parametrize(
    "response",
    [
        {"label": "cat", "scores": "70,20,10"},
        {"label": "cat", "certainty": "70"},
        {"label": "cat", "message": "cat, 70% sure"},
        {"label": "cat", "status": {"score": 0.7}},
        {"scores": SCORES, "order": "dog,cat,fox"},
        {"scores": SCORES, "id2label": {"0": "dog", "1": "cat", "2": "fox"}},
        {"scores": SCORES, "categories": [{"title": name} for name in ("dog", "cat", "fox")]},
        {"scores": SCORES, "labels": [{"name": name} for name in ("dog", "cat", "fox")]},
        {"prediction": 0, "classes": ["dog", "cat", "fox"]},
        {"top1": ["dog", 0.7], "top2": ["cat", 0.2]},
        {"label": "dog", "score": 0.7, "predictions": [{"label": "cat", "score": 0.2}]},
    ],
    ids=json.dumps,
)
def test_decode_partly_understood_response_raises(response):
    with pytest.raises(ValueError, match=r"scores|order"):
        decode(response)


@pytest.mark.parametrize(
    "extra_fields",
    [
        {"id2label": {"0": "cat", "1": "dog", "2": "fox"}},
        {"labels": [{"name": name} for name in ("cat", "dog", "fox")]},
        {"top2": [{"label": "cat", "score": 0.7}, {"label": "dog", "score": 0.2}]},
        {"top3": [{"label": name, "score": 0.3} for name in ("cat", "fox", "dog")]},
        {"top3": [["cat", 0.7], ["fox", 0.15], ["dog", 0.15]]},
        {"status": {"code": 200}, "request_id": "1234", "model": "resnet 1.0.2"},
    ],
    ids=json.dumps,
)
def test_decode_consistent_extra_fields_keeps_scores(extra_fields):
    assert decode({"scores": SCORES} | extra_fields) == pytest.approx(SCORES)


def test_decode_ignored_class_list_keeps_scores():
    response = {"scores": SCORES, "ranking": "dog,cat,fox"}
    assert decode(response, ignored_fields=["ranking"]) == pytest.approx(SCORES)
