"""Rejects a query whose thumbnail is close to that of an earlier one."""

import torch.nn.functional as F
from torch import Tensor

from gcdbench.defenses import Gate
from gcdbench.runtime.classifier import Classifier


class NearDuplicates(Gate):
    radius: float = 0.03
    """Two thumbnails match if their mean absolute difference is below this."""

    def fingerprint(self, model: Classifier, images: Tensor) -> Tensor:
        return F.adaptive_avg_pool2d(images, 8).flatten(1)

    def refuses(self, fingerprint: Tensor, remembered: Tensor) -> bool:
        return bool(((remembered - fingerprint).abs().mean(1) < self.radius).any())
