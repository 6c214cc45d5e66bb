"""APGD on the undefended model (Croce and Hein, 2020), run by its authors' pyautoattack.

The stages are AutoAttack's first two: the cross-entropy loss, and then the targeted DLR loss for
each of the most likely wrong classes. The library chooses the iterates. They are judged here, by
the rules that judge a black-box query.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from logging import ERROR, Logger

import torch
import torch.nn.functional as F
from torch import Tensor

from gcdbench.attacks.threat import ThreatModel
from gcdbench.data.images import Indices
from gcdbench.engine.confirmation import Mask, confirm_candidates
from gcdbench.engine.quantization import quantize_points
from gcdbench.engine.slot_block import AttackRequest
from gcdbench.engine.slot_table import SlotTable
from gcdbench.engine.trial import AttackNotApplicableError, Trial
from gcdbench.errors import InputError
from gcdbench.randomness import StreamId, Streams
from gcdbench.runtime.autograd import compute_vjp
from gcdbench.runtime.classifier import Classifier
from gcdbench.runtime.compilation import allow_compilation
from gcdbench.runtime.context import EvaluationContext
from gcdbench.runtime.jacobian import GradientUnavailableError

VERSION = 1
"""Incremented when the results change."""
STEP_COUNT = 100
MAX_TARGET_COUNT = 9
MAX_PASSES_PER_IMAGE = 2 * (STEP_COUNT + 1) * (MAX_TARGET_COUNT + 1)
"""Of a deterministic model: each iterate takes a forward pass and a gradient pass."""
STOCHASTIC_DRAW_COUNT = 10
"""The draws over which a stochastic model's gradient is averaged."""
STOCHASTIC_TARGET_COUNT = 2
MIN_DLR_CLASS_COUNT = 4
PADDING_LOGIT = -1e9
"""Of the classes added to reach that count. The DLR loss then equals the margin, up to a scale."""
LIBRARY_NORMS = {"linf": "Linf", "l2": "L2"}

_compute_vjp = allow_compilation(compute_vjp)


def check_applicable(model: Classifier, threat: ThreatModel) -> None:
    """Raise AttackNotApplicableError for each cause that is known without running the model."""
    if threat.norm not in LIBRARY_NORMS:
        raise AttackNotApplicableError(f"APGD does not support the norm {threat.norm}")
    try:
        model.require_module("APGD needs gradients")
    except InputError as error:
        raise AttackNotApplicableError(
            "APGD needs the gradients of an nn.Module that runs in PyTorch"
        ) from error


@torch.inference_mode(False)
def run_apgd(context: EvaluationContext, trial: Trial, indices: Indices) -> Mask:
    """Attack one batch of images under the threat model, the targets and the bits of `trial`.

    Args:
        context: The undefended model and its images.
        trial: Any trial of the audit that passes `check_applicable`. Its defense and its
            attack's method are ignored.
        indices: [N] indices of the images.

    Returns:
        [N] whether an adversarial example was found.

    Raises:
        AttackNotApplicableError: The module has no usable gradients.
    """
    from pyautoattack.autopgd_base import APGDAttack_targeted

    model, threat = context.model, trial.attack.threat
    clean_images = context.images.load(indices).to(model.device)
    labels = context.images.labels[indices.tolist()].to(model.device)
    goals = _get_goals(context, trial, indices)
    attack = APGDAttack_targeted(  # the subclass that has all of the losses
        None,
        n_iter=STEP_COUNT,
        norm=LIBRARY_NORMS[threat.norm],
        eps=threat.eps,
        eot_iter=STOCHASTIC_DRAW_COUNT if model.random else 1,
        is_tf_model=True,  # the interface in which the model supplies the loss and its gradient
        logger=Logger(__name__, ERROR),  # it would warn of the skipped images' zero gradients
    )
    attack.init_hyperparam(clean_images)
    losses = {
        "ce": partial(F.cross_entropy, reduction="none"),
        "ce-targeted": attack.ce_loss_targeted,
        "dlr-targeted": attack.dlr_loss_targeted,
    }
    # The seed is fixed, so that one reference serves the untargeted audits of all seeds.
    rng = Streams.from_seed(0, StreamId.ATTACK, indices, model.device)
    is_fooled = torch.zeros_like(labels, dtype=torch.bool)
    for loss_name, targets in _plan_stages(model, clean_images, labels, goals, trial.targeted):
        start_points = _sample_start_points(clean_images, threat, rng)
        if not len(rows := (~is_fooled).nonzero()[:, 0]):
            break
        oracle = _JudgingOracle(model, trial, clean_images[rows], goals[rows], losses[loss_name])
        attack.model, attack.y_target = oracle, targets[rows]
        # The library draws from the global generator, although it is given the start points.
        with suppress(_AllFooled), torch.random.fork_rng([]):
            attack.attack_single_run(clean_images[rows], labels[rows], start_points[rows])
        is_fooled[rows] = oracle.is_fooled
    return is_fooled.cpu().numpy()


def judge_points(
    model: Classifier, points: Tensor, goals: Tensor, targeted: bool, logits: Tensor | None = None
) -> Tensor:
    """Return [N] whether `points` [N,C,H,W] fool the undefended model, despite any noise in it.

    `goals` [N] are the labels, or the targets if `targeted`. `logits` are those of `points`.
    """

    def is_adversarial(logits: Tensor, goals: Tensor) -> Tensor:
        return ((logits.argmax(1) == goals) == targeted) & ~model.find_rejected(logits)

    def sample_misclassified(candidates: Indices, _draw_numbers: Indices) -> Mask:
        selected_rows = rows[candidates.tolist()]
        return is_adversarial(model(points[selected_rows]), goals[selected_rows]).cpu().numpy()

    is_fooled = is_adversarial(model(points) if logits is None else logits, goals)
    if model.random:
        rows = is_fooled.nonzero()[:, 0]
        is_confirmed, _ = confirm_candidates(len(rows), sample_misclassified)
        is_fooled[rows] = torch.as_tensor(is_confirmed, device=is_fooled.device)
    return is_fooled


class _AllFooled(Exception):
    """Ends a stage, which the library would run for all of its steps."""


class _JudgingOracle:
    """The model as the library sees it. Judges each iterate, and skips the fooled images."""

    def __init__(
        self,
        model: Classifier,
        trial: Trial,
        clean_images: Tensor,
        goals: Tensor,
        compute_loss: Callable[[Tensor, Tensor], Tensor],
    ) -> None:
        self.model, self.trial, self.clean_images, self.goals = model, trial, clean_images, goals
        self.compute_loss, self.is_fooled = compute_loss, torch.zeros_like(goals, dtype=torch.bool)

    def get_logits_loss_grad_target(
        self, iterates: Tensor, labels: Tensor, _targets: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the logits [N,K], losses [N] and gradients [N,C,H,W] at the rounded `iterates`."""
        model, threat = self.model, self.trial.attack.threat
        rows = (~self.is_fooled).nonzero()[:, 0]
        clean_images, goals = self.clean_images[rows], self.goals[rows]
        points = threat.project(clean_images, iterates.detach()[rows])
        if self.trial.bits:
            points = quantize_points(points, clean_images, threat, self.trial.bits)
        active_logits = model(points)
        is_adversarial = judge_points(model, points, goals, self.trial.targeted, active_logits)
        self.is_fooled[rows] = is_adversarial & threat.contains(clean_images, points)
        if self.is_fooled.all():
            raise _AllFooled
        shape = len(iterates), max(model.classes, MIN_DLR_CLASS_COUNT)
        logits, gradients = active_logits.new_full(shape, PADDING_LOGIT), torch.zeros_like(iterates)
        logits[rows, : model.classes] = active_logits
        with torch.enable_grad():
            losses = self.compute_loss(logits.requires_grad_(), labels)
            cotangents = torch.autograd.grad(losses.sum(), logits)[0][rows, : model.classes]
        # APGD uses only the direction. Unscaled, a confident model's gradient would underflow.
        directions = F.normalize(cotangents, torch.inf, eps=1e-300)
        gradients[rows] = _compute_gradient(model, points, directions)
        return logits.detach(), losses.detach(), gradients.contiguous()


def _compute_gradient(model: Classifier, points: Tensor, cotangent: Tensor) -> Tensor:
    """Return the gradient [N,C,H,W] at `points` of the logits weighted by `cotangent` [N,K]."""
    try:
        return model.differentiate(_compute_vjp, points, cotangent)[1].to(points.dtype)
    except InputError as error:
        cause = error.__cause__
        raise AttackNotApplicableError(
            f"APGD needs gradients, but {cause}"
            if isinstance(cause, GradientUnavailableError)
            else f"APGD's gradient pass failed ({error})"
        ) from error


def _get_goals(context: EvaluationContext, trial: Trial, indices: Indices) -> Tensor:
    """Return the labels [N], or the targets that the engine draws for a targeted `trial`."""
    requests = {AttackRequest(trial, indices, ()): indices}
    table = SlotTable(requests, context.images.labels, context.model.classes)
    return torch.as_tensor(table.goals, device=context.model.device)


def _plan_stages(
    model: Classifier, clean_images: Tensor, labels: Tensor, goals: Tensor, targeted: bool
) -> Iterator[tuple[str, Tensor]]:
    """Yield each stage's loss, by name, and its target classes [N]."""
    if targeted:
        yield from (("ce-targeted", goals), ("dlr-targeted", goals))
        return
    yield "ce", labels
    target_count = STOCHASTIC_TARGET_COUNT if model.random else MAX_TARGET_COUNT
    wrong_logits = model(clean_images).scatter(1, labels[:, None], -torch.inf)
    for targets in wrong_logits.topk(min(target_count, model.classes - 1)).indices.T:
        yield "dlr-targeted", targets


def _sample_start_points(clean_images: Tensor, threat: ThreatModel, rng: Streams) -> Tensor:
    """Sample APGD's start points from each image's own stream, so that no batch affects them."""
    noise = 2 * rng.uniform(*clean_images.shape[1:]) - 1
    return threat.project(clean_images, clean_images + threat.eps * noise)
