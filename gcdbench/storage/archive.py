"""Finished results, packed into one file. `tar -xf` turns an archive back into a store."""

import io
import tarfile
from collections.abc import Iterable, Iterator
from lzma import LZMAError
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple, get_args

from gcdbench.storage.atomic import write_atomic
from gcdbench.storage.manifest import Manifest
from gcdbench.storage.records import CorruptFileError
from gcdbench.storage.store import RecordKind, Run, Store

ARCHIVE_SUFFIX = ".tar.xz"


class Archive(NamedTuple):
    """The content of an archive, in memory. Its paths do not exist on disk."""

    runs: dict[Path, Run]
    manifests: dict[Path, Manifest]
    """Of all results, as `Store.read_all_manifests` returns them."""


def read_archive(path: Path) -> Archive:
    """Read all results of an archive.

    Raises:
        InputError: The archive or one of its files is corrupt.
    """
    with TemporaryDirectory() as directory:
        store = _extract_archive(path, Path(directory))
        runs = {run.directory: run for run in store.read_runs()}
        for run in runs.values():
            _ = run.clean_record, run.white_box  # cached while their files exist
        manifests = store.read_all_manifests()
    if store.read_errors:
        raise CorruptFileError(path, store.read_errors[0])
    return Archive(runs, manifests)


def add_to_archive(path: Path, stores: Iterable[Store]) -> None:
    """Add the finished results of `stores` to an archive, which is created if it is missing.

    A result replaces only one with the same key and size. Equal content gives equal bytes.
    """
    with TemporaryDirectory() as directory:
        existing_stores = [_extract_archive(path, Path(directory))] if path.exists() else []
        contents = {
            file_path.relative_to(store.root).as_posix(): file_path.read_bytes()
            for store in (*existing_stores, *stores)
            for file_path in _iterate_result_files(store)
        }
    with tarfile.open(fileobj=(stream := io.BytesIO()), mode="w:xz") as tar_file:
        for name, content in sorted(contents.items()):
            member = tarfile.TarInfo(name)
            member.size = len(content)
            tar_file.addfile(member, io.BytesIO(content))
    write_atomic(path, stream.getvalue())


def _extract_archive(path: Path, directory: Path) -> Store:
    try:
        with tarfile.open(path) as tar_file:
            tar_file.extractall(directory, filter="data")
    except (tarfile.TarError, EOFError, LZMAError) as error:
        raise CorruptFileError(path, str(error).partition("\n")[0].rstrip(":")) from None
    return Store(directory)


def _iterate_result_files(store: Store) -> Iterator[Path]:
    for kind in get_args(RecordKind.__value__):
        yield from store.root.glob(f"{kind}/*.json")
    for run in store.read_runs():
        if run.has_all_rows:
            yield from (run.directory / "manifest.json", run.directory / "rows.csv")
