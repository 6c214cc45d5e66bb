"""Which of a dataset's images a task evaluates."""

from gcdbench.experiment.fitting import count_evaluation_images
from gcdbench.experiment.resources import Resources
from gcdbench.experiment.task import Task

MAX_DEFAULT_CLEAN_SAMPLES = 1000


def count_clean_samples(task: Task, dataset_size: int) -> int:
    requested_count = task.clean_samples or min(10 * task.samples, MAX_DEFAULT_CLEAN_SAMPLES)
    return min(count_evaluation_images(task.defense, dataset_size), requested_count)


def list_image_indices(task: Task) -> list[int]:
    return (isinstance(task.angles, list) and task.angles) or list(range(task.samples))


def count_used_images(task: Task, resources: Resources) -> int:
    """Return how many of the first images are attacked or enter the utility cost."""
    attacked_count = max(list_image_indices(task)) + 1 if task.attack else 0
    return max(attacked_count, count_clean_samples(task, len(resources.images)))
