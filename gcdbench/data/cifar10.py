"""CIFAR-10 (Krizhevsky, 2009), in its binary or its Python layout."""

import pickle
import tarfile
from pathlib import Path
from typing import Any

import numpy as np

from gcdbench.data.download import fetch_file
from gcdbench.data.images import ArrayImages
from gcdbench.errors import InputError

URL = "https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz"
CHECKSUM = "md5:c32a1d4ab5d03f1284b67883e8d87530"
RECORDS_PER_BATCH = 10_000
ARRAY_GLOBALS = (
    *("numpy.ndarray", "numpy.dtype", "numpy._core.numeric._frombuffer", "_codecs.encode"),
    *("numpy._core.multiarray._reconstruct", "numpy._core.multiarray.scalar"),
)
CLASSES = ["airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"]
TEST_BATCH_NAMES = ["test_batch"]
TRAIN_BATCH_NAMES = [f"data_batch_{number}" for number in range(1, 6)]


class ArrayUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        module = module.replace("numpy.core", "numpy._core")
        if f"{module}.{name}" not in ARRAY_GLOBALS:
            raise pickle.UnpicklingError(f"forbidden global {module}.{name}")
        return super().find_class(module, name)


def _read_records(root: Path, batch_name: str) -> np.ndarray:
    """Return [10000, 3073]: a label byte and then the pixels of each image."""
    binary_path = root / "cifar-10-batches-bin" / f"{batch_name}.bin"
    pickle_path = root / "cifar-10-batches-py" / batch_name
    path = pickle_path if pickle_path.exists() and not binary_path.exists() else binary_path
    try:
        if path == pickle_path:
            with path.open("rb") as file:
                content = ArrayUnpickler(file, encoding="bytes").load()
            record_bytes = np.column_stack([np.uint8(content[b"labels"]), content[b"data"]])
        elif path.exists():
            record_bytes = np.fromfile(path, np.uint8)
        else:
            with tarfile.open(fetch_file(URL, CHECKSUM, root / Path(URL).name)) as archive:
                member = archive.extractfile(binary_path.relative_to(root).as_posix())
                record_bytes = np.frombuffer(member.read() if member else b"", np.uint8)
        return record_bytes.reshape(RECORDS_PER_BATCH, 3073)
    except InputError:
        raise
    except (ValueError, KeyError, EOFError, pickle.UnpicklingError) as error:
        raise InputError(f"{path} is not a whole CIFAR-10 batch. Replace it from {URL}.") from error


def read_cifar10(root: Path, batch_names: list[str] = TEST_BATCH_NAMES) -> ArrayImages:
    records = np.concatenate([_read_records(root, batch_name) for batch_name in batch_names])
    images = ArrayImages(records[:, 1:].reshape(-1, 3, 32, 32), records[:, 0])
    images.align_class_names(CLASSES)
    return images
