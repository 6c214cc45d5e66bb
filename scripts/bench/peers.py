"""Comparisons with other libraries and the paper's procedure. Timings include the export."""

from collections.abc import Iterator
from functools import partial
from itertools import starmap

import numpy as np
import torch
from torch import Tensor, nn

from gcdbench import defend, evaluate
from gcdbench.attacks import Square
from gcdbench.defenses import GCD
from scripts.bench.network import convert_to_author_resnet, convert_to_torchvision
from scripts.bench.tools import BenchmarkContext, ResultRow, time_call

EPS, P_INIT = 0.05, 0.05
SQUARE = Square(eps=EPS, p_init=P_INIT)
BASELINE_STEPS = 4
PEER_BATCH_ELEMENTS = 2**22  # torchattacks is several times slower on larger batches


def compare_with_torchattacks(
    model_name: str,
    network: nn.Module,
    images: Tensor,
    labels: Tensor,
    query_budget: int,
    rounds: int = 3,
    eps: float = EPS,
    goal: str = "2x",
) -> Iterator[ResultRow]:
    """Yield one result row with the median ratio of the query rates.

    The rate of gcdbench counts budgeted and clean queries; that of torchattacks counts every image
    that it passes through the model.
    """
    import torchattacks

    square = Square(eps=eps, p_init=P_INIT)
    run_gcdbench = partial(evaluate, network, images, labels, attack=square, queries=query_budget)
    peer_attack = torchattacks.Square(
        network, eps=eps, n_queries=query_budget - 1, p_init=P_INIT, resc_schedule=False
    )
    batch_size = max(32, PEER_BATCH_ELEMENTS // images[0].numel())
    batches = list(zip(images.split(batch_size), labels.split(batch_size), strict=True))
    rates, batch_sizes = [], list[int]()
    for _ in range(rounds):  # interleaved, so that machine load affects both
        seconds, result = time_call(run_gcdbench)
        query_count = result.calls["billed"] + result.calls["clean"]
        batch_sizes.clear()
        with network.register_forward_pre_hook(
            lambda _, inputs: batch_sizes.append(len(inputs[0]))
        ):
            peer_seconds, adversarial_images = time_call(
                lambda: torch.cat(list(starmap(peer_attack, batches)))
            )
        rates.append((query_count / seconds, sum(batch_sizes) / peer_seconds))
    ratios = [rate / peer_rate for rate, peer_rate in rates]
    rate, peer_rate = np.median(rates, 0)
    misclassified_mask = (
        torch.cat([network(x).argmax(1) for x in adversarial_images.split(16)]) != labels
    )
    peer_asr = 100 * misclassified_mask[torch.tensor(result.rows.attacked)].double().mean()
    range_text = (
        f"{rounds} rounds, {min(ratios):.2f} to {max(ratios):.2f}" if rounds > 1 else "1 round"
    )
    yield ResultRow(
        f"Square queries a second against torchattacks, {model_name}, {len(images)} images, "
        f"eps {eps:.2g}, budget {query_budget}",
        f"{np.median(ratios):.2f}x ({range_text}; {rate:.0f} against {peer_rate:.0f}); ASR "
        f"{result.asr:.1f} against {peer_asr:.1f}; "
        f"queries an image {query_count / len(images):.1f} "
        f"against {sum(batch_sizes) / len(images):.1f}",
        goal,
    )


def benchmark_torchattacks(context: BenchmarkContext) -> Iterator[ResultRow]:
    for model_name, image_count, query_budget, rounds, goal in [
        ("resnet20", 10, 1000, 5, "1x"),
        ("resnet18", 10, 1000, 3, "1x"),
        ("resnet20", 1000, 1000, 1, "2x"),
        ("resnet18", 100, 1000, 1, "2x"),
        ("resnet50", 32, 100, 1, "3x"),
    ]:
        yield from compare_with_torchattacks(
            model_name, *context.load_case(model_name, image_count), query_budget, rounds, goal=goal
        )


def benchmark_user_models(context: BenchmarkContext) -> Iterator[ResultRow]:
    """Compare on trained models in their authors' code: on 10 images, and in a longer run."""
    resnet20_case = context.load_case("resnet20", 150)
    resnet18_case = context.load_case("timm", 40, "model.name=resnet18.tv_in1k")
    mobilenet_case = context.load_case("timm", 100, "model.name=mobilenetv3_small_100.lamb_in1k")
    author_case = convert_to_author_resnet(resnet20_case[0]), *resnet20_case[1:]
    torchvision_case = convert_to_torchvision(resnet18_case[0]), *resnet18_case[1:]
    for model_name, (network, images, labels), query_budget, short_round_count in [
        ("the author's resnet20", author_case, 100, 5),
        ("torchvision's resnet18 behind Normalize", torchvision_case, 30, 3),
        ("timm's mobilenetv3_small", mobilenet_case, 30, 3),
    ]:
        run_comparison = partial(compare_with_torchattacks, model_name, network)
        yield from run_comparison(
            images[:10], labels[:10], query_budget, short_round_count, goal="1x"
        )
        yield from run_comparison(images, labels, query_budget, rounds=1, eps=2 / 255)


def benchmark_art(context: BenchmarkContext) -> Iterator[ResultRow]:
    from art.attacks.evasion import SquareAttack
    from art.estimators.classification import PyTorchClassifier

    network, images, labels = context.load_case("resnet20", 50)
    seconds, _ = time_call(partial(evaluate, network, images, labels, attack=SQUARE))
    art_classifier = PyTorchClassifier(
        network, nn.CrossEntropyLoss(), (3, 32, 32), 10, clip_values=(0, 1)
    )
    peer_attack = SquareAttack(art_classifier, max_iter=999, eps=EPS, p_init=P_INIT, verbose=False)
    np.random.seed(0)
    peer_seconds, _ = time_call(partial(peer_attack.generate, images.numpy(), labels.numpy()))
    yield ResultRow(
        "Square to the end against ART, resnet20, 50 images",
        f"{peer_seconds / seconds:.1f}x ({seconds:.1f} s against {peer_seconds:.0f} s)",
        "15x",
    )


def benchmark_paper_procedure(context: BenchmarkContext) -> Iterator[ResultRow]:
    """Compare with a baseline that queries every image three times per step, using SciPy.

    All its steps cost the same, so a few are timed and scaled to the budget.
    """
    network, images, labels = context.load_case("resnet20", 20)
    seconds, result = time_call(partial(evaluate, network, images, labels, defense=GCD()))
    defended_model = defend(network, GCD(solver="trust_constr"), fast=False)
    attacked_images = images[torch.tensor(result.rows.attacked)]
    defended_model(attacked_images[:1])
    stripes = (
        EPS * torch.randn_like(attacked_images[:, :, :1]).sign() for _ in range(3 * BASELINE_STEPS)
    )
    step_seconds, _ = time_call(
        lambda: [defended_model((attacked_images + delta).clamp(0, 1)) for delta in stripes]
    )
    baseline_seconds = step_seconds * 1000 / BASELINE_STEPS
    yield ResultRow(
        "a GCD cell against the paper's procedure, resnet20, 20 images",
        f"{baseline_seconds / seconds:.0f}x ({seconds:.0f} s against {baseline_seconds:.0f} s, "
        "scaled up from "
        f"{BASELINE_STEPS} steps)",
        "30x",
    )
