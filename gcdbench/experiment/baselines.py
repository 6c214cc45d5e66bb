"""Supplies a command that has `baselines` with the results that ship with the package.

They are matched by the reuse rules of a store: on the weights, images, methods, seed and protocol,
none of which depends on the machine. Whatever does not match is computed.
"""

from dataclasses import replace
from functools import cache

from gcdbench.defenses.pipeline import DefensePipeline
from gcdbench.experiment.reuse import ResultLocation, ResultResolver
from gcdbench.experiment.row_conversion import convert_row
from gcdbench.experiment.run_writer import RunWriter
from gcdbench.experiment.task import Task
from gcdbench.metrics.utility_cost import measure_latency_ratio
from gcdbench.storage.archive import Archive, read_archive
from gcdbench.storage.catalog import CONFIG_DIRECTORY
from gcdbench.storage.rows import frame_to_rows

# The wheel holds `results/` beside `configs/`, as a checkout does.
BASELINES_PATH = CONFIG_DIRECTORY.parent / "results/cifar10/baselines.tar.xz"

read_cached_archive = cache(read_archive)


def copy_shipped_rows(writer: RunWriter) -> None:
    """Add the shipped rows that a run lacks, cut to its images and its query budget."""
    task, archive = writer.task, _get_archive(writer.task, writer.location)
    if task.save_adversarial or not archive.runs:  # no adversarial example is shipped
        return
    location = replace(writer.resolver, manifests=archive.manifests).locate_run(task)
    for path, manifest in location.compatible_manifests.items():
        rows = archive.runs[path].rows
        converted_rows = (
            convert_row(row, manifest["repeats"], writer.trial)
            for row in frame_to_rows(rows[rows.image.isin(writer.get_pending_indices())])
        )
        writer.add_rows(
            [row for row in converted_rows if not row.stopped],
            [f"{device} (shipped with gcdbench)" for device in manifest["computed_on"]],
        )


def load_shipped_cost(
    resolver: ResultResolver, task: Task, location: ResultLocation
) -> dict[str, float] | None:
    """Return the shipped utility cost for `location`, with the latency on this machine."""
    shipped_resolver = replace(resolver, manifests=_get_archive(task, location).manifests)
    sample_count = location.manifest["samples"]
    manifests = shipped_resolver.locate_utility_cost(task, sample_count).compatible_manifests
    if not manifests:
        return None
    context = resolver.resources.context
    pipeline = DefensePipeline(resolver.defense, context.model)
    latency = measure_latency_ratio(context, pipeline, sample_count)
    return next(iter(manifests.values()))["price"] | {"latency": latency}


def _get_archive(task: Task, location: ResultLocation) -> Archive:
    """Return the shipped results, or none if the result at `location` belongs to a rerun."""
    if task.baselines and not location.manifest["rerun"]:
        return read_cached_archive(BASELINES_PATH)
    return Archive({}, {})
