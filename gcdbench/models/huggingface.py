"""An image classifier from transformers, with its own preprocessing and class names."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from PIL import Image
from torch import Tensor

from gcdbench.data.image_io import DecodedImage, InputFormat, flatten_alpha
from gcdbench.errors import InputError
from gcdbench.models.base import LoadedModel, LocalModelSource, expand_size, print_notice
from gcdbench.models.checkpoints import read_checkpoint
from gcdbench.models.preprocessing import Normalization
from gcdbench.models.state_dict import format_keys, load_state_dict
from gcdbench.models.stored_normalization import find_normalization_keys


class HuggingFace(LocalModelSource):
    """A transformers model. Its image processor defines the default preprocessing."""

    name: str
    """A name on the hub, or a directory that save_pretrained wrote."""

    is_identified_by_weights: ClassVar[bool] = False

    def load(self, root: Path) -> LoadedModel:
        network, processor = self._load_pretrained()
        stored_normalization = None
        if path := self.checkpoint:
            stored_normalization = load_state_dict(
                network, read_checkpoint(path), path, self.has_normalization_settings
            )
        channel_count = getattr(network.config, "num_channels", 3)
        processor_format = ProcessorInputFormat.from_processor(processor, channel_count)
        normalization = self.resolve_normalization(
            processor_format.get_normalization(), stored_normalization
        )
        normalization.check_channel_count(channel_count)
        size = expand_size(self.size)
        has_own_size = size in (None, processor_format.size)
        input_format, preprocessing = self.plan_preprocessing(
            processor_format if has_own_size else InputFormat(channel_count, size),
            normalization,
            is_bgr=processor_format.bgr,
        )
        class_names = [name for _, name in sorted(network.config.id2label.items())]
        model = LoadedModel(
            preprocessing.wrap_network(network),
            input_format,
            class_names=None if class_names[0] == "LABEL_0" else class_names,
            preprocessing=preprocessing,
        )
        model.print_preprocessing(self.name)
        return model

    def _load_pretrained(self) -> tuple[Any, Any]:
        try:
            from transformers import AutoImageProcessor, AutoModelForImageClassification
        except ImportError as error:
            raise InputError("model=huggingface needs: pip install transformers") from error
        name = str(Path(self.name).expanduser()) if self.name.startswith("~") else self.name
        try:
            network, loading_info = AutoModelForImageClassification.from_pretrained(
                name, trust_remote_code=False, output_loading_info=True
            )
            processor = AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
        except Exception as error:  # the hub's errors share no base class
            cause = str(error).strip().partition("\n")[0][:300]
            raise InputError(
                f"Cannot load {name} as an image classifier: {cause} Check the name, or give a "
                "directory to which the model and its image processor were saved."
            ) from error
        if not self.checkpoint:
            self._check_loading_info(loading_info)
        return network, processor

    def _check_loading_info(self, loading_info: dict[str, Any]) -> None:
        if missing_keys := sorted(loading_info["missing_keys"]):
            raise InputError(
                f"{self.name} has no weights for {missing_keys[0]}. Use a fine-tuned model."
            )
        unused_keys = sorted(loading_info["unexpected_keys"])
        # transformers discards the values, so only the names can be inspected.
        normalization_keys = find_normalization_keys(dict.fromkeys(unused_keys, torch.empty(0)))
        if normalization_keys and not self.has_normalization_settings:
            raise InputError(
                f"{self.name} holds {format_keys(normalization_keys)}, which transformers does not "
                "load. Set model.mean and model.std to the normalization that the model expects."
            )
        if unused_keys:
            print_notice(f"the model does not use {format_keys(unused_keys)} of {self.name}.")


@dataclass(frozen=True, kw_only=True, repr=False)
class ProcessorInputFormat(InputFormat):
    """Resizing by an image processor. Its normalization is undone here and redone in the model.

    Processors normalize in many ways, so the normalization is measured on images of one color.
    """

    processor: Any
    black: Tensor
    """[C]: the processor's output for black, in RGB order."""
    white: Tensor
    bgr: bool

    @classmethod
    def from_processor(cls, processor: Any, channel_count: int) -> Self:
        outputs = [
            _run_processor(processor, Image.new("RGB", (64, 64), color), channel_count)
            for color in ("black", "white", "red")
        ]
        height, width = outputs[0].shape[1:]
        black, white, red = (output[:, height // 2, width // 2] for output in outputs)
        bgr = channel_count == 3 and bool(torch.isclose(red[0], black[0]))
        if bgr:
            black, white = black.flip(0), white.flip(0)
        return cls(
            channel_count, (height, width), processor=processor, black=black, white=white, bgr=bgr
        )

    def get_normalization(self) -> Normalization:
        """Return the normalization in the network's channel order."""
        std = 1 / (self.white - self.black)
        normalization = Normalization(
            (-self.black * std).tolist(), std.tolist(), "the image processor's"
        )
        return normalization.reverse_channels() if self.bgr else normalization

    def convert_image(self, image: DecodedImage) -> Tensor:
        if not isinstance(image, Image.Image):  # processors take 8 bits only
            return super().convert_image(image)
        output = _run_processor(self.processor, flatten_alpha(image), self.channels)
        rgb_output = output.flip(0) if self.bgr else output
        pixels = (rgb_output.permute(1, 2, 0) - self.black) / (self.white - self.black)
        return (255 * pixels).round().clamp(0, 255).byte().permute(2, 0, 1)

    def describe_resizing(self) -> dict[str, Any]:
        return super().describe_resizing() | {"processor": True}

    def format_resizing(self, setting: str = "model.size") -> str:
        return f"image files resized to {list(self.size or ())} by the image processor"

    def get_fingerprint_text(self) -> str:
        field_text = super().get_fingerprint_text().removeprefix("InputFormat(").removesuffix(")")
        return (
            f"Processed({field_text}, settings={self.processor.to_json_string()!r}, bgr={self.bgr})"
        )


def _run_processor(processor: Any, image: Image.Image, channel_count: int) -> Tensor:
    image = image.convert("L" if channel_count == 1 else "RGB")
    return processor(image, return_tensors="pt")["pixel_values"][0]
