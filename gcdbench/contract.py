"""Contract tests for attacks and defenses. A violation raises AssertionError."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from gcdbench.api.evaluation import evaluate
from gcdbench.attacks import Attack
from gcdbench.data.arrays import convert_to_unit_floats, validate_images
from gcdbench.defenses import Defense
from gcdbench.defenses.placement import move_to_device
from gcdbench.defenses.stateful.lookalike.gates import Outline
from gcdbench.defenses.validation import check_compilable, check_preserves_label, check_stateless
from gcdbench.errors import InputError
from gcdbench.randomness import StreamId, Streams
from gcdbench.runtime.autograd import allow_autograd
from gcdbench.runtime.classifier import Classifier
from gcdbench.runtime.modules import copy_model, prepare_for_inference

IMAGE_COUNT, QUERY_BUDGET = 6, 60


def build_small_network(classes: int = 10, channels: int = 3) -> nn.Sequential:
    """Build a random convolutional network for any image size, with a hidden layer "features"."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        network = nn.Sequential()
        network.features = nn.Sequential(nn.Conv2d(channels, 8, 3, padding=1), nn.ReLU())
        head = nn.Linear(8 * 4 * 4, classes)
        network.head = nn.Sequential(nn.AdaptiveAvgPool2d(4), nn.Flatten(), head)
        nn.init.normal_(head.weight)
    with torch.no_grad():  # center the logits, so that the predictions vary
        head.bias.sub_(network(generate_labeled_images(network, 64, (channels, 8, 8))[0]).mean(0))
    return network.eval()


def build_pool_options(shape: tuple[int, ...] = (3, 8, 8)) -> dict[str, Any]:
    """Build the arguments `pool` and `public_model` of `evaluate`, for images of `shape`."""
    pool = torch.rand(32, *shape, generator=torch.Generator().manual_seed(1))
    return {"pool": pool, "public_model": build_small_network(classes=16)}


def generate_labeled_images(
    network: nn.Module, image_count: int, shape: tuple[int, ...] = (3, 8, 8)
) -> tuple[Tensor, Tensor]:
    """Generate random images [count,*shape], labelled with the network's predictions."""
    images = torch.rand(image_count, *shape, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        return images, network(images.to(next(network.parameters()))).argmax(1).cpu()


class InvertibleQuantizer(Defense):
    """Rounds the input and doubles the logits, for attacks that simulate the defense."""

    def serve(self, model: Classifier, images: Tensor, rng: Streams) -> Tensor:
        """Return the scores [N,K] for `images` rounded to multiples of 1/64."""
        return (2 * model((64 * images).round() / 64)).softmax(1)


def get_required_options(attack: Attack, channels: int = 3) -> dict[str, Any]:
    """Return the arguments of `evaluate` that `attack` needs, against `build_small_network`."""
    match attack.needs:
        case "surrogates":
            surrogate = nn.Sequential(nn.Tanh(), build_small_network(channels=channels))
            return {"surrogates": [surrogate.eval()]}
        case "pool":
            return build_pool_options()
        case "refusals":
            return {"defense": Outline(radius=0.005)}
        case "simulator":
            return {"defense": InvertibleQuantizer()}
    return {}


def check_attack(attack: Attack) -> None:
    """Verify that an attack respects its threat model and is reproducible in any batch.

    Args:
        attack: The attack. It is run for 60 queries on 6 images [3,8,8] of a small network.

    Raises:
        AssertionError: If it queries outside the ε-ball without declaring `probes_outside`, or if
            an image's queries depend on more than that image, its responses and the seed.
    """
    network, attack_name = build_small_network().double(), type(attack).__name__
    images, labels = generate_labeled_images(network, IMAGE_COUNT)
    options = get_required_options(attack)
    options.update(attack=attack, queries=QUERY_BUDGET)

    def run_attack(batch_size: int) -> tuple[Tensor, Tensor]:
        """Return the final points, and the sorted squared norms of all queries."""
        queries: list[Tensor] = []
        hook = network.register_forward_pre_hook(lambda _, x: queries.append(x[0].clone()))
        with hook, _convert_input_errors(), warnings.catch_warnings(action="ignore"):
            result = evaluate(network, images, labels, batch_size=batch_size, **options)
        _assert_contract(
            attack.probes_outside or not result.rows.outside.any(),
            f"{attack_name}.ask() returned {result.rows.outside.sum()} points outside the ε-ball. "
            "Project them, or declare `probes_outside = True` if that is intended.",
        )
        return result.adversarial, torch.cat(queries).square().sum((1, 2, 3)).sort().values

    points, squared_norms = run_attack(IMAGE_COUNT)
    rerun_points, rerun_norms = run_attack(IMAGE_COUNT)
    _assert_contract(
        torch.equal(points, rerun_points) and torch.equal(squared_norms, rerun_norms),
        f"{attack_name} made different queries for the same seed. Draw random numbers only from "
        "`s.rng`.",
    )
    _, unbatched_norms = run_attack(1)
    _assert_contract(
        squared_norms.shape == unbatched_norms.shape
        and torch.allclose(squared_norms, unbatched_norms),
        f"{attack_name} made different queries with batch_size={IMAGE_COUNT} and batch_size=1. An "
        "image's queries must not depend on the other images in its batch.",
    )


@torch.no_grad()
def check_defense(
    defense: Defense, model: nn.Module | None = None, images: Tensor | None = None
) -> None:
    """Verify that a defense serves probabilities and that its declarations are true.

    Args:
        defense: The defense. If it needs to be, it is first fitted on `images`.
        model: A module that returns logits, for a defense that names its layers. By default it is
            a small network with the layers "features" and "head".
        images: [N,C,H,W] in [0,1], of which the first 6 are served. By default they are random,
            of shape [3,8,8].

    Raises:
        AssertionError: If its scores are not a distribution [N,K], depend on more than the image
            and `rng`, or contradict `random`, `preserves_label` or `allow_compilation`.
        InputError: If the defense does not apply to the model.
    """
    network = build_small_network().double() if model is None else copy_model(model)
    images = generate_labeled_images(build_small_network(), 200)[0] if images is None else images
    images = convert_to_unit_floats(validate_images(images))
    classifier = Classifier(prepare_for_inference(network), images[:IMAGE_COUNT], fast=False)
    if defense.needs_fit:
        defense = defense.fit(network, images, classifier(images).argmax(1).cpu())
    _check_fitted_defense(defense, classifier, images[:IMAGE_COUNT].to(classifier.device))


def _check_fitted_defense(defense: Defense, model: Classifier, images: Tensor) -> None:
    method_name = f"{type(defense).__name__}.serve()"
    defense.check(model)
    defense_on_device = move_to_device(defense, model.device)

    def compute_scores(image_indices: list[int], seed: int = 0) -> Tensor:
        rng = Streams.from_seed(seed, StreamId.DEFENSE, image_indices, model.device)
        with allow_autograd(type(defense).__name__):
            return defense_on_device.serve(model, images[image_indices], rng).detach().double()

    image_indices, expected_shape = list(range(len(images))), (len(images), model.classes)
    scores = compute_scores(image_indices)
    _assert_contract(
        scores.shape == expected_shape,
        f"{method_name} returned shape {tuple(scores.shape)}; expected {expected_shape}.",
    )
    sum_error = (scores.sum(1) - 1).abs().max()
    _assert_contract(
        scores.min() >= 0 and sum_error < 1e-5,
        f"{method_name} returned scores that are not a distribution: the minimum is "
        f"{scores.min():.3g}, and the row sums differ from 1 by up to {sum_error:.3g}.",
    )
    max_difference = (scores - compute_scores(image_indices)).abs().max()
    _assert_contract(
        max_difference == 0,
        f"{method_name} returned different scores for the same seed (max difference "
        f"{max_difference:.3g}). Draw random numbers only from `rng`.",
    )
    unbatched_scores = torch.cat([compute_scores([index]) for index in image_indices])
    max_difference = (scores - unbatched_scores).abs().max()
    _assert_contract(
        max_difference <= 1e-3,
        f"{method_name} returned scores that depend on the other images in the batch (max "
        f"difference {max_difference:.3g}).",
    )
    _assert_contract(
        defense.random or torch.equal(scores, compute_scores(image_indices, seed=1)),
        f"{method_name} draws from rng, so the class must declare `random = True`.",
    )
    with _convert_input_errors():
        check_stateless(defense, model, images)
        check_preserves_label(defense, model, images)
        check_compilable(defense, model, images)


@contextmanager
def _convert_input_errors() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise AssertionError(f"Contract violation: {error}") from error


def _assert_contract(condition: object, message: str) -> None:
    if not condition:
        raise AssertionError(f"Contract violation: {message}")
