"""A defended model, for use in a service."""

from collections.abc import Hashable
from math import inf
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gcdbench.data.arrays import convert_to_unit_floats, validate_images
from gcdbench.defenses import Defense, NoDefense
from gcdbench.defenses.pipeline import DefensePipeline
from gcdbench.defenses.score_ops import break_ties
from gcdbench.defenses.stateful.client_histories import ClientHistories
from gcdbench.engine.trial import validate_defense
from gcdbench.errors import InputError
from gcdbench.models.networks import NormalizeWrapper, ResidualBlock
from gcdbench.models.preprocessing import BgrWrapper, ChannelsLastWrapper, PreprocessedFunction
from gcdbench.models.serialized import GraphModuleWrapper, Layout
from gcdbench.randomness import GeneratorStreams
from gcdbench.runtime.change_detection import IdentitySnapshot
from gcdbench.runtime.classifier import Classifier
from gcdbench.runtime.devices import choose_device, get_device_and_dtype
from gcdbench.runtime.eager import MODEL_LOCK, disable_compilation, prepare_for_forks
from gcdbench.runtime.modules import (
    Network,
    copy_model,
    list_modules,
    prepare_for_inference,
    set_eval_mode,
)
from gcdbench.runtime.outputs import Outputs
from gcdbench.storage.stored_names import register_stored_paths

DEFAULT_MAX_HISTORY_BYTES = 2**30
# Not pickled. The last three are the names in version 0.2.0.
TRANSIENT_ATTRIBUTES = (
    *("_classifier", "_classifier_key", "_layer_snapshot", "_histories"),
    *("_made_for", "_layers", "_memories"),
)

# Unpickling a `Defended` imports this module before it looks up the model's layers.
register_stored_paths(ResidualBlock, NormalizeWrapper, BgrWrapper, ChannelsLastWrapper)
register_stored_paths(PreprocessedFunction, GraphModuleWrapper, Layout)


class Defended(nn.Module):
    """A model behind a defense, as `defend` returns it.

    Pickles store the path of this class and the names of its public attributes.

    Attributes:
        model: The served copy of the model. Changes to it apply from the next request: weights
            that are loaded, assigned or written in place, a replaced layer or attribute, or a hook.
        defense: The defense.
    """

    max_history_bytes = DEFAULT_MAX_HISTORY_BYTES  # for pickles without this attribute
    _classifier: Classifier | None = None
    _classifier_key: object
    _layer_snapshot: IdentitySnapshot

    def __init__(
        self,
        model: Network,
        defense: Defense,
        seed: int | None,
        clients: int,
        max_history_bytes: int,
        options: dict[str, Any],
    ) -> None:
        super().__init__()
        self.model, self.defense, self.options = model, defense, options
        # Without a seed there is no generator state, so a copy or fork cannot repeat the noise.
        self.generator = None if seed is None else np.random.default_rng(seed)
        self.clients, self.max_history_bytes = clients, max_history_bytes
        self.forget()
        self.eval()
        prepare_for_forks()

    def forward(self, images: Tensor, client: Hashable = None) -> Tensor:
        """Answer one request.

        Args:
            images: [N,C,H,W] in [0,1].
            client: Selects a stateful defense's query history. Requests without it share one.

        Returns:
            Probabilities [N,K], without gradients. The row of a rejected query is NaN.

        Raises:
            InputError: If `images` is invalid, or the defense does not apply to the model.
        """
        return disable_compilation(self._serve_request)(images, client)

    def forget(self) -> None:
        """Clear the query histories of all clients.

        This includes their cached scores, which otherwise outlast a change of `model`.
        """
        self._histories = ClientHistories(self.clients, self.max_history_bytes)

    @torch.no_grad()
    def _serve_request(self, images: Tensor, client: Hashable) -> Tensor:
        pixels = validate_images(images)
        dtype = torch.promote_types(pixels.dtype, torch.float32)
        pixels = pixels if dtype == torch.float64 else convert_to_unit_floats(pixels)
        classifier = self._get_classifier(pixels)
        pipeline, pixels = DefensePipeline(self.defense, classifier), pixels.to(classifier.device)
        generator = np.random.default_rng(self.generator) if self.defense.random else None
        rng = GeneratorStreams(generator, len(pixels), classifier.device) if generator else None
        if gates := pipeline.gates:
            client = client.item() if isinstance(client, Tensor) else client  # hashed by identity
            # The lock serializes requests, so that each is compared with all earlier ones.
            with (
                MODEL_LOCK,
                self._histories.open_history(client, gates, pipeline.is_random) as history,
            ):
                scores = pipeline.query(pixels, rng, [history] * len(pixels))
        else:
            scores = pipeline.query(pixels, rng)
        return break_ties(scores.to(dtype), scores.argmax(1, keepdim=True))

    def _get_classifier(self, images: Tensor) -> Classifier:
        """Rebuild the classifier if the model's layers, device or dtype or the shape changed."""
        with MODEL_LOCK:
            # A model without weights runs on the device of its images.
            device, dtype = get_device_and_dtype(
                self.model, self.options["device"] or images.device
            )
            classifier_key = id(self.model), self.defense, device, dtype, images.shape[1:]
            if (
                not self._classifier
                or classifier_key != self._classifier_key
                or self._layer_snapshot.has_changed()
            ):
                self.eval()
                options: dict[str, Any] = self.options | {"device": device}
                classifier = Classifier(self.model, images[:4], **options, serving=True)
                validate_defense(self.defense, classifier)
                self._layer_snapshot = IdentitySnapshot(
                    layer._modules for layer in list_modules(self.model)
                )
                self._classifier, self._classifier_key = classifier, classifier_key
            return self._classifier

    def train(self, mode: bool = True) -> "Defended":
        """Stay in eval mode, whatever `mode` is."""
        self.training = False
        for child in self.children():
            set_eval_mode(child)
        return self

    def _apply(self, fn: Any, recurse: bool = True) -> "Defended":
        with torch.inference_mode(False):
            return super()._apply(fn, recurse)

    def __getstate__(self) -> dict[str, Any]:
        return _drop_transient_attributes(super().__getstate__())

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(_drop_transient_attributes(state))
        self.forget()
        prepare_for_forks()


def _drop_transient_attributes(state: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in state.items() if name not in TRANSIENT_ATTRIBUTES}


def defend(
    model: Network,
    defense: Defense | None,
    *,
    outputs: Outputs | None = None,
    seed: int | None = None,
    device: str | torch.device | None = None,
    batch_size: int | None = None,
    fast: bool = True,
    clients: int = 1000,
    max_history_bytes: int = DEFAULT_MAX_HISTORY_BYTES,
) -> Defended:
    """Serve a copy of a model behind a defense.

    Args:
        model: A module or function that maps [N,C,H,W] in [0,1] to outputs [N,K].
        defense: A defense, fitted if it needs to be. None serves the model's probabilities.
        outputs: What `model` returns, if not logits.
        seed: Makes the noise reproducible. By default it comes from the system's entropy.
        device: Where the model runs; by default where its weights are.
        batch_size: The maximum number of images in one call of the model.
        fast: Whether the model may run on an accelerated backend.
        clients: The maximum number of clients whose query history a stateful defense keeps.
        max_history_bytes: The maximum total size of all query histories. At either limit, the
            history of the least recently active client is evicted.

    Returns:
        A module that maps images [N,C,H,W] in [0,1] to probabilities [N,K].

    Raises:
        InputError: If `clients` or `max_history_bytes` is below 1, or `device` is unavailable.
    """
    for name, limit in {"clients": clients, "max_history_bytes": max_history_bytes}.items():
        if not (isinstance(limit, Real) and 1 <= limit < inf):
            raise InputError(f"{name}={limit!r}: it must be a finite number of at least 1.")
    device = None if device is None else choose_device(device)
    options = {"outputs": outputs, "device": device, "batch_size": batch_size, "fast": fast}
    model, defense = prepare_for_inference(copy_model(model), device), defense or NoDefense()
    return Defended(model, defense, seed, clients, int(max_history_bytes), options)
