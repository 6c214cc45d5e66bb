"""Trains the models whose weights are not published.

python -m gcdbench.models.training --model NAME --data-root DIR   trains a CIFAR-10 model.
"""

import argparse
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import save
from torch import nn

from gcdbench.data.cifar10 import TRAIN_BATCH_NAMES, read_cifar10
from gcdbench.data.download import cache_folder
from gcdbench.errors import InputError
from gcdbench.models import networks
from gcdbench.models.recipes import Recipe, augment_images, get_checkpoint_path, train_network
from gcdbench.models.sources import ResNet18, ResNet20
from gcdbench.models.timm_models import create_timm_network
from gcdbench.runtime.devices import choose_device
from gcdbench.storage.atomic import write_atomic

STARTING_MODELS = {"resnet20_robust": ResNet20, "resnet18_robust": ResNet18}
"""The model that each adversarially trained one is fine-tuned from."""
STANDARD_RECIPE = Recipe(epochs=3, max_lr=0.01, augment=augment_images)
ADVERSARIAL_RECIPE = Recipe(
    epochs=16,
    max_lr=0.05,
    weight_decay=2e-4,
    warmup_fraction=0.15,
    schedule="linear",
    augment=augment_images,
    eps=8 / 255,
)


def build_pretrained_resnet18() -> nn.Module:
    """Return ImageNet's ResNet-18 with a new head, and its first convolution reduced to 3×3."""
    weights = create_timm_network("resnet18.tv_in1k").state_dict()
    network = networks.resnet18()
    weights["conv1.weight"] = F.adaptive_avg_pool2d(weights["conv1.weight"], 3) * 49 / 9
    head_weights = {key: value for key, value in network.state_dict().items() if "fc." in key}
    network.load_state_dict(weights | head_weights)
    return networks.NormalizeWrapper(network)


def train_model(
    name: str, data_root: Path, epochs: int | None = None, uses_bfloat16: bool = False
) -> Path:
    """Train the model config `name` on CIFAR-10, and return the path of its new checkpoint."""
    if (path := get_checkpoint_path(data_root, name)).exists():
        raise InputError(f"{path} exists. Move or delete it to train again.")
    if epochs is not None and epochs < 1:
        raise InputError(f"--epochs must be at least 1, got {epochs}.")
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    if name in STARTING_MODELS:
        model, recipe = STARTING_MODELS[name]().load(data_root).network, ADVERSARIAL_RECIPE
    else:
        model, recipe = build_pretrained_resnet18(), STANDARD_RECIPE
    train_network(
        model.to(choose_device("auto")),
        read_cifar10(data_root, TRAIN_BATCH_NAMES),
        recipe._replace(epochs=epochs or recipe.epochs, uses_bfloat16=uses_bfloat16),
    )
    write_atomic(path, save(model.wrapped.cpu().state_dict()))
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a CIFAR-10 model.")
    parser.add_argument("--model", choices=["resnet18", *STARTING_MODELS], default="resnet18")
    parser.add_argument("--data-root", type=Path, default=cache_folder())
    parser.add_argument("--epochs", type=int, help="by default 3, or 16 for a robust model")
    parser.add_argument(
        "--bfloat16", action="store_true", help="faster on hardware with bfloat16 instructions"
    )
    options = parser.parse_args()
    try:
        data_root = options.data_root.expanduser()
        path = train_model(options.model, data_root, options.epochs, options.bfloat16)
    except (InputError, OSError) as error:
        sys.exit(f"Error: {error}")
    print(f"Saved {path}")


if __name__ == "__main__":
    main()
