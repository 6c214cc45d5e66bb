"""The printed deployment code serves the audited scores, for each kind of model source."""

import io
import json
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread

import commands
import numpy as np
import pytest
import timm
import torch
from PIL import Image
from torch import nn
from torch.export import Dim
from torchvision.transforms.functional import normalize, pil_to_tensor

import gcdbench
from gcdbench.attacks import Square
from gcdbench.cli import main
from gcdbench.contract import build_small_network
from gcdbench.defenses import GCD, Gate, LogitDefense, TopK
from gcdbench.models import networks
from gcdbench.report.audit.deployment import build_deployment_code

pytestmark = pytest.mark.filterwarnings("ignore:The model misclassifies")

FACTORY_OVERRIDES = [
    "model.factory=gcdbench.contract.build_small_network",
    "model.checkpoint=net.pt",
]
MEAN, STD = [0.3, 0.5, 0.6], [0.2, 0.25, 0.4]
NORMALIZATION_OVERRIDES = ["model.mean=[0.3,0.5,0.6]", "model.std=[0.2,0.25,0.4]"]


class ChannelsLastInput(nn.Module):
    def __init__(self):
        super().__init__()
        self.network = build_small_network()

    def forward(self, images):
        return self.network(images.permute(0, 3, 1, 2))


class ExactRepeatGate(Gate):
    def fingerprint(self, model, images):
        return images.flatten(1)

    def refuses(self, fingerprint, remembered):
        return bool((remembered == fingerprint).all(1).any())


class FittedBiasDefense(LogitDefense):
    bias: torch.Tensor | None = None
    learned = ("bias",)
    preserves_label = False

    def learn(self, model, held_out):
        return {"bias": model(held_out.load(np.arange(len(held_out)))).mean(0)}

    def reshape(self, logits, rng):
        return (logits - self.bias).softmax(1)


def predict_probabilities(images):
    return images.flatten(1)[:, :10].softmax(1)


def load_network():
    network = build_small_network().eval()
    network.load_state_dict(torch.load("net.pt"))
    return network


def execute_code(run, **variables):
    exec(build_deployment_code(run), variables)
    return variables["classify"]


def deploy_from_cli(*overrides):
    """Attack from the command line, and return the `classify` of the generated code."""
    base_overrides = ["dataset=folder", "dataset.path=photos", "samples=2", "clean_samples=2"]
    base_overrides += ["queries=1", "allow_chance=true", "results_dir=out"]
    assert main.run([*base_overrides, *overrides]) == 0
    (run,) = commands.read_runs()
    return execute_code(run)


def assert_served_scores_match(classify, network, mean=MEAN, std=STD, size=8, channel_count=3):
    images = torch.rand(3, channel_count, size, size)
    expected = network(normalize(images, mean, std)).softmax(1)
    torch.testing.assert_close(classify(images), expected)


def test_deployment_factory_applies_normalization_and_defense(user_directory):
    classify = deploy_from_cli(
        *FACTORY_OVERRIDES, *NORMALIZATION_OVERRIDES, "defense=gcd", "defense.xi=0.25"
    )
    network, images = load_network(), torch.rand(3, 3, 8, 8)
    model = nn.Sequential(networks.NormalizeWrapper(network, MEAN, STD))
    torch.testing.assert_close(classify(images), gcdbench.defend(model, GCD(xi=0.25))(images))


def test_deployment_checkpoint_in_subdirectory_is_loaded(user_directory):
    network = load_network()
    (user_directory / "weights").mkdir()
    (user_directory / "net.pt").rename("weights/net.pt")
    assert_served_scores_match(
        deploy_from_cli(
            FACTORY_OVERRIDES[0], "model.checkpoint=weights/net.pt", *NORMALIZATION_OVERRIDES
        ),
        network,
    )


def test_deployment_precision_is_applied(user_directory):
    classify, images = (
        deploy_from_cli(*FACTORY_OVERRIDES, "precision=bfloat16"),
        torch.rand(3, 3, 8, 8),
    )
    logits = load_network().bfloat16()(images.bfloat16())
    torch.testing.assert_close(classify(images), logits.float().softmax(1))


def test_deployment_function_keeps_output_type(user_directory):
    function_override = f"model.function={__name__}.predict_probabilities"
    classify = deploy_from_cli(
        function_override, *NORMALIZATION_OVERRIDES, "model.outputs=probabilities"
    )
    assert_served_scores_match(classify, lambda images: predict_probabilities(images).log())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("file_format", ["onnx", "exported"])
def test_deployment_serialized_model_keeps_detected_layout(user_directory, file_format):
    model, example = ChannelsLastInput().eval(), torch.rand(2, 8, 8, 3)
    if file_format == "onnx":
        dynamic_axes = {"x": {0: "batch"}}
        torch.onnx.export(
            model, example, "m", input_names=["x"], dynamic_axes=dynamic_axes, dynamo=False
        )
    else:
        program = torch.export.export(model, (example,), dynamic_shapes=({0: Dim.AUTO},))
        with (user_directory / "m").open("wb") as file:
            torch.export.save(program, file)
    assert_served_scores_match(
        deploy_from_cli("model=custom", "model.checkpoint=m", *NORMALIZATION_OVERRIDES),
        model.network,
    )


def test_deployment_builtin_model_applies_its_normalization(user_directory):
    torch.save((network := networks.resnet20().eval()).state_dict(), "resnet.pt")
    classify = deploy_from_cli(
        "model=resnet20", "model.checkpoint=resnet.pt", *NORMALIZATION_OVERRIDES
    )
    assert_served_scores_match(classify, network, size=32)


def test_deployment_timm_model_applies_its_normalization(user_directory):
    network = timm.create_model("test_resnet", num_classes=10).eval()
    torch.save(network.state_dict(), "tuned.pt")
    classify = deploy_from_cli("model=timm", "model.name=test_resnet", "model.checkpoint=tuned.pt")
    config = network.pretrained_cfg
    assert_served_scores_match(classify, network, config["mean"], config["std"], size=160)


def test_deployment_huggingface_model_applies_processor_normalization(user_directory):
    transformers = pytest.importorskip("transformers")
    config = transformers.ResNetConfig(
        embedding_size=4, hidden_sizes=[4], depths=[1], num_labels=10
    )
    network = transformers.ResNetForImageClassification(config).eval()
    network.save_pretrained("saved")
    size = {"height": 16, "width": 16}
    processor = transformers.ViTImageProcessor(size=size, image_mean=MEAN, image_std=STD)
    processor.save_pretrained("saved")
    classify = deploy_from_cli("model=huggingface", "model.name=saved")
    assert_served_scores_match(classify, lambda images: network(images).logits, size=16)


def test_deployment_endpoint_forwards_images(user_directory):
    network = load_network()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request_body = io.BytesIO(self.rfile.read(int(self.headers["Content-Length"])))
            scores = network(pil_to_tensor(Image.open(request_body))[None] / 255).softmax(1)[0]
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(scores.tolist()).encode())

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        try:
            classify = deploy_from_cli(
                "model=endpoint", f"model.url=http://127.0.0.1:{server.server_port}"
            )
            images = torch.randint(256, (3, 3, 8, 8)) / 255
            torch.testing.assert_close(classify(images), network(images).softmax(1))
        finally:
            server.shutdown()


def test_deployment_fitted_defense_loads_audited_file(user_directory):
    classify = deploy_from_cli(
        *FACTORY_OVERRIDES, "defense=none", f"defense._target_={__name__}.FittedBiasDefense"
    )
    (path,) = user_directory.glob("out/fitted/*.safetensors")
    bias, network = FittedBiasDefense.load(path).bias.float(), load_network()
    assert_served_scores_match(classify, lambda images: network(images) - bias, 0, 1)


def deploy_from_api(network, data, defense):
    attacks = {"square": Square(eps=0.01)}
    audit = gcdbench.audit(network, *data, defenses={"d": defense}, attacks=attacks, queries=1)
    return execute_code(audit.runs[0], model=network)


def test_deployment_python_api_serves_given_model(net, data):
    classify, images = deploy_from_api(net, data, TopK(k=2)), data[0]
    torch.testing.assert_close(classify(images), gcdbench.defend(net, TopK(k=2))(images))


def test_deployment_stateful_defense_separates_clients(net, data):
    classify, image = deploy_from_api(net, data, ExactRepeatGate()), data[0][:1]
    first_scores = classify(image, "first")
    torch.testing.assert_close(classify(image, "second"), first_scores)
    assert first_scores.isfinite().all()
