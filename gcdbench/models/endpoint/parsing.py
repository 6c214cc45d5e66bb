"""Finds the labels and scores in a response body, and lists every value that it did not use."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

# Keys are compared in lower case and without separators; earlier keys take precedence.
PREDICTION_PREFIXES = "", "predicted", "prediction", "pred", "top", "top1"
NAME_KEYS = "label", "classname", "class", "name", "tagname", "category", "classlabel", "labelname"
INDEX_KEYS = (
    "classid",
    "classindex",
    "classidx",
    "labelid",
    "labelindex",
    "labelidx",
    "index",
    "idx",
)
LABEL_KEYS = (
    *NAME_KEYS,
    "prediction",
    *(prefix + key for prefix in PREDICTION_PREFIXES[1:] for key in NAME_KEYS),
    *("predicted", "pred"),
    *(prefix + key for prefix in PREDICTION_PREFIXES for key in INDEX_KEYS),
)
SCORE_KEYS = tuple(
    prefix + key
    for prefix in (*PREDICTION_PREFIXES, "class")
    for key in ("score", "confidence", "probability", "prob", "proba", "conf", "confidencescore")
)
LABEL_LIST_PATTERN = re.compile(r".*(labels?|class(es)?|names?|categories|tags|ids|indices)")
SCORE_KEY_PATTERN = re.compile(
    r".*(scores?|probabilit(y|ies)|prob[as]?|confidences?|logits|predictions?)"
)
CONTAINER_PATTERN = re.compile(
    rf"{SCORE_KEY_PATTERN.pattern}|results?|outputs?|data|top(k|\d+)|labels?|class(es)?"
)

Field = tuple[tuple[str, ...], Any]
"""The keys that lead to a value, and the value: a scalar or a flat list."""


class Label(NamedTuple):
    name: Any
    class_index: int | None = None
    """An index given beside the name, which resolves a name that several classes share."""


@dataclass(frozen=True)
class ParsedResponse:
    labels: list[Label] | None = None
    """None if the scores are of all classes, in order."""
    scores: list[Any] | None = None
    predicted_label: Label | None = None
    """A prediction that is stated apart from the scores."""
    is_logits: bool = False
    """Whether the key of the scores says that they are logits."""
    unused_fields: tuple[Field, ...] = ()
    all_fields: tuple[Field, ...] = ()
    """The fields of an object other than its scalar label and score, used or not."""


def load_body(body: bytes) -> Any:
    """Return the JSON value in `body`, or else its text, which may be a label."""
    try:
        return json.loads(body, object_pairs_hook=_build_object)
    except json.JSONDecodeError:
        return body.decode().strip()


def is_number(value: Any) -> bool:
    """Return whether `value` is a JSON number, or a decimal fraction in a string."""
    if isinstance(value, str):
        return bool(re.fullmatch(r"-?(\d*\.\d+(e[-+]?\d+)?%?|\d+e-\d+|\d+%)", value, re.I))
    return type(value) in (int, float)


def _build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(pairs)) < len(pairs):
        raise ValueError("an object has a duplicate key")
    return fields


def parse_value(value: Any, prefer_logits: bool) -> ParsedResponse:
    """Find the labels and scores in one image's response.

    Args:
        value: The response, as `load_body` returns it.
        prefer_logits: Whether to take the logits of a response that also has probabilities.

    Raises:
        ValueError: The value has no supported format, or reports an error.
    """
    value = _unwrap_batch(value)
    if value in ([], {}, None):
        raise ValueError("it is empty")
    if isinstance(value, dict):
        return _parse_object(value, prefer_logits)
    if not isinstance(value, list):
        if isinstance(value, float):
            return ParsedResponse(scores=[value])
        return ParsedResponse([Label(value)])
    if len(value) == 1 or all(isinstance(item, str) and not is_number(item) for item in value):
        return parse_value(value[0], prefer_logits)  # of a ranking, the prediction
    if all(map(is_number, value)):
        return ParsedResponse(scores=value)
    if _is_label_score_pair(value):
        return ParsedResponse([Label(value[0])], [value[1]])
    if len(value) == 2 and _is_name_list(value[0]) and isinstance(value[1], list):
        return ParsedResponse(list(map(Label, value[0])), value[1])
    return _merge_records([_parse_record(item, prefer_logits) for item in value])


def _parse_record(value: Any, prefer_logits: bool) -> ParsedResponse:
    """Parse one element of a list of labels with scores."""
    if isinstance(value, list) and len(value) == 2:
        return ParsedResponse([Label(value[0])], [value[1]])
    if isinstance(value, dict):
        record = _parse_object(value, prefer_logits)
        if record.labels and len(record.labels) == 1:
            return record
    raise ValueError("a list holds neither scores alone nor one label in each element")


def _merge_records(records: list[ParsedResponse]) -> ParsedResponse:
    labels = [label for record in records for label in record.labels or ()]
    scores = [score for record in records for score in record.scores or ()]
    unused_fields = tuple(field for record in records for field in record.unused_fields)
    return ParsedResponse(
        labels if scores else labels[:1], scores or None, None, False, unused_fields
    )


def _parse_object(fields: dict[str, Any], prefer_logits: bool) -> ParsedResponse:
    remaining_fields = {key: _unwrap_batch(value) for key, value in fields.items()}
    has_label = any(
        _normalize_key(key) in LABEL_KEYS and not isinstance(value, float)
        for key, value in remaining_fields.items()
    )
    if not has_label and all(map(is_number, remaining_fields.values())):
        return ParsedResponse(list(map(Label, remaining_fields)), list(remaining_fields.values()))
    if (
        remaining_fields.get("error")
        or remaining_fields.get("errors")
        or remaining_fields.get("success") is False
    ):
        raise ValueError("it reports an error")

    names = _pop_scalars(remaining_fields, LABEL_KEYS, (str, int))
    class_index = next((name for name in names if type(name) is int), None)
    label = Label(names[0], class_index) if names else None
    score = _pop_scalars(remaining_fields, SCORE_KEYS, (str, int, float))[:1]
    all_fields = tuple(_flatten_fields(remaining_fields))
    parsed_response = _pop_nested_response(remaining_fields, label is None, prefer_logits)
    if parsed_response is None and label is None:
        raise ValueError("it has no label and no scores under a known key")
    if parsed_response is None or parsed_response.scores is None:
        parsed_response = parsed_response or ParsedResponse()
        parsed_response = replace(
            parsed_response,
            labels=[label] if label else parsed_response.labels,
            scores=score or None,
        )
    elif label:
        parsed_response = replace(parsed_response, predicted_label=label)
    unused_fields = (*parsed_response.unused_fields, *_flatten_fields(remaining_fields))
    return replace(parsed_response, unused_fields=unused_fields, all_fields=all_fields)


def _pop_nested_response(
    fields: dict[str, Any], may_be_wrapper: bool, prefer_logits: bool
) -> ParsedResponse | None:
    """Remove the lists and objects that hold labels or scores, and return the most complete."""
    label_lists = {key: fields.pop(key) for key in list(fields) if _is_label_list(key, fields[key])}
    nested_keys = [key for key, value in fields.items() if value and isinstance(value, list | dict)]
    container_keys = [
        key for key in nested_keys if CONTAINER_PATTERN.fullmatch(_normalize_key(key))
    ]
    if not container_keys and may_be_wrapper and len(nested_keys) == 1:
        container_keys = nested_keys
    candidates = []
    for key in container_keys:
        parsed_response = parse_value(fields.pop(key), prefer_logits)
        if parsed_response.labels is None and parsed_response.scores:
            parsed_response = replace(
                parsed_response, labels=_match_labels(label_lists, len(parsed_response.scores))
            )
        candidates.append(
            replace(parsed_response, is_logits=parsed_response.is_logits or "logit" in key.lower())
        )
    first_label = next((Label(names[0]) for names in label_lists.values()), None)
    if not candidates:
        return first_label and ParsedResponse([first_label])
    best_response = max(
        candidates,
        key=lambda candidate: (len(candidate.scores or ()), candidate.is_logits == prefer_logits),
    )
    for other_response in candidates:
        _check_agreement(best_response, other_response)
    unused_fields = tuple(field for candidate in candidates for field in candidate.unused_fields)
    if best_response.labels is None and first_label:  # a ranking that is not parallel to the scores
        best_response = replace(best_response, predicted_label=first_label)
    return replace(best_response, unused_fields=unused_fields)


def _match_labels(label_lists: dict[str, list[Any]], score_count: int) -> list[Label] | None:
    """Return the labels that a list of `score_count` scores is parallel to, if there are any."""
    parallel_lists = [labels for labels in label_lists.values() if len(labels) == score_count]
    indices = next((labels for labels in parallel_lists if not _is_name_list(labels)), None)
    names = next(filter(_is_name_list, parallel_lists), indices)
    return names and list(map(Label, names, indices or [None] * score_count))


def _check_agreement(first_response: ParsedResponse, second_response: ParsedResponse) -> None:
    """Raise if two lists of scores share no label, or predict different classes."""
    if not first_response.scores or not second_response.scores:
        return
    first_names = {label.name for label in first_response.labels or ()}
    second_names = {label.name for label in second_response.labels or ()}
    if first_names and second_names and first_names.isdisjoint(second_names):
        raise ValueError("its scores are split over several fields")
    if first_response.labels != second_response.labels:
        return
    score_pairs = list(
        zip(map(float, first_response.scores), map(float, second_response.scores), strict=False)
    )
    if max(score_pairs)[1] < max(score for _, score in score_pairs):
        raise ValueError("it has two lists of scores that predict different classes")


def _pop_scalars(fields: dict[str, Any], keys: Iterable[str], types: tuple[type, ...]) -> list[Any]:
    """Remove and return the values of those `types` under `keys`, in the order of `keys`."""
    original_keys = {
        _normalize_key(field_key): field_key
        for field_key, value in fields.items()
        if isinstance(value, types)
    }
    return [fields.pop(original_keys[key]) for key in keys if key in original_keys]


def _flatten_fields(value: Any, keys: tuple[str, ...] = ()) -> Iterator[Field]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _flatten_fields(item, (*keys, key))
    elif isinstance(value, list) and any(isinstance(item, list | dict) for item in value):
        for item in value:
            yield from _flatten_fields(item, keys)
    else:
        yield keys, value


def _unwrap_batch(value: Any) -> Any:
    """Remove the outer list of a batch of one."""
    while isinstance(value, list) and len(value) == 1 and isinstance(value[0], list | dict):
        value = value[0]
    return value


def _is_label_list(key: str, value: Any) -> bool:
    if value and isinstance(value, list) and LABEL_LIST_PATTERN.fullmatch(_normalize_key(key)):
        return _is_name_list(value) or all(type(item) is int for item in value)
    return False


def _is_name_list(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, str) for item in value)


def _is_label_score_pair(value: list[Any]) -> bool:
    return len(value) == 2 and isinstance(value[0], str) and is_number(value[1])


def _normalize_key(key: str) -> str:
    return re.sub(r"[\s_-]", "", key.lower())
