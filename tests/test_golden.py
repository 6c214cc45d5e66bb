"""A method's results may change only with its `version`, since stored runs are reused until then.

`python tests/test_golden.py` records the rows of new methods and of new versions.
"""

import json
from pathlib import Path

import pytest
import torch
from toy_models import (
    ATTACKS,
    DEFENSES,
    build_small_network,
    generate_labeled_images,
    get_required_options,
    load_attack_config,
    load_defense_config,
)

from gcdbench import evaluate
from gcdbench.attacks import Square
from gcdbench.cli.compose import compose_job
from gcdbench.experiment.fingerprints import describe_settings, matches_description
from gcdbench.storage.manifest import PROTOCOL_VERSION

GOLDEN_DIRECTORY = Path(__file__).parent / "data/stored/golden"
METHODS = [f"attack-{name}" for name in ATTACKS] + [f"defense-{name}" for name in DEFENSES]
SMALL_BUDGET_OVERRIDES = (
    "dataset.tuned.eps_linf=0.015",
    "dataset.tuned.eps_l2=0.2",
    "dataset.tuned.pixels=1",
)


def compute_checksum(matrix):
    return float(matrix.square().sum() + (matrix * torch.arange(matrix.shape[1])).sum())


def record_checksums(attack, model):
    """Return a copy of `attack`, and the checksums of its perturbations and of their scores."""
    checksums, queries = [0.0, 0.0], []

    class RecordingAttack(type(attack)):
        def ask(self, s):
            points = super().ask(s)
            queries.append(points.float().clone())
            checksums[0] += compute_checksum((queries[-1] - s.clean).flatten(1).double())
            return points

        def tell(self, s, answer):
            scores = answer.scores
            if self.labels_only:  # it gets one-hot scores, and its cases have no score defense
                scores = model(queries[-1].double()).softmax(1) + 0 * scores
            checksums[1] += compute_checksum(scores.nan_to_num())
            super().tell(s, answer)

    return RecordingAttack(**dict(attack)), checksums


def run_method(method):
    """Return its description, its rows, and checksums of all queries and served scores."""
    method_kind, name = method.split("-")
    model = build_small_network().double()
    images, labels = generate_labeled_images(model, 4)
    if method_kind == "attack":
        attack = load_attack_config(name, *SMALL_BUDGET_OVERRIDES)
        unfitted_method, options = attack, get_required_options(attack)
    else:
        unfitted_method = compose_job(f"defense={name}").defense
        attack, options = Square(eps=0.03), {"defense": load_defense_config(name)}
    attack, checksums = record_checksums(attack, model)
    result = evaluate(model, images, labels, attack=attack, queries=70, **options)
    return {
        "method": [PROTOCOL_VERSION, describe_settings(unfitted_method)],
        "rows": result.rows[["success", "queries", "first_queries"]].astype(int).values.tolist(),
        "sums": checksums,
    }


@pytest.mark.parametrize("method", METHODS)
def test_method_matches_golden_rows_of_its_version(method):
    golden_record = json.loads((GOLDEN_DIRECTORY / f"{method}.json").read_text())
    actual = run_method(method)
    assert matches_description(golden_record["method"], actual["method"]), (
        "Record it: python tests/test_golden.py"
    )
    assert actual["rows"] == golden_record["rows"], "Its results changed: raise its `version`."
    assert actual["sums"] == pytest.approx(golden_record["sums"], rel=1e-4), "Raise its `version`."


if __name__ == "__main__":
    for method in METHODS:
        path, actual = GOLDEN_DIRECTORY / f"{method}.json", run_method(method)
        if not (
            path.exists()
            and matches_description(json.loads(path.read_text())["method"], actual["method"])
        ):
            path.write_text(json.dumps(actual) + "\n")
            print(f"Recorded {method}")
