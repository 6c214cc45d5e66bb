"""Prints and writes a command's results, and determines its exit status."""

import sys
from collections import defaultdict
from io import TextIOWrapper
from pathlib import Path
from typing import TYPE_CHECKING

from gcdbench.cli.cells import JobOutcome
from gcdbench.cli.command import Command

if TYPE_CHECKING:
    from gcdbench.report.audit.ci import ThresholdCheck

EXIT_ERROR = 1
EXIT_THRESHOLD_EXCEEDED = 3  # argparse uses 2


def print_results(command: Command, outcomes: list[JobOutcome]) -> int:
    """Print the stored results and all errors, and return the exit status."""
    from gcdbench.report.documents.console import describe_results
    from gcdbench.report.documents.run_summary import collect_warnings, write_summary
    from gcdbench.report.results import build_results_frame
    from gcdbench.storage.manifest import read_manifest
    from gcdbench.storage.store import Store

    if isinstance(sys.stdout, TextIOWrapper):  # a pipe on Windows cannot encode ε
        sys.stdout.reconfigure(errors="replace")
    store = Store(command.results_directory)
    result_paths = list(
        dict.fromkeys(Path(outcome["stored"]) for outcome in outcomes if "stored" in outcome)
    )
    failed_defenses = {
        outcome["defense"]: outcome["failed"] for outcome in outcomes if "failed" in outcome
    }
    is_finished = bool(result_paths) and not failed_defenses
    # A cell with invalid input fails every time, so it must not keep the other results pending.
    if not any("interrupted" in outcome for outcome in outcomes) and result_paths:
        store.finish_command(result_paths)
    all_results = write_summary(store)
    result_names = {path.name for path in result_paths}
    requested_results = all_results.loc[
        [bool(run) and run.directory.name in result_names for run in all_results.run]
    ]
    results = build_results_frame(
        requested_results.run, [read_manifest(path) for path in result_paths if path.is_file()]
    )
    for block in describe_results(results):
        print(block, end="\n\n")
    threshold_check = None
    if command.is_audit or (requested_results.has_all_rows & ~requested_results.complete).any():
        from gcdbench.report.audit.ci import ThresholdCheck
        from gcdbench.report.documents.audit_outputs import write_audit_outputs

        # A run whose files were corrupted after its cell ended is missing from the summary.
        is_intact = len(requested_results) == sum(path.is_dir() for path in result_paths)
        threshold_check = ThresholdCheck(
            requested_results,
            all_results,
            command.fail_above,
            is_finished and is_intact,
            failed_defenses,
        )
        if audit_text := write_audit_outputs(store, threshold_check):
            print(audit_text)
    if command.has_baselines:
        from gcdbench.report.documents.requested_tables import write_requested_tables

        print(write_requested_tables(store, requested_results, list(failed_defenses)))
    if result_paths:
        print(f"Stored in {command.results_directory}")
    print_to_stderr(*store.read_errors, *collect_warnings(results))
    _print_messages(outcomes, len(command.cells))
    if threshold_check and command.fail_above is not None:
        return _print_threshold_check(threshold_check)
    return 0 if is_finished else EXIT_ERROR


def _print_messages(outcomes: list[JobOutcome], cell_count: int) -> None:
    """Print each distinct message, with the cells that it affects unless it affects all."""
    print_to_stderr(
        *dict.fromkeys(f"Note: {outcome['notice']}" for outcome in outcomes if "notice" in outcome)
    )
    for status, title in (("skipped", "Skipped"), ("failed", "Error")):
        cells_by_message = defaultdict(set)
        for outcome in outcomes:
            if status in outcome:
                cells_by_message[outcome[status]].add(outcome["cell"])
        for message, cells in cells_by_message.items():
            print_to_stderr(f"{title}: {message}")
            if len(cells) < cell_count:
                print_to_stderr(*(f"  in {cell}" for cell in sorted(cells)))


def _print_threshold_check(check: "ThresholdCheck") -> int:
    if not check.is_complete:
        print_to_stderr(
            "Error: fail_above requires a complete audit with at least one attacked image."
        )
        return EXIT_ERROR
    print_to_stderr(*(f"Gate failed. {failure}" for failure in check.failures))
    if not check.passed:
        return EXIT_THRESHOLD_EXCEEDED
    print(f"Gate passed: no requested defense has a worst-case ASR above {check.fail_above:g}%.")
    return 0


def print_to_stderr(*messages: str) -> None:
    for message in messages:
        print(message, file=sys.stderr)
