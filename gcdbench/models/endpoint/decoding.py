"""Converts a parsed response to probabilities for all classes, or rejects it as ambiguous."""

import json
import re
import shlex
from collections import defaultdict
from collections.abc import Collection
from typing import Any, Literal

import numpy as np

from gcdbench.data.class_names import ClassNames
from gcdbench.models.endpoint.parsing import (
    SCORE_KEY_PATTERN,
    Field,
    Label,
    ParsedResponse,
    is_number,
    parse_value,
)
from gcdbench.models.endpoint.response_log import Scores

ScoreType = Literal["probabilities", "percentages", "logits"]

TIE_BREAK_MARGIN = 1e-9  # large enough to survive a logarithm and a softmax
METADATA_KEY_PATTERN = re.compile(
    r"(.*_)?(time|timestamp|timings?|latency|duration|elapsed|took|ms|seconds|version|status"
    r"|created|width|height|size|shape|count|threshold|b?box|usage|credits|remaining)|num_.*"
)
SCALAR_METADATA_KEY_PATTERN = re.compile(r"(.*_)?(id|code|rank|k)")  # a list of them is an order

SCORE_TEXT_PATTERN = re.compile(
    r"(?<![\w.])0\.\d+(?![\w.])"  # a fraction
    r"|\d ?%(?!\w)"  # a percentage
    r"|^\[?-?\d{1,3}(\.\d+)?([,; ]+-?\d{1,3}(\.\d+)?)*\]?$"  # nothing but small numbers
)


class ResponseDecoder:
    """Decodes the responses of one service. The first response fixes what was not declared.

    Args:
        class_names: The names of the classes in order, or None if they are unknown.
        score_type: What the scores are, or None to infer it.
        ignored_fields: Keys whose values are declared not to be scores.
    """

    def __init__(
        self,
        class_names: list[str] | None,
        score_type: ScoreType | None,
        ignored_fields: Collection[str] = (),
    ) -> None:
        self.classes = ClassNames(class_names or [])
        self.class_count = len(class_names) if class_names else None
        self._score_type, self._ignored_fields = score_type, set(ignored_fields)
        self._prefer_logits = score_type in (None, "logits")
        self._first_class_names: set[str] = set()
        """If the class names are unknown, the labels that came with a top score at index 0."""

    def decode_value(self, value: Any) -> Scores:
        """Return the probabilities [K] in one image's JSON `value`, or raise a ValueError."""
        response = parse_value(value, self._prefer_logits)
        scores = np.ones(1) if response.scores is None else self._convert_scores(response)
        if response.labels is None:
            indices, class_count = list(range(len(scores))), len(scores)
        else:
            indices, class_count = self._resolve_labels(response.labels), len(self.classes.names)
        self.class_count = self.class_count or class_count
        if len(indices) != len(scores):
            raise ValueError(f"it has {len(scores)} scores for {len(indices)} labels")
        if class_count != self.class_count:
            raise ValueError(
                f"it has {len(scores)} scores, but there are {self.class_count} classes"
            )
        for field in response.unused_fields:
            self._check_unused_field(field, len(scores), class_count)
        if not any(isinstance(label.name, str) for label in response.labels or ()):
            self._check_class_order(response.all_fields)
        if (class_count, len(scores)) == (2, 1) and scores[0] < 0.495:
            raise ValueError(f"the score {scores[0]:g} is too low to be the predicted label's")

        # The classes that a top-k response omits share the remainder, none above a listed class.
        remainder = max(0, 1 - scores.sum()) / max(1, class_count - len(scores))
        probabilities = np.full(class_count, min(remainder, scores.min()))
        probabilities[indices] = 0
        np.add.at(probabilities, indices, scores)
        prediction = self._get_prediction(response, probabilities, indices[scores.argmax()])
        probabilities[prediction] = probabilities.max() * (1 + TIE_BREAK_MARGIN) or 1
        return probabilities / probabilities.sum()

    def _get_prediction(
        self, response: ParsedResponse, probabilities: Scores, top_index: int
    ) -> int:
        """Return the class that the response states, or else the first with the top score."""
        label = response.predicted_label
        if label is None:
            return top_index
        may_be_sorted = response.labels is None and (np.diff(probabilities) <= 0).all()
        if self.classes.names or isinstance(label.name, int):
            index = self._resolve_label(label)
            is_contradiction = may_be_sorted and probabilities[index] < probabilities[0]
            if response.labels and index not in self._resolve_labels(response.labels):
                raise ValueError(f"its label {label.name!r} is missing from its list of scores")
        else:
            index, is_contradiction = top_index, False
            if may_be_sorted and probabilities[0] > probabilities[1]:
                self._first_class_names.add(label.name)
                is_contradiction = len(self._first_class_names) > 1
        if is_contradiction:
            raise ValueError(
                f"its label {label.name!r} is not the class of the top score, so the scores may be "
                "sorted by value and not by class"
            )
        return index

    def _check_unused_field(self, field: Field, score_count: int, class_count: int) -> None:
        """Raise if a value that was not decoded could hold scores, or their order."""
        keys, value = field
        field_values = value if isinstance(value, list) else [value]
        is_parallel_list = len(field_values) == score_count > 1
        may_add_scores = score_count < class_count and any(map(_may_hold_score, field_values))
        if not (is_parallel_list or may_add_scores) or self._ignored_fields.intersection(keys):
            return
        snake_case_keys = [re.sub(r"(?<=[a-z])(?=[A-Z])|-", "_", key).lower() for key in keys]
        if len(field_values) == 1 and SCALAR_METADATA_KEY_PATTERN.fullmatch(snake_case_keys[-1]):
            return
        is_metadata = any(map(METADATA_KEY_PATTERN.fullmatch, snake_case_keys))
        if not is_metadata or SCORE_KEY_PATTERN.fullmatch(snake_case_keys[-1]):
            raise ValueError(
                f"the unknown field {'.'.join(keys)!r} may hold scores or their labels; "
                f"if it does not, {self._advise_ignoring(keys)}"
            )

    def _check_class_order(self, fields: Collection[Field]) -> None:
        """Raise if a field lists all classes in another order, to which indices may refer."""
        for keys, names in _group_unscored_values(fields).items():
            if len(names) < (self.class_count or 0) or self._ignored_fields.intersection(keys):
                continue
            matches = (self.classes.find(name) for name in names if isinstance(name, str))
            order = list(dict.fromkeys(indices[0] for indices in matches if indices))
            if len(order) == self.class_count and order != sorted(order):
                raise ValueError(
                    f"the field {'.'.join(keys)!r} lists the classes in another order than "
                    f"model.classes; if no score or index follows it, {self._advise_ignoring(keys)}"
                )

    def _advise_ignoring(self, keys: tuple[str, ...]) -> str:
        """Return the setting that also ignores the field at `keys`, quoted for a shell."""
        field_keys = sorted(self._ignored_fields | set(keys[-1:]))
        items = (
            key if re.fullmatch(r"[a-z_]\w*", key, re.I | re.A) else json.dumps(key)
            for key in field_keys
        )
        return f"set {shlex.quote(f'model.ignored_fields=[{",".join(items)}]')}"

    def _convert_scores(self, response: ParsedResponse) -> Scores:
        scores = np.array(response.scores, np.float64)
        if scores.ndim != 1 or not np.isfinite(scores).all():
            raise ValueError("its scores are not all finite numbers")
        if self._score_type is None:
            has_logits = response.is_logits or scores.min() < 0
            self._score_type = "logits" if has_logits else "probabilities"
        is_binary = response.labels is None and len(scores) == 1  # the score of class 1
        if self._score_type == "logits":
            if len(scores) == 1 and not is_binary:
                raise ValueError("the logit of one label alone does not determine a probability")
            scores = np.r_[0, scores] if is_binary else scores
            return (odds := np.exp(scores - scores.max())) / odds.sum()
        if scores.min() < 0:
            raise ValueError(
                f"a score is {scores.min():g}; if they are logits, set model.scores=logits"
            )
        scores = scores / 100 if self._score_type == "percentages" else scores
        if scores.max() > 1 + 1e-6:
            raise ValueError(
                "a probability is above 1; set model.scores=logits or model.scores=percentages"
            )
        return np.r_[1 - scores, scores].clip(0) if is_binary else scores

    def _resolve_labels(self, labels: list[Label]) -> list[int]:
        names = [str(label.name) for label in labels]
        if names == self.classes.names:  # the order resolves any duplicate names
            return list(range(len(names)))
        indices = list(map(self._resolve_label, labels))
        names_by_index: dict[int, str] = {}
        for index, name in zip(indices, names, strict=True):
            if (other_name := names_by_index.setdefault(index, name)) != name:
                raise ValueError(f"the labels {other_name!r} and {name!r} both match class {index}")
        return indices

    def _resolve_label(self, label: Label) -> int:
        name = str(label.name)
        matching_indices = self.classes.find(name)
        if len(matching_indices) > 1:
            return self._disambiguate_label(label, matching_indices)
        if matching_indices:
            return matching_indices[0]
        digits = name.removeprefix("LABEL_")
        if digits.isdecimal() and int(digits) < (len(self.classes.names) or self.class_count or 0):
            return int(digits)
        raise ValueError(
            f"the label {name[:50]!r} is not a known class; list them all in model.classes"
        )

    def _disambiguate_label(self, label: Label, matching_indices: list[int]) -> int:
        """Select by the index beside the label, or else by the classes' first synonyms."""
        if label.class_index is not None and label.class_index in matching_indices:
            return label.class_index
        first_synonyms = [self.classes.names[index].partition(",")[0] for index in matching_indices]
        positions = ClassNames(first_synonyms).find(str(label.name))
        if len(positions) != 1:
            raise ValueError(
                f"the label {label.name!r} is ambiguous: it matches the classes "
                f"{matching_indices}; list it for only one of them in model.classes"
            )
        return matching_indices[positions[0]]


def _group_unscored_values(fields: Collection[Field]) -> dict[tuple[str, ...], list[Any]]:
    """Collect the elements of each list, comma-separated text and mapping from indices.

    A ranking in which each element has a score of its own is omitted.
    """
    groups = defaultdict[tuple[str, ...], list[Any]](list)
    for keys, value in fields:
        items = value.split(",") if isinstance(value, str) else value
        path = keys[:-1] if keys[-1].isdecimal() else keys
        groups[path] += items if isinstance(items, list) else [items]
    scored_parents = {
        keys[:-1] for keys, value in fields if len(keys) > 1 and isinstance(value, float)
    }
    return {
        keys: items
        for keys, items in groups.items()
        if keys[:-1] not in scored_parents and not any(isinstance(item, float) for item in items)
    }


def _may_hold_score(value: Any) -> bool:
    """Return whether `value` is a number, or text with numbers in it, such as nested JSON."""
    return is_number(value) or bool(SCORE_TEXT_PATTERN.search(str(value)))
