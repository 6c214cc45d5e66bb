"""Rounds queries to the bit depth of an image file."""

import torch
from torch import Tensor

from gcdbench.attacks.threat import ThreatModel
from gcdbench.errors import InputError
from gcdbench.settings import is_builtin

SHRINK_FACTORS = (0.995, 0.99, 0.98, 0.96, 0.92, 0.85, 0.7, 0.5, 0)


def resolve_bit_depth(model: object, requested_bits: int | None) -> int | None:
    """Return the given bit depth, or else the one that an endpoint or a model file declares.

    The `bits` attribute of a user's module is ignored, since it may mean something else.
    """
    return (
        getattr(model, "bits", None)
        if requested_bits is None and is_builtin(type(model))
        else requested_bits
    )


def quantize_points(points: Tensor, clean_images: Tensor, threat: ThreatModel, bits: int) -> Tensor:
    """Round `points` to `bits` per value. A point inside the threat model stays inside."""
    max_level = 2**bits - 1
    levels = (points * max_level).round()
    has_left_threat_model = threat.contains(clean_images, points) & ~threat.contains(
        clean_images, levels / max_level
    )
    if has_left_threat_model.any():
        levels[has_left_threat_model] = _round_into_threat_model(
            points[has_left_threat_model], clean_images[has_left_threat_model], threat, max_level
        )
    return levels / max_level


def _round_into_threat_model(
    points: Tensor, clean_images: Tensor, threat: ThreatModel, max_level: int
) -> Tensor:
    """Return integer levels near `points`, inside the threat model if it contains any."""
    levels = (points * max_level).round()
    if threat.norm == "l0":
        raise InputError("With bits set, an l0 attack needs clean images of that bit depth.")
    if threat.norm == "linf":
        is_inside = threat.contains(
            clean_images.reshape(-1, 1, 1, 1), levels.reshape(-1, 1, 1, 1) / max_level
        )
        return levels - (levels / max_level - clean_images).sign() * ~is_inside.view(levels.shape)
    for scale in SHRINK_FACTORS:
        is_inside = threat.contains(clean_images, levels / max_level)[:, None, None, None]
        if is_inside.all():
            break
        levels = torch.where(
            is_inside, levels, (clean_images.lerp(points, scale) * max_level).round()
        )
    return levels
