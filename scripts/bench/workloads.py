"""End-to-end workloads: an audit, other model formats, and a stateful defense."""

import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

import gcdbench
from gcdbench.attacks import Square
from gcdbench.cli.compose import quote_value
from gcdbench.data.cifar10 import CLASSES
from gcdbench.defenses import GCD, LabelOnly
from gcdbench.experiment.resources import load_resources
from scripts.bench.tools import (
    HELD_OUT_COUNT,
    BenchmarkContext,
    ResultRow,
    start_python_process,
    time_call,
)

SERVER_SCRIPT_PATH = Path(__file__).parents[2] / "docs" / "examples" / "serve.py"


def describe_square_rate(model: Any, *images_and_labels: torch.Tensor, **options: Any) -> str:
    options |= {"attack": Square(eps=2 / 255), "queries": 100}
    seconds, result = time_call(partial(gcdbench.evaluate, model, *images_and_labels, **options))
    return f"{result.calls['billed'] / seconds:.0f} queries a second ({seconds:.1f} s)"


def benchmark_audit(context: BenchmarkContext) -> Iterator[ResultRow]:
    case = context.load_case("resnet20", 100)
    defenses = {"none": None, "gcd": GCD(), "label_only": LabelOnly()}
    seconds, result = time_call(partial(gcdbench.audit, *case, defenses=defenses, eps=8 / 255))
    yield ResultRow(
        f"the audit of {', '.join(defenses)}, resnet20, 100 images, eps 8/255",
        f"{seconds:.1f} s ({result.calls['evaluated']:,} images evaluated)",
    )


def benchmark_onnx_file(context: BenchmarkContext) -> Iterator[ResultRow]:
    network, *images_and_labels = context.load_case("resnet20", 100)
    with TemporaryDirectory() as directory, warnings.catch_warnings(action="ignore"):
        onnx_path = Path(directory, "resnet20.onnx")
        export_options: dict[str, Any] = {
            "input_names": ["images"],
            "dynamic_axes": {"images": {0: "batch"}},
        }
        torch.onnx.export(
            network, (images_and_labels[0][:1],), onnx_path, dynamo=False, **export_options
        )
        job = context.build_job(
            "resnet20", "model=custom", f"model.checkpoint={quote_value(onnx_path)}"
        )
        yield ResultRow(
            "Square on resnet20 as an ONNX file, 100 images",
            describe_square_rate(load_resources(job).network, *images_and_labels),
        )
    yield ResultRow("the same as a module", describe_square_rate(network, *images_and_labels))


def benchmark_bfloat16(context: BenchmarkContext) -> Iterator[ResultRow]:
    for model_name, image_count in ("resnet20", 100), ("resnet18", 50), ("resnet50", 8):
        network, *images_and_labels = context.load_case(model_name, image_count)
        yield ResultRow(
            f"Square on {model_name} in float32, {image_count} images",
            describe_square_rate(network, *images_and_labels),
        )
        yield ResultRow(
            "the same in bfloat16", describe_square_rate(network.bfloat16(), *images_and_labels)
        )


def benchmark_endpoint(context: BenchmarkContext) -> Iterator[ResultRow]:
    """Attack the example server, which shares this machine's cores."""
    root_arguments = [f"--data-root={context.data_root}"] if context.data_root else []
    with start_python_process(str(SERVER_SCRIPT_PATH), "--port=0", *root_arguments) as server:
        assert server.stdout
        url = server.stdout.readline().split()[-1]
        endpoint = gcdbench.Endpoint(url, classes=list(CLASSES), deterministic=True)
        rate_text = describe_square_rate(endpoint, *context.load_case("resnet20", 20)[1:])
    yield ResultRow("Square on resnet20 behind a local endpoint, 20 images", rate_text)


def benchmark_lookalike(context: BenchmarkContext) -> Iterator[ResultRow]:
    seconds, fitted_defense = context.fitted_lookalike
    yield ResultRow(f"fitting lookalike, resnet20, {HELD_OUT_COUNT} images", f"{seconds:.1f} s")
    network, images, labels = context.load_case("resnet20", 1000)
    rate_text = describe_square_rate(network, images[:100], labels[:100], defense=fitted_defense)
    yield ResultRow("Square under lookalike, resnet20, 100 images", rate_text)
    defended_model = gcdbench.defend(network, fitted_defense)
    for name, model in (
        ("lookalike", defended_model),
        ("no defense", gcdbench.defend(network, None)),
    ):
        seconds, _ = time_call(partial(list, map(model, images.split(50))))
        yield ResultRow(
            f"`defend` under {name}, resnet20, 1000 new images in batches of 50",
            f"{1e3 * seconds / len(images):.2f} ms an image",
        )
