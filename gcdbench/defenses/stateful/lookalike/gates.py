"""The two gates of a fitted Lookalike."""

from math import inf
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from gcdbench.defenses.base import Gate
from gcdbench.defenses.stateful.lookalike.features import extract_features
from gcdbench.runtime.classifier import Classifier

THUMBNAIL_SIZE = 8
NEIGHBOR_RANKS = (1, 4, 16, 64)
JOINT_RANK, SIMILARITY_WEIGHT = 2, 30.0  # of the joint test on anomaly score and similarity
MAX_PENALIZED_MARGIN, MARGIN_PENALTY_WEIGHT = 8.0, 0.5


class Outline(Gate):
    """Rejects a query whose thumbnail is near an earlier one. It does not run the model.

    Args:
        radius: The root-mean-square distance below which two thumbnails match.
        honest: [M,D] benign fingerprints from fitting.
    """

    radius: float
    honest: Tensor | None = None

    def fingerprint(self, model: Classifier, images: Tensor) -> Tensor:
        return compute_thumbnails(images)

    def refuses(self, fingerprint: Tensor, remembered: Tensor) -> bool:
        differences = remembered.numpy() - fingerprint.numpy()
        return bool(((differences * differences).sum(1) < self.radius**2).any())

    def get_benign_fingerprints(self) -> Tensor | tuple[()]:
        return () if self.honest is None else self.honest.float()


def compute_thumbnails(images: Tensor) -> Tensor:
    """Return [N,D], scaled so that the ℓ2 distance is the root-mean-square pixel difference."""
    thumbnails = F.adaptive_avg_pool2d(images.float(), THUMBNAIL_SIZE).flatten(1)
    return thumbnails / thumbnails.shape[1] ** 0.5


class Recognition(Gate):
    """Rejects a query whose activations are anomalous, or similar to those of earlier queries.

    A fingerprint is a unit-length embedding followed by one anomaly score.

    Args:
        layers: The names of the layers whose inputs give the features.
        shape: (C, H, W) of the images.
        probed: [1,D] features of the probe image, which identify the model that it was fitted on.
        centre: [D] mean features of benign images.
        projection: [D,F] to the directions that separate images and ignore augmentations.
        whitening: [D,D] that decorrelates benign features.
        detector: The weights and biases of an MLP that detects added textures.
        most_suspicion: The threshold on the anomaly score.
        most_cosines: The thresholds on the k-th largest cosine, for each k in NEIGHBOR_RANKS.
        most_together: The threshold on the weighted sum of anomaly score and similarity.
        honest: [M,F+1] benign fingerprints from fitting.
    """

    layers: tuple[str, ...]
    shape: tuple[int, ...]
    probed: Tensor
    centre: Tensor
    projection: Tensor
    whitening: Tensor
    detector: tuple[Tensor, ...]
    most_suspicion: float = inf
    most_cosines: tuple[float, ...] = ()
    most_together: float = inf
    honest: Tensor | None = None

    remembers_refused: ClassVar[bool] = True

    def fingerprint(self, model: Classifier, images: Tensor) -> Tensor:
        return self.embed_features(*extract_features(model, self.layers, images))

    def embed_features(self, logits: Tensor, features: Tensor) -> Tensor:
        centered_features = features - self.centre
        log_odds = run_detector(
            self.detector, append_mahalanobis(centered_features @ self.whitening)
        )
        # An undetected perturbation changes the label only by a small margin, so penalize those.
        top_logits = logits.topk(2).values.float()
        margin = top_logits[:, :1] - top_logits[:, 1:]
        margin_penalty = MAX_PENALIZED_MARGIN - margin.clamp_max(MAX_PENALIZED_MARGIN)
        anomaly_score = log_odds + MARGIN_PENALTY_WEIGHT * margin_penalty
        return torch.cat([F.normalize(centered_features @ self.projection), anomaly_score], 1)

    def refuses(self, fingerprint: Tensor, remembered: Tensor) -> bool:
        if (anomaly_score := float(fingerprint[-1])) > self.most_suspicion:
            return True
        cosines = (remembered[:, :-1] @ fingerprint[:-1]).numpy()
        joint_test = JOINT_RANK, (self.most_together - anomaly_score) / SIMILARITY_WEIGHT
        rank_tests = joint_test, *zip(NEIGHBOR_RANKS, self.most_cosines, strict=True)
        return any((cosines > threshold).sum() >= k for k, threshold in rank_tests)

    def get_benign_fingerprints(self) -> Tensor | tuple[()]:
        return () if self.honest is None else self.honest.float()


def append_mahalanobis(whitened_features: Tensor) -> Tensor:
    """Append the log Mahalanobis distance, which a small MLP would not learn."""
    log_distance = whitened_features.square().mean(1, keepdim=True).add(1e-6).log()
    return torch.cat([whitened_features, 3 * log_distance], 1)


def run_detector(detector: tuple[Tensor, ...], inputs: Tensor) -> Tensor:
    """Return the log odds [N,1] that a texture was added."""
    return F.linear(F.linear(inputs, *detector[:2]).relu(), *detector[2:])
