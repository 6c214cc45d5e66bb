"""Paired tests of single attacks: each defense against GCD, and each attack against Square."""

from collections.abc import Iterator

import pandas as pd

from gcdbench.report import published, statistics
from gcdbench.report.comparison_group import format_threat
from gcdbench.report.tables.method_notes import build_method_notes
from gcdbench.report.tables.paper.layout import MAX_ADAPTIVE_HEADING
from gcdbench.report.tables.rates import get_attack_title, mark_overflow
from gcdbench.report.tables.table import MISSING_VALUE, Table, format_p_value, mark_bold
from gcdbench.storage.store import Run

THREAT_COLUMNS = ["norm", "eps"]
NOTE_TEMPLATE = (
    "Each cell: the ASR minus that {}, in points, on the same images and seeds. "
    "p is McNemar's exact test, uncorrected. Bold is below 5% even after Bonferroni's "
    "correction for all the table's cells."
)


def build_contrast_tables(cells: pd.DataFrame) -> Iterator[Table]:
    for comparison_group, group_cells in cells.groupby("comparison_group"):
        group_cells = group_cells.sort_values(["attack", "eps", "defense"], ignore_index=True)
        group_cells = group_cells.assign(
            label=list(map(get_attack_title, group_cells.itertuples()))
        )
        cells_with_maximum = pd.concat([group_cells, _select_max_adaptive_cells(group_cells)])
        tests = _run_paired_tests(cells_with_maximum, "defense", "gcd", ["label", *THREAT_COLUMNS])
        if len(tests):
            title = f"Each defense against GCD: {comparison_group.title}"
            yield _build_table(
                f"vs-gcd-{comparison_group.name}", title, "on GCD under the same attack", tests
            )
        tests = _run_paired_tests(
            group_cells, "attack", "square_linf", ["defense", *THREAT_COLUMNS]
        )
        tests = tests.loc[[attack.name not in published.ATTACKS for attack in tests.attack]]
        if len(tests):
            title = f"Each attack against plain Square: {comparison_group.title}"
            yield _build_table(
                f"vs-square-{comparison_group.name}", title, "of Square on the same defense", tests
            )


def _select_max_adaptive_cells(cells: pd.DataFrame) -> pd.DataFrame:
    """Select the cells of the last column of the paper's Table 4."""
    adaptive_cells = cells.loc[
        [str(attack) in published.ADAPTIVE_ATTACKS for attack in cells.attack]
    ]
    groups = adaptive_cells.sort_values("asr", kind="stable").groupby(["defense", *THREAT_COLUMNS])
    return groups.nth(len(published.ADAPTIVE_ATTACKS) - 1).assign(label=MAX_ADAPTIVE_HEADING)


def _run_paired_tests(
    cells: pd.DataFrame, group: str, reference_name: str, join_columns: list[str]
) -> pd.DataFrame:
    """Test each cell against the cell of `reference_name` with equal `join_columns`."""
    methods = [method for method in cells[group] if method.name == reference_name]
    if not methods:
        return cells[:0]
    reference = min(methods, key=lambda method: (method.revision_index, len(method.label_settings)))
    is_reference = cells[group] == reference
    pairs = cells[~is_reference].merge(
        cells[is_reference], on=join_columns, suffixes=("", "_other")
    )
    results = [compare_runs(pair.runs, pair.runs_other) for pair in pairs.itertuples()]
    pairs[["asr", "asr_other", "p"]] = pd.DataFrame(results, columns=range(3))
    return pairs.assign(gap=pairs.asr - pairs.asr_other).dropna(subset="gap")


def compare_runs(first_runs: list[Run], second_runs: list[Run]) -> tuple[float, float, float]:
    """Return both rates and p, over the shared seeds: the test needs paired draws."""
    first_successes, second_successes = _get_successes(first_runs), _get_successes(second_runs)
    paired_successes = [
        (key[1], first_successes[key], second_successes[key])
        for key in first_successes
        if key in second_successes
    ]
    successes = pd.DataFrame(paired_successes, columns=["image", "first_rate", "second_rate"])
    means = successes.groupby("image").mean()
    first_rates, second_rates = means.first_rate, means.second_rate
    return (
        100 * first_rates.mean(),
        100 * second_rates.mean(),
        statistics.run_mcnemar_test(first_rates, second_rates)[2],
    )


def _get_successes(runs: list[Run]) -> dict[tuple[int, int], bool]:
    """Return whether the attack succeeded, by seed and attacked image."""
    return {
        (run.manifest["seed"], image): success
        for run in runs
        for image, is_attacked, success in zip(
            *(run.rows[key].tolist() for key in ("image", "attacked", "success")), strict=True
        )
        if is_attacked
    }


def _build_table(name: str, title: str, reference_text: str, tests: pd.DataFrame) -> Table:
    rows, headings = [], dict.fromkeys(defense.title for defense in sorted(tests.defense))
    for (label, norm, eps), group in tests.groupby(["label", *THREAT_COLUMNS], sort=False):
        texts_by_defense = {
            test.defense.title: mark_bold(
                f"{mark_overflow(f'{test.gap:+z.1f}', test)}, {format_p_value(test.p)}",
                test.p * len(tests) < statistics.SIGNIFICANCE_LEVEL,
            )
            for test in group.itertuples()
        }
        row_cells = {heading: texts_by_defense.get(heading, MISSING_VALUE) for heading in headings}
        rows.append({"Attack": label, "Threat model": format_threat(norm, eps)} | row_cells)
    test_frame = tests[
        ["defense", "attack", "label", *THREAT_COLUMNS, "asr", "asr_other", "gap", "p"]
    ]
    columns = ["defense", "attack", "loss", "usual_loss", "overflowed"]
    reference_cells = pd.DataFrame({key: tests.get(f"{key}_other", tests[key]) for key in columns})
    cells = pd.concat([tests[columns], reference_cells]).drop_duplicates(["defense", "attack"])
    return Table(
        name,
        title,
        [NOTE_TEMPLATE.format(reference_text), *build_method_notes(cells)],
        rows,
        test_frame,
    )
