"""A trial, which is one attack against one defense, and its validation against a model."""

from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, Literal
from weakref import WeakKeyDictionary

import torch
from pydantic import Field, model_validator
from torch import Tensor

from gcdbench.attacks import Attack
from gcdbench.attacks.context import AttackContext
from gcdbench.attacks.defense_simulator import DefenseSimulator
from gcdbench.attacks.losses import LossName
from gcdbench.defenses import Defense, NoDefense
from gcdbench.defenses.pipeline import serve_unchecked
from gcdbench.defenses.validation import check_compilable, check_stateless
from gcdbench.engine.quantization import resolve_bit_depth
from gcdbench.errors import InputError
from gcdbench.runtime.classifier import Classifier
from gcdbench.runtime.precision import detect_lowest_dtype
from gcdbench.settings import Count, Seed, Settings

Bits = Annotated[int, Field(ge=1, le=16)]
ProtocolName = Literal["strict", "paper"]
Surrogates = tuple[Callable[[Tensor], Tensor], ...]
NO_DEFENSE = NoDefense()

_last_validated_defense: WeakKeyDictionary[Classifier, Defense] = WeakKeyDictionary()


class AttackNotApplicableError(InputError):
    """The attack does not apply to this trial. A sweep skips it and reports the reason."""


class Trial(Settings):
    """The settings that determine an attack's rows, given a model and its images.

    Attributes:
        defense: The defense in front of the model.
        attack: The attack, with its threat model.
        queries: The query budget per image.
        seed: The seed of all random draws.
        targeted: Whether a success must reach a target class.
        bits: The bit depth to which queries are rounded, or None.
        protocol: Which points are judged and which images count; see docs/protocol.md.
    """

    defense: Defense
    attack: Attack
    queries: Count = 1000
    seed: Seed = 0
    targeted: bool = False
    bits: Bits | None = None
    protocol: ProtocolName = "strict"

    @model_validator(mode="before")
    @classmethod
    def _adapt_attack(cls, settings: dict[str, Any]) -> dict[str, Any]:
        if settings.get("protocol") == "paper" and isinstance(settings.get("attack"), Attack):
            return settings | {"attack": settings["attack"].adapt_to_paper_protocol()}
        return settings

    def count_max_queries(self, image_count: int) -> int:
        """Return the most queries that are sent to attack `image_count` images."""
        shared_count = self.attack.count_shared_queries(self.queries)
        return shared_count * bool(image_count) + image_count * self._image_query_count

    def count_max_requests(self, image_count: int) -> int:
        """Return an upper bound on the queries sent and judged, excluding confirmation draws."""
        judged_count = self._image_query_count // self.attack.repeats * (self.protocol == "paper")
        return self.count_max_queries(image_count) + image_count * judged_count

    @property
    def _image_query_count(self) -> int:
        budget = self.attack.get_query_budget(self.queries)
        return budget - self.attack.count_shared_queries(self.queries)

    @property
    def loss(self) -> LossName:
        """The attack's loss, with a default or `other_margin` resolved for this defense."""
        requested_loss = self.attack.chosen_loss or self.attack.get_default_loss(self.targeted)
        if requested_loss == "other_margin":
            return "log_margin" if self.defense.default_loss == "prob_margin" else "prob_margin"
        return requested_loss or self.defense.default_loss

    def build_attack_context(self, model: Classifier, surrogates: Surrogates = ()) -> AttackContext:
        """Return what the attack knows before its first query."""
        return AttackContext(
            classes=model.classes,
            loss=self.loss,
            targeted=self.targeted,
            bits=self.bits,
            surrogates=surrogates if self.attack.needs in ("surrogates", "pool") else (),
            gates=self.defense.gates,
            input_size=model.examples[0].numel(),
            simulator=self._build_simulator(model),
        )

    def _build_simulator(self, model: Classifier) -> DefenseSimulator | None:
        if self.attack.needs != "simulator" or self.defense.random:
            return None
        simulator = DefenseSimulator(
            partial(serve_unchecked, self.defense),
            self.defense.score_stages[0].uses_only_logits,
            model.examples.shape[1:],
            model.classes,
            model.device,
        )
        return simulator if simulator.is_supported else None

    def check(self, model: Classifier, surrogates: Surrogates = ()) -> None:
        """Raise AttackNotApplicableError if the attack cannot run on `model`."""
        if self.targeted:
            model.require_classes()
        reason = self.attack.get_skip_reason(self.build_attack_context(model, surrogates))
        if reason := reason or _get_precision_skip_reason(self.attack, model):
            raise AttackNotApplicableError(reason)

    def canonicalize(self, model: Classifier) -> "Trial":
        """Return the canonical trial, which queries the same points with the same successes."""
        defense, attack = self.defense, self.attack
        if defense.gates or attack.needs == "simulator":
            return self
        if attack.labels_only and defense.preserves_label and type(defense) is not NoDefense:
            defense = NO_DEFENSE
        if not (defense.random or model.random):
            attack = attack.simplify_for_deterministic_oracle()
        attack = attack.model_copy(update={"loss": self.loss})
        return self.model_copy(update={"defense": defense, "attack": attack})


def prepare_trial(trial: Trial, model: Classifier, surrogates: Surrogates = ()) -> Trial:
    """Validate a trial against a model before any attack query is sent.

    Args:
        trial: The trial as the user specified it.
        model: The undefended model.
        surrogates: The attacker's validated surrogate models.

    Returns:
        The trial, with `bits` defaulting to the bit depth of the model's input.

    Raises:
        AttackNotApplicableError: The attack does not apply to this model, defense or bit depth.
        InputError: The defense cannot run on this model, or contradicts its declarations.
    """
    validate_defense(trial.defense, model)
    trial = trial.model_copy(update={"bits": resolve_bit_depth(model.network, trial.bits)})
    trial.check(model, surrogates)
    return trial


def validate_defense(defense: Defense, model: Classifier) -> None:
    """Raise an InputError unless `defense` supports `model` and behaves as it declares.

    Consecutive trials of one defense on one model share a single validation.
    """
    if _last_validated_defense.get(model) is not defense:
        defense.check(model)
        check_stateless(defense, model, model.examples)
        check_compilable(defense, model, model.examples)
        _last_validated_defense[model] = defense


def _get_precision_skip_reason(attack: Attack, model: Classifier) -> str | None:
    """Return the reason to skip an attack whose probes a 16-bit model rounds away."""
    probe_magnitude = attack.get_probe_magnitude(model.examples[0].numel())
    if probe_magnitude >= torch.finfo(torch.bfloat16).eps / 4:  # the detection evaluates an image
        return None
    dtype_info = torch.finfo(detect_lowest_dtype(model))
    rounding_error = dtype_info.eps / 4  # half the spacing of pixel values in [0.5, 1)
    if dtype_info.bits >= 32 or probe_magnitude >= rounding_error:
        return None
    return (
        f"{type(attack).__name__}'s probes vanish in {dtype_info.dtype}: they change a pixel by "
        f"{probe_magnitude:.1e}, and the model rounds it by up to {rounding_error:.1e}. "
        "Run the model in float32 (precision=float32), without autocast or casts to 16 bits."
    )
