"""The adversarially trained CIFAR-10 models, whose weights `gcdbench.models.training` makes."""

from collections.abc import Callable
from pathlib import Path
from typing import ClassVar

from torch import nn

from gcdbench.data.cifar10 import CLASSES
from gcdbench.errors import InputError
from gcdbench.models import networks
from gcdbench.models.base import LoadedModel
from gcdbench.models.checkpoints import read_checkpoint
from gcdbench.models.preprocessing import IMAGENET_NORMALIZATION
from gcdbench.models.recipes import get_checkpoint_path
from gcdbench.models.sources import CIFAR_FORMAT, BuiltInSource


class RobustSource(BuiltInSource):
    """A CIFAR-10 ResNet, adversarially trained at ℓ∞ 8/255."""

    config_name: ClassVar[str]
    build_network: ClassVar[Callable[[], nn.Module]]

    def load(self, root: Path) -> LoadedModel:
        path = self.checkpoint or get_checkpoint_path(root, self.config_name)
        if not self.checkpoint and not path.exists():
            raise InputError(
                f"There is no {path}. Train it with: python -m gcdbench.models.training "
                f"--model {self.config_name} --data-root '{root}'"
            )
        network, checkpoint = type(self).build_network(), read_checkpoint(path)
        normalization = self._load_weights(network, checkpoint, path, IMAGENET_NORMALIZATION)
        return self._build_model(network, CIFAR_FORMAT, normalization, CLASSES)


class RobustResNet20(RobustSource):
    config_name = "resnet20_robust"
    build_network = networks.resnet20


class RobustResNet18(RobustSource):
    config_name = "resnet18_robust"
    build_network = networks.resnet18
