"""Models as they are deployed: serialized files, functions and Hugging Face directories."""

from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
import torchscript
from commands import read_runs, run_cli
from PIL import Image
from torch import nn
from toy_models import build_small_network, create_generator

from gcdbench.data.sources import Folder
from gcdbench.models.custom import Custom
from gcdbench.models.huggingface import HuggingFace
from gcdbench.runtime.context import EvaluationContext

pytestmark = pytest.mark.filterwarnings("ignore")
NETWORK = build_small_network().eval()
NO_FACTORY_OVERRIDES = "model.factory=null", "precision=null"


class ChannelsLastModel(nn.Module):
    def __init__(self, scale=1):
        super().__init__()
        self.net, self.scale = NETWORK, scale

    def forward(self, images):
        return self.net(images.permute(0, 3, 1, 2) / self.scale)


def save_onnx(network, example_input, dynamic_batch=True):
    dynamic_axes = {"x": {0: "n"}} if dynamic_batch else None
    torch.onnx.export(
        network, example_input, "m", input_names=["x"], dynamic_axes=dynamic_axes, dynamo=False
    )


def save_exported_program(network, example_input, batch_dimension=None):
    dynamic_shapes = batch_dimension and ({0: batch_dimension},)
    with Path("m").open("wb") as file:
        torch.export.save(
            torch.export.export(network, (example_input,), dynamic_shapes=dynamic_shapes), file
        )


def create_nchw_batch(image_count):
    return torch.zeros(image_count, 3, 8, 8)


def create_nhwc_batch(image_count):
    return torch.zeros(image_count, 8, 8, 3)


SAVERS_BY_FORMAT = {
    "onnx": lambda: save_onnx(NETWORK, create_nchw_batch(2)),
    "onnx of one": lambda: save_onnx(NETWORK, create_nchw_batch(1), dynamic_batch=False),
    "onnx of five, channels last": lambda: save_onnx(
        ChannelsLastModel(), create_nhwc_batch(5), dynamic_batch=False
    ),
    "onnx of bytes": lambda: save_onnx(ChannelsLastModel(255), create_nhwc_batch(2).byte()),
    "scripted": lambda: torchscript.script(NETWORK).save("m"),
    "frozen, channels last": lambda: torchscript.freeze(
        torchscript.trace(ChannelsLastModel().eval(), create_nhwc_batch(2))
    ).save("m"),
    "exported, bounded": lambda: save_exported_program(
        NETWORK, create_nchw_batch(2), torch.export.Dim("n", max=7)
    ),
    "exported of three, channels last": lambda: save_exported_program(
        ChannelsLastModel(), create_nhwc_batch(3)
    ),
}


def compute_logits(source, image_count=24):
    """Return the logits of the first `image_count` images in `photos`, and those images."""
    model, images = source.load_with_images(Path(), Folder(path="photos"))
    return EvaluationContext(model.network, images, model.outputs).logits(image_count), images.load(
        np.arange(image_count)
    )


@pytest.mark.parametrize("file_format", SAVERS_BY_FORMAT)
def test_custom_serialized_model_matches_module_scores(user_directory, capsys, file_format):
    SAVERS_BY_FORMAT[file_format]()
    actual, images = compute_logits(Custom(checkpoint="m"))
    torch.testing.assert_close(actual.float(), NETWORK(images), atol=1e-4, rtol=1e-4)
    assert ("can carry code" in capsys.readouterr().err) != file_format.startswith("onnx")


def test_cli_onnx_external_weights_change_creates_new_run(user_directory, capsys):
    save_onnx(NETWORK, create_nchw_batch(2))
    onnx.save(
        onnx.load("m"), "m", save_as_external_data=True, location="m.data", size_threshold=200
    )
    assert run_cli("precision=null", "results_dir=module") == 0
    assert run_cli(*NO_FACTORY_OVERRIDES, "model.checkpoint=m") == 0
    assert read_runs()[0].rows.queries.equals(read_runs("module")[0].rows.queries)
    weights = np.fromfile("m.data", np.float32)
    weights[0] = np.nextafter(weights[0], 9)
    weights.tofile("m.data")
    assert run_cli(*NO_FACTORY_OVERRIDES, "model.checkpoint=m") == 0
    assert len(read_runs()) == 2
    assert run_cli(*NO_FACTORY_OVERRIDES, "model.checkpoint=m", "defense=gcd") == 1
    assert "needs only scores" in capsys.readouterr().err


def test_custom_onnx_file_provides_size_and_class_names(user_directory):
    save_onnx(NETWORK, create_nchw_batch(2))
    onnx.helper.set_model_props(model := onnx.load("m"), {"names": "{1: 'dog', 0: 'cat'}"})
    onnx.save(model, "m")
    loaded_model = Custom(checkpoint="m").load(Path())
    assert (loaded_model.input_format.size, loaded_model.class_names) == ((8, 8), ["cat", "dog"])


def test_custom_wrong_file_format_raises_with_hint(user_directory):
    with pytest.raises(ValueError, match=r"weights alone.*model\.factory"):
        Custom(checkpoint="net.pt").load(Path())
    torchscript.script(NETWORK).save("m")
    with pytest.raises(ValueError, match=r"TorchScript.*no model\.factory"):
        Custom(checkpoint="m", factory="toy_models.build_small_network").load(Path())
    Path("m").write_bytes(b"\x08\x07 and no more")
    with pytest.raises(ValueError, match="ONNX model, but does not load"):
        Custom(checkpoint="m").load(Path())


def predict_through_numpy(images):
    return NETWORK(torch.from_numpy(images.numpy()).permute(0, 3, 1, 2) / 255).softmax(1).numpy()


def test_cli_function_matches_module_rows(user_directory):
    function_overrides = (
        "model.function=test_model_formats.predict_through_numpy",
        "model.checkpoint=null",
    )
    input_overrides = "model.std=1/255", "model.channels_last=true", "model.outputs=probabilities"
    assert run_cli("precision=null", "results_dir=module") == 0
    assert (
        run_cli(
            *NO_FACTORY_OVERRIDES, *function_overrides, *input_overrides, "model.deterministic=true"
        )
        == 0
    )
    actual, expected = read_runs()[0].rows, read_runs("module")[0].rows
    assert actual.success.any()
    assert actual.queries.equals(expected.queries)
    assert not actual.confirm_draws.any()


class Dense(nn.Linear):
    def forward(self, images):
        return super().forward(images.reshape(-1, self.in_features))


@pytest.mark.parametrize("channel_count", [1, 3, 4])
def test_custom_dense_model_infers_channel_count(user_directory, channel_count):
    args = {"in_features": 64 * channel_count, "out_features": 10}
    assert (
        compute_logits(Custom(factory="test_model_formats.Dense", args=args))[1].shape[1]
        == channel_count
    )


@pytest.mark.parametrize(
    ("processor_name", "options"),
    [
        ("ConvNext", {"size": {"shortest_edge": 16}, "crop_pct": 0.8}),
        ("MobileViT", {"size": {"shortest_edge": 18}, "crop_size": {"height": 16, "width": 16}}),
        ("EfficientNet", {"size": {"height": 16, "width": 16}, "rescale_offset": True}),
    ],
)
def test_huggingface_directory_provides_preprocessing_and_class_names(
    tmp_path, processor_name, options
):
    import transformers

    architecture_options = {"embedding_size": 4, "hidden_sizes": [8], "depths": [1]}
    config = transformers.ResNetConfig(
        **architecture_options, id2label={0: "zebra", 1: "ant", 2: "Sea lion"}
    )
    network = transformers.ResNetForImageClassification(config).eval()
    processor = getattr(transformers, f"{processor_name}ImageProcessor")(**options)
    network.save_pretrained(tmp_path / "model")
    processor.save_pretrained(tmp_path / "model")
    image = Image.fromarray(
        torch.randint(256, (30, 41, 3), generator=create_generator()).byte().numpy()
    )
    (tmp_path / "photos/sea_lion").mkdir(parents=True)
    image.save(tmp_path / "photos/sea_lion/a.png")

    source = HuggingFace(name=str(tmp_path / "model"))
    model, images = source.load_with_images(tmp_path, Folder(path=tmp_path / "photos"))
    expected = network(**processor(image, return_tensors="pt")).logits
    torch.testing.assert_close(model.network(images.load(np.arange(1))).logits, expected)
    assert images.labels.tolist() == [2]

    network.resnet.save_pretrained(tmp_path / "model")
    with pytest.raises(ValueError, match="no weights for classifier"):
        source.load(tmp_path)
