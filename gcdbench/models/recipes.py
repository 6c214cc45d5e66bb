"""The training loop, and where trained weights are stored."""

from collections.abc import Callable
from pathlib import Path
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from safetensors.torch import save
from torch import Tensor, nn
from tqdm import tqdm

from gcdbench.data.images import ImageSet
from gcdbench.data.mnist import read_mnist
from gcdbench.models import networks
from gcdbench.runtime.openmp import start_contention_monitor
from gcdbench.storage.atomic import write_atomic

BATCH_SIZE = 64


class Recipe(NamedTuple):
    """SGD with Nesterov momentum and a one-cycle rate. `eps` > 0 trains adversarially, under ℓ∞."""

    epochs: int
    max_lr: float
    weight_decay: float = 5e-4
    warmup_fraction: float = 0.1
    schedule: Literal["cos", "linear"] = "cos"
    augment: Callable[[Tensor], Tensor] = torch.clone
    eps: float = 0
    uses_bfloat16: bool = False


def get_checkpoint_path(data_root: Path, model_name: str) -> Path:
    return data_root / "checkpoints" / f"cifar10_{model_name}.safetensors"


def train_network(network: nn.Module, images: ImageSet, recipe: Recipe) -> None:
    device = next(network.parameters()).device
    batches = [
        indices
        for _ in range(recipe.epochs)
        for indices in torch.randperm(len(images)).split(BATCH_SIZE)
    ]
    optimizer = torch.optim.SGD(
        network.parameters(), recipe.max_lr, 0.9, weight_decay=recipe.weight_decay, nesterov=True
    )
    scheduler = torch.optim.lr_scheduler.OneCycleLR(
        optimizer,
        recipe.max_lr,
        total_steps=len(batches),
        pct_start=recipe.warmup_fraction,
        anneal_strategy=recipe.schedule,
        cycle_momentum=False,
    )
    network.train()
    start_contention_monitor()
    for indices in tqdm(batches, desc="training", leave=False, disable=None):
        inputs = recipe.augment(images.load(indices.numpy())).to(device)
        labels = images.labels[indices].to(device)
        with torch.autocast(device.type, torch.bfloat16, enabled=recipe.uses_bfloat16):
            if recipe.eps:
                inputs = perturb_images(network, inputs, labels, recipe.eps)
            loss = F.cross_entropy(network(inputs), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()


def perturb_images(network: nn.Module, images: Tensor, labels: Tensor, eps: float) -> Tensor:
    """N-FGSM (de Jorge et al., 2022): noise within ±2ε, then a signed step of ε, not projected."""
    points = (images + torch.empty_like(images).uniform_(-2 * eps, 2 * eps)).clamp(0, 1)
    loss = F.cross_entropy(network(points.requires_grad_()), labels)
    return (points.detach() + eps * torch.autograd.grad(loss, points)[0].sign()).clamp(0, 1)


def train_small_cnn(path: Path) -> None:
    network = networks.small_cnn()
    train_network(network, read_mnist(train_split=True), Recipe(epochs=8, max_lr=0.1))
    write_atomic(path, save(network.state_dict()))


def augment_images(images: Tensor) -> Tensor:
    flipped_images = torch.where(torch.rand(len(images), 1, 1, 1) < 0.5, images.flip(3), images)
    padded_images = F.pad(flipped_images, [2] * 4, "reflect")
    image_corner_pairs = zip(padded_images, torch.randint(5, (len(images), 2)), strict=True)
    return torch.stack([image[:, y : y + 32, x : x + 32] for image, (y, x) in image_corner_pairs])
