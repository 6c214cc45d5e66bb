"""The angle between the true and the inferred gradient, along a search that never stops early.

The two gradients are Jᵀg(p) and Jᵀg(served scores); each g uses its own top two classes.
"""

import numpy as np
import torch
from torch import Tensor

from gcdbench.attacks import Answer, RandomSearch
from gcdbench.attacks.threat import normalize_l2
from gcdbench.data.images import Indices
from gcdbench.defenses.gcd import compute_margin_gradient
from gcdbench.defenses.pipeline import DefensePipeline
from gcdbench.engine.oracle import Oracle, run_step
from gcdbench.engine.slot_block import AttackRequest, SlotBlock
from gcdbench.engine.slot_table import SlotTable
from gcdbench.engine.trial import Trial
from gcdbench.errors import InputError
from gcdbench.progress import track_stage
from gcdbench.runtime.classifier import Classifier
from gcdbench.runtime.compilation import allow_compilation
from gcdbench.runtime.context import EvaluationContext
from gcdbench.runtime.jacobian import Jacobian
from gcdbench.runtime.outputs import compute_safe_log

TRACE_COLUMNS = ("angle", "accepted", "would_accept")


def trace_angles(
    trial: Trial, context: EvaluationContext, image_indices: Indices
) -> dict[str, list]:
    """Run the attack on the images `image_indices`, and return nested lists [image][query].

    `angle` is the angle at the queried point, in degrees. `accepted` is whether the search accepted
    that point, and `would_accept` is whether it would have done so on the undefended margin.
    """
    attack = trial.attack
    if not isinstance(attack, RandomSearch) or trial.targeted or trial.defense.gates:
        raise InputError(
            "Angles follow an untargeted random search, such as attack=square_linf, against a "
            "stateless defense."
        )
    request, model = AttackRequest(trial, image_indices), context.model
    table = SlotTable({request: image_indices}, context.images.labels, model.classes)
    oracle, traces = Oracle(DefensePipeline(trial.defense, model), table, exact=True), []
    model.hint_workload(len(image_indices) * trial.queries)
    for slots in context.iterate_batches(len(image_indices)):
        clean_images = context.images.load(image_indices[slots]).to(model.device)
        labels = context.images.labels[image_indices[slots]].to(model.device)
        with torch.inference_mode(), track_stage("angles", 2 * len(slots) * trial.queries, model):
            block = SlotBlock(request, model, image_indices[slots], slots, clean_images, labels)
            traces.append(_trace_block(attack, oracle, block))
    angles, *decisions = np.concatenate(traces, 1)
    columns = angles.round(2), *(decision.astype(int) for decision in decisions)
    return {name: column.tolist() for name, column in zip(TRACE_COLUMNS, columns, strict=True)}


def _trace_block(attack: RandomSearch, oracle: Oracle, block: SlotBlock) -> np.ndarray:
    """Return the values of `TRACE_COLUMNS` as [3, image, query]."""
    # Row 0 is the served loss at each image's current point, and row 1 is the undefended loss.
    current_losses = block.clean.new_full((2, len(block.slots)), -torch.inf, dtype=torch.float64)
    step_records = []
    for _ in range(block.budget):
        (step,) = run_step({oracle: [block]})
        assert step
        p, angles = compute_angles(oracle.pipeline.model, step.batch.points, step.scores)
        served_answer = Answer(step.scores, block.goals, loss=block.loss)
        losses = torch.stack([served_answer.L, Answer(p, block.goals, loss="prob_margin").L])
        is_accepted = attack.should_accept(losses, current_losses)
        current_losses = torch.where(is_accepted[0], losses, current_losses)
        step_records.append(torch.cat([angles[None], is_accepted]))
    return torch.stack(step_records, 2).cpu().numpy()


def compute_angles(
    model: Classifier, points: Tensor, served_scores: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the model's p [N,K] and the angles [N] in degrees; NaN for one-hot served scores."""
    z, cosines = model.differentiate(
        compute_gradient_cosines, points, compute_margin_gradient(compute_safe_log(served_scores))
    )
    is_one_hot = (served_scores > 0).sum(1) == 1
    return z.softmax(1), cosines.clamp(-1, 1).acos().rad2deg().masked_fill(is_one_hot, torch.nan)


@allow_compilation
def compute_gradient_cosines(J: Jacobian, served_g: Tensor) -> Tensor:
    """Return the cosines [N] between the true gradient and the inferred one."""
    true_gradient, inferred_gradient = (
        normalize_l2(J.vjp(g).double()) for g in (compute_margin_gradient(J.z), served_g)
    )
    return (true_gradient * inferred_gradient).sum((1, 2, 3))
