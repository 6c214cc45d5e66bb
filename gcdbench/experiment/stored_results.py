"""Predicts which results a command will reuse, for the estimate of its workload.

It matches attacks by config name and overrides, and ignores revisions, since the exact rules
may need passes of the model.
"""

import re
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from gcdbench.experiment.baselines import BASELINES_PATH, read_cached_archive
from gcdbench.experiment.fingerprints import describe_settings
from gcdbench.experiment.resources import Resources
from gcdbench.experiment.reuse import Manifests, has_finished, matches_any_revision
from gcdbench.experiment.task import Task
from gcdbench.storage.archive import Archive
from gcdbench.storage.manifest import Manifest
from gcdbench.storage.store import Store


def read_model_manifests(task: Task, resources: Resources) -> Manifests:
    manifests = Store(task.results_dir).read_all_manifests().items()
    return {
        path: manifest
        for path, manifest in manifests
        if matches_any_revision(manifest["model"], resources.description)
    }


class StoredResults:
    """The stored and shipped results of one model that a command with `task` may reuse."""

    def __init__(self, task: Task, resources: Resources) -> None:
        self._resources, may_recompute = resources, resources.may_recompute(task)
        self._manifests = {
            path: manifest
            for path, manifest in read_model_manifests(task, resources).items()
            if not (manifest["superseded"] or (may_recompute and has_finished(path, manifest)))
        }
        uses_archive = task.baselines and not may_recompute
        self._archive = read_cached_archive(BASELINES_PATH) if uses_archive else Archive({}, {})
        self._manifests |= {
            path: manifest
            for path, manifest in self._archive.manifests.items()
            if matches_any_revision(manifest["model"], resources.description)
        }

    def select_manifests(self, task: Task) -> Manifests:
        """Return the results with the task's images, defense and seed."""
        description = describe_settings(task.defense)
        return {
            path: manifest
            for path, manifest in self._manifests.items()
            if manifest["seed"] == task.seed
            and _has_same_config(manifest, task, "defense")
            and (task.defense.needs_fit or matches_any_revision(manifest["defense"], description))
            and self._resources.has_images(manifest)
        }

    def has_white_box(self, task: Task) -> bool:
        """Return whether a run under the task's threat model has a white-box reference."""
        return any(
            manifest.get("white_box")
            and manifest["samples"] >= task.samples
            and manifest["threat"] == asdict(task.trial.attack.threat)
            for manifest in self._manifests.values()
        )

    def count_pending_images(self, task: Task) -> int:
        """Return how many of the task's images have no result of its attack."""
        indices = set(task.indices[task.indices < len(self._resources.images)].tolist())
        key = {"targeted": task.targeted, "threat": asdict(task.trial.attack.threat)}
        for path, manifest in self.select_manifests(task).items():
            has_key = all(manifest.get(name) == value for name, value in key.items())
            if not (indices and has_key and manifest["queries"] >= task.queries):
                continue
            if task.names["attack"] in manifest.get("skipped", ()):
                return 0
            if not _has_same_config(manifest, task, "attack"):
                continue
            if task.angles and "clean" not in manifest:
                return 0
            if not task.angles and "clean" in manifest and manifest["judging"] == task.protocol:
                indices -= self._read_image_indices(path)
        return len(indices)

    def _read_image_indices(self, run_directory: Path) -> set[int]:
        """Read only the first column, since parsing all rows would slow a stored command."""
        if shipped_run := self._archive.runs.get(run_directory):
            return set(shipped_run.rows.image)
        with suppress(OSError):
            content = (run_directory / "rows.csv").read_bytes()
            return set(map(int, re.findall(rb"^(\d+),.*\n", content, re.MULTILINE)))
        return set()


def _has_same_config(manifest: Manifest, task: Task, component: str) -> bool:
    has_same_name = manifest["names"].get(component) == task.names[component]
    changes = manifest["changes"].get(component, "")
    return has_same_name and changes == task.changes.get(component, "")
