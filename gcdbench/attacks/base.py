"""The base classes of all attacks."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, Literal, Self

from pydantic import model_validator
from torch import Tensor

from gcdbench.attacks.context import AttackContext
from gcdbench.attacks.losses import MIN_TAIL_CLASSES, Answer, LossName
from gcdbench.attacks.state import State
from gcdbench.attacks.threat import ThreatModel
from gcdbench.randomness import StreamId, Streams
from gcdbench.settings import NonNegative, Settings

LossChoice = LossName | Literal["other_margin"]
Requirement = Literal["surrogates", "refusals", "pool", "simulator"] | None


def derive_declaration(getter: Callable[[Any], Any]) -> Any:
    """Return a value for a class variable of `Attack` that depends on the instance's settings.

    Args:
        getter: Computes the declaration from the attack.
    """
    return property(getter)


class Attack(Settings):
    """A batched black-box attack with an ask/tell interface.

    In each step the attack proposes one point per image and receives the response. The oracle
    counts queries and declares success. Shapes use N for the batch size, C, H and W for the image
    dimensions, and K for the class count.

    Args:
        loss: The loss to maximize. None selects the margin that the paper uses against the defense,
            and "other_margin" selects the other of the two margins.

    Raises:
        InputError: If a setting is unknown or invalid.

    References:
        "The paper" is Javeri et al., 2026, https://arxiv.org/abs/2610.17382.
    """

    loss: LossChoice | None = None

    state_type: ClassVar[type[State]] = State
    """The class of the state `s` that the methods receive."""
    can_target: ClassVar[bool] = True
    """Whether the attack supports targeted runs."""
    uses_loss: ClassVar[bool] = True
    """Whether the `loss` setting affects the attack."""
    labels_only: ClassVar[bool] = False
    """If true, it receives one-hot scores, and one run serves all label-preserving defenses."""
    probes_outside: ClassVar[bool] = False
    """Whether the attack intentionally queries points outside the ε-ball."""
    needs: ClassVar[Requirement] = None
    """What the run must provide: surrogates, rejections, a pool or a simulator of the defense."""
    needs_clean_scores: ClassVar[bool] = False
    """Whether each answer includes `clean_scores`, which do not count against the query budget."""
    holds_queried_point: ClassVar[bool] = False
    """Whether `get_current_point` changes only to the last query, whose answer is then reused."""

    @property
    @abstractmethod
    def threat(self) -> ThreatModel:
        """The threat model that an adversarial example must satisfy."""

    @property
    def chosen_loss(self) -> LossChoice | None:
        """The configured loss, or None for the default."""
        return self.loss

    @property
    def repeats(self) -> int:
        """The number of counted queries per point. The attack receives the mean of their scores."""
        return 1

    def get_default_loss(self, targeted: bool) -> LossName | None:
        """Return the loss that the attack's authors specify, for runs that set no `loss`.

        Args:
            targeted: Whether the run is targeted.

        Returns:
            The name of a loss, or None for the margin that the paper uses against the defense.
        """
        return None

    @property
    def independent_query_count(self) -> int:
        """How many of the first queries are attacks of their own, each with an empty history."""
        return 0

    def count_shared_queries(self, query_count: int) -> int:
        """Count the queries that are sent once for a run, and count against each image's budget.

        Args:
            query_count: The query budget of the run.

        Returns:
            A value below `get_query_budget(query_count)`.
        """
        return 0

    def get_query_budget(self, query_count: int) -> int:
        """Return the maximum number of queries that the attack uses per image.

        Args:
            query_count: The query budget of the run.

        Returns:
            A value of at most `query_count`.
        """
        return query_count

    def count_steps(self, query_count: int) -> int:
        """Count the iterations that the attack starts, which the paper adds to its query means.

        Args:
            query_count: The number of queries made.

        Returns:
            The number of iterations started within those queries.
        """
        return query_count - 1

    def get_probe_magnitude(self, input_size: int) -> float:
        """Return the change per input value that the attack's finite-difference probes make.

        Args:
            input_size: C × H × W.

        Returns:
            The magnitude in pixel units, or 1 if the attack makes no small probes.
        """
        return 1

    def get_skip_reason(self, context: AttackContext) -> str | None:
        """Check whether the attack applies to a run.

        Args:
            context: The description of the run.

        Returns:
            The reason to skip the run, or None if the attack applies.
        """
        attack_name, class_count = type(self).__name__, context.classes
        if context.loss == "tail" and class_count < MIN_TAIL_CLASSES:
            return f"The tail loss needs {MIN_TAIL_CLASSES} classes; the model has {class_count}."
        if context.targeted and not self.can_target:
            return f"{attack_name} has no targeted form; it needs targeted=False."
        rounding_error = 0.5 / (2**context.bits - 1) if context.bits else 0
        if self.get_probe_magnitude(context.input_size) < rounding_error:
            return f"{attack_name}'s probes vanish when rounded to {context.bits} bits."
        if self.needs == "surrogates" and not context.surrogates:
            return f"{attack_name} needs at least one surrogate model. Pass surrogates=."
        if self.needs == "refusals" and not context.gates:
            return f"{attack_name} applies only to stateful defenses that reject queries."
        if self.needs == "simulator" and not context.simulator:
            return (
                f"{attack_name} needs a deterministic defense that calls the model once per query, "
                "without its layers or gradients."
            )
        return None

    def simplify_for_deterministic_oracle(self) -> "Attack":
        """Return the simplest attack that queries the same points of a deterministic oracle."""
        return self

    def adapt_to_paper_protocol(self) -> "Attack":
        """Return the attack as the paper's code implements it, which `protocol=paper` runs."""
        return self

    def get_current_point(self, s: Any) -> Tensor | None:
        """Return the current iterate, which `protocol=paper` judges after each iteration.

        Args:
            s: The state of the batch, after `tell`.

        Returns:
            [N,C,H,W] points, or None if the attack holds none. Each query is then judged instead.
        """
        return None

    def get_overflow_mask(self, s: Any) -> Tensor | None:
        """Report the images on which the attack has failed numerically.

        Args:
            s: The state of the batch, after `tell`.

        Returns:
            A boolean [N] mask, or None if the attack cannot fail in this way.
        """
        return None

    def create_state(
        self, clean: Tensor, labels_or_targets: Tensor, rng: Streams, context: AttackContext
    ) -> State:
        """Create the state of a batch and initialize it with `start`.

        Args:
            clean: [N,C,H,W] float32 images in [0,1].
            labels_or_targets: [N] true labels, or target classes in a targeted run.
            rng: One random stream per image.
            context: The description of the run.

        Returns:
            An instance of `state_type` at step 0.
        """
        s = self.state_type(
            clean=clean, labels_or_targets=labels_or_targets, rng=rng, briefing=context
        )
        self.start(s)
        if len(clean) > 1 and s.find_undeclared_tensors():
            # The first axis of an undeclared tensor may equal N without being the batch axis.
            scratch_rng = Streams.from_seed(0, StreamId.ATTACK, [0], clean.device)
            s.mark_unbatched(
                self.create_state(clean[:1].clone(), labels_or_targets[:1], scratch_rng, context)
            )
        return s

    def start(self, s: Any) -> None:
        """Initialize the attack's fields on a new state.

        If this sets an undeclared tensor with N rows, it is called again on a single image, to
        distinguish per-image tensors from shared ones.

        Args:
            s: The state of the batch. Per-image tensors have the batch as their first axis.
        """

    @abstractmethod
    def ask(self, s: Any) -> Tensor:
        """Propose the next query points.

        Args:
            s: The state of the batch.

        Returns:
            [N,C,H,W] points in [0,1], one per image.
        """

    def tell(self, s: Any, answer: Answer) -> None:
        """Update the state from a response. The caller then increments `s.t`.

        Args:
            s: The state of the batch.
            answer: The response to the points of the last `ask`.
        """


class NormAttack(Attack):
    """An attack within an l∞ or l2 ε-ball.

    Args:
        norm: The norm of the ε-ball, "linf" or "l2".
        eps: The perturbation budget, for pixels in [0,1]. The default is the paper's for CIFAR-10,
            0.05 for l∞ and 1 for l2.

    Raises:
        InputError: If a setting is unknown or invalid.
    """

    norm: Literal["linf", "l2"] = "linf"
    eps: NonNegative = 0.05

    @model_validator(mode="before")
    @classmethod
    def _apply_default_l2_eps(cls, settings: dict[str, Any]) -> dict[str, Any]:
        return {"eps": 1.0} | settings if settings.get("norm") == "l2" else settings

    @model_validator(mode="after")
    def _check_pixel_scale(self) -> Self:
        if self.norm == "linf" and self.eps > 1:
            raise ValueError(
                f"eps={self.eps:g} looks like a 0-255 value, but pixels are in [0,1]: "
                f"use eps={self.eps / 255:.4g}, or write {self.eps:g}/255"
            )
        return self

    @property
    def threat(self) -> ThreatModel:
        return ThreatModel(self.norm, self.eps)
