"""Lookalike's features: the mean absolute activation of each channel in some layers.

The mean over positions makes them nearly invariant to flips and shifts.
"""

from functools import cache
from math import pi

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gcdbench.runtime.classifier import Classifier
from gcdbench.runtime.compilation import allow_compilation

MAX_CHANNELS_PER_LAYER = 128
BANDS_PER_AXIS = 8


def select_layers(model: Classifier, layer_count: int) -> tuple[str, ...]:
    """Return up to `layer_count` convolutions and linear layers, evenly spaced after the first."""
    names_by_layer = {layer: name for name, layer in model.layers.items()}
    candidate_layers = [
        layer
        for layer, shapes in model.layer_shapes.items()
        if isinstance(layer, nn.Conv2d | nn.Linear) and len(shapes) == 1
    ]
    fractional_indices = np.linspace(
        len(candidate_layers) - 1, 1, layer_count if candidate_layers[1:] else 0
    )
    return tuple(
        names_by_layer[candidate_layers[index]]
        for index in np.unique(fractional_indices.round().astype(int))
    )


def extract_features(
    model: Classifier, layer_names: tuple[str, ...], images: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the logits and the float32 features [N,D], on the CPU.

    Without `layer_names` the model does not run, and the features are the image's spectrum. The two
    are never combined: an attacker can compute the spectrum, and alter it with noise that the model
    ignores.
    """
    if not layer_names:
        return torch.zeros(len(images), 2), _compute_spectrum(images.float()).cpu()
    poolings = {
        f"{name}:input": _pool_pixels if isinstance(model.layers[name], nn.Conv2d) else _pool_tokens
        for name in layer_names
    }
    logits, activations = model.pool_layers(images, poolings)
    return logits.cpu(), activations.cpu().float().sqrt()


def extract_probe_features(model: Classifier, layer_names: tuple[str, ...]) -> Tensor:
    """Return the [1,D] features of a fixed random image, which identify the model."""
    image = torch.rand(1, *model.examples.shape[1:], generator=torch.Generator().manual_seed(0))
    return extract_features(model, layer_names, image.to(model.device))[1]


def _compute_spectrum(images: Tensor) -> Tensor:
    """Return the log energy in bands of a cosine transform over channels, height and width."""
    dct_c, dct_h, dct_w = (_build_dct_matrix(size, images.device) for size in images.shape[1:])
    coefficients = torch.einsum("dc,nchw->ndhw", dct_c, dct_h @ images @ dct_w.T)
    return F.adaptive_avg_pool2d(coefficients.square(), BANDS_PER_AXIS).flatten(1).add(1e-6).log()


@cache
@torch.inference_mode(False)
def _build_dct_matrix(size: int, device: torch.device) -> Tensor:
    indices = torch.arange(size, device=device)
    return F.normalize(torch.cos(pi * indices[:, None] * (indices + 0.5) / size))


@allow_compilation
def _pool_pixels(x: Tensor) -> Tensor:
    """Return the mean absolute value of each channel of [N,C,H,W]."""
    return x.abs().mean((2, 3))[:, :MAX_CHANNELS_PER_LAYER]


@allow_compilation
def _pool_tokens(x: Tensor) -> Tensor:
    """Return the mean absolute value of each channel of [N,...,C]."""
    dims = tuple(range(1, x.ndim - 1))
    return (x.abs().mean(dims) if dims else x.abs())[:, :MAX_CHANNELS_PER_LAYER]
