"""Generates the Python code that serves an audited model behind its defense."""

from collections import defaultdict
from collections.abc import Iterator
from math import isfinite
from typing import Any

from gcdbench.report.configs import (
    METADATA_KEYS,
    contains_hash,
    drop_learned_settings,
    get_config_comments,
)
from gcdbench.storage import catalog
from gcdbench.storage.manifest import Manifest
from gcdbench.storage.records import Record
from gcdbench.storage.store import Run

MODEL_METADATA_KEYS = {*METADATA_KEYS, "weights", "other_files", "served_behind"}
RESOLVED_LAYOUT_KEYS = ("channels", "channels_last")
"""Settings that an audit resolves by trying images on the model, which `load` does not do."""
MAX_LINE_LENGTH = 88

type Imports = defaultdict[str, set[str]]
"""The imported names, by module."""


def build_deployment_code(run: Run) -> str:
    """Return a script that defines `served`, and `classify` to call it.

    The script loads a model that the command line audited from the same source with the same
    settings, so its preprocessing is the audited one. After `gcdbench.audit`, it expects the
    audited `model` to be defined.
    """
    manifest = run.manifest
    imports: Imports = defaultdict(set)
    if source_module := _find_source_module(manifest["model"]):
        model_lines = list(_generate_model_lines(manifest, source_module, imports))
        outputs_argument = ", outputs=loaded.outputs"
    else:
        model_lines = ["# `model` is the audited model, with its own preprocessing."]
        outputs = manifest["model"].get("outputs")
        outputs_argument = f", outputs={outputs!r}" if outputs else ""
    defense_lines = list(_generate_defense_lines(run, imports))
    return "\n".join(
        [
            "import gcdbench",
            *(
                f"from {module} import {', '.join(sorted(names))}"
                for module, names in sorted(imports.items())
            ),
            "",
            *model_lines,
            *defense_lines,
            f"served = gcdbench.defend(model, defense{outputs_argument})",
            "",
            *_generate_classify_lines(manifest),
        ]
    )


def _find_source_module(description: Record) -> str | None:
    """Return the module of a model source's class; None for a model given to the Python API."""
    if "version" not in description:
        return None
    for stem in get_config_comments("model"):
        module, _, class_name = catalog.load_config("model", stem)["_target_"].rpartition(".")
        if class_name == description["class"]:
            return description.get("module", module)
    return description.get("module")


def _generate_model_lines(manifest: Manifest, module: str, imports: Imports) -> Iterator[str]:
    description, preprocessing = manifest["model"], manifest["preprocessing"] or {}
    settings = {key: value for key, value in description.items() if key not in MODEL_METADATA_KEYS}
    for key in RESOLVED_LAYOUT_KEYS:
        if key in settings and settings[key] is None and not description.get("live"):
            settings[key] = preprocessing.get(key)
    if description.get("live") and "classes" in settings and settings["classes"] is None:
        settings["classes"] = manifest.get("class_names")  # the audit took them from the dataset
    settings["checkpoint"] = manifest["checkpoint_path"] or manifest["sources"].get("model")
    settings = {key: value for key, value in settings.items() if value not in (None, {})}
    imports["gcdbench.data.download"].add("cache_folder")
    source_call = _format_call(
        settings | {"class": description["class"], "module": module}, imports
    )
    yield "# The audited model, including its normalization."
    yield f"source = {source_call}"
    yield "loaded = source.load(cache_folder())  # or the audit's data_root"
    if precision := manifest["precision"]:
        precision = "float32" if precision == "mixed" else precision  # which verified each success
        imports["torch"].add(precision)
        yield f"model = loaded.network.to({precision})"
    else:
        yield "model = loaded.network"


def _generate_defense_lines(run: Run, imports: Imports) -> Iterator[str]:
    manifest = run.manifest
    description = drop_learned_settings(manifest["defense"], manifest["learned_settings"])
    constructor_call = _format_call(description, imports)
    if fitted_path := manifest["fitted_file"]:
        path = (run.directory.parents[1] / fitted_path).as_posix()
        yield f"defense = {description['class']}.load({path!r})  # as fitted for the audit"
        return
    if contains_hash("defense", description):
        yield "# Define each variable below as in the audit: only a hash of a tensor is stored."
    yield f"defense = {constructor_call}"
    if description != manifest["defense"]:
        yield "# Fit it on the same images as the audited defense, or load that with Defense.load."
        yield "defense = defense.fit(model, held_out_images, held_out_labels)"


def _generate_classify_lines(manifest: Manifest) -> Iterator[str]:
    is_stateful = manifest.get("refuses")
    yield f"def classify(images{', client_id' if is_stateful else ''}):"
    yield from (f"    # {comment}" for comment in _describe_inputs(manifest))
    if is_stateful:
        yield "    # Take client_id from authentication. A rejected image gets NaN scores."
    yield f"    return served(images{', client=client_id' if is_stateful else ''})"


def _describe_inputs(manifest: Manifest) -> Iterator[str]:
    preprocessing = manifest["preprocessing"] or {}
    height, width = preprocessing.get("size") or ("H", "W")
    channels = preprocessing.get("channels", "C")
    yield f"images: [N, {channels}, {height}, {width}], pixels in [0, 1], not normalized."
    if preprocessing.get("processor"):
        yield "Resize files as the model's image processor does."
    elif preprocessing.get("size"):
        target_size_text = f"{height}×{width}"
        if (crop_fraction := preprocessing["crop_fraction"]) != 1:
            target_size_text += f" / {crop_fraction:g}"
        resize_instruction = (
            "Stretch files to" if preprocessing["squash"] else "Scale files to cover"
        )
        yield (
            f"{resize_instruction} {target_size_text} ({preprocessing['interpolation']}), "
            f"then center-crop them."
        )
    if bits := manifest["bits"]:
        yield f"The audit covers only images of {bits} bits per channel: accept no others."


def _format_call(description: Record, imports: Imports, is_nested: bool = False) -> str:
    """Format a description as a call of its class, and add that class to `imports`."""
    class_name = description["class"]
    imports[description.get("module", "gcdbench.defenses")].add(class_name)
    arguments = [
        f"{key}={_format_value(key, value, imports)}"
        for key, value in description.items()
        if key not in METADATA_KEYS
    ]
    call = f"{class_name}({', '.join(arguments)})"
    if is_nested or len(f"defense = {call}") <= MAX_LINE_LENGTH:
        return call
    return "\n".join([f"{class_name}(", *(f"    {argument}," for argument in arguments), ")"])


def _format_value(key: str, value: Any, imports: Imports) -> str:
    if isinstance(value, dict) and "class" in value:
        return _format_call(value, imports, is_nested=True)
    if contains_hash(key, value):
        return key
    if isinstance(value, list):
        return f"[{', '.join(_format_value(key, element, imports) for element in value)}]"
    if isinstance(value, float) and not isfinite(value):
        return f"float({str(value)!r})"
    if isinstance(value, float) and value != round(value, 3) and value == round(255 * value) / 255:
        return f"{round(255 * value)} / 255"
    return repr(value)
