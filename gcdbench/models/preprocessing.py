"""The mapping from images [N,C,H,W] in [0,1] to the tensor that a network expects."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gcdbench.errors import InputError
from gcdbench.models.networks import IMAGENET_MEAN, IMAGENET_STD, NormalizeWrapper

DECLARED_ATTRIBUTES = ("outputs", "deterministic", "fixed_batch")
"""Attributes by which a network declares its behavior. The wrapper copies them."""


class Normalization(NamedTuple):
    """The map `(pixels - mean) / std`, with one value for each channel or one for all."""

    mean: Sequence[float] = (0.0,)
    std: Sequence[float] = (1.0,)
    origin: str = "default"
    """Where the values come from, for messages."""

    def matches(self, other: "Normalization") -> bool:
        """Return whether `other` is equal to within the rounding of float16."""
        return all(
            (len(left) == len(right) or 1 in (len(left), len(right)))
            and torch.allclose(torch.tensor(left).double(), torch.tensor(right).double(), 2e-3)
            for left, right in ((self.mean, other.mean), (self.std, other.std))
        )

    def reverse_channels(self) -> "Normalization":
        return self._replace(mean=self.mean[::-1], std=self.std[::-1])

    def is_identity(self) -> bool:
        return set(self.mean) == {0} and set(self.std) == {1}

    def check_channel_count(self, channel_count: int) -> None:
        for name, values in (("mean", self.mean), ("std", self.std)):
            if len(values) not in (1, channel_count):
                raise InputError(
                    f"model.{name} has {len(values)} values ({self.origin}), but the model takes "
                    f"{channel_count}-channel images. Give one value, or one for each channel."
                )

    def format_settings(self) -> str:
        mean, std = (",".join(map("{:z.6g}".format, values)) for values in (self.mean, self.std))
        return f"model.mean=[{mean}] model.std=[{std}]"


IDENTITY = Normalization()
IMAGENET_NORMALIZATION = Normalization(IMAGENET_MEAN, IMAGENET_STD, "ImageNet's, the default")


class Resizing(NamedTuple):
    """A differentiable resize to a network's input `size`."""

    size: tuple[int, int]
    mode: str = "bilinear"

    def resize_images(self, images: Tensor) -> Tensor:
        if images.shape[2:] == self.size:
            return images
        is_shrinking = images.shape[2] > self.size[0] or images.shape[3] > self.size[1]
        return F.interpolate(images, self.size, mode=self.mode, antialias=is_shrinking)


class Preprocessing(NamedTuple):
    """The operations between the attacked pixels and the network. The normalization is first."""

    normalization: Normalization = IDENTITY
    bgr: bool = False
    channels_last: bool = False
    resizing: Resizing | None = None

    def wrap_network(self, network: Any) -> Any:
        """Return `network` behind this preprocessing; a module only if `network` is one."""
        if not isinstance(network, nn.Module):
            return PreprocessedFunction(network, self)
        inner_network = ChannelsLastWrapper(network) if self.channels_last else network
        inner_network = BgrWrapper(inner_network) if self.bgr else inner_network
        if self.resizing:
            inner_network = ResizingWrapper(inner_network, self.resizing)
        wrapper = NormalizeWrapper(inner_network, self.normalization.mean, self.normalization.std)
        for name in DECLARED_ATTRIBUTES:
            if isinstance(value := getattr(network, name, None), str | int):
                setattr(wrapper, name, value)
        return wrapper


def _permute_to_channels_last(images: Tensor) -> Tensor:
    return images.permute(0, 2, 3, 1).contiguous()


class ChannelsLastWrapper(nn.Module):
    def __init__(self, wrapped: nn.Module) -> None:
        super().__init__()
        self.wrapped = wrapped

    def forward(self, images: Tensor) -> Any:
        return self.wrapped(_permute_to_channels_last(images))


class BgrWrapper(nn.Module):
    def __init__(self, wrapped: nn.Module) -> None:
        super().__init__()
        self.wrapped = wrapped

    def forward(self, images: Tensor) -> Any:
        return self.wrapped(images.flip(1))


class ResizingWrapper(nn.Module):
    def __init__(self, wrapped: nn.Module, resizing: Resizing) -> None:
        super().__init__()
        self.wrapped, self.resizing = wrapped, resizing

    def forward(self, images: Tensor) -> Any:
        return self.wrapped(self.resizing.resize_images(images))


class PreprocessedFunction:
    """A plain function behind its preprocessing. Attribute reads go to the function."""

    def __init__(self, function: Any, preprocessing: Preprocessing) -> None:
        self.function, self.preprocessing = function, preprocessing
        self.mean = torch.tensor(preprocessing.normalization.mean).view(-1, 1, 1)
        self.std = torch.tensor(preprocessing.normalization.std).view(-1, 1, 1)

    def __call__(self, images: Tensor) -> Any:
        inputs = (images - self.mean.to(images)) / self.std.to(images)
        if self.preprocessing.resizing:
            inputs = self.preprocessing.resizing.resize_images(inputs)
        if self.preprocessing.bgr:
            inputs = inputs.flip(1)
        if self.preprocessing.channels_last:
            inputs = _permute_to_channels_last(inputs)
        return self.function(inputs)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "layout" in state:  # a pickle of version 0.2.0
            normalization = Normalization(*(state[k].flatten().tolist() for k in ("mean", "std")))
            channels_last = state.pop("layout").channels_last
            state["preprocessing"] = Preprocessing(normalization, channels_last=channels_last)
        vars(self).update(state)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("function"), name)
