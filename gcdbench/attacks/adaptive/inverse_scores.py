"""InverseScores: undoes a known defense's transformation of the scores."""

from dataclasses import replace
from typing import Any, ClassVar, Self

from pydantic import model_validator

from gcdbench.attacks.base import Requirement
from gcdbench.attacks.context import AttackContext
from gcdbench.attacks.defense_simulator import SolverSettings
from gcdbench.attacks.losses import Answer
from gcdbench.attacks.wrapper import Wrapper


class InverseScores(Wrapper):
    """Gives the wrapped attack the model's own scores, which it solves for in the defense's code.

    The defense is run offline, with candidate logits in place of the model, until it reproduces
    each answer. That undoes a deterministic, invertible transformation, also one that depends on
    the query. It is skipped unless it recovers random test logits.

    Args:
        attack: The wrapped score-based attack.
        eps: The perturbation budget, for pixels in [0,1].
        loss: The loss to maximize; see `Attack`.

    Raises:
        InputError: If a setting is unknown or invalid, or if `attack` is decision-based or needs
            surrogates, a pool, rejections or clean scores.

    References:
        This project's own attack.
    """

    needs: ClassVar[Requirement] = "simulator"

    @model_validator(mode="after")
    def _check_inner_attack(self) -> Self:
        attack = self.attack
        if (
            attack.labels_only
            or attack.needs_clean_scores
            or attack.needs not in (None, self.needs)
        ):
            raise ValueError(
                f"attack must use only the scores of its queries, got {type(attack).__name__}"
            )
        return self

    def get_skip_reason(self, context: AttackContext) -> str | None:
        if reason := super().get_skip_reason(context):
            return reason
        assert context.simulator
        if (settings := context.simulator.solver_settings) is None:
            return "InverseScores cannot recover the logits from this defense's scores."
        if settings == SolverSettings() and self.attack.needs is None:
            return "InverseScores needs a defense that transforms the highest scores."
        return None

    def start(self, s: Any) -> None:
        super().start(s)
        s.solver_settings = s.briefing.simulator.solver_settings

    def tell(self, s: Any, answer: Answer) -> None:
        scores = answer.scores.nan_to_num(1 / s.briefing.classes)
        logits = s.briefing.simulator.recover_logits(answer.points, scores, s.solver_settings)
        scores = answer.scores.where(answer.refused[:, None], logits.softmax(1))
        super().tell(s, replace(answer, scores=scores))
