"""The public pretrained model from which an attacker distills a student."""

from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gcdbench.errors import InputError, suggest_name
from gcdbench.models.checkpoints import read_checkpoint
from gcdbench.models.networks import NormalizeWrapper
from gcdbench.models.state_dict import load_state_dict

DEFAULT_PUBLIC_MODEL = "resnet18.tv_in1k"
MIN_INPUT_SIZE = 64
"""Smaller images are upsampled, since an ImageNet model discards their detail in its stem."""


class DownloadError(InputError):
    """The model is neither in the hub's cache nor downloadable."""


class FeatureExtractor(nn.Module):
    """Maps [N,3,H,W] images in [0,1] to the pooled features [N,F] of a timm `network`."""

    def __init__(self, network: Any) -> None:
        super().__init__()
        config = network.pretrained_cfg
        network.reset_classifier(0)
        self.network = NormalizeWrapper(network, config["mean"], config["std"])
        self.network.to(memory_format=torch.channels_last)
        self.size = tuple(config["input_size"][1:]) if config.get("fixed_input_size") else None

    def forward(self, images: Tensor) -> Tensor:
        size = self.size or tuple(max(side, MIN_INPUT_SIZE) for side in images.shape[2:])
        if images.shape[2:] != size:
            images = F.interpolate(images, size, mode="bilinear")
        return self.network(images.contiguous(memory_format=torch.channels_last))


@torch.inference_mode(False)
def load_public_model(name: str) -> nn.Module:
    """Load a pretrained model without its classifier.

    Args:
        name: A timm name, a directory with timm's `config.json` and weights, or a file with the
            weights of an ImageNet ResNet-18.

    Raises:
        DownloadError: The weights of a timm name cannot be downloaded.
        InputError: `name` is none of those, or the local model cannot be loaded.
    """
    import timm

    path = Path(name).expanduser()
    with torch.random.fork_rng(devices=[]):
        if path.is_file():
            network = timm.create_model(DEFAULT_PUBLIC_MODEL)
            load_state_dict(network, read_checkpoint(path), path)
            return FeatureExtractor(network)
        timm_name = name.removeprefix("timm/")
        if not (path.is_dir() or timm.is_model_pretrained(timm_name)):
            raise InputError(
                f"public_model={name} is no file, directory or timm model with weights. "
                f"{suggest_name(name, timm.list_pretrained())}"
            )
        try:
            source = f"local-dir:{path}" if path.is_dir() else timm_name
            return FeatureExtractor(timm.create_model(source, pretrained=True))
        except Exception as error:  # the hub's errors share no base class
            if path.is_dir():
                raise InputError(
                    f"Cannot load public_model={name} ({type(error).__name__}: {error}). The "
                    "directory needs the config.json and model.safetensors of a timm model."
                ) from error
            raise DownloadError(
                f"The public model {name} cannot be downloaded. Copy the files of "
                f"https://huggingface.co/timm/{timm_name} to a directory, and set public_model=DIR."
            ) from error
