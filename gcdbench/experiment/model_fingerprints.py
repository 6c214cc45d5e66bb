"""Identifies a model in the keys of stored results."""

from collections.abc import Iterable
from typing import Any

from torch import nn

from gcdbench.defenses import Defense
from gcdbench.experiment.code_fingerprints import fingerprint_code
from gcdbench.experiment.fingerprints import (
    Description,
    describe_settings,
    fingerprint_file,
    fingerprint_weights,
    hash_description,
)
from gcdbench.models.base import LoadedModel, ModelSource
from gcdbench.runtime.modules import Network


def fingerprint_network(network: Network, definitions: Iterable[Any]) -> dict[str, Any]:
    """Fingerprint the weights, the code of `definitions` and any defense inside `network`."""
    layers = network.modules() if isinstance(network, nn.Module) else ()
    attributes = (value for layer in layers for value in vars(layer).values())
    defense_descriptions = [
        describe_settings(value) for value in attributes if isinstance(value, Defense)
    ]
    fingerprints = {
        "model_code": fingerprint_code(definitions),
        "served_behind": defense_descriptions,
    }
    return {"weights": fingerprint_weights(network)} | {
        name: fingerprint for name, fingerprint in fingerprints.items() if fingerprint
    }


def describe_model(source: ModelSource, model: LoadedModel) -> Description:
    """Describe a model without its checkpoint's path, or its bytes if the weights identify it."""
    fingerprints = fingerprint_network(model.network, model.definitions)
    if model.files:
        fingerprints["other_files"] = hash_description(
            [fingerprint_file(path) for path in model.files]
        )
    if source.live:
        fingerprints["live"] = True
    excluded_names = list(source.excluded_from_key)
    if source.is_identified_by_weights:
        excluded_names.append("checkpoint")
    return describe_settings(source, *excluded_names).copy_with("checkpoint", **fingerprints)
