"""The base classes of attacks that wrap another attack."""

from operator import attrgetter
from typing import Any, ClassVar

from pydantic import model_validator
from torch import Tensor

from gcdbench.attacks.base import Attack, LossChoice, Requirement, derive_declaration
from gcdbench.attacks.context import AttackContext
from gcdbench.attacks.losses import Answer, LossName
from gcdbench.attacks.state import State
from gcdbench.attacks.threat import ThreatModel


class WrapperState(State):
    inner: Any
    """The state of the wrapped attack."""


def _forward_declaration(name: str) -> Any:
    return derive_declaration(attrgetter(f"attack.{name}"))


def replace_eps(attack: Attack, eps: Any) -> Attack:
    """Return a validated copy of `attack` with the perturbation budget `eps`."""
    return type(attack)(**dict(attack) | {"eps": eps})


class BaseWrapper(Attack):
    """Delegates every declaration and method to `attack`, unless a subclass overrides it.

    Args:
        attack: The wrapped attack.

    Raises:
        InputError: If a setting is unknown or invalid.
    """

    attack: Attack

    state_type: ClassVar[type[State]] = WrapperState
    can_target: ClassVar[bool] = _forward_declaration("can_target")
    uses_loss: ClassVar[bool] = _forward_declaration("uses_loss")
    labels_only: ClassVar[bool] = _forward_declaration("labels_only")
    probes_outside: ClassVar[bool] = _forward_declaration("probes_outside")
    needs: ClassVar[Requirement] = _forward_declaration("needs")
    needs_clean_scores: ClassVar[bool] = _forward_declaration("needs_clean_scores")
    holds_queried_point: ClassVar[bool] = _forward_declaration("holds_queried_point")

    @property
    def threat(self) -> ThreatModel:
        return self.attack.threat

    @property
    def chosen_loss(self) -> LossChoice | None:
        return self.loss or self.attack.chosen_loss

    @property
    def repeats(self) -> int:
        return self.attack.repeats

    def get_default_loss(self, targeted: bool) -> LossName | None:
        return self.attack.get_default_loss(targeted)

    @property
    def independent_query_count(self) -> int:
        return self.attack.independent_query_count * self.repeats // self.attack.repeats

    def get_query_budget(self, query_count: int) -> int:
        return self.attack.get_query_budget(query_count)

    def count_steps(self, query_count: int) -> int:
        return self.attack.count_steps(query_count)

    def get_probe_magnitude(self, input_size: int) -> float:
        return self.attack.get_probe_magnitude(input_size)

    def get_skip_reason(self, context: AttackContext) -> str | None:
        return self.attack.get_skip_reason(context) or super().get_skip_reason(context)

    def simplify_for_deterministic_oracle(self) -> Attack:
        return self.model_copy(update={"attack": self.attack.simplify_for_deterministic_oracle()})

    def adapt_to_paper_protocol(self) -> Attack:
        return self.model_copy(update={"attack": self.attack.adapt_to_paper_protocol()})

    def get_current_point(self, s: Any) -> Tensor | None:
        # A subclass that overrides `ask` queries other points than those of the wrapped attack.
        return self.attack.get_current_point(s.inner) if type(self).ask is BaseWrapper.ask else None

    def get_overflow_mask(self, s: Any) -> Tensor | None:
        return self.attack.get_overflow_mask(s.inner)

    def start(self, s: Any) -> None:
        s.inner = self.attack.create_state(s.clean, s.labels_or_targets, s.rng, s.briefing)

    def ask(self, s: Any) -> Tensor:
        return self.attack.ask(s.inner)

    def tell(self, s: Any, answer: Answer) -> None:
        self.attack.tell(s.inner, answer)
        s.inner.t += 1


class Wrapper(BaseWrapper):
    """A wrapper that has the threat model of the wrapped attack.

    Args:
        attack: The wrapped attack.
        eps: If given, replaces the perturbation budget of the wrapped attack.

    Raises:
        InputError: If a setting is unknown or invalid.
    """

    @model_validator(mode="before")
    @classmethod
    def _forward_eps(cls, settings: dict[str, Any]) -> dict[str, Any]:
        """Set `eps` on the wrapped attack, so that both ways to pass it give the same run key."""
        settings = dict(settings)
        eps, inner_attack = settings.pop("eps", None), settings.get("attack")
        if eps is not None and isinstance(inner_attack, Attack):
            settings["attack"] = replace_eps(inner_attack, eps)
        return settings

    @property
    def eps(self) -> float:
        return self.threat.eps
