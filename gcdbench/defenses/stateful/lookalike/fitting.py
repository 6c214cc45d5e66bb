"""Fits Lookalike's gates: half of the held-out images train them, and half set the thresholds."""

from collections.abc import Callable
from functools import partial
from math import exp, log, tanh
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from gcdbench.data.images import ImageSet, Indices, Subset
from gcdbench.defenses.stateful.lookalike.augmentation import Augmenter
from gcdbench.defenses.stateful.lookalike.features import extract_features, extract_probe_features
from gcdbench.defenses.stateful.lookalike.gates import (
    JOINT_RANK,
    NEIGHBOR_RANKS,
    SIMILARITY_WEIGHT,
    Outline,
    Recognition,
    append_mahalanobis,
    compute_thumbnails,
    run_detector,
)
from gcdbench.runtime.classifier import Classifier

AUGMENTATIONS_PER_IMAGE, TEXTURES_PER_IMAGE = 3, 4
EMBEDDING_SIZE = 256
DETECTOR_WIDTH, DETECTOR_STEP_COUNT, DETECTOR_BATCH_SIZE = 64, 500, 256
# Each test's fraction of the false positives. Near-duplicates fail several, so the sum exceeds 1.
THUMBNAIL_FRACTION, ANOMALY_FRACTION, JOINT_FRACTION = 0.08, 0.3, 0.4
RANK_FRACTIONS = 0.22, 0.07, 0.07, 0.07
MIN_NEAREST_COSINE_THRESHOLD = 0.6  # benign pairs reach it too rarely for a small set to show it
DUPLICATE_DISTANCE = 1e-3  # between thumbnails
NEAR_DUPLICATE_RATIO = 0.25  # of the median nearest-neighbor distance
MIN_TAIL_SIZE = 10  # the number of extreme values from which a threshold is estimated


def deduplicate_images(model: Classifier, images: ImageSet) -> ImageSet:
    """Drop duplicates and near-duplicates, which would inflate the similarity thresholds."""
    ids = np.arange(len(images))
    thumbnails = _load_thumbnails(model, images, ids)
    index_blocks = torch.tensor(ids).split(512)
    distances = torch.cat(
        [_compute_nearest_earlier_distances(thumbnails, rows) for rows in index_blocks]
    )
    min_distance = DUPLICATE_DISTANCE
    if len(distinct_distances := distances[distances > DUPLICATE_DISTANCE]) > 2:
        min_distance = NEAR_DUPLICATE_RATIO * float(distinct_distances.median())
    return Subset(images, ids[(distances > min_distance).numpy()])


def _compute_nearest_earlier_distances(thumbnails: Tensor, rows: Tensor) -> Tensor:
    is_later = rows[:, None] <= torch.arange(len(thumbnails))
    return torch.cdist(thumbnails[rows], thumbnails).masked_fill(is_later, torch.inf).amin(1)


def fit_gates(
    model: Classifier,
    held_out_images: ImageSet,
    layer_names: tuple[str, ...],
    capacity: int,
    false_positive_rate: float,
    eps: float,
    seed: int,
) -> tuple[Outline, Recognition]:
    """Fit both gates for `false_positive_rate` (a fraction) with a history of `capacity`."""

    def compute_features(ids: Indices, transform: Callable[[Tensor], Tensor]) -> list[Tensor]:
        batches = (
            transform(held_out_images.load(batch_ids)).to(model.device)
            for batch_ids in _split_batches(model, ids)
        )
        outputs = (extract_features(model, layer_names, batch) for batch in batches)
        return [torch.cat(tensors) for tensors in zip(*outputs, strict=True)]

    ids = np.random.default_rng(seed).permutation(len(held_out_images))
    train_ids, augmenter = ids[: len(ids) // 2], Augmenter(seed)
    model.hint_workload(
        len(ids) + (1 + AUGMENTATIONS_PER_IMAGE + TEXTURES_PER_IMAGE) * len(train_ids)
    )
    logits, benign_features = compute_features(ids, torch.clone)
    _, mirrored_features = compute_features(train_ids, lambda x: x.flip(3))
    _, augmented_features = compute_features(
        np.tile(train_ids, AUGMENTATIONS_PER_IMAGE), augmenter.augment_images
    )
    _, textured_features = compute_features(
        np.tile(train_ids, TEXTURES_PER_IMAGE), partial(augmenter.add_texture, eps=eps)
    )
    train_features = benign_features[: len(train_ids)]
    recognition = Recognition(
        capacity=capacity,
        layers=layer_names,
        shape=tuple(model.examples.shape[1:]),
        probed=extract_probe_features(model, layer_names),
        **_fit_feature_models(
            train_features, mirrored_features, augmented_features, textured_features, seed
        ),
    )
    fingerprints = recognition.embed_features(logits, benign_features)
    return (
        _fit_outline(_load_thumbnails(model, held_out_images, ids), capacity, false_positive_rate),
        _fit_thresholds(recognition, fingerprints, false_positive_rate),
    )


def _split_batches(model: Classifier, ids: Indices) -> list[Indices]:
    return np.array_split(ids, -(-len(ids) // model.slot_count))


def _load_thumbnails(model: Classifier, images: ImageSet, ids: Indices) -> Tensor:
    return torch.cat(
        [compute_thumbnails(images.load(batch_ids)) for batch_ids in _split_batches(model, ids)]
    )


def _fit_feature_models(
    benign_features: Tensor,
    mirrored_features: Tensor,
    augmented_features: Tensor,
    textured_features: Tensor,
    seed: int,
) -> dict[str, Any]:
    center, scale = benign_features.mean(0), benign_features.std(0) + 1e-3
    benign_features, mirrored_features, augmented_features, textured_features = (
        (features - center) / scale
        for features in (benign_features, mirrored_features, augmented_features, textured_features)
    )
    whitening = _fit_whitening(benign_features, 0.01)
    # Without the mirrored images, any image outside the whitening's fit would be an outlier.
    unperturbed_features = torch.cat([benign_features, mirrored_features])
    detector = _train_detector(
        append_mahalanobis(unperturbed_features @ whitening),
        append_mahalanobis(textured_features @ whitening),
        seed,
    )
    variant_features = torch.cat(
        [mirrored_features, augmented_features, textured_features[: len(benign_features)]]
    )
    projection = _fit_projection(
        benign_features, variant_features.unflatten(0, (-1, len(benign_features)))
    )
    return {
        "centre": center,
        "projection": projection / scale[:, None],
        "whitening": whitening / scale[:, None],
        "detector": detector,
    }


def _fit_whitening(features: Tensor, variance_floor: float) -> Tensor:
    """Return [D,D]. The variance floor rises as the number of rows falls relative to D."""
    variances, directions = torch.linalg.eigh(
        features.T.double() @ features.double() / len(features)
    )
    variance_floor += 0.2 * (features.shape[1] / len(features)) ** 2
    variance_floor *= float(variances.mean())
    return (directions / (variances.clamp_min(0) + variance_floor + 1e-12).sqrt()).float()


def _fit_projection(benign_features: Tensor, variant_features: Tensor) -> Tensor:
    """Run linear discriminant analysis; one class per image of `variant_features` [V,N,D]."""
    within_class_whitening = _fit_whitening(
        (variant_features - benign_features).flatten(0, 1), 0.001
    )
    samples = torch.cat([benign_features, *variant_features]) @ within_class_whitening
    return within_class_whitening @ _fit_whitening(samples, 0.001)[:, -EMBEDDING_SIZE:]


def _train_detector(
    benign_features: Tensor, perturbed_features: Tensor, seed: int
) -> tuple[Tensor, ...]:
    generator, feature_count = torch.Generator().manual_seed(seed), benign_features.shape[1]
    shapes = (DETECTOR_WIDTH, feature_count), (DETECTOR_WIDTH,), (1, DETECTOR_WIDTH), (1,)
    weights = tuple(0.03 * torch.randn(shape, generator=generator) for shape in shapes)
    optimizer = torch.optim.AdamW([weight.requires_grad_() for weight in weights], weight_decay=1.0)

    def sample_log_odds(inputs: Tensor) -> Tensor:
        batch = inputs[torch.randint(len(inputs), (DETECTOR_BATCH_SIZE,), generator=generator)]
        dropout_mask = torch.rand(batch.shape, generator=generator) > 0.1
        return run_detector(weights, batch * dropout_mask / 0.9)

    with torch.enable_grad():
        for step in range(DETECTOR_STEP_COUNT):
            optimizer.param_groups[0]["lr"] = 4e-3 * (1 - step / DETECTOR_STEP_COUNT)
            optimizer.zero_grad()
            # False positives weigh more: only the upper tail of the benign log odds matters.
            benign_loss = 5 * F.softplus(sample_log_odds(benign_features))
            (benign_loss + F.softplus(-sample_log_odds(perturbed_features))).mean().backward()
            optimizer.step()
    return tuple(weight.detach() for weight in weights)


def _fit_outline(thumbnails: Tensor, capacity: int, false_positive_rate: float) -> Outline:
    def compute_similarity(queries: Tensor, history: Tensor) -> Tensor:
        return -torch.cdist(queries, history).clamp_min(1e-3).log()

    (threshold,) = _estimate_rank_thresholds(
        thumbnails, capacity, compute_similarity, {1: THUMBNAIL_FRACTION * false_positive_rate}
    )
    return Outline(capacity=capacity, radius=exp(-threshold), honest=thumbnails[-capacity:].half())


def _fit_thresholds(
    gate: Recognition, fingerprints: Tensor, false_positive_rate: float
) -> Recognition:
    def compute_cosines(queries: Tensor, history: Tensor) -> Tensor:
        return (queries[:, :-1] @ history[:, :-1].T).clamp(-0.999, 0.999)

    def compute_atanh_cosines(queries: Tensor, history: Tensor) -> Tensor:
        return compute_cosines(queries, history).atanh()

    def compute_joint_scores(queries: Tensor, history: Tensor) -> Tensor:
        return queries[:, -1:] + SIMILARITY_WEIGHT * compute_cosines(queries, history)

    # Training images are further apart than new images, and would give too low thresholds.
    calibration_set = fingerprints[len(fingerprints) // 2 :]
    estimate_thresholds = partial(_estimate_rank_thresholds, calibration_set, gate.capacity)
    rates_by_rank = {
        k: fraction * false_positive_rate
        for k, fraction in zip(NEIGHBOR_RANKS, RANK_FRACTIONS, strict=True)
    }
    nearest_threshold, *other_thresholds = map(
        tanh, estimate_thresholds(compute_atanh_cosines, rates_by_rank)
    )
    (joint_threshold,) = estimate_thresholds(
        compute_joint_scores, {JOINT_RANK: JOINT_FRACTION * false_positive_rate}
    )
    anomaly_rate = ANOMALY_FRACTION * false_positive_rate
    fields = {
        "most_suspicion": _estimate_threshold(calibration_set[:, -1], anomaly_rate),
        "most_cosines": (max(nearest_threshold, MIN_NEAREST_COSINE_THRESHOLD), *other_thresholds),
        "most_together": joint_threshold,
        "honest": fingerprints[-gate.capacity :].half(),
    }
    return gate.model_copy(update=fields)


def _estimate_rank_thresholds(
    fingerprints: Tensor,
    capacity: int,
    compute_similarity: Callable[[Tensor, Tensor], Tensor],
    rates_by_rank: dict[int, float],
) -> list[float]:
    """Estimate for each k the threshold that a benign k-th neighbor exceeds at its rate.

    The neighbors are those in a full history. If `fingerprints` fill only half of it, rank k is
    estimated by rank k/2, and a single match is half as likely.
    """
    history = fingerprints[: capacity + 1]
    fill_ratio = (len(history) - 1) / capacity
    ranks = [min(max(1, round(k * fill_ratio)), len(history) - 1) for k in rates_by_rank]
    top_similarities = []
    for batch_ids in torch.arange(len(fingerprints)).split(512):
        is_self = batch_ids[:, None] == torch.arange(len(history))
        similarities = compute_similarity(fingerprints[batch_ids], history)
        top_similarities.append(similarities.masked_fill(is_self, -torch.inf).topk(max(ranks))[0])
    rank_rates = zip(ranks, rates_by_rank.items(), strict=True)
    return [
        _estimate_threshold(torch.cat(top_similarities)[:, rank - 1], rate * min(1, k * fill_ratio))
        for rank, (k, rate) in rank_rates
    ]


def _estimate_threshold(samples: Tensor, rate: float) -> float:
    """Estimate the value that is exceeded at `rate`, by an exponential fit to the upper tail."""
    tail_size = min(len(samples) - 1, max(MIN_TAIL_SIZE, round(2 * rate * len(samples))))
    tail_samples = samples.topk(tail_size + 1).values
    mean_excess = (tail_samples[:-1] - tail_samples[-1]).mean()
    return float(tail_samples[-1] + mean_excess * log(tail_size / (rate * len(samples))))
