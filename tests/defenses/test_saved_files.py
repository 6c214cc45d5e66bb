"""Saved defenses, pickles and evidence of version 0.2.0 load and give the same results."""

import inspect
import json
import pickle
import pkgutil
from importlib import import_module
from math import inf
from pathlib import Path
from typing import Any

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch import nn

import gcdbench
from gcdbench import Evidence, defend
from gcdbench.attacks import Attack
from gcdbench.data.sources import DataSource
from gcdbench.defenses import Defense, NoDefense
from gcdbench.defenses.serialization import find_subclasses
from gcdbench.errors import InputError
from gcdbench.models.base import ModelSource
from gcdbench.settings import is_builtin
from gcdbench.storage.stored_names import STORED_NAMES, get_stored_name, get_stored_path

DATA_DIRECTORY = Path(__file__).parents[1] / "data/stored/saved_0_2_0"
EXPECTED_TENSORS = load_file(DATA_DIRECTORY / "expected.safetensors")


@pytest.fixture
def network():
    layers = nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 3, 2), nn.ReLU()
    network = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(32, 10))
    network.double().load_state_dict(load_file(DATA_DIRECTORY / "network.safetensors"))
    return network.eval()


def read_settings_metadata(path):
    with safe_open(path, "pt") as file:
        return json.loads(file.metadata()["settings"])


def find_builtin_classes(*base_classes):
    for module in pkgutil.walk_packages(gcdbench.models.__path__, "gcdbench.models."):
        import_module(module.name)
    subclasses = {cls for base in base_classes for cls in find_subclasses(base)}
    return {cls for cls in subclasses if is_builtin(cls) and not inspect.isabstract(cls)}


@pytest.mark.parametrize("defense_name", ["lookalike", "chain"])
def test_load_released_defense_serves_same_scores(network, defense_name):
    scores = defend(network, Defense.load(DATA_DIRECTORY / f"{defense_name}.safetensors"))(
        EXPECTED_TENSORS["queries"]
    )
    assert scores.isnan().all(1).tolist() == [False] * 4 + [True] * 2
    torch.testing.assert_close(scores, EXPECTED_TENSORS[defense_name], equal_nan=True)


def test_save_released_defense_writes_same_metadata(tmp_path):
    original_path = DATA_DIRECTORY / "chain.safetensors"
    Defense.load(original_path).save(copy_path := tmp_path / "copy.safetensors")
    assert read_settings_metadata(copy_path) == read_settings_metadata(original_path)


def test_unpickle_released_stateful_model_serves_same_scores():
    served_model = torch.load(DATA_DIRECTORY / "served.pt", weights_only=False)
    assert served_model.clients == 7
    for model in served_model, pickle.loads(pickle.dumps(served_model)):
        torch.testing.assert_close(
            model(EXPECTED_TENSORS["queries"]), EXPECTED_TENSORS["served"], equal_nan=True
        )


def test_unpickle_released_stateless_model_equals_new_one(network):
    served_model = torch.load(DATA_DIRECTORY / "served_stateless.pt", weights_only=False)
    stage_names = [get_stored_name(type(stage)) for stage in served_model.defense.score_stages]
    assert stage_names == [
        *("FeatureNoise", "OutputNoise", "RandomLogitScaling", "LabelOnly", "Rounded", "AAA")
    ]
    expected = defend(network, served_model.defense, seed=1)(EXPECTED_TENSORS["queries"])
    assert torch.equal(served_model(EXPECTED_TENSORS["queries"]), expected)


def test_unpickle_released_model_wrappers_serve_same_scores():
    saved = torch.load(DATA_DIRECTORY / "served_wrappers.pt", weights_only=False)
    for served_model, expected in zip(saved["served"], saved["scores"], strict=True):
        torch.testing.assert_close(served_model(saved["images"]), expected)


def test_load_released_evidence_verifies(network):
    check_results = Evidence.load(DATA_DIRECTORY / "evidence.safetensors").check(network)
    assert (
        check_results.image.tolist()
        == EXPECTED_TENSORS["evidence_indices"].tolist()
        == [0, 1, 2, 3]
    )
    assert check_results.distance.tolist() == pytest.approx(
        EXPECTED_TENSORS["evidence_distances"].tolist()
    )
    assert check_results.in_threat_set.all()
    assert (check_results.fooled_share == 1).all()


def test_stored_names_list_every_builtin_class():
    exported_attacks = {getattr(gcdbench.attacks, name) for name in gcdbench.attacks.__all__}
    classes = find_builtin_classes(Defense, DataSource, ModelSource)
    classes |= find_builtin_classes(Attack) & exported_attacks
    assert {cls.__name__ for cls in classes} - set(STORED_NAMES.values()) == set()


def test_stored_names_list_current_path_of_every_defense():
    paths = {f"{cls.__module__}.{cls.__name__}" for cls in find_builtin_classes(Defense)}
    assert paths - {f"gcdbench.{name}" for name in STORED_NAMES} == set()


def test_stored_paths_are_importable():
    import_module("gcdbench.api.serving")
    for stored_name, class_name in STORED_NAMES.items():
        if "." in stored_name:
            module_name, _, attribute = f"gcdbench.{stored_name}".rpartition(".")
            assert getattr(import_module(module_name), attribute).__name__ == class_name


def test_stored_name_of_renamed_class_is_unchanged(monkeypatch):
    renamed_class = type("Identity", (), {"__module__": "gcdbench.defenses.identity"})
    monkeypatch.setitem(STORED_NAMES, "defenses.base.NoDefense", "Identity")
    assert get_stored_name(renamed_class) == "NoDefense"
    assert get_stored_path(renamed_class) == "gcdbench.defenses.base.NoDefense"


class TopK(NoDefense):
    """A user's class with the name of a built-in one."""

    value: Any = None


def test_save_user_class_with_builtin_name_round_trips(tmp_path):
    defense = TopK(value={"limit": inf, "names": ["a"], "count": 3})
    defense.save(path := tmp_path / "defense.safetensors")
    assert Defense.load(path) == defense


def test_save_unserializable_setting_raises(tmp_path):
    with pytest.raises(InputError, match="type object cannot be saved"):
        TopK(value=object()).save(tmp_path / "defense.safetensors")
