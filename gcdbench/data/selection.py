"""Selects the split, the columns and the rows of a file that holds many images."""

import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gcdbench.data.arrays import validate_labels
from gcdbench.data.images import Indices
from gcdbench.data.label_files import MISSING_VALUE_PATTERN
from gcdbench.errors import InputError

SPLIT_PATTERN = re.compile(r"(?<![a-z])(train(?:ing)?|test|val(?:id|idation)?)(?![a-z])")
MIN_EXPECTED_CHANGES = 8
"""With fewer expected changes of label, rows may look sorted by chance."""


class Selection(NamedTuple):
    """The settings of `Folder` that apply to arrays and to parquet shards."""

    labels: Path | None = None
    split: str | None = None
    rows: tuple[int, int] | None = None

    def select_split(self, names: list[str], location: Path) -> tuple[list[str], str]:
        """Return the `names` of one split, and that split: by default the only held-out one."""
        if self.split:
            split = self.split.lower()
            pattern = re.compile(rf"(?<![a-z]){re.escape(split)}(?![a-z])")
            selected_names = [name for name in names if name.lower() == split] or [
                name for name in names if pattern.search(name.lower())
            ]
            if not any(map(_get_split, names)) and pattern.search(location.name.lower()):
                selected_names = selected_names or names  # as in test/0000.parquet
            if not selected_names:
                raise InputError(
                    f"dataset.split={self.split} is in none of the names in {location}: "
                    f"{names[:10]}. Give one of these names, or a word of it."
                )
            return selected_names, _get_split(selected_names[0]) or split
        splits = sorted(set(map(_get_split, names)))
        if len(splits) == 1:
            return names, splits[0]
        split, *other_splits = [name for name in splits if not name.startswith("train")] or splits
        if other_splits or not split:
            raise InputError(
                f"{location} holds the splits {list(filter(None, splits))}. Choose one, as in "
                f"dataset.split={splits[-1]}."
            )
        warnings.warn(f"Of {location}, the split {split!r} is used.", stacklevel=2)
        return [name for name in names if _get_split(name) == split], split

    def select_rows(self, labels: Indices, location: Path) -> Indices:
        """Return the row of each image: in the stored order, unless that is grouped by class."""
        start, stop = self.rows or (0, len(labels))
        if not start < stop <= len(labels):
            raise InputError(
                f"dataset.rows=[{start},{stop}] is not a range within the {len(labels):,} images "
                f"of {location}. Give [START,STOP], as in 'dataset.rows=[0,{len(labels)}]'."
            )
        labels = labels[start:stop]
        class_fractions = np.unique_counts(labels).counts / len(labels)
        expected_changes = len(labels) * (1 - np.square(class_fractions).sum())
        change_count = np.count_nonzero(np.diff(labels))
        if expected_changes < MIN_EXPECTED_CHANGES or 2 * change_count > expected_changes:
            return np.arange(start, stop)
        warnings.warn(
            f"The images of {location} are grouped by class, so they are used in a fixed shuffled "
            "order.",
            stacklevel=2,
        )
        # RandomState's stream is frozen across NumPy's versions.
        return start + np.random.RandomState(0).permutation(len(labels))


def choose_name(
    names: list[str],
    usual_names: Sequence[str],
    description: str,
    setting: str,
    requested_name: Path | None = None,
) -> str:
    """Return `requested_name`, or else the only one of `names`, or of those with a usual name."""
    if requested_name:
        candidates = [name for name in names if name == requested_name.name]
    else:
        candidates = (
            [name for name in names if name.lower() in usual_names]
            or [name for name in names if set(re.split(r"[\W_]", name.lower())) & set(usual_names)]
            or names
        )
    if len(candidates) == 1:
        return candidates[0]
    cause = f"There is no {requested_name}. " if requested_name else ""
    if not names:
        raise InputError(f"{cause}Nothing holds {description}. Give an existing file as {setting}.")
    raise InputError(
        f"{cause}Which of {names} holds {description}? Name it, as in "
        f"{setting}={(candidates or names)[-1]}."
    )


def encode_labels(labels: np.ndarray, image_count: int, path: Path) -> tuple[list[str], Indices]:
    """Return the distinct labels as text, and the index of each image's label among them."""
    if labels.dtype.kind in "SUO":
        labels = np.strings.decode(labels) if labels.dtype.kind == "S" else labels.astype(str)
        names, indices = np.unique_inverse(labels)
        number_count = int(np.strings.isdecimal(labels).sum())
        for index, name in enumerate(map(str, names)):
            is_word_among_numbers = not name.isdecimal() and 2 * number_count >= labels.size
            if is_word_among_numbers or not name or MISSING_VALUE_PATTERN.fullmatch(name):
                raise InputError(
                    f"{path}, row {np.argmax(indices == index)}: {name!r} does not look like the "
                    "other labels. Correct it."
                )
        _validate_stored_labels(indices, image_count, path)
    else:
        names, indices = np.unique_inverse(_validate_stored_labels(labels, image_count, path))
    return list(map(str, names)), indices.reshape(-1)


def _validate_stored_labels(labels: np.ndarray, image_count: int, path: Path) -> Indices:
    if labels.size and (labels == -1).all():
        raise InputError(f"All labels of {path} are -1. Use a labeled split, such as validation.")
    native_labels = labels.astype(np.int64 if labels.dtype.kind in "iub" else np.float64)
    return validate_labels(native_labels, image_count, f"labels for {path}").numpy()


def is_other_split(name: str, split: str) -> bool:
    """Return whether `name` and `split` name different splits. 'val' and 'validation' are one."""
    return len({_get_split(text)[:3] for text in (name, split)} - {""}) > 1


def _get_split(name: str) -> str:
    return (SPLIT_PATTERN.findall(name.lower()) or [""])[-1]
