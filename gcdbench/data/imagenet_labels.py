"""Reads a list of labels without file names, one for each of ImageNet's validation images."""

import io
import re
import tarfile
import warnings
from pathlib import Path

from gcdbench.data.class_names import is_synset
from gcdbench.data.tables import parse_class_index, read_column
from gcdbench.errors import InputError

DEVKIT_NAME = "ILSVRC2012_devkit_t12"
GROUND_TRUTH_NAME = "ILSVRC2012_validation_ground_truth.txt"
VALIDATION_IMAGE_COUNT = 50_000
IMAGE_NUMBER_PATTERN = re.compile(r"val_(\d{8})(?!\d)")
LABEL_PATTERN = re.compile(r"n?\d+")
HEADER_PATTERN = re.compile(r"label|class|synset|id$|truth", re.IGNORECASE)
FILE_NAME_HINT = "Give each label with its file name, as in 001.png,65."


def read_validation_list(label_path: Path, paths: list[Path]) -> dict[Path, str]:
    """Return the synset of each of `paths`. Entry n of the list is that of val_<n>.

    Args:
        label_path: A list of synsets, a list of the devkit's class IDs, or the devkit itself.
        paths: The image files.
    """
    numbers_by_path = {}
    for path in paths:
        if not (match := IMAGE_NUMBER_PATTERN.search(path.name)):
            raise InputError(
                f"{label_path} holds labels without file names, and {path} is not named like "
                f"ILSVRC2012_val_00000001.JPEG, so their order is ambiguous. {FILE_NAME_HINT}"
            )
        numbers_by_path[path] = int(match[1])
    synsets = _read_synsets(label_path, len(paths))
    for path, number in numbers_by_path.items():
        if not 1 <= number <= len(synsets):
            raise InputError(
                f"{label_path} has {len(synsets):,} labels, and so none for {path}. Use the whole "
                "list, or move the file."
            )
    if len(synsets) > len(paths):
        warnings.warn(
            f"{label_path} lists {len(synsets):,} images, of which {len(paths):,} are present.",
            stacklevel=2,
        )
    return {path: synsets[number - 1] for path, number in numbers_by_path.items()}


def _read_synsets(label_path: Path, image_count: int) -> list[str]:
    if label_path.name.startswith(DEVKIT_NAME):
        words = _read_devkit_file(label_path, GROUND_TRUTH_NAME).decode().split()
        labels_by_line, devkit_path = dict(enumerate(words, 1)), label_path
    else:
        labels_by_line = _read_label_list(label_path, image_count)
        if any(map(is_synset, labels_by_line.values())):
            synsets = {label: label for label in labels_by_line.values() if is_synset(label)}
            return _look_up_labels(label_path, labels_by_line, synsets, "a synset")
        devkit_path = _find_devkit(label_path)
    synsets_by_id = _parse_synset_ids(devkit_path)
    return _look_up_labels(label_path, labels_by_line, synsets_by_id, "a class ID of the devkit")


def _read_label_list(label_path: Path, image_count: int) -> dict[int, str]:
    """Return the labels by line number. Other lines are skipped only if no label is missing."""
    cells = {
        line: parse_class_index(cell.replace("1,000", "1000")) or cell
        for line, cell in read_column(label_path).items()
    }
    labels_by_line = {line: cell for line, cell in cells.items() if LABEL_PATTERN.fullmatch(cell)}
    if len(labels_by_line) not in (VALIDATION_IMAGE_COUNT, image_count):
        first_line = 2 if HEADER_PATTERN.search(cells.get(1, "")) else 1
        if invalid_lines := set(range(first_line, max(cells) + 1)) - labels_by_line.keys():
            raise InputError(
                f"{label_path}, line {min(invalid_lines)} holds no label, which shifts those below "
                "it. Correct or remove that line."
            )
    return labels_by_line


def _look_up_labels(
    label_path: Path, labels_by_line: dict[int, str], synsets: dict[str, str], expected_text: str
) -> list[str]:
    for line, label in labels_by_line.items():
        if label not in synsets:
            raise InputError(
                f"{label_path}, line {line}: {label!r} is not {expected_text}. Correct that line. "
                f"If the labels are class indices: {FILE_NAME_HINT}"
            )
    return [synsets[label] for label in labels_by_line.values()]


def _find_devkit(label_path: Path) -> Path:
    for name in ("meta.mat", DEVKIT_NAME, f"{DEVKIT_NAME}.tar.gz"):
        if (path := label_path.with_name(name)).exists():
            return path
    raise InputError(
        f"{label_path} holds bare numbers, and ImageNet's devkit numbers the classes in an order "
        f"of its own. If this is its list, put {DEVKIT_NAME}.tar.gz or its data/meta.mat in "
        f"{label_path.parent}. If the numbers are class indices: {FILE_NAME_HINT}"
    )


def _parse_synset_ids(devkit_path: Path) -> dict[str, str]:
    """Return the synset of each class ID. The devkit also numbers the classes' ancestors."""
    from scipy.io import loadmat

    content = _read_devkit_file(devkit_path, "meta.mat")
    try:
        records = loadmat(io.BytesIO(content), squeeze_me=True)["synsets"]
        return {str(int(record["ILSVRC2012_ID"])): str(record["WNID"]) for record in records}
    except Exception as error:  # each kind of corruption raises a different exception
        raise InputError(
            f"{devkit_path} does not hold the synsets of {DEVKIT_NAME}. Download it again."
        ) from error


def _read_devkit_file(devkit_path: Path, name: str) -> bytes:
    """Read data/`name` from the devkit's directory or archive, or from the file itself."""
    try:
        if devkit_path.name == name:
            return devkit_path.read_bytes()
        if devkit_path.is_dir():
            return (devkit_path / "data" / name).read_bytes()
        with tarfile.open(devkit_path) as archive:
            members_by_name = {Path(member.name).name: member for member in archive}
            member = archive.extractfile(members_by_name[name])
            return member.read() if member else b""
    except (OSError, EOFError, KeyError, tarfile.TarError) as error:
        raise InputError(f"Cannot read data/{name} in {devkit_path}. Download it again.") from error
