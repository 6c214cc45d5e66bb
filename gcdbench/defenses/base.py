"""The base classes of all defenses."""

from abc import abstractmethod
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

import torch
from pydantic import ConfigDict
from torch import Tensor

from gcdbench.data.images import ImageSet, build_image_set
from gcdbench.defenses.serialization import are_equal, load_settings, save_settings
from gcdbench.errors import InputError
from gcdbench.randomness import Streams
from gcdbench.runtime.classifier import Classifier
from gcdbench.runtime.context import open_evaluation_context
from gcdbench.runtime.modules import Network
from gcdbench.runtime.outputs import Outputs
from gcdbench.settings import Count, Settings, is_builtin


class Defense(Settings):
    """The base class of defenses. Annotated class attributes are settings, given by keyword.

    The scores of an image may depend only on that image and on its random stream. Subclass
    `LogitDefense` if the logits suffice, and `Gate` for a stateful defense.
    """

    model_config = ConfigDict(arbitrary_types_allowed=True)

    random: ClassVar[bool] = False
    """Whether it draws from `rng`. A misclassification must then be confirmed to be a success."""
    default_loss: ClassVar[Literal["log_margin", "prob_margin"]] = "log_margin"
    """The attack loss that the GCD paper's code uses against it."""
    preserves_label: ClassVar[bool] = False
    """Whether it always serves the model's label. Such defenses share decision-based runs."""
    learned: ClassVar[tuple[str, ...]] = ()
    """The names of the settings that `learn` returns. It must be fitted while any is None."""

    @property
    def is_builtin(self) -> bool:
        """Whether all its code is in this package, whose tests verify its declarations."""
        return is_builtin(type(self))

    @property
    def gates(self) -> tuple["Gate", ...]:
        """The gates that a query must pass, in order; empty for a stateless defense."""
        return ()

    @property
    def score_stages(self) -> tuple["Defense", ...]:
        """The defenses that compute its scores. Each one after the first transforms logits."""
        return (self,)

    @property
    def uses_only_logits(self) -> bool:
        """Whether `reshape` determines its scores, so that `serve` need not be called."""
        return False

    @property
    def needs_fit(self) -> bool:
        """Whether any of the `learned` settings is missing."""
        return any(getattr(self, name) is None for name in self.learned)

    @abstractmethod
    def serve(self, model: Classifier, images: Tensor, rng: Streams) -> Tensor:
        """Compute the scores that are served.

        Args:
            model: The classifier; `model(images)` returns float64 logits [N,K], which are
                differentiable under `torch.enable_grad()`. It also has `read_layer`,
                `pool_layers`, `replace_layer` and `differentiate`.
            images: [N,C,H,W] in [0,1]. It is a copy and may be modified in place.
            rng: One random stream for each image. To draw from it, declare `random = True`.

        Returns:
            Probabilities [N,K].
        """

    def check(self, model: Classifier) -> None:
        """Verify that the defense applies to a model. This is called before any query.

        Args:
            model: The classifier to defend.

        Raises:
            InputError: If the defense is not fitted, or needs something that `model` lacks.
        """
        if self.needs_fit:
            class_name = type(self).__name__
            raise InputError(
                f"{class_name} must be fitted first, on images that are not used for evaluation: "
                f"use {class_name}(...).fit(model, held_out_images, held_out_labels)."
            )

    def learn(self, model: Classifier, held_out: ImageSet) -> dict[str, Any]:
        """Compute the `learned` settings. Override this to make a defense fittable.

        Args:
            model: The classifier to defend.
            held_out: Labelled images. `held_out.load(indices)` returns [N,C,H,W] in [0,1], and
                `held_out.labels` holds all labels.

        Returns:
            The values by setting name. They may be tensors, which `serve` and `reshape` get on the
            model's device. A gate's methods move theirs with `cache_on_device`.
        """
        return {}

    def fit(
        self, model: Network, images: Any, labels: Any = None, *, outputs: Outputs | None = None
    ) -> Self:
        """Fit the defense on held-out images, which must not be used for evaluation.

        Args:
            model: A module or function that maps [N,C,H,W] in [0,1] to outputs [N,K].
            images: [N,C,H,W] in [0,1], or a Dataset or DataLoader of (image, label) pairs.
            labels: [N] class indices, unless `images` includes them.
            outputs: What `model` returns, if not logits.

        Returns:
            A fitted copy. The original is unchanged.

        Raises:
            InputError: If the inputs are invalid, or insufficient for fitting.
        """
        held_out_images = build_image_set(images, labels, getattr(model, "class_names", None))
        with open_evaluation_context(model, held_out_images, outputs) as context:
            return self.fit_classifier(context.model, context.images)

    def fit_classifier(self, model: Classifier, held_out_images: ImageSet) -> Self:
        """Like `fit`, for a classifier and an image set that are already built."""
        with torch.inference_mode(False), torch.no_grad():
            return type(self)(**dict(self) | self.learn(model, held_out_images))

    def save(self, path: str | Path) -> None:
        """Write all settings, including the fitted ones, to a safetensors file.

        Args:
            path: The file to create or replace.

        Raises:
            InputError: If a setting is neither a tensor nor convertible to JSON.
        """
        save_settings(self, Path(path))

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """Read a defense that `save` wrote. No code from the file is executed.

        Args:
            path: The safetensors file.

        Returns:
            The defense, as an instance of the class that was saved.

        Raises:
            InputError: If the file is not a saved defense, or its class is not imported, has
                another `version`, or is not a subclass of `cls`.
        """
        if not isinstance(defense := load_settings(Path(path)), cls):
            raise InputError(
                f"{path} holds a {type(defense).__name__}, not a {cls.__name__}; use Defense.load."
            )
        return defense

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and are_equal(self, other)


class LogitDefense(Defense):
    """A defense that needs only the logits, so that all samples at a point share one model pass."""

    @property
    def uses_only_logits(self) -> bool:
        """False if a subclass overrides `serve`."""
        return type(self).serve is LogitDefense.serve

    @abstractmethod
    def reshape(self, logits: Tensor, rng: Streams) -> Tensor:
        """Compute the served scores from the logits.

        Args:
            logits: float64 [N,K]. It is a copy and may be modified in place.
            rng: One random stream for each row. To draw from it, declare `random = True`.

        Returns:
            Probabilities [N,K].
        """

    def serve(self, model: Classifier, images: Tensor, rng: Streams) -> Tensor:
        return self.reshape(model(images), rng)


class NoDefense(LogitDefense):
    """Serves the model's probabilities unchanged."""

    preserves_label: ClassVar[bool] = True

    def reshape(self, logits: Tensor, rng: Streams) -> Tensor:
        return logits.softmax(1)


class Gate(NoDefense):
    """The base class of stateful defenses: serves the model's scores or rejects the query.

    The caller stores the query history and passes it to `refuses`. Keep no state on `self`.

    Args:
        capacity: The number of fingerprints in a history. The oldest is evicted first.
    """

    capacity: Count = 10_000

    preserves_label: ClassVar[bool] = False  # a rejected query has no label
    remembers_refused: ClassVar[bool] = False
    """Whether the fingerprints of the queries that it rejects are stored too."""

    @property
    def gates(self) -> tuple["Gate", ...]:
        return (self,)

    @abstractmethod
    def fingerprint(self, model: Classifier, images: Tensor) -> Tensor:
        """Compute what the history stores for each query.

        Args:
            model: The classifier; `model(images)` returns float64 logits [N,K].
            images: [N,C,H,W] in [0,1].

        Returns:
            Fingerprints [N,D].
        """

    @abstractmethod
    def refuses(self, fingerprint: Tensor, remembered: Tensor) -> bool:
        """Decide on one query. An exact repeat gets its earlier decision without this call.

        Args:
            fingerprint: [D] of the query, on the CPU.
            remembered: [M,D] fingerprints of earlier queries, in any order. M may be 0.

        Returns:
            True to reject the query.
        """

    def get_benign_fingerprints(self) -> Tensor | tuple[()]:
        """Return fingerprints [M,D] that prefill the history when the utility cost is measured."""
        return ()
