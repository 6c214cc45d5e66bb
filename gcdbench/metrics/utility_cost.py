"""The utility cost of a defense: its effect on the responses to benign queries."""

from collections.abc import Callable, Iterator
from time import perf_counter

import numpy as np
import torch
from torch import Tensor

from gcdbench.data.images import Indices
from gcdbench.defenses import Defense
from gcdbench.defenses.pipeline import DefensePipeline
from gcdbench.defenses.stateful.history import QueryHistory
from gcdbench.defenses.validation import require_same_labels
from gcdbench.errors import InputError
from gcdbench.models.endpoint import bypass_replay
from gcdbench.progress import track_stage
from gcdbench.randomness import StreamId, Streams
from gcdbench.runtime.classifier import Classifier
from gcdbench.runtime.context import EvaluationContext

SAMPLES_PER_IMAGE = 10  # for a random defense
EXTRA_REQUEST_COUNT = 250  # for the behavior checks, the timing and the example images
CALIBRATION_BIN_COUNT = 15
TOP_K = 5
TIMED_IMAGE_COUNT, TIMING_REPEAT_COUNT = 32, 3


def measure_utility_cost(
    context: EvaluationContext, defense: Defense, image_count: int, seed: int
) -> dict[str, float]:
    """Measure the utility cost on the first `image_count` clean images.

    Rates are percentages, as docs/protocol.md defines them. All metrics except `refused` are
    computed over the accepted images.
    """
    max_query_count = count_utility_cost_queries(defense, context.model, image_count)
    with torch.inference_mode(), track_stage("utility cost", max_query_count, context.model):
        return _compute_metrics(context, defense, image_count, seed)


def _compute_metrics(
    context: EvaluationContext, defense: Defense, image_count: int, seed: int
) -> dict[str, float]:
    pipeline = DefensePipeline(defense, context.model)
    accepted_mask = _compute_accepted_mask(context, pipeline, image_count)
    accepted_mask &= ~context.model.find_rejected(context.logits(image_count))
    if not accepted_mask.any():
        raise InputError(
            f"{type(defense).__name__} rejects all {image_count} benign images. Raise its "
            "thresholds, or fit it on images from this distribution."
        )
    responses = _sample_responses(context, pipeline, accepted_mask, seed)
    batch_metrics = [_compute_response_metrics(*response) for response in responses]
    metrics = {
        name: torch.cat([batch[name] for batch in batch_metrics]) for name in batch_metrics[0]
    }
    means = {name: float(values.mean()) for name, values in metrics.items()}
    bin_indices = (
        (metrics["confidence"] * CALIBRATION_BIN_COUNT).long().clamp_max(CALIBRATION_BIN_COUNT - 1)
    )
    calibration_errors = bin_indices.bincount(metrics["correct"] - metrics["confidence"])
    return {
        "clean_samples": image_count,
        "accuracy": 100 * means["correct"],
        "undefended_accuracy": 100 * means["undefended_correct"],
        "acc_drop": 100 * float((metrics["undefended_correct"] - metrics["correct"]).mean()),
        "ece": 100 * float(calibration_errors.abs().sum()) / len(bin_indices),
        "brier": means["brier"],
        "l1_min": float(metrics["l1"].min()),
        "l1_avg": means["l1"],
        "l1_max": float(metrics["l1"].max()),
        "l1_std": float(metrics["l1"].std(correction=0)),
        "top5_agreement": 100 * means["top5"],
        "zeros": 100 * means["zeros"],
        "refused": 100 * float((~accepted_mask).double().mean()),
        "latency": measure_latency_ratio(context, pipeline, image_count),
    }


def count_utility_cost_requests(image_count: int) -> int:
    """Return the most requests that `measure_utility_cost` sends for `image_count` images."""
    return SAMPLES_PER_IMAGE * image_count + EXTRA_REQUEST_COUNT


def count_utility_cost_queries(defense: Defense, model: Classifier, image_count: int) -> int:
    """Return the model evaluations of `measure_utility_cost`, besides the cached clean pass."""
    pass_count = len(defense.gates)
    if not defense.score_stages[0].uses_only_logits:
        pass_count += SAMPLES_PER_IMAGE if defense.random else 1
    timed_image_count = min(image_count, model.micro_batch_size, TIMED_IMAGE_COUNT)
    return pass_count * image_count + 2 * TIMING_REPEAT_COUNT * timed_image_count


def _compute_accepted_mask(
    context: EvaluationContext, pipeline: DefensePipeline, image_count: int
) -> Tensor:
    """Return a mask [N] of the images that pass the gates when one client sends all in order."""
    if not pipeline.gates:
        return torch.ones(image_count, dtype=torch.bool)
    model, history, masks = context.model, _create_prefilled_history(pipeline), []

    def make_zero_scores(rows: Indices) -> Tensor:
        return torch.zeros(len(rows), model.classes, dtype=torch.float64)

    for image_indices in context.iterate_batches(image_count):
        images = context.images.load(image_indices).to(model.device)
        scores = pipeline.apply_gates(images, [history] * len(image_indices), make_zero_scores)
        masks.append(~scores[:, 0].cpu().isnan())
    return torch.cat(masks)


def _create_prefilled_history(pipeline: DefensePipeline) -> QueryHistory:
    history = pipeline.create_history()
    history.prefill_benign_fingerprints()
    return history


def _sample_responses(
    context: EvaluationContext, pipeline: DefensePipeline, accepted_mask: Tensor, seed: int
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Yield (served scores, undefended logits, labels) for each batch and sample."""
    defense, model, image_count = pipeline.defense, context.model, len(accepted_mask)
    logits, sample_count = context.logits(image_count), SAMPLES_PER_IMAGE if defense.random else 1
    has_same_logits = pipeline.uses_only_logits or not model.random
    model.hint_workload(image_count * sample_count)
    for image_indices in context.iterate_batches(image_count):
        rng = Streams.from_seed(seed, StreamId.CLEAN, image_indices, model.device)
        if pipeline.uses_only_logits:
            prepared_inputs = logits[image_indices].to(model.device)
        else:
            prepared_inputs = pipeline.prepare(context.images.load(image_indices).to(model.device))
        for _ in range(sample_count):
            scores = pipeline.sample_scores(prepared_inputs, rng).cpu()
            is_answered = accepted_mask[image_indices] & ~scores[:, 0].isnan()
            if defense.preserves_label and not defense.is_builtin and has_same_logits:
                require_same_labels(
                    defense, scores[is_answered], logits[image_indices][is_answered]
                )
            yield (
                scores[is_answered],
                logits[image_indices][is_answered],
                context.images.labels[image_indices][is_answered],
            )


def _compute_response_metrics(scores: Tensor, logits: Tensor, labels: Tensor) -> dict[str, Tensor]:
    k = min(TOP_K, scores.shape[1])
    top_scores, top_classes = scores.topk(k)
    is_in_model_top_k = (top_classes[:, :, None] == logits.topk(k).indices[:, None]).any(2)
    return {
        "correct": (scores.argmax(1) == labels).double(),
        "undefended_correct": (logits.argmax(1) == labels).double(),
        "confidence": top_scores[:, 0],
        "brier": scores.square().sum(1) - 2 * scores.gather(1, labels[:, None])[:, 0] + 1,
        "l1": (scores - logits.softmax(1)).abs().sum(1),
        # A class with score 0 is unranked, however topk breaks the tie.
        "top5": (is_in_model_top_k & (top_scores > 0)).double().mean(1),
        "zeros": (scores == 0).double().mean(1),
    }


@torch.inference_mode()
def measure_latency_ratio(
    context: EvaluationContext, pipeline: DefensePipeline, image_count: int
) -> float:
    """Return the time of a defended batch over that of an undefended one, in eager PyTorch."""
    model = context.model
    image_indices = np.arange(min(image_count, model.micro_batch_size, TIMED_IMAGE_COUNT))
    images = context.images.load(image_indices).to(model.device)
    rng = Streams.from_seed(0, StreamId.CLEAN, image_indices, model.device)

    def time_call(function: Callable[..., Tensor], *arguments: object) -> float:
        start_time = perf_counter()
        function(*arguments).cpu()  # synchronizes with the device
        return perf_counter() - start_time

    def time_both_calls() -> tuple[float, float]:
        histories = [_create_prefilled_history(pipeline)] * len(image_indices)
        return time_call(model, images), time_call(pipeline.query, images, rng, histories)

    with model.use_eager_backend(), bypass_replay(model.network):
        undefended_seconds, defended_seconds = np.min(
            [time_both_calls() for _ in range(TIMING_REPEAT_COUNT)], axis=0
        )
    return float(defended_seconds / undefended_seconds)
