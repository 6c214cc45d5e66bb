"""A response is decoded completely, or raises an error."""

import json

import numpy as np
import pytest

from gcdbench.models.endpoint.decoding import ResponseDecoder
from gcdbench.models.endpoint.parsing import load_body

CLASS_NAMES = ["ant", "bee", "cow"]
SCORES = [0.2, 0.7, 0.1]
SORTED_NAMES, SORTED_SCORES = ["bee", "ant", "cow"], [0.7, 0.2, 0.1]


def decode(payload, class_names=CLASS_NAMES, score_type=None, ignored_fields=()):
    body = payload if isinstance(payload, bytes) else json.dumps(payload).encode()
    return ResponseDecoder(class_names, score_type, ignored_fields).decode_value(load_body(body))


@pytest.mark.parametrize(
    "payload",
    [
        SCORES,
        ["0.2", "0.7", "0.1"],
        {"predictions": [SCORES]},
        {"anything": {"scores": SCORES}, "status": 200},
        {"logits": np.log(SCORES).tolist(), "ms": 3},
        {"logits": (np.log(SCORES) + 5).tolist()},
        {"logits": np.log(SCORES).tolist(), "probabilities": [0, 1, 0]},
        {"cow": 0.1, "Bee": 0.7, "ant": 0.2},
        {"1": 0.7, "0": 0.2},
        [{"label": "bee", "score": 0.7}, {"label": "ant", "score": 0.2}],
        [{"bee": 0.7}, {"ant": 0.2}],
        [["bee", 0.7], ["ant", 0.2]],
        [SORTED_NAMES, SORTED_SCORES],
        {"labels": ["bee", "ant"], "scores": [0.7, 0.2]},
        {"class_names": SORTED_NAMES, "probabilities": SORTED_SCORES},
        {"names": [SORTED_NAMES], "confidences": [SORTED_SCORES]},
        {"label": SORTED_NAMES, "score": SORTED_SCORES},
        {"top_indices": [1, 0, 2], "top_scores": SORTED_SCORES},
        {"labels": SORTED_NAMES, "result": {"scores": SORTED_SCORES}},
        {"label": "bee", "probabilities": SCORES},
        {"label": "bee", "class_probabilities": SCORES},
        {
            "label": "bee",
            "confidence": 0.7,
            "allScores": dict(zip(CLASS_NAMES, SCORES, strict=True)),
        },
        {"label": "bee", "top_2": [["bee", 0.7], ["ant", 0.2]]},
        {"predictions": [{"label": "bee", "score": 0.7}], "scores": SCORES},
        {"scores": SCORES, "embedding": [0.5] * 8, "temperature": 1.5, "input_shape": [3, 8, 8]},
    ],
)
def test_decode_supported_format_returns_all_scores(payload):
    assert decode(payload) == pytest.approx(SCORES)


@pytest.mark.parametrize(
    ("payload", "expected"),
    [
        ([{"label": "bee", "score": 0.8}], [0.1, 0.8, 0.1]),
        ([["bee", 0.8]], [0.1, 0.8, 0.1]),
        ({"className": "bee", "confidence": 0.8}, [0.1, 0.8, 0.1]),
        ({"label": "bee", "score": "0.8", "latencyMs": 1.5, "model": "v2"}, [0.1, 0.8, 0.1]),
        ({"labels": ["bee"], "scores": [0.8]}, [0.1, 0.8, 0.1]),
        ({"bee": 0.5, "ant": 0.5, "cow": 0}, [0.5, 0.5, 0]),
        ({"label": "bee", "scores": [0.5, 0.5, 0]}, [0.5, 0.5, 0]),
        ({"label": "LABEL_1"}, [0, 1, 0]),
        ({"label": "bee", "class_id": 1, "request_id": 77}, [0, 1, 0]),
        ({"labels": [1, 0, 2]}, [0, 1, 0]),
        (SORTED_NAMES, [0, 1, 0]),
        ("bee", [0, 1, 0]),
        (b"bee\n", [0, 1, 0]),
        (1, [0, 1, 0]),
        ([1], [0, 1, 0]),
    ],
)
def test_decode_partial_or_tied_scores_keeps_prediction(payload, expected):
    probabilities = decode(payload)
    assert probabilities == pytest.approx(expected)
    assert np.log(probabilities + 1e-300).argmax() == 1


@pytest.mark.parametrize(
    ("payload", "message"),
    [
        ({"label": "bee", "distribution": SCORES}, "unknown field 'distribution'"),
        ({"label": "bee", "certainty": 0.7}, "unknown field 'certainty'"),
        ({"label": "bee", "certainty": "70%"}, "unknown field 'certainty'"),
        ({"label": "bee", "details": json.dumps(SCORES)}, "unknown field 'details'"),
        ({"label": "bee", "percent": 70}, "unknown field 'percent'"),
        ({"label": "bee", "score": 0.7, "extra": {"ant": 0.2}}, "unknown field 'extra.ant'"),
        ({"result": {"label": "bee"}, "p": SCORES}, "unknown field 'p'"),
        ([{"label": "bee", "value": 0.7}, {"label": "ant", "value": 0.2}], "field 'value'"),
        ({"scores": SORTED_SCORES, "animals": SORTED_NAMES}, "unknown field 'animals'"),
        ({"scores": SORTED_SCORES, "order": [1, 0, 2]}, "unknown field 'order'"),
        ({"scores": SORTED_SCORES, "rank": [1, 0, 2]}, "unknown field 'rank'"),
        ({"scores": SORTED_SCORES, "label": "bee"}, "sorted by value"),
        ({"scores": SORTED_SCORES, "labels": ["bee"]}, "sorted by value"),
        ({"scores": SCORES, "other_scores": SORTED_SCORES}, "two lists of scores"),
        ({"scores": SCORES, "error": "quota exceeded"}, "reports an error"),
        ({"label": "bee", "score": -0.1}, "logit of one label"),
        ({"label": "bee", "logit": 2.5}, "unknown field 'logit'"),
        ([{"label": "bee", "score": 0.7}, {"label": "ant"}], "1 scores for 2 labels"),
        (b'{"bee": 0.7, "ant": 0.2, "bee": 0.1}', "duplicate key"),
        ([0.5, None, 0.5], "neither scores"),
        ([], "empty"),
    ],
)
def test_decode_incompletely_understood_response_raises(payload, message):
    with pytest.raises(ValueError, match=message):
        decode(payload)


def test_decode_sorted_scores_without_class_names_raises_at_second_label():
    decoder = ResponseDecoder(None, None)
    assert decoder.decode_value({"label": "ant", "scores": [0.9, 0.1]}) == pytest.approx([0.9, 0.1])
    with pytest.raises(ValueError, match="sorted by value"):
        decoder.decode_value({"label": "bee", "scores": [0.9, 0.1]})


def test_decode_ignored_field_is_skipped():
    payload = {"label": "bee", "score": 0.8, "exif": {"iso": 100}}
    assert decode(payload, ignored_fields=["exif"]) == pytest.approx([0.1, 0.8, 0.1])


def test_decode_single_score_belongs_to_class_one():
    assert decode([[0.8]], None) == pytest.approx([0.2, 0.8])
    assert decode(1.3862944, None, "logits") == pytest.approx([0.2, 0.8])


def test_decode_binary_label_with_other_class_score_raises():
    with pytest.raises(ValueError, match="too low"):
        decode({"label": "no", "probability": 0.1}, ["no", "yes"])


def test_decode_percentage_below_one_stays_percentage():
    decoder = ResponseDecoder(["no", "yes"], "percentages")
    assert [decoder.decode_value(value)[1] for value in (97.0, 0.8)] == pytest.approx([0.97, 0.008])


def test_decode_shared_synonym_selects_class_that_lists_it_first():
    class_names = ["spiny lobster, crayfish", "crayfish, crawdad"]
    assert decode({"crayfish": 0.9, "spiny_lobster": 0.1}, class_names) == pytest.approx([0.1, 0.9])


@pytest.mark.parametrize(
    "payload",
    [
        {"labels": ["crane", "crane", "cow"], "scores": [0.1, 0.8, 0.1]},
        {"label": "crane", "class_id": 1, "score": 0.8},
    ],
)
def test_decode_duplicate_name_resolves_by_order_or_index(payload):
    assert decode(payload, ["crane", "crane", "cow"]) == pytest.approx([0.1, 0.8, 0.1])


@pytest.mark.parametrize(
    ("payload", "class_names", "message"),
    [
        ("crane", ["crane", "crane", "cow"], "ambiguous"),
        ("gown", ["robe, gown", "dress, gown"], "ambiguous"),
        ({"crayfish": 0.9, "crawdad": 0.1}, ["lobster, crayfish", "crayfish, crawdad"], "both"),
    ],
)
def test_decode_ambiguous_label_raises(payload, class_names, message):
    with pytest.raises(ValueError, match=message):
        decode(payload, class_names)
