"""The Python API for one attack on one defense, and for a defense's utility cost."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from gcdbench.attacks import Attack, Square
from gcdbench.data.arrays import validate_labels
from gcdbench.data.images import ImageSet, build_image_set
from gcdbench.defenses import Defense, NoDefense
from gcdbench.engine import loop
from gcdbench.engine.evidence import Evidence
from gcdbench.engine.pool_selection import PoolSource, PublicModel
from gcdbench.engine.scheduler import ImageResult
from gcdbench.engine.slot_block import AttackRequest
from gcdbench.engine.surrogates import validate_surrogates
from gcdbench.engine.trial import ProtocolName, Trial, prepare_trial, validate_defense
from gcdbench.errors import InputError
from gcdbench.metrics.utility_cost import count_utility_cost_requests, measure_utility_cost
from gcdbench.models.base import print_request_estimate
from gcdbench.models.endpoint import EndpointError, replay_responses
from gcdbench.models.public_model import DEFAULT_PUBLIC_MODEL
from gcdbench.runtime.context import EvaluationContext, open_evaluation_context
from gcdbench.runtime.modules import Network
from gcdbench.runtime.outputs import Outputs
from gcdbench.storage.rows import rows_to_frame, summarize_rows

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(repr=False)
class Result:
    """The result of `evaluate`.

    Attributes:
        trial: The defense, attack, query budget, seed, bit depth and protocol that were used.
        rows: One row per image, in input order, with the columns of `rows.csv`.
        calls: The number of queries that were counted against the budget (`billed`), spent on
            `clean` images, and spent on `confirming` successes; and the number of images that the
            model `evaluated`.
    """

    trial: Trial
    rows: pd.DataFrame
    calls: dict[str, int]
    _images: ImageSet
    _successes: list[ImageResult]

    @cached_property
    def summary(self) -> dict[str, float]:
        """The metrics of `summary.csv`, such as `asr`, its interval and `avg_queries`."""
        return summarize_rows(self.rows)

    @property
    def asr(self) -> float:
        """The attack success rate, in percent of the attacked images; NaN if there were none."""
        return self.summary["asr"]

    @cached_property
    def adversarial(self) -> Tensor:
        """The adversarial examples, float32 [N,C,H,W]; the clean image where there is none."""
        images = self._images.load(np.arange(len(self._images)))
        images[self.evidence.image] = self.evidence.adversarial
        return images

    @cached_property
    def evidence(self) -> Evidence:
        """The successes, with their served scores, in a form that can be saved and verified."""
        return Evidence.from_results(self.trial, self._images, self._successes)

    def __repr__(self) -> str:
        template = "Result(asr={asr:.1f} [{asr_low:.1f}, {asr_high:.1f}], attacked={attacked})"
        return template.format(**self.summary)

    def _repr_html_(self) -> str:
        return import_notebook().render_result_html(self.rows)

    def plot_curves(self) -> "Figure":
        """Plot the attack success rate against the query count.

        Returns:
            A matplotlib figure.
        """
        return import_notebook().plot_result_curve(self.rows, self.trial.queries)

    def plot_examples(self) -> "Figure":
        """Plot the first adversarial examples beside their clean images.

        Returns:
            A matplotlib figure.
        """
        evidence, class_names = self.evidence, self._images.class_names
        labels = self._images.labels[evidence.image]
        predictions = evidence.scores.argmax(1) if len(labels) else labels
        tensors = evidence.clean, evidence.adversarial, labels, predictions
        return import_notebook().plot_result_examples(
            *(tensor.numpy() for tensor in tensors), class_names
        )


def import_notebook() -> Any:
    """Import the display module on first use, since matplotlib is slow to import."""
    from gcdbench.report.documents import notebook

    return notebook


def build_model_image_set(model: Network, images: Any, labels: Any) -> ImageSet:
    """Return the images as an `ImageSet`, with its classes matched to the model's class names."""
    return build_image_set(images, labels, getattr(model, "class_names", None))


def count_calls(rows: pd.DataFrame, context: EvaluationContext) -> dict[str, int]:
    """Return the counts of `Result.calls`."""
    return {
        "billed": int(rows.queries.sum()),
        "clean": len(context.images),
        "confirming": int(rows.confirm_draws.sum()),
        "evaluated": context.model.evaluation_count,
    }


def evaluate(
    model: Network,
    images: Any,
    labels: Any = None,
    *,
    defense: Defense | None = None,
    attack: Attack | None = None,
    queries: int = 1000,
    seed: int = 0,
    targeted: bool = False,
    targets: Any = None,
    bits: int | None = None,
    protocol: ProtocolName = "strict",
    surrogates: Sequence[nn.Module] = (),
    pool: Any = None,
    public_model: PublicModel = DEFAULT_PUBLIC_MODEL,
    outputs: Outputs | None = None,
    device: str | torch.device | None = None,
    batch_size: int | None = None,
    fast: bool = True,
) -> Result:
    """Run one attack on each image that is classified correctly.

    Args:
        model: An `nn.Module`, a function or an `Endpoint` that maps images [N,C,H,W] in [0,1] to
            logits [N,K]. A module runs in eval mode, and is left unchanged.
        images: A tensor or array [N,C,H,W], as floats in [0,1] or as uint8; a list of PIL images;
            or a `Dataset` or `DataLoader` of (image, label) pairs or of dicts with such keys. Rows
            follow the dataset's order, even if the loader shuffles. An `ImageFolder`'s directories
            map to class indices as on the command line, by the model's `class_names`. It keeps its
            own labels if it has a `target_transform`, or if its numbers or synsets do not fit a
            model with exactly its classes. For 16-bit files, give it `loader=PIL.Image.open`.
        labels: The class indices [N] or one-hot rows; None if `images` provides them.
        defense: The defense in front of the model; None for no defense.
        attack: The attack, which also sets the norm and ε. By default `Square()`.
        queries: The query budget per image.
        seed: The seed of all random draws.
        targeted: Whether a success must reach a target class, by default a random one.
        targets: The target classes [N], each other than the label. It implies `targeted`.
        bits: The bit depth to which queries are rounded. By default 8 for a model that takes
            bytes, such as an `Endpoint`, and otherwise no rounding.
        protocol: "strict" judges every query, and confirms a success under noise. "paper" follows
            the paper's code, defects included: after each iteration it judges one answer for the
            attack's current point. docs/protocol.md defines both.
        surrogates: The attacker's own models for the same classes, for transfer attacks.
        pool: Unlabelled images for `Distill`, in any form that `images` may have. It queries the
            first ones that are not attacked, up to 90% of `queries`.
        public_model: The pretrained model that `Distill` fine-tunes: a timm name or directory, a
            ResNet-18 weights file, or a module from [N,3,H,W] in [0,1] to features [N,F].
        outputs: What the model returns, if not logits: `probabilities` or `class_of_K`. A suffix
            `:NAME` selects one of several outputs.
        device: The device to run on. By default the model runs where its weights are.
        batch_size: The maximum number of images per model call. By default it is chosen from the
            image size.
        fast: Whether an accelerated backend may run the model.

    Returns:
        The rows of all N images, the success rate and the adversarial examples.

    Raises:
        InputError: An argument is invalid, or the attack or the defense does not apply to the
            model. It is raised before the attack starts.
        EndpointError: An endpoint failed or reached `max_requests`. The same call with the same
            `Endpoint` object resumes, and replays the responses that it has received.
    """
    trial = Trial(
        defense=defense or NoDefense(),
        attack=attack or Square(),
        queries=queries,
        seed=seed,
        targeted=targeted or targets is not None,
        bits=bits,
        protocol=protocol,
    )
    dataset = build_model_image_set(model, images, labels)
    image_count = len(dataset)
    if targets is not None:
        targets = validate_labels(targets, image_count, "targets")
    pool_source = PoolSource.from_arguments(public_model, pool, dataset, trial.queries)
    trial = pool_source.attach_pool(trial, dataset, image_count)
    print_request_estimate(model, image_count + trial.count_max_requests(image_count))
    with (
        replay_responses(model, None),
        open_evaluation_context(model, dataset, outputs, device, batch_size, fast) as context,
    ):
        surrogate_models = validate_surrogates(surrogates, context)
        trial = prepare_trial(trial, context.model, surrogate_models)
        if targets is not None:
            _validate_targets(targets, dataset.labels, context.model.classes)
        context.check_accuracy(image_count)
        request = AttackRequest(trial, np.arange(image_count), surrogate_models)
        results = _run_attack(context, request, targets)
    rows = rows_to_frame(result.row for result in results)
    if (outside_count := rows.outside.sum()) and not trial.attack.probes_outside:
        warnings.warn(
            f"{outside_count} of {rows.queries.sum()} queries lay outside the threat model's "
            "ε-ball, where none is a success. Use self.threat.project(s.clean, points).",
            stacklevel=2,
        )
    successes = [result for result in results if result.row.success]
    return Result(trial, rows, count_calls(rows, context), dataset, successes)


def _validate_targets(targets: Tensor, labels: Tensor, class_count: int) -> None:
    if (is_invalid := (targets >= class_count) | (targets == labels)).any():
        index = int(is_invalid.nonzero()[0])
        raise InputError(
            f"Each target must be a class from 0 to {class_count - 1} other than the label, but "
            f"targets[{index}]={int(targets[index])} and its label is {int(labels[index])}."
        )


def _run_attack(
    context: EvaluationContext, request: AttackRequest, targets: Tensor | None
) -> list[ImageResult]:
    """Return the results in image order. An EndpointError gets the rows that were complete."""
    results: list[ImageResult] = []
    try:
        for step_results in loop.run_attacks(context, [request], targets):
            results += step_results
    except EndpointError as error:
        error.rows = rows_to_frame(
            sorted((result.row for result in results), key=lambda row: row.image)
        )
        raise
    return sorted(results, key=lambda result: result.row.image)


def price(
    model: Network,
    images: Any,
    labels: Any = None,
    *,
    defense: Defense | None,
    seed: int = 0,
    outputs: Outputs | None = None,
    device: str | torch.device | None = None,
    batch_size: int | None = None,
) -> dict[str, float]:
    """Measure a defense's utility cost on clean images.

    Args:
        model: An `nn.Module`, a function or an `Endpoint` that maps images [N,C,H,W] in [0,1] to
            logits [N,K]. A module runs in eval mode, and is left unchanged.
        images: [N,C,H,W] in [0,1], or any other form that `evaluate` accepts.
        labels: The class indices [N]; None if `images` provides them.
        defense: The defense to measure; None for the undefended model.
        seed: The seed of a random defense's draws.
        outputs: What the model returns, if not logits: `probabilities` or `class_of_K`. A suffix
            `:NAME` selects one of several outputs.
        device: The device to run on. By default the model runs where its weights are.
        batch_size: The maximum number of images per model call. By default it is chosen from the
            image size.

    Returns:
        The metrics that docs/protocol.md defines, such as `accuracy`, `acc_drop`, `ece`, `l1_avg`,
        `refused` and `latency`. Rates are in percent.

    Raises:
        InputError: An argument is invalid, or the defense does not apply to the model.
        EndpointError: An endpoint failed or reached `max_requests`; see `evaluate`.
    """
    defense, dataset = defense or NoDefense(), build_model_image_set(model, images, labels)
    print_request_estimate(model, count_utility_cost_requests(len(dataset)))
    with (
        replay_responses(model, None),
        open_evaluation_context(model, dataset, outputs, device, batch_size) as context,
    ):
        validate_defense(defense, context.model)
        context.check_accuracy(len(dataset))
        return measure_utility_cost(context, defense, len(dataset), seed)
