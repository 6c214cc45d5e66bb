"""Finds the image files that the names in a label file refer to."""

from collections import defaultdict
from pathlib import Path

from gcdbench.data.class_names import normalize_unicode
from gcdbench.data.tables import has_image_suffix


class FileIndex:
    """The image files of a directory, by name.

    A name may have more or fewer leading directories than the file's relative path. It may also
    differ in its suffix, its case, or the leading zeros that a spreadsheet removes.
    """

    def __init__(self, directory: Path, paths: list[Path]) -> None:
        self._directory_parts = _split_path(str(directory.absolute()))
        depth = len(directory.parts)
        self._files: dict[tuple[str, ...], list[tuple[Path, list[str]]]] = defaultdict(list)
        """Each file and its relative path, under every trailing part of that path."""
        self._relative_keys: set[tuple[str, ...]] = set()
        for path in paths:
            parts = list(map(normalize_unicode, path.parts[depth:]))
            self._relative_keys.add(key := _build_key(parts))
            for start in range(len(key)):
                self._files[key[start:]].append((path, parts))

    def has_file(self, name: str) -> bool:
        stem = _normalize_stem(name[max(name.rfind("/"), name.rfind("\\")) + 1 :])
        return (stem,) in self._files and bool(self.find_files(name))

    def find_files(self, name: str) -> dict[Path, tuple[int, ...]]:
        """Return the files that match `name` best, each with the rank of that match."""
        name_parts = _split_path(name)
        key = _build_key(name_parts) if name_parts else ()
        tails = (key[start:] for start in range(len(key)))
        matching_tail = next(
            (
                tail
                for tail in tails
                if tail in (self._files if tail == key else self._relative_keys)
            ),
            None,
        )
        ranks = {
            path: self._rank_match(name_parts, file_parts)
            for path, file_parts in self._files.get(matching_tail or (), ())
        }
        max_rank = max(ranks.values(), default=None)
        return {path: rank for path, rank in ranks.items() if rank == max_rank}

    def _rank_match(self, name_parts: list[str], file_parts: list[str]) -> tuple[int, ...]:
        parent_pairs = zip(
            name_parts[-2::-1], [*self._directory_parts, *file_parts][-2::-1], strict=False
        )
        return (
            sum(left == right for left, right in parent_pairs),
            name_parts[-1] == file_parts[-1],
            _remove_suffix(name_parts[-1]) == _remove_suffix(file_parts[-1]),
            len(name_parts) == len(file_parts),
        )


def _split_path(name: str) -> list[str]:
    return [part for part in name.replace("\\", "/").split("/") if part not in ("", ".")]


def _build_key(parts: list[str]) -> tuple[str, ...]:
    return (*map(str.casefold, parts[:-1]), _normalize_stem(parts[-1]))


def _normalize_stem(name: str) -> str:
    stem = _remove_suffix(name).casefold()
    return stem.lstrip("0") or "0" if stem.isdecimal() else stem


def _remove_suffix(name: str) -> str:
    return name.rpartition(".")[0] if has_image_suffix(name) else name
