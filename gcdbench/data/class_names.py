"""Matches class names, which directories, models and services spell differently, to indices."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, Literal

from gcdbench.errors import InputError, suggest_name

ClassOrder = list[str] | Literal["sorted"] | None

IMAGENET_CLASS_COUNT = 1000
SYNSET_PATTERN = re.compile(r"(?<![^\W_])n\d{8}(?![^\W_])")


def normalize_unicode(text: str) -> str:
    """Normalize accents and spaces, which file systems and editors encode differently."""
    # Python decodes the bytes of a Latin-1 file name as lone surrogates.
    text = re.sub("[\udc80-\udcff]", lambda byte: chr(ord(byte[0]) - 0xDC00), text)
    return unicodedata.normalize("NFKC", text).strip()


def _normalize_name(name: str) -> str:
    return re.sub(r"[\s_]+|(?<=\w)-", " ", normalize_unicode(name).casefold())


def _split_synset(name: str) -> tuple[str | None, str]:
    """Return the synset in `name`, and the description beside it."""
    if not (match := SYNSET_PATTERN.search(name)):
        return None, name
    return match[0], name.replace(match[0], "").strip(" \t,:_-") or name


class ClassNames:
    """An index of class names. Each may list synonyms between commas, and include a synset."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = list(names)
        self._indices: dict[tuple[str, str], list[int]] = defaultdict(list)
        self._has_synsets = False
        for index, (synset, name) in enumerate(map(_split_synset, names)):
            if synset:
                self._indices["synset", synset].append(index)
                self._has_synsets = True
            self._indices["exact", normalize_unicode(name)].append(index)
            self._indices["normalized", _normalize_name(name)].append(index)
            for synonym in set(map(_normalize_name, name.split(","))):
                self._indices["synonym", synonym].append(index)

    def find(self, name: str) -> list[int]:
        """Return the classes that match by synset; else exactly, up to case, or by synonym."""
        synset, name = _split_synset(name)
        if synset and self._has_synsets:
            return self._indices.get(("synset", synset), [])
        normalized_name = _normalize_name(name)
        keys = (
            ("exact", normalize_unicode(name)),
            ("normalized", normalized_name),
            ("synonym", normalized_name),
        )
        return next((self._indices[key] for key in keys if key in self._indices), [])


def match_classes(data_names: Sequence[str], model_names: Sequence[str]) -> dict[int, int]:
    """Map the data's class indices to the model's. A class without a unique match is omitted.

    If most classes agree by position, the position also decides for repeated and unknown names.
    ImageNet's classes may follow or precede one more class, the background.
    """
    data_index, model_index = ClassNames(data_names), ClassNames(model_names)
    reverse_matches = defaultdict(list)
    for index, name in enumerate(model_names):
        for label in data_index.find(name):
            reverse_matches[label].append(index)
    candidates = [
        model_index.find(name) or reverse_matches[label] for label, name in enumerate(data_names)
    ]
    offsets = range(len(model_names) - len(data_names) + 1)
    if len(offsets) > (2 if len(data_names) == IMAGENET_CLASS_COUNT else 1):
        offsets = range(0)
    positions: dict[int, int] = {}
    for offset in offsets:
        agreement_count = sum(label + offset in indices for label, indices in enumerate(candidates))
        if 2 * agreement_count > len(data_names):
            positions = {label: label + offset for label in range(len(data_names))}
    matches = {label: index for label, index in positions.items() if index in candidates[label]}
    claim_counts = Counter(index for indices in candidates for index in indices)
    for label, indices in enumerate(candidates):
        if len(indices) == 1 and claim_counts[indices[0]] == 1:
            matches[label] = indices[0]
    used_indices = set(matches.values())
    return {
        label: index for label, index in positions.items() if index not in used_indices
    } | matches


def parse_class_names(names: Any) -> list[str] | None:
    """Return the names by class index, from a sequence, or a dict by index or by name.

    An entry may be a synset and a description, as in Keras. A missing index is named by its digits.
    """
    if names is None or isinstance(names, str | int | float) or not len(names):
        return None
    if isinstance(names, Mapping):
        if all(type(value) is int for value in names.values()):
            names = {index: name for name, index in names.items()}
        if not all(str(key).isdecimal() for key in names):
            raise InputError(
                f"The model's class names are a dict with the keys {list(names)[:3]}. Give them as "
                "a list in class order, or as a dict by class index."
            )
        names_by_index = {int(index): name for index, name in names.items()}
        names = [names_by_index.get(index, index) for index in range(max(names_by_index) + 1)]
    return [
        ", ".join(sorted(map(str, name), key=is_synset))
        if isinstance(name, list | tuple)
        else str(name)
        for name in names
    ]


@cache
def get_imagenet_classes() -> dict[str, str]:
    """Return each synset's names, in the order of the class indices."""
    from timm.data import ImageNetInfo

    imagenet_info = ImageNetInfo()
    return {
        synset: imagenet_info.label_name_to_description(synset)
        for synset in imagenet_info.label_names()
    }


def list_imagenet_names() -> list[str]:
    """Return ImageNet's class names by index, each with its synset as the last synonym."""
    return [f"{names}, {synset}" for synset, names in get_imagenet_classes().items()]


def is_synset(name: str) -> bool:
    return bool(SYNSET_PATTERN.fullmatch(name))


def assign_class_indices(
    names: set[str], order: ClassOrder, model_class_names: list[str] | None
) -> tuple[dict[str, int], list[str] | None]:
    """Return each name's class index, and all class names unless the names are the indices.

    `order` takes precedence. Otherwise numbers and ImageNet synsets stand for their indices,
    and other names are matched to `model_class_names`, or failing those are sorted.
    """
    if order is None and not names <= set(model_class_names or ()):
        if all(name.isdecimal() for name in names):
            return {name: int(name) for name in names}, None
        if all(map(is_synset, names)):
            imagenet_names = list_imagenet_names()
            is_subset = all(map(ClassNames(imagenet_names).find, names))
            if is_subset or not model_class_names:
                return _match_names(names, imagenet_names), imagenet_names
    if order == "sorted":
        class_names = _sort_names(names)
    else:
        class_names = order or model_class_names or _sort_names(names)
    return _match_names(names, class_names), class_names


def _sort_names(names: set[str]) -> list[str]:
    spellings: dict[str, str] = {}
    for name in sorted(names):
        if (other_spelling := spellings.setdefault(name.casefold(), name)) != name:
            raise InputError(
                f"Are {other_spelling!r} and {name!r} one class? Use one spelling for both."
            )
    return list(spellings.values())


def _match_names(names: set[str], class_names: list[str]) -> dict[str, int]:
    name_index = ClassNames(class_names)
    indices_by_name = {name: name_index.find(name) for name in sorted(names)}
    for name, indices in indices_by_name.items():
        if not indices and all(map(str.isdecimal, names)):
            raise InputError(
                f"{name!r} is not among the classes. If the labels are class indices, remove "
                "dataset.classes; otherwise list all labels in it, in the model's order."
            )
        if not indices:
            raise InputError(
                f"{name!r} is not among the classes. {suggest_name(name, class_names)} "
                "Rename it, or list the model's classes in order in dataset.classes (in Python, as "
                "model.class_names)."
            )
        if len(indices) > 1:
            raise InputError(
                f"{name!r} matches each of the classes {indices}. Use class indices as labels."
            )
    return {name: indices[0] for name, indices in indices_by_name.items()}
