"""Results on disk: a directory for each run, with a manifest and a CSV row for each image."""

import json
import shutil
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Literal

import pandas as pd
from filelock import FileLock
from xxhash import xxh3_64_hexdigest

from gcdbench.errors import InputError
from gcdbench.storage.manifest import Manifest, read_manifest, update_manifest
from gcdbench.storage.records import Record, write_record
from gcdbench.storage.row_file import read_rows
from gcdbench.storage.white_box import WhiteBoxRecord

type RecordKind = Literal["clean", "angles", "white_box"]


@dataclass
class Run:
    """A stored run, as read at one moment."""

    directory: Path

    @cached_property
    def manifest(self) -> Manifest:
        return read_manifest(self.directory / "manifest.json")

    @cached_property
    def rows(self) -> pd.DataFrame:
        return read_rows(self.directory)

    @property
    def has_all_rows(self) -> bool:
        """Whether every image has a row, including rows that stopped early."""
        return self.rows.image.tolist() == list(range(self.manifest["samples"]))

    @property
    def complete(self) -> bool:
        return self.has_all_rows and not self.rows.stopped.any()

    @cached_property
    def clean_record(self) -> Manifest | Record:
        """The record of the defense's utility cost; empty if it is missing or corrupt."""
        return self._read_record("clean", self.manifest["clean"], read_manifest) or {}

    @cached_property
    def white_box(self) -> WhiteBoxRecord | None:
        """The white-box reference of the run's audit; None if it is missing or corrupt."""
        link = self.manifest["white_box"]
        return self._read_record("white_box", link["record"], WhiteBoxRecord.load) if link else None

    @property
    def price(self) -> Record:
        return self.clean_record.get("price", {})

    def get_evidence_path(self, image_index: int) -> Path:
        return self.directory / "adversarial" / f"{image_index:06}.safetensors"

    def _read_record[Content](
        self, kind: RecordKind, name: str, reader: Callable[[Path], Content]
    ) -> Content | None:
        store = Store(self.directory.parents[1])
        path = store.get_record_path(kind, name)
        return store.read([path], reader).get(path) if path.exists() else None


@dataclass
class Store:
    """The results under one `results_dir`."""

    root: Path
    read_errors: list[str] = field(default_factory=list)
    """The error message of each file that could not be read."""

    def read_runs(self) -> list[Run]:
        return list(self.read(self.root.glob("runs/*/manifest.json"), _read_run).values())

    def read_records(self, kind: RecordKind) -> list[Manifest]:
        return list(self.read(self.root.glob(f"{kind}/*.json"), read_manifest).values())

    def read_all_manifests(self) -> dict[Path, Manifest]:
        """Return every result's manifest, by its run's directory or its record's file."""
        run_manifests = self.read(self.root.glob("runs/*/manifest.json"), read_manifest)
        record_paths = [*self.root.glob("clean/*.json"), *self.root.glob("angles/*.json")]
        manifests = {path.parent: manifest for path, manifest in run_manifests.items()}
        return manifests | self.read(record_paths, read_manifest)

    def read[Content](
        self, paths: Iterable[Path], reader: Callable[[Path], Content]
    ) -> dict[Path, Content]:
        """Return the content of each readable path, and add each error to `read_errors`."""
        contents = {}
        for path in sorted(paths):
            try:
                contents[path] = reader(path)
            except InputError as error:
                if str(error) not in self.read_errors:
                    self.read_errors.append(str(error))
        return contents

    def get_record_path(self, kind: RecordKind, name: str) -> Path:
        return self.root / kind / f"{name}.json"

    def get_run_directory(self, name: str) -> Path:
        return self.root / "runs" / name

    def get_manifest_path(self, result_path: Path) -> Path:
        """Return the JSON file of a result, given a run's directory or a record's file."""
        is_run = result_path.parent.name == "runs"
        return result_path / "manifest.json" if is_run else result_path

    def get_response_directory(self, model_description: Record, is_rerun: bool) -> Path:
        """Return the directory of an endpoint's responses to an unfinished command."""
        endpoint_key = json.dumps([model_description.get(name) for name in ("url", "field")])
        name = f"responses-{xxh3_64_hexdigest(endpoint_key.encode())}{'-rerun' if is_rerun else ''}"
        return self.root / "progress" / name

    def register_run(self, directory: Path, manifest: Manifest, is_audit: bool) -> None:
        """Create a run, or update a stored run's race, attack lists and utility cost."""
        path, fields = directory / "manifest.json", dict(manifest)
        with self.lock():
            if not path.exists():
                write_record(path, fields)
            stored_manifest = read_manifest(path)
            updates: Record = {
                name: fields[name] for name in ("race", "skipped", "skip_reasons") if name in fields
            }
            if stored_manifest["clean_samples"] <= manifest["clean_samples"]:
                updates |= {name: fields[name] for name in ("clean", "clean_samples")}
            if is_audit and manifest["attack_lists"][0] not in stored_manifest["attack_lists"]:
                updates["attack_lists"] = stored_manifest["attack_lists"] + manifest["attack_lists"]
            update_manifest(path, **updates)

    def add_devices(self, directory: Path, devices: list[str]) -> set[str]:
        """Record devices on which a run's rows were computed, and return all of them."""
        path = directory / "manifest.json"
        with self.lock():
            all_devices = {*read_manifest(path).get("computed_on", ()), *devices}
            update_manifest(path, computed_on=sorted(all_devices))
        return all_devices

    def finish_command(self, result_paths: Iterable[Path]) -> None:
        """Mark a command's results as finished, unless other shards have yet to complete them."""
        with self.lock():
            manifests = self.read(map(self.get_manifest_path, result_paths), read_manifest)
            run_paths = (path for path, manifest in manifests.items() if "clean" in manifest)
            runs = self.read(run_paths, _read_run).values()
            if not all(run.has_all_rows for run in runs):
                return
            cost_paths = {self.get_record_path("clean", run.manifest["clean"]) for run in runs}
            manifests |= self.read(filter(Path.exists, cost_paths), read_manifest)
            for path, manifest in manifests.items():
                if manifest["pending"]:
                    update_manifest(path, pending=False)
                for is_rerun in (False, True):
                    response_directory = self.get_response_directory(manifest["model"], is_rerun)
                    shutil.rmtree(response_directory, ignore_errors=True)

    def lock(self) -> FileLock:
        """Return the store's lock, which is reentrant within a thread."""
        return FileLock(self.root / "store.lock", is_singleton=True)


def _read_run(manifest_path: Path) -> Run:
    run = Run(manifest_path.parent)
    _ = run.manifest, run.rows
    return run
