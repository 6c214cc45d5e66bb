"""The architectures that no library provides, and the wrapper that normalizes a model's input."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class NormalizeWrapper(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(
        self,
        wrapped: nn.Module,
        mean: Sequence[float] = IMAGENET_MEAN,
        std: Sequence[float] = IMAGENET_STD,
    ) -> None:
        super().__init__()
        self.wrapped = wrapped
        template = next(wrapped.parameters(), torch.empty(0))
        self.register_buffer("mean", template.new_tensor(mean).view(-1, 1, 1))
        self.register_buffer("std", template.new_tensor(std).view(-1, 1, 1))

    def forward(self, images: Tensor) -> Any:
        return self.wrapped((images - self.mean) / self.std)


def small_cnn() -> nn.Sequential:
    """Build a two-layer CNN for 1×28×28 digits."""
    network = nn.Sequential()
    network.features = nn.Sequential(
        nn.Conv2d(1, 16, 5, stride=2, padding=2),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, stride=2, padding=1),
        nn.ReLU(),
    )
    network.head = nn.Sequential(nn.Flatten(), nn.Linear(1568, 64), nn.ReLU(), nn.Linear(64, 10))
    return network


def build_padded_shortcut(in_channels: int, out_channels: int) -> nn.Conv2d:
    """Build a fixed 1×1 convolution that subsamples by 2 and zero-pads the channels."""
    shortcut = nn.Conv2d(in_channels, out_channels, 1, stride=2, bias=False)
    del shortcut.weight
    selection_matrix = torch.eye(out_channels, in_channels).roll(
        (out_channels - in_channels) // 2, 0
    )
    shortcut.register_buffer("weight", selection_matrix[..., None, None], persistent=False)
    return shortcut


class ResidualBlock(nn.Module):
    def __init__(self, in_channels: int, out_channels: int, learn_shortcut: bool) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(
            in_channels, out_channels, 3, stride=out_channels // in_channels, padding=1, bias=False
        )
        self.bn1 = nn.BatchNorm2d(out_channels)
        self.conv2 = nn.Conv2d(out_channels, out_channels, 3, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(out_channels)
        self.downsample: nn.Module = nn.Identity()
        if out_channels != in_channels and learn_shortcut:
            projection = nn.Conv2d(in_channels, out_channels, 1, stride=2, bias=False)
            self.downsample = nn.Sequential(projection, nn.BatchNorm2d(out_channels))
        elif out_channels != in_channels:
            self.downsample = build_padded_shortcut(in_channels, out_channels)

    def forward(self, x: Tensor) -> Tensor:
        residual = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu()))
        return (residual + self.downsample(x)).relu()


def build_cifar_resnet(widths: Sequence[int], depth: int, learn_shortcut: bool) -> nn.Sequential:
    """Build a ResNet for 32×32 images (He et al., 2016), with timm's state dict keys."""
    network = nn.Sequential()
    network.conv1 = nn.Conv2d(3, widths[0], 3, padding=1, bias=False)
    network.bn1, network.relu = nn.BatchNorm2d(widths[0]), nn.ReLU()
    for stage_index, out_channels in enumerate(widths):
        input_widths = [widths[max(0, stage_index - 1)]] + [out_channels] * (depth - 1)
        blocks = (
            ResidualBlock(in_channels, out_channels, learn_shortcut) for in_channels in input_widths
        )
        network.add_module(f"layer{stage_index + 1}", nn.Sequential(*blocks))
    network.pool, network.flatten = nn.AdaptiveAvgPool2d(1), nn.Flatten()
    network.fc = nn.Linear(widths[-1], 10)
    return network


def resnet20() -> nn.Sequential:
    return build_cifar_resnet((16, 32, 64), depth=3, learn_shortcut=False)


def resnet18() -> nn.Sequential:
    return build_cifar_resnet((64, 128, 256, 512), depth=2, learn_shortcut=True)
