"""The cost of a query, relative to a forward pass."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch

from gcdbench import defend, evaluate
from gcdbench.attacks import EOT, Square
from gcdbench.contract import InvertibleQuantizer
from gcdbench.defenses import GCD, OutputNoise
from gcdbench.engine import loop
from gcdbench.engine.slot_block import AttackRequest
from gcdbench.engine.surrogates import validate_surrogates
from gcdbench.experiment.resources import load_resources
from gcdbench.runtime.classifier import Classifier
from gcdbench.storage.catalog import CONFIG_DIRECTORY, get_audit_suite, read_config_comments
from scripts.bench.network import build_user_model
from scripts.bench.tools import (
    BenchmarkContext,
    ResultRow,
    measure_forward_seconds,
    measure_min_seconds,
    time_call,
)

TABLE_1_ATTACKS = "bandit_l2", "bandit_linf", "square_l2", "square_linf", "sign_linf", "brusle_l0"


def benchmark_solver(context: BenchmarkContext) -> Iterator[ResultRow]:
    evaluation_context = load_resources(context.build_job("resnet20")).context
    z, b = GCD().compute_target(
        evaluation_context.model, evaluation_context.images.load(np.arange(256))
    )
    exact_seconds = measure_min_seconds(partial(GCD().compute_scores, z, b))
    scipy_seconds, _ = time_call(partial(GCD(solver="trust_constr").compute_scores, z, b))
    yield ResultRow(
        "GCD's exact solver against SciPy, batch 256",
        f"{scipy_seconds / exact_seconds:.0f}x "
        f"({1e3 * exact_seconds / 256:.3f} against {1e3 * scipy_seconds / 256:.0f} ms a row)",
        "300x",
    )


def benchmark_defenses(context: BenchmarkContext) -> Iterator[ResultRow]:
    # A stateful defense would serve a repeated batch from its cache, and UniG needs fitting.
    defense_names = [
        defense_name
        for defense_name in read_config_comments(CONFIG_DIRECTORY, "defense")
        if defense_name not in ("blacklight", "lookalike", "unig")
    ]
    cases = [("resnet20", 256, defense_names)]
    cases += [(model_name, 4, ["gcd", "gcd_fast"]) for model_name in ("resnet50", "vit_b16_timm")]
    for model_name, batch_size, defense_names in cases:
        network, images, _ = context.load_case(model_name, batch_size)
        forward_seconds, seconds_by_defense = measure_forward_seconds(network, images), {}
        for defense_name in defense_names:
            defended_model = defend(
                network, context.build_job(model_name, f"defense={defense_name}").defense
            )
            seconds_by_defense[defense_name] = (
                measure_min_seconds(
                    partial(defended_model, images), 12 if model_name == "resnet20" else 4
                )
                / batch_size
            )
            # Measure the baseline again: one slow measurement would favor every defense.
            forward_seconds = min(forward_seconds, measure_forward_seconds(network, images))
        for defense_name, query_seconds in seconds_by_defense.items():
            yield ResultRow(
                f"a query under {defense_name}, {model_name}, batch {batch_size}",
                f"{query_seconds / forward_seconds:.2f}x a forward pass "
                f"({1e3 * query_seconds:.2f} against {1e3 * forward_seconds:.2f} ms)",
                "at most 3.3x" if defense_name == "gcd" else "at most 1.15x",
            )


def benchmark_serving(context: BenchmarkContext) -> Iterator[ResultRow]:
    network, images, _ = context.load_case("resnet20", 1)
    forward_seconds = measure_min_seconds(partial(network, images), 100)
    for defense_name in ("none", "gcd", "gcd_fast", "aaa_sine"):
        defended_model = defend(
            network, context.build_job("resnet20", f"defense={defense_name}").defense
        )
        cold_seconds = measure_min_seconds(partial(defended_model, images), 20)  # before the export
        warm_seconds = measure_min_seconds(partial(defended_model, images), 800)
        yield ResultRow(
            f"`defend` at batch 1 under {defense_name}, resnet20",
            f"{1e3 * cold_seconds:.1f} ms at first, {1e3 * warm_seconds:.1f} once warm; "
            f"bare {1e3 * forward_seconds:.1f}",
        )


def wrap_with_timer(function: Callable[..., Any], durations: list[float]) -> Callable[..., Any]:
    """Return a wrapper that appends the seconds of each call to `durations`."""

    def call_timed(*args: Any, **kwargs: Any) -> Any:
        seconds, result = time_call(partial(function, *args, **kwargs))
        durations.append(seconds)
        return result

    return call_timed


@contextmanager
def time_attribute(owner: Any, name: str, durations: list[float]) -> Iterator[None]:
    """Temporarily replace the function `owner.name` by a timed wrapper."""
    original_function = getattr(owner, name)
    setattr(owner, name, wrap_with_timer(original_function, durations))
    try:
        yield
    finally:
        setattr(owner, name, original_function)


def benchmark_overhead(context: BenchmarkContext) -> Iterator[ResultRow]:
    """Attacks that need rejections run against Lookalike. Surrogates count as model time."""
    evaluation_context, model_durations = (
        load_resources(context.build_job("resnet20")).context,
        list[float](),
    )
    evaluation_context.model.hint_workload(10**6)
    evaluation_context.logits(200)
    surrogates = validate_surrogates([build_user_model()], evaluation_context)
    # The time of Distill is that of training its student.
    attack_names = chain(TABLE_1_ATTACKS, *get_audit_suite().values())
    for attack_name in dict.fromkeys(name for name in attack_names if name != "distill"):
        trial = context.build_job("resnet20", f"attack={attack_name}", "queries=40").trial
        requirement, image_count = trial.attack.needs, 20 if trial.attack.needs else 200
        if requirement == "refusals":
            trial = trial.model_copy(update={"defense": context.fitted_lookalike[1]})
        if requirement == "simulator":
            trial = trial.model_copy(update={"defense": InvertibleQuantizer()})
        timed_surrogates = tuple(wrap_with_timer(model, model_durations) for model in surrogates)
        request = AttackRequest(trial, np.arange(image_count), timed_surrogates)
        model_durations.clear()
        with ExitStack() as timer_stack:
            timer_stack.enter_context(time_attribute(Classifier, "_run_pass", model_durations))
            if requirement == "surrogates":
                timer_stack.enter_context(time_attribute(torch.autograd, "grad", model_durations))
            seconds, _ = time_call(partial(list, loop.run_attacks(evaluation_context, [request])))
        yield ResultRow(
            f"time outside the model, {attack_name}, resnet20, {image_count} images"
            + (", with Lookalike's tests" if requirement == "refusals" else ""),
            f"{1 - sum(model_durations) / seconds:.1%} of {seconds:.1f} s",
            "at most 10%",
        )


def count_model_passes(context: BenchmarkContext) -> Iterator[ResultRow]:
    attack = EOT(attack=Square())
    result = evaluate(*context.load_case("resnet20", 20), defense=OutputNoise(), attack=attack)
    point_count, call_counts = int(np.ceil(result.rows.queries / attack.k).sum()), result.calls
    yield ResultRow(
        "model passes a point, EOT and confirming draws under ornd",
        f"{(call_counts['evaluated'] - call_counts['clean']) / point_count:.2f} "
        f"({call_counts['billed'] + call_counts['confirming']} answers at {point_count} points)",
        "1",
    )
