"""The test set of CIFAR-100 (Krizhevsky, 2009), with its 100 fine labels."""

import pickle
import tarfile
from pathlib import Path
from typing import Any

from torchvision.datasets import CIFAR100

from gcdbench.data.cifar10 import ArrayUnpickler
from gcdbench.data.download import fetch_file
from gcdbench.data.images import ArrayImages
from gcdbench.errors import InputError
from gcdbench.storage.atomic import write_atomic

FILE_NAMES = ("test", "meta")


def read_cifar100(root: Path) -> ArrayImages:
    """Read the files in `root`. Missing ones come from the archive, which may be downloaded."""
    directory = root / CIFAR100.base_folder
    if missing_names := [name for name in FILE_NAMES if not (directory / name).exists()]:
        archive_path = fetch_file(CIFAR100.url, f"md5:{CIFAR100.tgz_md5}", root / CIFAR100.filename)
        with tarfile.open(archive_path) as archive:
            for name in missing_names:
                member = archive.extractfile(f"{directory.name}/{name}")
                write_atomic(directory / name, member.read() if member else b"")
    try:
        test_set, metadata = (_read_pickle(directory / name) for name in FILE_NAMES)
        images = ArrayImages(test_set["data"].reshape(-1, 3, 32, 32), test_set["fine_labels"])
        images.align_class_names(metadata["fine_label_names"])
    except (ValueError, TypeError, KeyError, EOFError, pickle.UnpicklingError) as error:
        raise InputError(
            f"{directory} does not hold CIFAR-100's test set. Delete it to have it downloaded, or "
            f"replace it from {CIFAR100.url}."
        ) from error
    return images


def _read_pickle(path: Path) -> Any:
    """Unpickle arrays only. torchvision's reader would run any code in the file."""
    with path.open("rb") as file:
        return ArrayUnpickler(file, encoding="latin1").load()
