"""Stored runs with known metrics, for the report's tests."""

from xxhash import xxh3_64_hexdigest

from gcdbench.storage.manifest import PROTOCOL_VERSION
from gcdbench.storage.records import write_record
from gcdbench.storage.rows import Row, rows_to_frame
from gcdbench.storage.white_box import WhiteBoxRecord

QUERY_BUDGET = 50
SUITE = {
    "always": ["square_linf", "reverse", "resend"],
    "refusals": ["evasion"],
    "surrogates": ["copy"],
}
MODEL_CLASSES = {
    "resnet20": "ResNet20",
    "resnet18": "ResNet18",
    "resnet20_robust": "RobustResNet20",
}
DEFENSES = {
    "none": {"class": "NoDefense"},
    "gcd": {"class": "GCD", "xi": 0.5, "solver": "exact"},
    "irnd": {"class": "InputNoise", "sigma": 0.01},
    "rls": {"class": "RandomLogitScaling", "low": 0.5, "high": 10},
    "label_only": {"class": "LabelOnly"},
}
ATTACKS = {
    "square_linf": {"class": "Square", "loss": None},
    "reverse": {"class": "Square", "loss": "reverse"},
    "sign_linf": {"class": "SignHunter", "relative": True},
}
UTILITY_COST = {
    "clean_samples": 100,
    "accuracy": 90.0,
    "undefended_accuracy": 90.0,
    "acc_drop": 0.0,
}
UTILITY_COST |= dict.fromkeys(
    ["ece", "brier", "l1_min", "l1_avg", "l1_max", "l1_std", "zeros"], 0.5
)
UTILITY_COST |= {"top5_agreement": 100.0, "latency": 1.0}


def assign_query(query, images):
    """Map each of `images` to the query count `query`."""
    return dict.fromkeys(images, query)


def add_run(
    store, defense, attack, success_queries, stopped=(), *, eps=0.05, price=(), rows=None, **fields
):
    """Store a run and return its directory.

    `success_queries` and `stopped` map an image to the query of its success or early stop.
    """
    run_name = f"run{len(list(store.root.glob('runs/*'))):03}"
    model_name = fields.pop("model_name", "resnet20")
    shared_fields = {
        "names": {
            "dataset": fields.pop("dataset_name", "cifar10"),
            "model": model_name,
            "defense": defense,
        },
        "protocol": PROTOCOL_VERSION,
        "dataset": "images",
        "model": {
            "class": MODEL_CLASSES.get(model_name, "Timm"),
            "weights": xxh3_64_hexdigest(fields.pop("weights", "").encode()),
        },
        "defense": DEFENSES.get(defense, {"class": "Mine", "module": "mine"})
        | fields.pop("defense_settings", {}),
        "samples": 100,
        "seed": fields.get("seed", 0),
    }
    write_record(
        store.get_record_path("clean", run_name),
        shared_fields | {"price": UTILITY_COST | dict(price)},
    )
    manifest = shared_fields | {
        "names": shared_fields["names"] | {"attack": attack},
        "attack": fields.pop("settings", ATTACKS.get(attack, {"class": "Mine"})) | {"eps": eps},
        "threat": {"norm": "linf", "eps": eps},
        "loss": "log_margin",
        "samples": 20,
        "queries": QUERY_BUDGET,
        "targeted": False,
        "changes": {"attack": "unused=override"},
        "attack_lists": [SUITE],
        "clean": run_name,
        "clean_samples": 100,
    }
    run_directory = store.get_run_directory(run_name)
    write_record(run_directory / "manifest.json", manifest | fields)
    image_indices = range((manifest | fields)["samples"])
    frame = rows_to_frame(
        _build_row(image_index, success_queries, dict(stopped)) for image_index in image_indices
    ).assign(**rows or {})
    frame.to_csv(run_directory / "rows.csv", index=False)
    return run_directory


def add_audit(store, defense, success_queries, **fields):
    """Store a run for each attack of the suite. Only the first attack succeeds."""
    return [
        add_run(store, defense, attack, {} if index else success_queries, **fields)
        for index, attack in enumerate(SUITE["always"])
    ]


def add_reference(store, fooled_images, sample_count, name="reference"):
    """Store a white-box reference, and return the manifest fields that link a run to it."""
    outcomes = {
        f"{image} hash": "apgd" if image in fooled_images else "robust"
        for image in range(sample_count)
    }
    WhiteBoxRecord(outcomes=outcomes).save(store.get_record_path("white_box", name))
    return {"white_box": {"record": name}}


def _build_row(image_index, success_queries, stopped):
    if success_query := success_queries.get(image_index):
        return Row(
            image_index,
            image_index % 10,
            None,
            True,
            True,
            success_query,
            success_query,
            success_query - 1,
        )
    query_count = stopped.get(image_index, QUERY_BUDGET)
    return Row(
        image_index,
        image_index % 10,
        None,
        True,
        False,
        query_count,
        stopped=image_index in stopped,
    )
