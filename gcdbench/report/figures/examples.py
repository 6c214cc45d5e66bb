"""Adversarial examples beside their clean images."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from textwrap import fill
from typing import NamedTuple

import numpy as np
from safetensors.numpy import load_file

from gcdbench.report.audit.groups import AuditGroup
from gcdbench.report.figures.style import FIGURE_WIDTH, ReportFigure
from gcdbench.report.naming import MethodLabel

MAX_EXAMPLES = 4


class Example(NamedTuple):
    clean: np.ndarray
    adversarial: np.ndarray
    label: int
    prediction: int
    caption: str = ""


def plot_examples(examples: list[Example], class_names: Sequence[str] | None) -> ReportFigure:
    """Plot one row per example: the clean and adversarial images, and the scaled difference."""

    def get_class_name(label: int) -> str:
        return (
            dict(enumerate(class_names or [])).get(label, f"class {label}").partition(",")[0][:32]
        )

    figure = ReportFigure((FIGURE_WIDTH - 1.2, 1.75 * max(1, len(examples))), layout="constrained")
    if not examples:
        figure.suptitle("There is no adversarial example to show.")
    for subfigure, example in zip(
        figure.subfigures(len(examples) or 1, squeeze=False, hspace=0.06).flat,
        examples,
        strict=False,
    ):
        perturbation = example.adversarial - example.clean
        scale = 0.5 / (np.abs(perturbation).max() or 0.5)
        images_by_caption = {
            f"clean: {get_class_name(example.label)}": example.clean,
            f"adversarial: {get_class_name(example.prediction)}": example.adversarial,
            f"difference, × {scale:.2g}": 0.5 + scale * perturbation,
        }
        subfigure.suptitle(fill(example.caption, 70), fontsize=9)
        for axes, (caption, image) in zip(
            subfigure.subplots(1, 3), images_by_caption.items(), strict=True
        ):
            pixels = image.transpose(1, 2, 0) if len(image) == 3 else image[0]
            axes.imshow(pixels.clip(0, 1), "gray", vmin=0, vmax=1, interpolation="nearest")
            axes.set(xlabel=fill(caption, 22), xticks=[], yticks=[], frame_on=False)
    return figure


def load_examples(audit: AuditGroup, defenses: list[MethodLabel]) -> list[Example]:
    """Load the fastest saved successes, on distinct images, cycling through `defenses`."""
    evidence_files = {defense: list(_find_evidence_files(audit, defense)) for defense in defenses}
    examples: dict[str, Example] = {}
    for defense in defenses * MAX_EXAMPLES:
        new_files = (file for file in evidence_files[defense] if file[0].name not in examples)
        if len(examples) < MAX_EXAMPLES and (new_file := next(new_files, None)):
            path, caption = new_file
            evidence = {key: batch[0] for key, batch in load_file(path).items()}
            label = audit.runs.run.iloc[0].rows.label[evidence["image"]]
            examples[path.name] = Example(
                evidence["clean"],
                evidence["adversarial"],
                label,
                evidence["scores"].argmax(),
                caption,
            )
    return list(examples.values())


def get_class_names(audit: AuditGroup) -> list[str] | None:
    return next(filter(None, (record.get("class_names") for record in audit.runs.record)), None)


def _find_evidence_files(audit: AuditGroup, defense: MethodLabel) -> Iterator[tuple[Path, str]]:
    worst_case = audit.worst_cases[defense]
    for row in worst_case.fastest_rows.sort_values("image", kind="stable").itertuples():
        result = worst_case.runs.loc[row.run_index]
        if (path := result.run.get_evidence_path(row.image)).exists():
            yield path, f"{defense.title}: {result.attack.title} succeeds at query {row.queries}"
