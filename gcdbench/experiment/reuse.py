"""All rules that decide which stored results a task reuses, and which it supersedes.

1. Key. A result is compatible with a task if its protocol and that protocol's version, model,
   method, seed and images match, at any size. Its rows are converted to the task's budget.
2. Revision. A user's model, defense or attack that behaves differently under an unchanged
   description gets a new revision, which is part of the key. revisions.py and row_verification.py
   detect this.
3. Generation. `rerun=true` starts a new generation of the compatible results, and so does a
   finished result of a black-box model without `reuse=true`. Earlier generations are not reused.
4. Superseding. An audit that is computed anew marks the earlier results of its defense on its
   model as superseded; for a black-box model, those of every defense.

An interrupted command resumes; one that only rejected some cells' settings counts as finished. An
endpoint is sent no answered request again. A function resumes an unfinished clean pass, but repeats
a finished one, which shows whether it has changed, and an unfinished utility-cost pass.
"""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from gcdbench.attacks import Attack
from gcdbench.data.images import Indices
from gcdbench.defenses import Defense
from gcdbench.engine.trial import Trial
from gcdbench.experiment.fingerprints import (
    Description,
    describe_settings,
    hash_description,
    list_user_classes,
    matches_description,
)
from gcdbench.experiment.resources import Resources, describe_pool
from gcdbench.experiment.row_conversion import convert_row
from gcdbench.experiment.task import Task
from gcdbench.storage.catalog import get_audit_suite
from gcdbench.storage.manifest import (
    PROTOCOL_VERSION,
    Manifest,
    build_manifest,
    get_last_used_time,
    read_manifest,
    update_manifest,
)
from gcdbench.storage.records import Record, get_timestamp
from gcdbench.storage.row_file import read_rows
from gcdbench.storage.rows import Row, frame_to_rows
from gcdbench.storage.store import RecordKind, Run, Store

KEY_COMPONENTS = ("dataset", "model", "defense", "attack")
REVISION_KEY = "behaviour"
"""The entry of a stored description that holds its revision. The first revision has none."""

type Manifests = dict[Path, Manifest]
"""By a run's directory, or by a record's file."""


class ResultLocation(NamedTuple):
    """Where a result is or will be stored."""

    path: Path
    manifest: Manifest
    compatible_manifests: Manifests
    """The stored results that it may reuse, itself among them."""
    replaces_result: bool
    """Whether it is new, and replaces a stored result with the same key."""


def add_revision(description: Description, revision: str) -> Description:
    return description.copy_with(**{REVISION_KEY: revision}) if revision else description


def matches_any_revision(stored_description: Record, description: Description) -> bool:
    return matches_description(
        {key: value for key, value in stored_description.items() if key != REVISION_KEY},
        description,
    )


def list_revisions(manifests: Iterable[Manifest], component: str) -> dict[str, str]:
    """Return the time at which each revision of `component` was last used."""
    sorted_manifests: list[Any] = sorted(manifests, key=get_last_used_time)
    return {
        manifest[component].get(REVISION_KEY, ""): get_last_used_time(manifest)
        for manifest in sorted_manifests
    }


def create_revision(revisions: Collection[str]) -> str:
    """Return an unused revision. Parallel jobs that see the same `revisions` get the same one."""
    if not revisions:
        return ""
    return next(str(number) for number in count(1) if str(number) not in revisions)


def has_finished(path: Path, manifest: Manifest) -> bool:
    """Return whether the command that wrote a result ran to its end."""
    if manifest["pending"] is None:  # formats 1 and 2
        return not path.is_dir() or Run(path).has_all_rows
    return not manifest["pending"]


def is_resumed_by(manifest: Manifest, task: Task) -> bool:
    """Return whether a result is of an unfinished command that `task` continues."""
    return bool(manifest["pending"]) and (manifest["forced"] or not task.rerun)


@dataclass
class ResultResolver:
    """Locates the results of one defense's tasks in a store.

    Attributes:
        manifests: All results in the store.
        start_time: The time at which the command began.
        model_description: Includes the revision, as `defense_description` does.
        changed_attacks: The user's classes of each attack that needs a new revision.
    """

    store: Store
    manifests: Manifests
    resources: Resources
    start_time: str
    model_description: Description
    defense: Defense
    defense_description: Description
    fitted_file: str | None = None
    changed_attacks: list[list[str]] = field(default_factory=list)

    def locate_utility_cost(self, task: Task, sample_count: int) -> ResultLocation:
        return self._locate_record(
            "clean", task, self._build_key(task, sample_count, KEY_COMPONENTS[:3])
        )

    def locate_angles(self, task: Task, indices: list[int]) -> ResultLocation:
        key = self._build_key(task, max(indices) + 1, KEY_COMPONENTS) | self._build_attack_key(task)
        return self._locate_record(
            "angles", task, key | {"images": indices, "samples": len(indices)}
        )

    def locate_run(self, task: Task) -> ResultLocation:
        trial = task.trial
        key = self._build_key(task, task.samples, KEY_COMPONENTS) | self._build_attack_key(task)
        key["judging"] = trial.protocol
        variants = [trial, trial.canonicalize(self.resources.context.model)]
        methods = [self._describe_method(variant) for variant in variants]
        shared_names = ("protocol", "judging", "model", "seed", "targeted", "bits", "surrogates")
        shared_key = {name: key[name] for name in (*shared_names, "pool")}
        compatible_manifests: Manifests = {}
        for path, manifest in self.manifests.items():
            if "clean" not in manifest or not _matches_key(manifest, shared_key):
                continue
            repeat_counts = [
                variant.attack.repeats
                for variant, method in zip(variants, methods, strict=True)
                if any(
                    matches_description(stored_method, method)
                    for stored_method in _list_methods(manifest)
                )
            ]
            if repeat_counts and self.resources.has_images(manifest):
                compatible_manifests[path] = manifest = manifest.copy()
                manifest.setdefault("repeats", repeat_counts[0])  # format 1 does not store it
        location = self._locate_result(
            task, key, compatible_manifests, self.store.get_run_directory
        )
        location.manifest.update(
            {
                "simplest": methods[1],
                "repeats": trial.attack.repeats,
                "needs": trial.attack.needs,
                "probes_outside": trial.attack.probes_outside,
                "refuses": bool(trial.defense.gates),
                "attack_lists": [task.suite or get_audit_suite(trial.attack.threat.norm)],
            }
        )
        return location

    def iterate_reusable_rows(
        self, location: ResultLocation, trial: Trial, get_indices: Callable[[], Indices]
    ) -> Iterator[tuple[Path, list[Row]]]:
        """Yield each compatible run's rows for `get_indices()`, as `trial` would record them.

        Runs against the same defense come first.
        """
        compatible_manifests = location.compatible_manifests
        for path in sorted(
            compatible_manifests,
            key=lambda run_path: not self.has_same_defense(compatible_manifests[run_path]),
        ):
            if len(indices := get_indices()):
                for rows in self.store.read([path], read_rows).values():
                    selected_rows = frame_to_rows(rows[rows.image.isin(indices)])
                    repeat_count = compatible_manifests[path]["repeats"]
                    yield path, [convert_row(row, repeat_count, trial) for row in selected_rows]

    def read_reusable_rows(self, location: ResultLocation, task: Task) -> list[Row]:
        """Return the most complete reusable row of each of the task's images that has one."""
        rows: dict[int, Row] = {}
        for _, run_rows in self.iterate_reusable_rows(location, task.trial, lambda: task.indices):
            rows |= {row.image: select_most_complete(rows.get(row.image), row) for row in run_rows}
        return list(rows.values())

    def get_latest_generation(self) -> str:
        """Return the latest generation of any run of the model."""
        run_manifests = (
            manifest
            for manifest in self.manifests.values()
            if "clean" in manifest and self._has_model(manifest)
        )
        return max((manifest["rerun"] for manifest in run_manifests), default="")

    def has_same_defense(self, manifest: Manifest) -> bool:
        return matches_description(manifest["defense"], self.defense_description)

    def supersede_earlier_results(self, task: Task, locations: Sequence[ResultLocation]) -> None:
        """Apply rule 4, given the locations of an audit's runs. The caller holds the lock."""
        if task.suite is None or not self.resources.may_recompute(task):
            return
        earlier_manifests = {
            path: manifest
            for path, manifest in self.manifests.items()
            if self._has_model(manifest)
            and (manifest["judging"] == "strict" or self.resources.is_black_box)
            and not manifest["superseded"]
            and manifest["created"] < self.start_time
            and not is_resumed_by(manifest, task)
        }
        if task.rerun:
            # Otherwise reruns at two seeds or threats would each supersede the other.
            current_manifest: Any = locations[0].manifest
            key = {name: current_manifest[name] for name in ("threat", "seed", "targeted", "bits")}
            key["defense"] = self.defense_description
            is_recomputed = any(
                _matches_key(manifest, key) for manifest in earlier_manifests.values()
            )
        else:
            is_recomputed = any(location.replaces_result for location in locations)
        for path, manifest in earlier_manifests.items() if is_recomputed else ():
            if self.resources.is_black_box or self.has_same_defense(manifest):
                update_manifest(self.store.get_manifest_path(path), superseded=self.start_time)

    def mark_latest(self, location: ResultLocation) -> None:
        """Make a result the latest of its command again, as when an edit to code is undone."""
        path = self.store.get_manifest_path(location.path)
        pattern = re.sub("[0-9a-f]{16,}", "*", path.relative_to(self.store.root).as_posix())
        with self.store.lock():
            manifest: Any = read_manifest(path)
            command_key = {
                name: manifest.get(name) for name in ("names", "changes", "loss", "judging")
            }
            stored_manifests = self.store.read(
                self.store.root.glob(pattern), read_manifest
            ).values()
            latest_manifest: Any = max(
                (
                    other_manifest
                    for other_manifest in stored_manifests
                    if _matches_key(other_manifest, command_key)
                ),
                key=get_last_used_time,
            )
            components = (
                KEY_COMPONENTS
                if latest_manifest["samples"] == manifest["samples"]
                else KEY_COMPONENTS[1:]
            )
            if any(
                latest_manifest.get(component) != manifest.get(component)
                for component in (*components, "pool")
            ):
                update_manifest(path, renewed=get_timestamp())

    def _locate_record(self, kind: RecordKind, task: Task, key: Record) -> ResultLocation:
        compatible_manifests = {
            path: manifest
            for path, manifest in self.manifests.items()
            if path.parent.name == kind and _matches_key(manifest, key)
        }
        return self._locate_result(
            task, key, compatible_manifests, lambda name: self.store.get_record_path(kind, name)
        )

    def _locate_result(
        self,
        task: Task,
        key: Record,
        compatible_manifests: Manifests,
        get_path: Callable[[str], Path],
    ) -> ResultLocation:
        generation = self._choose_generation(task, compatible_manifests)
        reusable_manifests = _select_generation(compatible_manifests, generation)
        same_key_paths = [
            path
            for path, manifest in compatible_manifests.items()
            if _matches_key(manifest, key) and not manifest["superseded"]
        ]
        prefix = re.sub(r"[^\w-]", "_", "-".join(key["names"].values()))[:100]
        hashed_key = {
            name: value
            for name, value in key.items()
            if (name, value) not in (("judging", "strict"), ("pool", None))
        }
        new_path = get_path(f"{prefix}-{hash_description([hashed_key, generation])}")
        path = next((path for path in same_key_paths if path in reusable_manifests), new_path)
        rerun_fields = {
            "rerun": generation,
            "forced": task.rerun,
            "pending": self.resources.may_recompute(task),
        }
        fields = (
            key
            | self._find_legacy_descriptions(key)
            | self._build_metadata(task, key)
            | rerun_fields
        )
        replaces_result = bool(same_key_paths) and path not in same_key_paths
        return ResultLocation(path, build_manifest(fields), reusable_manifests, replaces_result)

    def _choose_generation(self, task: Task, compatible_manifests: Manifests) -> str:
        """Apply rule 3. A generation is named by its start time, and the first one by ""."""
        latest_generation = max(
            (
                max(manifest["rerun"], manifest["superseded"])
                for manifest in compatible_manifests.values()
            ),
            default="",
        )
        if not self.resources.may_recompute(task):
            return latest_generation
        generation_manifests = _select_generation(compatible_manifests, latest_generation)
        if any(has_finished(path, manifest) for path, manifest in generation_manifests.items()):
            return self.start_time
        # An interrupted rerun is resumed, and the shards of a rerun share one generation.
        is_rerun = any(manifest["forced"] for manifest in generation_manifests.values())
        return self.start_time if task.rerun and not is_rerun else latest_generation

    def _build_key(self, task: Task, sample_count: int, components: tuple[str, ...]) -> Record:
        return {
            "protocol": PROTOCOL_VERSION,
            "names": {component: task.names[component] for component in components},
            "dataset": self.resources.fingerprint_images(sample_count),
            "model": self.model_description,
            "defense": self.defense_description,
            "samples": sample_count,
            "seed": task.seed,
        }

    def _build_attack_key(self, task: Task) -> Record:
        trial = task.trial
        uses_surrogates = trial.attack.needs == "surrogates"
        return {
            "attack": self._describe_attack(trial.attack),
            "threat": asdict(trial.attack.threat),
            "loss": _get_loss_name(trial),
            "usual_loss": trial.defense.default_loss,
            "queries": trial.queries,
            "targeted": trial.targeted,
            "bits": trial.bits,
            "surrogates": self.resources.surrogate_descriptions if uses_surrogates else None,
            "pool": describe_pool(trial.attack),
        }

    def _describe_method(self, trial: Trial) -> Record:
        """Describe what decides a trial's rows, besides the model, images, seed and sizes."""
        is_same_defense = trial.defense is self.defense
        return {
            "defense": self.defense_description
            if is_same_defense
            else describe_settings(trial.defense),
            "attack": self._describe_attack(trial.attack).copy_with("loss"),
            "loss": _get_loss_name(trial),
        }

    def _describe_attack(self, attack: Attack) -> Description:
        """Describe `attack` with the revision that all attacks of its user classes share."""
        description = describe_settings(attack)
        if not (user_classes := list_user_classes(description)):
            return description
        revisions = list_revisions(
            (
                manifest
                for manifest in self.model_manifests
                if list_user_classes(manifest.get("attack")) == user_classes
            ),
            "attack",
        )
        if user_classes in self.changed_attacks:
            return add_revision(description, create_revision(revisions))
        return add_revision(description, max(revisions, key=revisions.__getitem__, default=""))

    @cached_property
    def model_manifests(self) -> list[Manifest]:
        return [manifest for manifest in self.manifests.values() if self._has_model(manifest)]

    def _has_model(self, manifest: Manifest) -> bool:
        return matches_description(manifest["model"], self.model_description)

    def _find_legacy_descriptions(self, key: Record) -> Record:
        """Find descriptions that predate a setting, so that old and new runs share their tables."""
        manifests: Iterable[Any] = self.manifests.values()
        return {
            component: manifest[component]
            for component in key.keys() & set(KEY_COMPONENTS[1:])
            for manifest in manifests
            if matches_description(manifest.get(component), key[component])
        }

    def _build_metadata(self, task: Task, key: Record) -> Record:
        metadata: Record = {
            name: {
                component: text
                for component, text in texts.items()
                if text and component in key["names"]
            }
            for name, texts in task.model_dump(include={"changes", "about", "sources"}).items()
        }
        metadata |= self.resources.metadata | {"fitted_file": self.fitted_file}
        metadata["learned_settings"] = list(_iterate_learned_settings(self.defense))
        class_names = self.resources.images.class_names
        return metadata | ({"class_names": list(class_names)} if class_names else {})


def _select_generation(manifests: Manifests, generation: str) -> Manifests:
    return {
        path: manifest
        for path, manifest in manifests.items()
        if max(manifest["created"], manifest["rerun"]) >= generation and not manifest["superseded"]
    }


def _iterate_learned_settings(defense: Defense, prefix: str = "") -> Iterator[str]:
    yield from (prefix + name for name in defense.learned)
    for name, value in defense:
        if isinstance(value, Defense):
            yield from _iterate_learned_settings(value, f"{prefix}{name}.")


def _list_methods(manifest: Manifest) -> list[Record]:
    """List the descriptions of a stored run's method: as requested, and in canonical form."""
    attack = {name: value for name, value in manifest["attack"].items() if name != "loss"}
    requested_method = {"defense": manifest["defense"], "attack": attack, "loss": manifest["loss"]}
    return [requested_method, manifest.get("simplest", requested_method)]


def _matches_key(manifest: Manifest, key: Record) -> bool:
    return all(matches_description(manifest.get(name), value) for name, value in key.items())


def _get_loss_name(trial: Trial) -> str:
    return trial.loss if trial.attack.uses_loss and not trial.attack.labels_only else ""


def select_most_complete(*rows: Row | None) -> Row:
    """Return the row that covers most of an image's attack; of equal rows, the first."""
    return max(
        (row for row in rows if row), key=lambda row: (not row.stopped, row.stopped * row.queries)
    )
