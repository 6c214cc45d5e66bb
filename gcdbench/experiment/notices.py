"""What a command tells its user about its requests and about reused results."""

from collections.abc import Sequence

from gcdbench.experiment.fingerprints import list_user_classes
from gcdbench.experiment.image_counts import count_clean_samples
from gcdbench.experiment.resources import Resources
from gcdbench.experiment.reuse import ResultLocation, ResultResolver, has_finished
from gcdbench.experiment.stored_results import read_model_manifests
from gcdbench.experiment.task import Task
from gcdbench.metrics.utility_cost import count_utility_cost_requests
from gcdbench.models.base import print_notice, print_request_estimate


def print_command_notices(tasks: Sequence[Task], resources: Resources, request_count: int) -> None:
    """Print, once per model and before its first request, the command's request estimate."""
    if resources.has_printed_notices:
        return
    resources.has_printed_notices, task = True, tasks[0]
    if resources.is_black_box and not (task.reuse or task.rerun):
        manifests = read_model_manifests(task, resources)
        if any(has_finished(path, manifest) for path, manifest in manifests.items()):
            print_notice(
                f"{task.results_dir} holds finished results of this model. A function or an "
                "endpoint can change undetected, so they are computed anew. To reuse them, set "
                "reuse=true (in Python, reuse=True)."
            )
    print_request_estimate(resources.network, request_count)


def estimate_max_requests(tasks: Sequence[Task], dataset_size: int) -> int:
    """Return an upper bound on the requests of `execute_tasks`, excluding confirmation draws."""
    image_count = min(tasks[0].samples, dataset_size)
    budget = sum(task.trial.count_max_requests(image_count) for task in tasks if task.attack)
    clean_request_count = count_utility_cost_requests(count_clean_samples(tasks[0], dataset_size))
    return budget + clean_request_count


def build_reuse_notice(resolver: ResultResolver, location: ResultLocation) -> str:
    """Return a notice if reused results may be stale, and otherwise an empty string."""
    creation_time = min(
        (manifest["created"] for manifest in location.compatible_manifests.values()),
        default=resolver.start_time,
    )
    if creation_time >= resolver.start_time:
        return ""
    if resolver.resources.is_black_box:
        return (
            f"Results from {creation_time[:10]} were reused. They show the model as it "
            "was then. rerun=true computes them anew."
        )
    methods = [location.manifest["defense"], location.manifest.get("attack")]
    if resolver.resources.model_kind == "module" or list_user_classes(methods):
        return (
            "Stored results of your own code were reused, since its source and the "
            "recomputed predictions are unchanged. rerun=true computes them anew."
        )
    return ""
