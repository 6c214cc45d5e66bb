"""Shipped baselines serve only matching tasks, and give the rows that computing them would."""

import json
from itertools import cycle, product
from pathlib import Path

import pytest
import torch
from commands import build_arguments, compose_cached_job
from omegaconf import OmegaConf
from toy_models import build_small_network, generate_labeled_images

from gcdbench import evaluate
from gcdbench.cli.compose import compose_job
from gcdbench.engine.trial import Trial
from gcdbench.experiment import baselines
from gcdbench.experiment.execution import execute_tasks
from gcdbench.experiment.fingerprints import describe_settings, matches_description
from gcdbench.experiment.resources import load_resources
from gcdbench.report import published
from gcdbench.settings import instantiate_config
from gcdbench.storage.archive import add_to_archive, read_archive
from gcdbench.storage.catalog import build_config_root
from gcdbench.storage.manifest import PROTOCOL_VERSION
from gcdbench.storage.records import get_timestamp
from gcdbench.storage.store import Run, Store

GOLDEN_PATH = Path(__file__).parents[1] / "data/stored/paper_protocol_rows.json"
STALE_MESSAGE = "The shipped baselines are stale: scripts/reproduce_results.sh baselines"
SMALL_NOISE_SETTINGS = {"ornd": {"sigma": 1e-3}, "rfd": {"layer": "features", "sigma": 1e-3}}
SHIPPED_DEVICES = ["CPU (shipped with gcdbench)"]


def build_method(group, name):
    config = build_config_root({"dataset": "cifar10", "model": "resnet20", group: name})
    return instantiate_config(OmegaConf.to_container(config[group], resolve=True))


def test_shipped_baselines_match_current_methods():
    runs = {
        (run.manifest["names"]["defense"], run.manifest["names"]["attack"]): run
        for run in read_archive(baselines.BASELINES_PATH).runs.values()
        if run.manifest["seed"] == 0
    }
    job = compose_job("experiment=table1_row")
    assert job.baselines == published.DEFENSES
    model_description = describe_settings(job.model, "checkpoint", *job.model.excluded_from_key)
    attacks = {name: build_method("attack", name) for name in published.ATTACKS}
    for defense_name, attack_name in product(job.baselines, attacks):
        run, defense = runs[defense_name, attack_name], build_method("defense", defense_name)
        trial = Trial(**dict(job.trial) | {"defense": defense, "attack": attacks[attack_name]})
        expected = {
            "protocol": PROTOCOL_VERSION,
            "judging": "paper",
            "model": model_description.copy_with(weights="89659be26f5a18ea"),
            "defense": describe_settings(trial.defense),
            "attack": describe_settings(trial.attack),
            "loss": trial.loss,
        }
        for key, value in expected.items():
            assert matches_description(run.manifest[key], value), f"{key}: {STALE_MESSAGE}"
        assert run.complete and run.price
        assert run.manifest["samples"] >= 200
        assert run.manifest["queries"] == run.manifest["clean_samples"] == 1000


def compute_paper_protocol_rows():
    """Run each baseline and each attack of Table 1 at least once, on a small model."""
    model, rows = build_small_network().double(), {}
    images, labels = generate_labeled_images(model, 8)
    for defense_name, attack_name in zip(published.DEFENSES[::-1], cycle(published.ATTACKS)):
        defense = build_method("defense", defense_name)
        if defense_name in SMALL_NOISE_SETTINGS:  # their defaults would misclassify every image
            defense = type(defense)(**SMALL_NOISE_SETTINGS[defense_name])
        result = evaluate(
            model,
            images,
            labels,
            attack=build_method("attack", attack_name),
            defense=defense,
            queries=40,
            protocol="paper",
        )
        columns = result.rows[["attacked", "success", "queries", "first_steps", "overflow_query"]]
        rows[f"{defense_name} {attack_name}"] = columns.astype(int).values.tolist()
    return rows


def test_paper_protocol_matches_golden_rows():
    """test_golden.py covers only `strict`. Run this file as a script to record the rows."""
    assert compute_paper_protocol_rows() == json.loads(GOLDEN_PATH.read_text()), (
        f"Raise the `version` of the changed method, or PROTOCOL_VERSION. {STALE_MESSAGE}"
    )


@pytest.fixture
def execute_job(user_directory, monkeypatch):
    """Ship a run of 8 images and 20 queries, and return a function that runs a variant of it."""
    base_job = compose_cached_job(
        *build_arguments(
            "defense=rls", "protocol=paper", "samples=8", "queries=20", "attack.eps=0.03"
        ),
        "clean_samples=12",
    )

    def execute(directory, **changes):
        job = base_job.model_copy(update={"results_dir": Path(directory), **changes})
        (status,) = execute_tasks([job], load_resources(job), get_timestamp())
        return Run(Path(status["stored"]))

    rows = execute("shipped").rows
    assert rows.success.any() and (rows.attacked & ~rows.success).any()
    add_to_archive(path := user_directory / "baselines.tar.xz", [Store(Path("shipped"))])
    monkeypatch.setattr(baselines, "BASELINES_PATH", path)
    return execute


def test_shipped_rows_other_size_equal_computed_rows(execute_job):
    for size, expected_devices in [
        ({"samples": 5, "queries": 9}, SHIPPED_DEVICES),
        ({"samples": 10, "queries": 20}, ["CPU", *SHIPPED_DEVICES]),
        ({"samples": 8, "queries": 30}, ["CPU", *SHIPPED_DEVICES]),
    ]:
        expected = execute_job(f"computed{size['queries']}", **size)
        actual = execute_job(f"copied{size['queries']}", baselines=["rls"], **size)
        assert actual.rows.to_csv() == expected.rows.to_csv()
        assert actual.manifest["computed_on"] == expected_devices
        assert actual.price | {"latency": 0} == expected.price | {"latency": 0}


def test_shipped_rows_other_inputs_are_not_used(execute_job):
    def get_devices(directory, **changes):
        return execute_job(directory, **{"baselines": ["rls"]} | changes).manifest["computed_on"]

    other_defense = build_method("defense", "rls").model_copy(update={"high": 2.0})
    for index, change in enumerate(
        [
            {"baselines": []},
            {"protocol": "strict"},
            {"seed": 1},
            {"rerun": True},
            {"precision": "float32"},
            {"defense": other_defense},
        ]
    ):
        assert get_devices(f"changed{index}", **change) == ["CPU"], change
    weights = torch.load("net.pt")
    torch.save({name: tensor * 1.001 for name, tensor in weights.items()}, "net.pt")
    assert get_devices("weights") == ["CPU"]
    torch.save(weights, "net.pt")
    assert get_devices("restored") == SHIPPED_DEVICES
    for path in list(Path("photos").glob("*/*.png")):
        path.with_stem(f"copy{path.stem}").write_bytes(path.read_bytes())
    assert get_devices("images") == ["CPU"]


if __name__ == "__main__":
    GOLDEN_PATH.write_text(json.dumps(compute_paper_protocol_rows()) + "\n")
