"""Models in the style of users' code, which gcdbench was not tuned for."""

from copy import deepcopy

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gcdbench.models.networks import IMAGENET_MEAN, IMAGENET_STD


def build_user_model() -> nn.Module:
    """Return a network with depthwise convolutions, SiLU and random weights."""
    torch.manual_seed(0)
    layers: list[nn.Module] = [nn.Conv2d(3, 32, 3, padding=1)]
    for width in (32, 64, 128):
        layers += [nn.Conv2d(width, width, 3, 2, 1, groups=width), nn.BatchNorm2d(width), nn.SiLU()]
        layers += [nn.Conv2d(width, 2 * width, 1), nn.BatchNorm2d(2 * width), nn.SiLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(256, 10)).eval()


class SlicingBlock(nn.Module):
    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.channel_padding = (out_channels - in_channels) // 2
        self.conv1 = nn.Conv2d(
            in_channels, out_channels, 3, out_channels // in_channels, 1, bias=False
        )
        self.conv2 = nn.Conv2d(out_channels, out_channels, 3, 1, 1, bias=False)
        self.bn1, self.bn2 = nn.BatchNorm2d(out_channels), nn.BatchNorm2d(out_channels)

    def forward(self, x: Tensor) -> Tensor:
        features = self.bn2(self.conv2(F.relu(self.bn1(self.conv1(x)))))
        features += (
            F.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, self.channel_padding, self.channel_padding))
            if self.channel_padding
            else x
        )
        return F.relu(features)


class SlicingResNet(nn.Module):
    """ResNet-20 with the operations of its checkpoint's author, Yerlan Idelbayev."""

    def __init__(self) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 16, 3, 1, 1, bias=False), nn.BatchNorm2d(16)
        self.layer1, self.layer2, self.layer3 = (
            nn.Sequential(
                SlicingBlock(in_channels, out_channels),
                *(SlicingBlock(out_channels, out_channels) for _ in range(2)),
            )
            for in_channels, out_channels in [(16, 16), (16, 32), (32, 64)]
        )
        self.fc = nn.Linear(64, 10)

    def forward(self, x: Tensor) -> Tensor:
        features = self.layer3(self.layer2(self.layer1(F.relu(self.bn1(self.conv1(x))))))
        features = F.avg_pool2d(features, features.size()[3])
        return self.fc(features.view(features.size(0), -1))


def convert_to_author_resnet(normalized_model: nn.Module) -> nn.Module:
    """Return a copy of the built-in ResNet-20 whose network is a `SlicingResNet`."""
    converted_model, network = deepcopy(normalized_model), SlicingResNet()
    network.load_state_dict(converted_model.get_submodule("wrapped").state_dict())
    converted_model.wrapped = network
    return converted_model.eval().requires_grad_(False)


def convert_to_torchvision(normalized_model: nn.Module) -> nn.Module:
    """Return timm's ResNet-18 as torchvision's, behind torchvision's `Normalize`."""
    from torchvision import models, transforms  # a timed command imports this module

    network = models.resnet18()
    network.load_state_dict(normalized_model.get_submodule("wrapped").state_dict())
    normalization = transforms.Normalize(IMAGENET_MEAN, IMAGENET_STD)
    return nn.Sequential(normalization, network).eval().requires_grad_(False)
