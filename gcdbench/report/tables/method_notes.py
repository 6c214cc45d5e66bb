"""The notes that qualify a table's numbers: solvers, settings, losses and numerical failures."""

from collections.abc import Iterable, Iterator

import pandas as pd

from gcdbench.report.naming import MethodLabel

OVERFLOW_MARK = "†"


def build_method_notes(table_data: pd.DataFrame) -> Iterator[str]:
    """Yield the notes for which the columns of a table's `table_data` hold the facts."""
    column_values = (value for name in ("defense", "against") for value in table_data.get(name, ()))
    defenses = sorted({value for value in column_values if isinstance(value, MethodLabel)})
    if solvers := {defense.title: defense.solver for defense in defenses if defense.solver}:
        if len(set(solvers.values())) == 1:
            yield f"GCD's solver: {next(iter(solvers.values()))}."
        else:
            descriptions = (f"{solver} for {title}" for title, solver in solvers.items())
            yield f"Solvers: {'; '.join(descriptions)}."
    for defense in defenses:
        settings = (
            f"{key}={value}"
            for key, value in defense.varying_settings.items()
            if key not in defense.label_settings and value not in (None, defense.solver)
        )
        if settings_text := ", ".join(settings):
            yield f"{defense.title} has {settings_text}."
    if "usual_loss" in table_data:
        yield from _describe_losses(table_data.sort_values(["defense", "attack"]))
    if "overflowed" in table_data and (table_data.overflowed > 0).any():
        overflow_descriptions = (
            f"{cell.defense.title} under {cell.attack.title}, {cell.overflowed:.1f}%"
            for cell in table_data[table_data.overflowed > 0].itertuples()
        )
        yield (
            f"{OVERFLOW_MARK} The attack failed numerically, and stopped moving, on this share of "
            f"the attacked images: {'; '.join(overflow_descriptions)}."
        )


def _describe_losses(cells: pd.DataFrame) -> Iterator[str]:
    """Name each defense's default loss, then the attacks that use another one."""
    cells = cells[cells.loss != ""]
    is_default = cells.loss == cells.usual_loss
    loss_descriptions = [
        f"{loss} against {_join_titles(group.defense)}"
        for loss, group in cells[is_default].groupby("loss")
    ]
    for (attack, loss), group in cells[~is_default].groupby(["attack", "loss"]):
        is_uniform = len(group) == (cells.attack == attack).sum()
        scope = "" if is_uniform else f" against {_join_titles(group.defense)}"
        loss_descriptions.append(f"{loss} in {attack.title}{scope}")
    if loss_descriptions:
        yield f"Loss: {'; '.join(loss_descriptions)}."


def _join_titles(methods: Iterable[MethodLabel]) -> str:
    return " / ".join(dict.fromkeys(method.title for method in methods))
