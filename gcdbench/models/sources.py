"""The built-in model sources."""

import re
from dataclasses import replace
from pathlib import Path

import torch
from filelock import FileLock
from torch import nn

from gcdbench.data.cifar10 import CLASSES as CIFAR_CLASSES
from gcdbench.data.class_names import get_imagenet_classes, parse_class_names
from gcdbench.data.download import cache_folder, fetch_file
from gcdbench.data.image_io import InputFormat
from gcdbench.errors import InputError
from gcdbench.models import networks
from gcdbench.models.base import LoadedModel, LocalModelSource, ModelSource, expand_size
from gcdbench.models.checkpoints import Checkpoint, read_checkpoint
from gcdbench.models.custom import Custom
from gcdbench.models.preprocessing import IDENTITY, IMAGENET_NORMALIZATION, Normalization
from gcdbench.models.recipes import get_checkpoint_path, train_small_cnn
from gcdbench.models.state_dict import load_state_dict
from gcdbench.models.timm_models import create_timm_network, find_stored_size

__all__ = ["Custom", "LoadedModel", "ModelSource"]

MNIST_FORMAT = InputFormat(1, (28, 28))
CIFAR_FORMAT = InputFormat(size=(32, 32))
PAPER_IMAGENET_FORMAT = InputFormat(size=(224, 224))
RESNET20_URL = (
    "https://raw.githubusercontent.com/akamaster/pytorch_resnet_cifar10/"
    "d5489e8995e81e91ce6b1d69dcc98ad579b0b153/pretrained_models/resnet20-12fca82f.th"
)
RESNET20_CHECKSUM = "sha256:12fca82f0bebc4135bf1f32f6e3710e61d5108578464b84fd6d7f5c1b04036c8"
PAPER_RESNET18_STEM = "Cifar10ResNet18WithoutNormalization"
VIT_URL = "https://download.pytorch.org/models/vit_b_16-c867db91.pth"


class BuiltInSource(LocalModelSource):
    """A known architecture with a default preprocessing."""

    def _build_model(
        self,
        network: nn.Module,
        input_format: InputFormat,
        normalization: Normalization,
        class_names: list[str] | None = None,
    ) -> LoadedModel:
        normalization.check_channel_count(input_format.channels)
        input_format, preprocessing = self.plan_preprocessing(
            replace(input_format, size=expand_size(self.size) or input_format.size), normalization
        )
        has_input_settings = bool(self.bgr or self.attack_size)
        needs_wrapper = has_input_settings or not normalization.is_identity()
        model = LoadedModel(
            preprocessing.wrap_network(network) if needs_wrapper else network,
            input_format,
            class_names=class_names,
            preprocessing=preprocessing,
        )
        name = self.checkpoint or getattr(self, "name", None)
        if name or self.has_normalization_settings or self.size or has_input_settings:
            model.print_preprocessing(name or type(self).__name__)
        return model

    def _load_weights(
        self,
        network: nn.Module,
        checkpoint: Checkpoint,
        path: Path,
        default_normalization: Normalization,
    ) -> Normalization:
        """Load `checkpoint` into `network`, and return the normalization to apply."""
        stored_normalization = load_state_dict(
            network, checkpoint, path, self.has_normalization_settings
        )
        return self.resolve_normalization(default_normalization, stored_normalization)


class SmallCNN(BuiltInSource):
    """A two-layer CNN for MNIST, trained at first use."""

    def load(self, root: Path) -> LoadedModel:
        path = self.checkpoint or cache_folder() / f"small_cnn-{self.version}.safetensors"
        if not self.checkpoint:
            with FileLock(path.with_suffix(".lock")):
                if not path.exists():
                    train_small_cnn(path)
        network = networks.small_cnn()
        normalization = self._load_weights(network, read_checkpoint(path), path, IDENTITY)
        return self._build_model(network, MNIST_FORMAT, normalization)


class ResNet20(BuiltInSource):
    """ResNet-20 for CIFAR-10 (He et al., 2016), by default with Idelbayev's public weights."""

    def load(self, root: Path) -> LoadedModel:
        """Load the model, and download the default weights if they are missing.

        Args:
            root: The data root, whose `checkpoints` directory holds the default weights.

        Returns:
            The model. Its `network` maps [N,3,32,32] in [0,1] to logits [N,10].

        Raises:
            InputError: The download fails, or the checkpoint does not match the architecture.
        """
        default_path = root / "checkpoints" / Path(RESNET20_URL).name
        path = self.checkpoint or fetch_file(RESNET20_URL, RESNET20_CHECKSUM, default_path)
        network, checkpoint = networks.resnet20(), _convert_to_timm_keys(read_checkpoint(path))
        normalization = self._load_weights(network, checkpoint, path, IMAGENET_NORMALIZATION)
        return self._build_model(network, CIFAR_FORMAT, normalization, CIFAR_CLASSES)


class ResNet18(BuiltInSource):
    """ResNet-18 for CIFAR-10, by default with the weights of `gcdbench.models.training`."""

    def load(self, root: Path) -> LoadedModel:
        path = self.checkpoint or get_checkpoint_path(root, "resnet18")
        if not self.checkpoint and not path.exists():
            raise InputError(
                f"There is no {path}. Train it with: python -m gcdbench.models.training "
                f"--data-root '{root}'  (or use model=resnet20, whose weights are public)."
            )
        network, original_checkpoint = networks.resnet18(), read_checkpoint(path)
        checkpoint = _convert_to_timm_keys(original_checkpoint)
        # Checkpoints with pytorch-cifar's keys are trained with several different normalizations.
        has_foreign_keys = checkpoint.keys() != original_checkpoint.keys()
        default_normalization = IDENTITY if has_foreign_keys else IMAGENET_NORMALIZATION
        if path.name.startswith(PAPER_RESNET18_STEM):
            default_normalization = Normalization(origin="as the file name states")
        normalization = self._load_weights(network, checkpoint, path, default_normalization)
        if normalization is IDENTITY:
            raise InputError(
                f"{path} does not state its input normalization. Set the one it was trained with: "
                "'model.mean=[0.4914,0.4822,0.4465]' 'model.std=[0.2023,0.1994,0.2010]' for "
                "pytorch-cifar, or model.mean=0 model.std=1 for none, as in the GCD paper."
            )
        return self._build_model(network, CIFAR_FORMAT, normalization, CIFAR_CLASSES)


class Timm(BuiltInSource):
    """A timm model, by default with the weights and preprocessing of its pretrained config."""

    name: str
    """As timm.create_model takes it."""
    paper_preprocessing: bool = False
    """Scale the shorter side to 224 and center-crop, instead of the model's own resizing."""

    def load(self, root: Path) -> LoadedModel:
        from timm.data import resolve_model_data_config

        checkpoint = read_checkpoint(self.checkpoint) if self.checkpoint else {}
        size = expand_size(self.size) or find_stored_size(checkpoint)
        network = create_timm_network(self.name, checkpoint, size)
        config = resolve_model_data_config(network)
        default_normalization = Normalization(
            config["mean"], config["std"], f"timm's default for {self.name}"
        )
        if self.checkpoint:
            normalization = self._load_weights(
                network, checkpoint, self.checkpoint, default_normalization
            )
        else:
            normalization = self.resolve_normalization(default_normalization)
        channel_count, height, width = config["input_size"]
        input_format = InputFormat(
            channel_count,
            (height, width),
            config["crop_pct"],
            config["interpolation"],
            squash=config["crop_mode"] == "squash",
        )
        if size not in (None, input_format.size):  # the pretrained crop is for the default size
            input_format = replace(input_format, size=size, crop_fraction=1.0)
        if self.paper_preprocessing:
            input_format = replace(PAPER_IMAGENET_FORMAT, size=size or PAPER_IMAGENET_FORMAT.size)
        class_names = parse_class_names(
            network.pretrained_cfg.get("label_names") or list(get_imagenet_classes().values())
        )
        if len(class_names or ()) != network.num_classes:
            class_names = None
        return self._build_model(network, input_format, normalization, class_names)


class TorchvisionViT(BuiltInSource):
    """torchvision's ViT-B/16 for ImageNet."""

    def load(self, root: Path) -> LoadedModel:
        from torchvision.models import vit_b_16

        path = self.checkpoint or root / "checkpoints" / Path(VIT_URL).name
        if not self.checkpoint and not path.exists():
            try:  # torchvision publishes only a prefix of the checksum, which torch.hub checks
                path.parent.mkdir(parents=True, exist_ok=True)
                torch.hub.download_url_to_file(VIT_URL, str(path), path.stem.partition("-")[2])
            except (OSError, RuntimeError) as error:
                raise InputError(
                    f"Cannot download {VIT_URL}. Put it at {path}, or use model=vit_b16_timm."
                ) from error
        height, width = expand_size(self.size) or (224, 224)
        if height != width or height % 16:
            raise InputError(f"ViT-B/16 needs one multiple of 16 as model.size, got {self.size}.")
        network, checkpoint = vit_b_16(image_size=height), read_checkpoint(path)
        normalization = self._load_weights(network, checkpoint, path, IMAGENET_NORMALIZATION)
        class_names = list(get_imagenet_classes().values())
        return self._build_model(network, PAPER_IMAGENET_FORMAT, normalization, class_names)


def _convert_to_timm_keys(checkpoint: Checkpoint) -> Checkpoint:
    return {
        re.sub(r"\blinear\.", "fc.", key.replace(".shortcut.", ".downsample.")): value
        for key, value in checkpoint.items()
    }
