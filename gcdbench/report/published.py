"""The values published in Javeri, Hezareh, Shahdaei and Sadeghzadeh, arXiv:2610.17382."""

import csv
from functools import cache
from importlib.resources import files
from math import isclose, nan

DEFENSES = ["none", "irnd", "ornd", "rfd", "rls", "aaa_sine", "gcd"]
ATTACKS = ["bandit_l2", "bandit_linf", "square_l2", "square_linf", "sign_linf", "brusle_l0"]
ADAPTIVE_ATTACKS = ["eot", "pendulum"]
SAMPLE_COUNT = QUERY_BUDGET = 1000
PERTURBATION_BUDGETS = {
    "cifar10": {"linf": 0.05, "l2": 1.0, "l0": 4},
    "imagenet": {"linf": 0.05, "l2": 5.0},
}
TABLE_MODELS = {1: "resnet18", 2: "resnet50", 3: "resnet50", 4: "vit_b16"}
"""The first model of each table."""
ATTACKED_COUNTS = {"resnet18": 964, "resnet50": 749, "vit_b16": 807}
"""Correctly classified images of 1000. The paper omits them; its rates fit these denominators."""


@cache
def _load_published_values() -> dict[tuple[str, ...], float]:
    csv_lines = (files("gcdbench.report") / "published.csv").read_text().splitlines()
    key_columns = ("model", "defense", "attack", "metric")
    return {
        tuple(row[key] for key in key_columns): float(row["value"])
        for row in csv.DictReader(csv_lines)
    }


def get_value(model: str | None, defense: str, attack: str, metric: str) -> float:
    """Return a published value, or NaN if there is none. For Table 3, `model` is empty."""
    defense = {"aaa_sine": "aaa", "aaa": ""}.get(defense, defense)
    return (
        nan
        if model is None
        else _load_published_values().get((model, defense, attack, metric), nan)
    )


def is_paper_threat(dataset: str, norm: str, eps: float) -> bool:
    """Return whether the paper attacks `dataset` at this perturbation budget."""
    return isclose(eps, PERTURBATION_BUDGETS.get(dataset, {}).get(norm, nan))


def get_paper_model(dataset: str, model: str, table_number: int) -> str | None:
    """Return the paper's model to compare with `model`, if it has one for `dataset`."""
    if table_number == 4 and dataset in ("cifar10", "imagenet"):
        return "vit_b16"
    if dataset == "imagenet":
        return "vit_b16" if model.startswith("vit_b16") else "resnet50"
    return "resnet18" if dataset == "cifar10" else None
