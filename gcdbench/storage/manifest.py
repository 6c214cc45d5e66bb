"""The typed manifest of a stored result, and the readers of formats 1 and 2.

A manifest is a JSON object. A field that a file lacks gets its value from `create_default_fields`,
and a field that this module does not know is preserved, so a new optional field needs no new
format.
"""

import re
from pathlib import Path
from typing import Any, NotRequired, TypedDict, cast

from gcdbench.storage.config_matching import match_configs
from gcdbench.storage.records import FORMAT_VERSION, Record, read_record, write_record

PROTOCOL_VERSION = 2
"""Incremented when the engine's rows change. Earlier runs stay valid, but are not extended."""

REQUIRED_FIELDS = {
    "format": int,
    "created": str,
    "names": dict,
    "model": dict,
    "defense": dict,
    "samples": int,
    "seed": int,
}

type AttackList = dict[str, list[str]]
"""An audit's attack configs: those that run `always`, on `refusals`, and with `surrogates`."""

FORMAT_1_ATTACK_LIST: AttackList = {
    "always": [
        *("square_linf", "square_alt", "eot", "eot_alt", "pendulum", "pendulum_alt"),
        *("reverse", "tail", "scale_free", "rays_linf", "resend", "auto"),
    ]
}
FORMAT_2_ATTACK_LIST: AttackList = {
    "always": [
        *("square_linf", "eot", "pendulum", "weave", "weave_reverse", "ruler", "tiles"),
        *("tiles_wide", "tiles_textured", "tiles_reverse", "tiles_tail", "tiles_scale_free"),
        *("stairs", "weave_labels", "adba"),
    ],
    "refusals": ["oars_square", "blinded", "camouflage", "camouflage_once"],
    "surrogates": ["transfer", "gfcs"],
}


class Manifest(TypedDict):
    """What a run, a utility-cost record or an angle trace was computed from.

    Attributes:
        format: The version of the file format.
        protocol: The version of the evaluation protocol.
        judging: The protocol, "strict" or "paper".
        names: The names of the dataset, the model, the defense and the attack.
        dataset: A hash of the images.
        model: Its class, settings and fingerprints; `defense` and `attack` have the same form.
        samples: With `queries`, `seed`, `threat`, `loss`, `targeted`, `bits`, `surrogates` and
            `pool`, the rest of the key.
        attack_lists: The audit's attack list when the run was made, and that of each later audit
            that used it. A verdict therefore outlives a change to that list.
        configs: The built-in config of each part.
        changed_settings: The settings that differ from that config.
        precision: With `preprocessing` and `checkpoint_path`, how the command line ran the model.
            They are None for a run from Python.
        learned_settings: The names of the defense's fitted settings, which `fitted_file` holds.
        clean: The name of the run's utility-cost record.
        race: The attacks that ran with it under early stopping.
        skipped: Those that did not apply, with the causes in `skip_reasons`.
        computed_on: The devices that computed its rows, and whether with TF32.
        white_box: Names its audit's `record` in `white_box/`, which all defenses, budgets and
            untargeted seeds share.
        created: When it was made.
        rerun: When its recomputation began.
        renewed: When it became current again.
        superseded: When it was superseded.
        pending: Whether its command is unfinished.
        forced: Whether that command had `rerun=true`.
    """

    format: int
    created: str

    # The key of every result.
    protocol: int
    judging: str
    names: dict[str, str]
    dataset: str
    model: Record
    defense: Record
    samples: int
    seed: int

    # The rest of the key of a run or an angle trace.
    attack: NotRequired[Record]
    threat: NotRequired[Record]
    loss: NotRequired[str]
    usual_loss: NotRequired[str]
    queries: NotRequired[int]
    targeted: NotRequired[bool]
    bits: int | None
    surrogates: list[dict[str, str]] | None
    pool: Record | None
    images: NotRequired[list[int]]

    # Metadata for reports.
    attack_lists: list[AttackList]
    configs: dict[str, str]
    changed_settings: dict[str, Record]
    changes: dict[str, str]
    about: dict[str, str]
    sources: dict[str, str]
    precision: str | None
    preprocessing: Record | None
    checkpoint_path: str | None
    learned_settings: list[str] | None
    fitted_file: str | None
    class_names: NotRequired[list[str]]

    # Only in a run's manifest.
    simplest: NotRequired[Record]
    repeats: NotRequired[int]
    needs: NotRequired[str | None]
    probes_outside: NotRequired[bool]
    refuses: NotRequired[bool]
    clean: NotRequired[str]
    clean_samples: NotRequired[int]
    race: NotRequired[list[str]]
    skipped: NotRequired[list[str]]
    skip_reasons: NotRequired[dict[str, str]]
    computed_on: NotRequired[list[str]]

    # The state that the reuse rules maintain. A timestamp is "" if the event has not happened.
    rerun: str
    forced: bool
    pending: bool | None
    renewed: str
    superseded: str

    # Results, other than rows.
    price: NotRequired[dict[str, float]]
    white_box: Record | None


def create_default_fields() -> Record:
    """Return the value of each optional field that a manifest of any kind has."""
    return {
        "protocol": 1,
        "judging": "strict",
        "attack_lists": [],
        "forced": False,
        **{name: {} for name in ("changes", "about", "sources")},
        **dict.fromkeys(("rerun", "renewed", "superseded"), ""),
        **dict.fromkeys(("bits", "surrogates", "precision", "preprocessing", "checkpoint_path")),
        **dict.fromkeys(("learned_settings", "fitted_file", "pool", "pending", "white_box")),
    }


def build_manifest(fields: Record) -> Manifest:
    """Return `fields` with the defaults and the derived fields that it lacks."""
    manifest = fields | {
        field_name: default_value
        for field_name, default_value in create_default_fields().items()
        if field_name not in fields
    }
    if "configs" not in manifest:
        manifest["configs"], manifest["changed_settings"] = match_configs(manifest)
    return cast(Manifest, manifest)


def read_manifest(path: Path) -> Manifest:
    """Read a manifest of any format, with the fields of the current one.

    Raises:
        InputError: The file is corrupt, or is of a newer format.
    """
    fields = read_record(path, REQUIRED_FIELDS)
    return build_manifest(fields if fields["format"] == FORMAT_VERSION else _upgrade_fields(fields))


def update_manifest(path: Path, **updates: Any) -> None:
    """Set fields of a stored manifest, if that changes it. The caller holds the store's lock."""
    manifest: Record = dict(read_manifest(path))
    if manifest | updates != manifest:
        write_record(path, manifest | updates | {"format": FORMAT_VERSION})


def get_last_used_time(manifest: Manifest) -> str:
    """Return the time at which a result last became the latest of its command."""
    return manifest["renewed"] or manifest["created"]


def _upgrade_fields(fields: Record) -> Record:
    """Infer the fields that formats 1 and 2 did not store."""
    last_change = fields.get("changes", {}).get("model", "").rpartition(", ")[2]
    inferred_fields: Record = {
        "precision": last_change if re.fullmatch(r"b?float\d+", last_change) else None,
        "forced": "rerun" in fields,
    }
    if "clean" in fields:
        # A run of format 1 that a later audit raced has `format` 2, but still lacks `simplest`.
        inferred_fields["attack_lists"] = [FORMAT_1_ATTACK_LIST] if "simplest" not in fields else []
        inferred_fields["attack_lists"] += [FORMAT_2_ATTACK_LIST] if fields["format"] == 2 else []
    return inferred_fields | fields
