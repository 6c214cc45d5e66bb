"""Checks a GPU: runs the CUDA tests, and measures the engine against its speed goals."""

import argparse
import subprocess
import sys
from collections.abc import Iterator
from contextlib import redirect_stdout
from functools import partial
from io import StringIO
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import timm
import torch

from gcdbench.attacks import Square
from gcdbench.cli import main as cli
from gcdbench.data.images import build_image_set
from gcdbench.defenses import Defense, NoDefense
from gcdbench.engine.loop import run_attacks
from gcdbench.engine.slot_block import AttackRequest
from gcdbench.engine.trial import Trial
from gcdbench.runtime.context import EvaluationContext
from gcdbench.runtime.devices import choose_device, describe_device
from gcdbench.runtime.readback import defer_reads
from gcdbench.storage.store import Store
from scripts.bench.peers import compare_with_torchattacks
from scripts.bench.tools import BenchmarkContext, ResultRow, measure_min_seconds, time_call

TEST_PATHS = (
    "tests/runtime/test_devices.py",
    "tests/runtime/test_cuda_backend.py",
    "tests/runtime/test_cuda_graphs.py",
    "tests/engine/test_loop.py",
    "tests/test_randomness.py",
)
TEST_SELECTION = "not (mps or no_transfer or window_lengths or resume)"
DEFENSE_NAMES = "none", "irnd", "ornd", "rfd", "rls", "aaa_sine", "gcd"
IMAGE_COUNT, QUERY_COUNT = 1000, 200
WEAK_ATTACK = Square(eps=1e-3)
"""Fools almost no image, so that the batch stays full."""


def benchmark_torchattacks(context: BenchmarkContext, model_name: str) -> Iterator[ResultRow]:
    for image_count in (100, IMAGE_COUNT):
        network, images, labels = context.load_case(model_name, image_count)
        yield from compare_with_torchattacks(
            model_name, network.cuda(), images.cuda(), labels.cuda(), 1000, goal="3x"
        )


def measure_query_rate(context: EvaluationContext, defense: Defense) -> float:
    """Return the counted queries a second of a whole run of `WEAK_ATTACK`."""
    trial = Trial(defense=defense, attack=WEAK_ATTACK, queries=QUERY_COUNT)
    checkpoints = run_attacks(context, [AttackRequest(trial, np.arange(len(context.images)))])
    seconds, results = time_call(partial(list, checkpoints))
    return sum(result.row.queries for checkpoint in results for result in checkpoint) / seconds


def benchmark_defenses(context: BenchmarkContext, model_name: str) -> Iterator[ResultRow]:
    network, images, labels = context.load_case(model_name, IMAGE_COUNT)
    create_context = partial(EvaluationContext, network.cuda(), build_image_set(images, labels))
    classifier, images = create_context().model, images.cuda()

    def run_passes() -> None:
        with torch.inference_mode(), defer_reads(), classifier.use_graph_replay(exact=False):
            for _ in range(20):
                classifier(images)

    bare_rate = 20 * IMAGE_COUNT / measure_min_seconds(run_passes)
    yield ResultRow(f"the fused bare model, {model_name}", f"{bare_rate:,.0f} images a second")
    for defense_name in DEFENSE_NAMES:
        query_rate = measure_query_rate(
            create_context(), context.build_job(model_name, f"defense={defense_name}").defense
        )
        reference_text, pass_count = ("a third of it", 3) if defense_name == "gcd" else ("it", 1)
        fraction_text = f"{pass_count * query_rate / bare_rate:.0%} of {reference_text}"
        yield ResultRow(
            f"Square under {defense_name}",
            f"{query_rate:,.0f} queries a second; {fraction_text}",
            "85%",
        )


def run_command(context: BenchmarkContext, model_name: str, directory: str, *overrides: str) -> str:
    """Run the command line in this process, and return its time and peak GPU memory."""
    arguments = [*context.get_overrides(model_name), "device=cuda", f"results_dir={directory}"]
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    with redirect_stdout(StringIO()):
        seconds, exit_status = time_call(partial(cli.run, [*arguments, *overrides]))
    if exit_status:
        sys.exit(f"The command with {' '.join(overrides)} exited with status {exit_status}.")
    return f"{seconds:.0f} s, {torch.cuda.max_memory_reserved() / 2**30:.1f} GiB"


def benchmark_audit(context: BenchmarkContext, model_name: str) -> Iterator[ResultRow]:
    overrides = "experiment=audit", "defense=gcd", "attack.eps=8/255", f"samples={IMAGE_COUNT}"
    with TemporaryDirectory() as directory:
        cost_text = run_command(context, model_name, directory, *overrides)
    yield ResultRow(
        f"the audit of GCD at 8/255, {model_name}, {IMAGE_COUNT} images", cost_text, "30 s"
    )


def benchmark_table1(context: BenchmarkContext, model_name: str) -> Iterator[ResultRow]:
    with TemporaryDirectory() as directory:
        cost_text = run_command(context, model_name, directory, "experiment=table1")
    yield ResultRow(f"Table 1, {model_name}, {IMAGE_COUNT} images", cost_text, "300 s, 20 GiB")


def benchmark_mixed_precision(context: BenchmarkContext, model_name: str) -> Iterator[ResultRow]:
    """Time two ImageNet architectures with random weights, and compare rates on `model_name`."""
    images = torch.rand(128, 3, 224, 224)
    for model_architecture, goal in [("resnet50", "1.7x"), ("vit_base_patch16_224", "5x")]:
        network = timm.create_model(model_architecture).eval().cuda()
        with torch.no_grad():
            dataset = build_image_set(images, network(images.cuda()).argmax(1).cpu())
        default_rate, mixed_rate = (
            measure_query_rate(
                EvaluationContext(network, dataset, is_mixed_precision=is_mixed), NoDefense()
            )
            for is_mixed in (False, True)
        )
        rates_text = f"{mixed_rate:,.0f} against {default_rate:,.0f} queries a second"
        ratio_text = f"{mixed_rate / default_rate:.2f}x ({rates_text})"
        yield ResultRow(
            f"precision=mixed against the default, {model_architecture}", ratio_text, goal
        )
    sweep_overrides = (
        "precision=float32,mixed",
        "defense=none,irnd,gcd",
        "attack=square_linf,square_l2",
    )
    with TemporaryDirectory() as directory:
        run_command(context, model_name, directory, *sweep_overrides, "samples=500", "queries=300")
        runs = Store(Path(directory)).read_runs()
    success_masks = {
        (run.manifest["names"]["defense"], run.manifest["names"]["attack"], is_mixed): (
            run.rows.success
        )
        for run in runs
        for is_mixed in [run.manifest["precision"] == "mixed"]
    }
    for defense, attack in sorted({key[:2] for key in success_masks}):
        float32_success_mask, mixed_success_mask = (
            success_masks[defense, attack, is_mixed] for is_mixed in (False, True)
        )
        success_counts = (
            (float32_success_mask & mixed_success_mask).sum(),
            (float32_success_mask & ~mixed_success_mask).sum(),
            (mixed_success_mask & ~float32_success_mask).sum(),
        )
        yield ResultRow(
            f"successes in both, float32 only, mixed only: {defense}, {attack}",
            ", ".join(map(str, success_counts)),
        )


SECTIONS = {
    "torchattacks": benchmark_torchattacks,
    "defenses": benchmark_defenses,
    "audit": benchmark_audit,
    "mixed": benchmark_mixed_precision,
    "table1": benchmark_table1,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", choices=["tests", *SECTIONS])
    parser.add_argument("--data-root", type=Path)
    parser.add_argument("--model", choices=["resnet20", "resnet18"], default="resnet20")
    options, exit_status = parser.parse_args(), 0
    section_names = options.sections or ["tests", *SECTIONS]
    if not torch.cuda.is_available():
        sys.exit("PyTorch sees no GPU.")
    if "tests" in section_names:
        pytest_command = sys.executable, "-m", "pytest", "-q", "-n", "4", "-k", TEST_SELECTION
        exit_status = subprocess.run([*pytest_command, *TEST_PATHS], check=False).returncode
    print(f"\ntorch {torch.__version__}, {describe_device(choose_device('cuda'), exact=False)}\n")
    print("| work | measured | goal |\n| --- | --- | --- |")
    for name in filter(SECTIONS.__contains__, section_names):
        for row in SECTIONS[name](BenchmarkContext(options.data_root), options.model):
            print(f"| {' | '.join(row)} |", flush=True)
    sys.exit(exit_status)


if __name__ == "__main__":
    main()
