"""Verifies the declarations of a user's defense, on which the protocol relies."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from copy import deepcopy

import torch
from torch import Tensor, nn

from gcdbench.defenses.base import Defense
from gcdbench.defenses.pipeline import DefensePipeline
from gcdbench.errors import InputError
from gcdbench.randomness import StreamId, Streams
from gcdbench.runtime.classifier import Classifier
from gcdbench.runtime.compilation import verify_compilable_calls

PAIR_COUNT, BISECTION_STEPS = 4, 12
BURST_SIZE, BURST_BATCH_SIZE, MAX_BURST_ELEMENT_COUNT = 1000, 50, 2**26
TIE_TOLERANCE = 1e-3  # relative to the logits' standard deviation; rounding can swap closer classes


def check_stateless(defense: Defense, model: Classifier, images: Tensor) -> None:
    """Raise InputError if the scores depend on more than the image, `rng` and a gate's history.

    Undeclared randomness and undeclared state have the same symptom: the same queries in another
    order get other scores. A few `images` suffice.
    """
    if not _should_check_defense(defense, model, images):
        return
    with _use_deterministic_model(model, images) as test_model:
        batches = _bisect_to_boundary(test_model, images)
        defense_copy = defense
        with suppress(TypeError, RuntimeError):  # an attribute cannot be copied
            defense_copy = deepcopy(defense)
        forward_scores = [_sample_scores(defense_copy, test_model, batch) for batch in batches]
        reversed_scores = [_sample_scores(defense, test_model, batch) for batch in batches[::-1]]
        reversed_scores.reverse()
        if defense.gates:  # two empty histories must give the same decisions
            forward_scores.append(_query_with_empty_history(defense, test_model, batches))
            reversed_scores.append(_query_with_empty_history(defense, test_model, batches))
    is_order_independent = _are_scores_close(torch.cat(forward_scores), torch.cat(reversed_scores))
    if not is_order_independent or _changes_after_burst(defense_copy, model, images):
        raise InputError(
            f"{type(defense).__name__} returned different scores for the same query and seed, so "
            "it has undeclared randomness or state. For noise, declare `random = True` and draw "
            "only from `rng`. For a stateful defense, subclass gcdbench.defenses.Gate, and keep no "
            "state on `self`."
        )


def check_compilable(defense: Defense, model: Classifier, images: Tensor) -> None:
    """Raise InputError if a function that the defense calls contradicts `allow_compilation`."""
    if _should_check_defense(defense, model, images):
        with _use_deterministic_model(model, images) as test_model:
            batch = torch.cat([images[:PAIR_COUNT], 1 - images[:1]]).to(model.device)
            batches = batch, batch.flip(0) / 2
            verify_compilable_calls(
                lambda index: _query_with_empty_history(
                    defense, test_model, [batches[index]], index
                )
            )


def check_preserves_label(defense: Defense, model: Classifier, images: Tensor) -> None:
    """Raise InputError for a false `preserves_label`, by testing near the decision boundary."""
    if not (defense.preserves_label and _should_check_defense(defense, model, images)):
        return
    with _use_deterministic_model(model, images) as test_model:
        for seed, batch in enumerate(_bisect_to_boundary(test_model, images)):
            scores = _sample_scores(defense, test_model, batch, seed)
            require_same_labels(defense, scores, test_model(batch))


def require_same_labels(defense: Defense, scores: Tensor, logits: Tensor) -> None:
    """Raise InputError unless `scores` and `logits`, both [N,K], have one argmax up to ties."""
    logit_gap = logits.amax(1) - logits.gather(1, scores.argmax(1, keepdim=True))[:, 0]
    if (logit_gap > TIE_TOLERANCE * logits.std(1).clamp(1, 10)).any():
        raise InputError(
            f"{type(defense).__name__} declares `preserves_label = True`, but it served a label "
            "other than the model's. Remove the declaration."
        )


def _should_check_defense(defense: Defense, model: Classifier, images: Tensor) -> bool:
    """Skip built-in defenses, and those that need a model which the stub has replaced."""
    if defense.is_builtin:
        return False
    with _use_deterministic_model(model, images) as test_model:
        try:
            defense.check(test_model)
            if test_model is not model:
                _query_with_empty_history(defense, test_model, [images[:1].to(model.device)])
        except (InputError, RuntimeError):  # the stub lacks a layer, or has other shapes
            return False
    return True


def _are_scores_close(first_scores: Tensor, second_scores: Tensor) -> bool:
    return first_scores.allclose(second_scores, 1e-4, 1e-12, equal_nan=True)


def _changes_after_burst(defense: Defense, model: Classifier, images: Tensor) -> bool:
    """Test whether many near-duplicate queries change the scores. A stub model keeps it cheap."""
    image, generator = images[:1].to(model.device), torch.Generator().manual_seed(0)
    with torch.no_grad(), suppress(Exception):  # the defense may need the real model
        defense.check(stub_model := _build_stub_model(model, images))
        initial_scores = _sample_scores(defense, stub_model, image)
        query_count = min(BURST_SIZE, MAX_BURST_ELEMENT_COUNT // image.numel())
        for _ in range(query_count // BURST_BATCH_SIZE):
            noise = torch.rand(BURST_BATCH_SIZE, *image.shape[1:], generator=generator).to(image)
            _sample_scores(defense, stub_model, image.lerp(noise, 1e-3))
        return not _are_scores_close(initial_scores, _sample_scores(defense, stub_model, image))
    return False


def _sample_scores(defense: Defense, model: Classifier, images: Tensor, seed: int = 0) -> Tensor:
    rng = Streams.from_seed(seed, StreamId.DEFENSE, range(len(images)), model.device)
    pipeline = DefensePipeline(defense, model)
    return pipeline.sample_scores(pipeline.prepare(images.clone()), rng)


def _query_with_empty_history(
    defense: Defense, model: Classifier, batches: list[Tensor], seed: int = 0
) -> Tensor:
    images = torch.cat(batches)
    rng = Streams.from_seed(seed, StreamId.DEFENSE, range(len(images)), model.device)
    pipeline = DefensePipeline(defense, model)
    return pipeline.query(images, rng, [pipeline.create_history()] * len(images))


def _bisect_to_boundary(model: Classifier, images: Tensor) -> list[Tensor]:
    """Return batches that converge to the decision boundary, as an attack's queries do."""
    inside_points = images[:PAIR_COUNT].to(model.device)
    noise = torch.rand(inside_points.shape, generator=torch.Generator().manual_seed(0))
    candidates = torch.cat([inside_points, noise.to(inside_points)])
    candidate_labels = model(candidates).argmax(1)
    labels = candidate_labels[: len(inside_points)]
    outside_points = candidates[(candidate_labels != labels[:, None]).byte().argmax(1)]
    batches = [inside_points]
    for _ in range(BISECTION_STEPS):
        batches.append(midpoint := (inside_points + outside_points) / 2)
        is_inside = (model(midpoint).argmax(1) == labels)[:, None, None, None]
        inside_points = midpoint.where(is_inside, inside_points)
        outside_points = outside_points.where(is_inside, midpoint)
    return batches


@contextmanager
def _use_deterministic_model(model: Classifier, images: Tensor) -> Iterator[Classifier]:
    """Substitute a stub for a random model, and for a function, whose calls may cost money."""
    if model.random or not isinstance(model.network, nn.Module):
        model = _build_stub_model(model, images)
    with torch.no_grad(), model.use_eager_backend():
        yield model


@torch.no_grad()
def _build_stub_model(model: Classifier, images: Tensor) -> Classifier:
    """Build a linear model whose logits have a typical magnitude."""
    head = nn.utils.skip_init(nn.Linear, 16 * images.shape[1], model.classes)
    head.weight.normal_(0, 3, generator=torch.Generator().manual_seed(0))
    head.weight.sub_(head.weight.mean(1, keepdim=True))
    head.bias.zero_()
    network = nn.Sequential(nn.AdaptiveAvgPool2d(4), nn.Flatten(), head).eval().to(model.device)
    return Classifier(network, images[:PAIR_COUNT], "logits", fast=False)
