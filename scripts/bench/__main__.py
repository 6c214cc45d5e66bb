"""Runs the benchmark's sections, and prints a Markdown table."""

import argparse
from pathlib import Path

import torch

from scripts.bench import ablation, commands, costs, peers, workloads
from scripts.bench.tools import BenchmarkContext

SECTIONS = {
    "torchattacks": peers.benchmark_torchattacks,
    "user_models": peers.benchmark_user_models,
    "art": peers.benchmark_art,
    "paper": peers.benchmark_paper_procedure,
    "ablation": ablation.benchmark_ablations,
    "solver": costs.benchmark_solver,
    "defenses": costs.benchmark_defenses,
    "serving": costs.benchmark_serving,
    "overhead": costs.benchmark_overhead,
    "passes": costs.count_model_passes,
    "audit": workloads.benchmark_audit,
    "onnx": workloads.benchmark_onnx_file,
    "bfloat16": workloads.benchmark_bfloat16,
    "endpoint": workloads.benchmark_endpoint,
    "lookalike": workloads.benchmark_lookalike,
    "commands": commands.benchmark_commands,
    "busy": commands.benchmark_contention,
}


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure the speed of gcdbench.")
    parser.add_argument("sections", nargs="*", help=f"some of {', '.join(SECTIONS)}")
    parser.add_argument("--data-root", type=Path)
    options = parser.parse_args()
    cpu_capability = torch.backends.cpu.get_cpu_capability()
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads, {cpu_capability}\n")
    print("| work | measured | goal |\n| --- | --- | --- |")
    context = BenchmarkContext(options.data_root)
    for section_name in options.sections or SECTIONS:
        for row in SECTIONS[section_name](context):
            print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
