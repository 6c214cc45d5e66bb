"""The built-in datasets and their downloads."""

import hashlib
import http.server
import pickle
import tarfile
import threading
from functools import partial

import numpy as np
import pytest

from gcdbench.data import cifar10
from gcdbench.data.download import fetch_file
from gcdbench.data.mnist import read_mnist


def test_read_mnist_splits_are_disjoint():
    test_images, training_images = (
        {x.numpy().tobytes() for x in read_mnist(train_split).pixels}
        for train_split in (False, True)
    )
    assert (len(test_images), len(training_images), len(test_images & training_images)) == (
        1000,
        4000,
        0,
    )


@pytest.fixture
def file_server(tmp_path):
    """A directory, and its URL on a local server."""
    directory = tmp_path / "served"
    directory.mkdir()
    handler = partial(http.server.SimpleHTTPRequestHandler, directory=directory)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield directory, f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_read_cifar10_every_layout_gives_same_images(tmp_path, file_server, monkeypatch):
    monkeypatch.setattr(cifar10, "RECORDS_PER_BATCH", 20)
    records = np.random.default_rng(0).integers(0, 10, (20, 3073), np.uint8)
    binary_path = tmp_path / "bin" / "cifar-10-batches-bin" / "test_batch.bin"
    pickle_path = tmp_path / "py" / "cifar-10-batches-py" / "test_batch"
    for path in (binary_path, pickle_path):
        path.parent.mkdir(parents=True)
    records.tofile(binary_path)
    pickle_path.write_bytes(
        pickle.dumps({b"labels": records[:, 0].tolist(), b"data": records[:, 1:]})
    )
    with tarfile.open(file_server[0] / "cifar.tar", "w") as archive:
        archive.add(binary_path.parent, binary_path.parent.name)
    checksum = hashlib.md5((file_server[0] / "cifar.tar").read_bytes()).hexdigest()
    monkeypatch.setattr(cifar10, "URL", f"{file_server[1]}/cifar.tar")
    monkeypatch.setattr(cifar10, "CHECKSUM", f"md5:{checksum}")
    for root_name in ("bin", "py", "empty"):
        images = cifar10.read_cifar10(tmp_path / root_name)
        assert images.labels.tolist() == records[:, 0].tolist()
        assert images.pixels[5, 1, 2, 3] == records[5, 1 + 1024 + 2 * 32 + 3]
    binary_path.write_bytes(b"<html>")
    with pytest.raises(ValueError, match="not a whole CIFAR-10 batch"):
        cifar10.read_cifar10(tmp_path / "bin")


@pytest.mark.parametrize(("name", "message"), [("page", "gave another file"), ("gone", "failed")])
def test_fetch_file_failed_download_is_not_kept(tmp_path, file_server, name, message):
    (file_server[0] / "page").write_text("<html>Sign in</html>")
    path = tmp_path / "root" / "weights.th"
    with pytest.raises(ValueError, match=rf"{message}.*put it at .*weights\.th"):
        fetch_file(f"{file_server[1]}/{name}", f"md5:{'0' * 32}", path)
    assert not list(path.parent.iterdir())
