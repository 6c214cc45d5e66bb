"""Renders the overview: what reproduces, what to deploy, and the tables that show it."""

from collections.abc import Iterable, Iterator
from os.path import relpath
from pathlib import Path

import pandas as pd

from gcdbench.errors import InputError
from gcdbench.report import published
from gcdbench.report.documents.data import ReportData
from gcdbench.report.overview.deployment_advice import list_deployment_advice
from gcdbench.report.overview.leaderboard import (
    LEADERBOARD_NOTE,
    Ranking,
    build_leaderboard_grid,
    plot_leaderboard,
    select_rankings,
)
from gcdbench.report.overview.reproduction import RULE_NOTE, Reproduction, list_reproductions
from gcdbench.report.overview.selection import (
    Candidate,
    Sources,
    select_candidate,
    select_other_candidates,
)
from gcdbench.report.tables import protocol_gaps
from gcdbench.report.tables.method_notes import build_method_notes
from gcdbench.report.tables.paper.layout import MAX_ADAPTIVE_HEADING
from gcdbench.report.tables.table import escape_markdown, format_markdown_grid
from gcdbench.storage.atomic import write_atomic
from gcdbench.storage.store import Store

CHART_FILE = "leaderboard.png"
MAX_PROTOCOL_ROWS = 4
TABLE_SUBJECTS = {
    1: "ASR on CIFAR-10",
    2: "ASR on ImageNet",
    3: "ℓ1 shift of the served scores",
    4: "ASR of the paper's adaptive attacks",
}


def write_overview(directories: list[Path], path: Path) -> None:
    """Write the page on `directories` to `path`, and the leaderboard's chart beside it.

    Raises:
        InputError: A stored file is corrupt, so the page would silently lack its results.
    """
    sources = {}
    for store in map(Store, sorted(directories)):
        sources[Path(relpath(store.root, path.parent)).as_posix()] = ReportData.from_source(store)
        if store.read_errors:
            raise InputError(" ".join(store.read_errors))
    write_atomic(path, render_overview(sources) + read_footer(path.parent))
    if rankings := select_rankings(sources):
        write_atomic(path.with_name(CHART_FILE), plot_leaderboard(rankings).to_bytes("png"))


def read_footer(directory: Path) -> str:
    """Return the Markdown with which the page in `directory` ends, if it has a FOOTER.md."""
    return "".join(f"\n{path.read_text('utf-8-sig')}" for path in directory.glob("FOOTER.md"))


def render_overview(sources: Sources) -> str:
    rankings = select_rankings(sources)
    reproductions = {number: list_reproductions(sources, number) for number in TABLE_SUBJECTS}
    directory_links = (_format_directory_links(*source) for source in sources.items())
    blocks = [
        "# Results",
        "## Does [the GCD paper](https://arxiv.org/abs/2610.17382) reproduce?",
        _format_list(_format_outcome(*pair) for pair in reproductions.items()),
        "## What to deploy",
        _format_list(_format_statement(*pair) for pair in list_deployment_advice(rankings))
        or "No defense has a complete audit.",
        "ASR is the attack success rate, in percent of the correctly classified images, with "
        f"{published.QUERY_BUDGET} queries unless noted. A cell of Tables 1-4 is ours vs the "
        f"paper's, and our lowest ASR is in bold. {RULE_NOTE}",
        *_render_paper_tables(sources, reproductions),
        *_render_protocol_gaps(sources),
        *_render_leaderboard(rankings),
        f"`make tables` makes this page from all results. {'; '.join(directory_links)}.",
    ]
    return "\n\n".join(blocks) + "\n"


def _format_list(entries: Iterable[str]) -> str:
    return "\n".join(f"- {entry}" for entry in entries)


def _format_statement(claim: str, evidence: str) -> str:
    if not evidence:
        return f"**{escape_markdown(claim)}.**"
    return f"**{escape_markdown(claim)}**: {escape_markdown(evidence)}"


def _format_link(text: str, link: str) -> str:
    return f"[{escape_markdown(text)}](<{link}/tables/README.md>)"


def _format_directory_links(link: str, report_data: ReportData) -> str:
    """Link a directory's files. Without a complete run, it has no summary.csv."""
    text = f"{escape_markdown(link)}: {_format_link('tables', link)}"
    return f"{text}, [runs](<{link}/summary.csv>)" if report_data.frame.complete.any() else text


def _format_caption(title: str, link: str, notes: Iterable[str], other_links: list[str]) -> str:
    sentences = [f"{_format_link(title, link)}.", *map(escape_markdown, filter(None, notes))]
    if other_links:
        sentences.append(f"Also run: {'; '.join(other_links)}.")
    return " ".join(sentences)


def _list_method_notes(table_data: pd.DataFrame) -> list[str]:
    """List the notes on solvers and numerical failures. The linked tables name the losses."""
    return list(build_method_notes(table_data.drop(columns="usual_loss", errors="ignore")))


def _format_outcome(number: int, candidates: list[Candidate[Reproduction]]) -> str:
    """State the shown table's outcome, and that of a smaller run under the paper's protocol."""
    if not (selection := select_candidate(candidates)):
        return _format_statement(f"Table {number} has not been run", "")
    reproduction = selection.content
    evidence = reproduction.agreement and f"{reproduction.agreement} ({reproduction.short_title})."
    text = _format_statement(f"Table {number} {reproduction.outcome}", evidence)
    paper_protocol_selection = select_candidate(
        candidate
        for candidate in candidates
        if candidate.is_preferred
        and candidate.content.protocol == "paper"
        and candidate.content.agreement
    )
    if paper_protocol_selection and paper_protocol_selection is not selection:
        agreement = paper_protocol_selection.content.agreement
        text += f" In a smaller run under the paper's protocol, {agreement}."
    return text


def _render_paper_tables(
    sources: Sources, reproductions: dict[int, list[Candidate[Reproduction]]]
) -> Iterator[str]:
    """Show each table once. A directory's note follows only the first table that it applies to."""
    shown_notes = set()
    for number, candidates in reproductions.items():
        if not (selection := select_candidate(candidates)):
            continue
        reproduction, source_note = selection.content, sources[selection.link].note
        notes = [
            reproduction.ranking and f"The paper's {reproduction.ranking}.",
            *_list_method_notes(reproduction.table.data),
            "" if source_note in shown_notes else source_note,
        ]
        shown_notes.add(source_note)
        other_candidates = select_other_candidates(
            candidates, selection, lambda other: (other.model_dataset.model, other.protocol)
        )
        yield f"## Table {number}: {TABLE_SUBJECTS[number]}"
        yield format_markdown_grid(reproduction.table.grid)
        yield _format_caption(
            f"{reproduction.model_dataset.title}, {reproduction.setting}",
            selection.link,
            notes,
            list(map(_format_other_reproduction, other_candidates)),
        )


def _format_other_reproduction(candidate: Candidate[Reproduction]) -> str:
    """Link a run. On another architecture than the paper's, only its ranking is comparable."""
    other, cell_count = candidate.content, candidate.size[0]
    result = (
        other.agreement
        if candidate.is_preferred
        else other.ranking and f"the paper's {other.ranking}"
    )
    link = _format_link(other.short_title, candidate.link)
    return f"{link} ({result or _format_count(cell_count, 'cell')})"


def _format_count(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def _render_protocol_gaps(sources: Sources) -> Iterator[str]:
    """Show the largest gaps of all directories, with each cell from its largest run."""
    frames = [
        pairs.assign(link=link)
        for link, report_data in sources.items()
        if len(pairs := protocol_gaps.pair_cells(report_data.cells))
    ]
    if not frames:
        return
    all_pairs = pd.concat(frames, ignore_index=True).sort_values(["queries", "samples"])
    all_pairs["model"] = [group.model_dataset.model_title for group in all_pairs.comparison_group]
    pairs = all_pairs.drop_duplicates(["series", "defense", "attack", "eps"], keep="last")
    shown_pairs = protocol_gaps.sort_by_gap(pairs)[:MAX_PROTOCOL_ROWS]
    rows = [{"Model": p.model} | protocol_gaps.build_gap_row(p) for p in shown_pairs.itertuples()]
    links = (
        _format_link(f"{model} in {link}", link)
        for model, link in sorted(set(zip(all_pairs.model, all_pairs.link, strict=True)))
    )
    overflow_notes = _list_method_notes(shown_pairs[shown_pairs.overflowed > 0])
    yield f"## {protocol_gaps.TITLE}"
    yield format_markdown_grid([list(rows[0]), *(list(row.values()) for row in rows)])
    yield _format_list(
        [
            "`paper` judges only the attack's current point after each step. `strict` judges every "
            "query, and confirms a success under noise.",
            *map(escape_markdown, _describe_leads(pairs)),
            f"The rows are the largest differences of {_format_count(len(pairs), 'cell')}: "
            f"{'; '.join(links)}. {escape_markdown(' '.join(overflow_notes))}".rstrip(),
        ]
    )


def _describe_leads(pairs: pd.DataFrame) -> Iterator[str]:
    """Describe GCD's lead in Table 4's last column, and where it depends on the protocol."""
    for (_, model), model_pairs in pairs.groupby(["series", "model"]):
        adaptive_titles = {
            attack.title
            for attack in model_pairs.attack
            if attack.name in published.ADAPTIVE_ATTACKS
        }
        for lead in protocol_gaps.compute_gcd_leads(model_pairs):
            if lead.heading == MAX_ADAPTIVE_HEADING or (
                (lead.paper > 0) != (lead.strict > 0) and lead.heading not in adaptive_titles
            ):
                yield lead.describe(f" on {model}")


def _render_leaderboard(rankings: list[Ranking]) -> Iterator[str]:
    yield "## Leaderboard"
    if not rankings:
        yield "No complete audit is stored."
        return
    yield format_markdown_grid(build_leaderboard_grid(rankings))
    yield _format_list([*map(_format_ranking_caption, rankings), LEADERBOARD_NOTE])
    yield f"![Each defense's ASR under the paper's attacks and in the worst case]({CHART_FILE})"


def _format_ranking_caption(ranking: Ranking) -> str:
    audit = ranking.audit
    other_links = [
        _format_link(
            f"{_format_count(len(other.content.worst_cases), 'defense')} on "
            f"{other.content.comparison_group.samples} images{other.content.qualifier}",
            other.link,
        )
        for other in ranking.other_audits
    ]
    notes = [ranking.describe_paper_attacks()]
    return _format_caption(audit.title + audit.qualifier, ranking.link, notes, other_links)
