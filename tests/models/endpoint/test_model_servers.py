"""The KServe v2 and TensorFlow Serving APIs, and the replies of TorchServe's handlers."""

import json
import re

import pytest
import torch
from commands import read_runs
from support.http_service import IMAGES, LABELS, NETWORK
from support.model_servers import (
    V2_PATH,
    decode_base64_images,
    serve_kserve_v2,
    serve_tf_serving,
)

from gcdbench import Endpoint, evaluate
from gcdbench.attacks import Square
from gcdbench.cli import main
from gcdbench.models.endpoint import EndpointError
from gcdbench.models.endpoint.tensor_input import TensorSpec, select_layout

PROBABILITIES = NETWORK(IMAGES.double()).softmax(1)
MEAN, STD = [0.1, 0.2, 0.3], [0.5, 0.25, 0.2]


def assert_probabilities(endpoint):
    torch.testing.assert_close(endpoint(IMAGES), PROBABILITIES, atol=1e-5, rtol=0)


def to_channels_first(values):
    return torch.as_tensor(values).movedim(-1, -3)


def undo_normalization(tensor):
    return (tensor * torch.tensor(STD).view(3, 1, 1) + torch.tensor(MEAN).view(3, 1, 1)).flip(1)


def list_batch_sizes(service):
    return [json.loads(request.body)["inputs"][0]["shape"][0] for request in service.requests]


@pytest.mark.parametrize(
    ("shape", "datatype", "to_images", "settings"),
    [
        ((-1, 3, 8, 8), "FP32", torch.clone, {}),
        ((-1, 3, -1, -1), "FP64", torch.clone, {}),
        ((-1, 8, 8, 3), "FP32", to_channels_first, {}),
        ((-1, 8, 8, 3), "UINT8", lambda tensor: to_channels_first(tensor) / 255, {}),
        ((-1, 3, 8, 8), "FP32", lambda tensor: tensor / 255, {"std": "1/255"}),
        ((-1, 3, 8, 8), "FP32", undo_normalization, {"mean": MEAN, "std": STD, "bgr": True}),
        ((1, 3, 8, 8), "FP32", torch.clone, {}),
        ((4, 3, 8, 8), "FP32", torch.clone, {}),
        ((3, 8, 8), "FP32", lambda tensor: tensor[None], {}),
        ((-1, 192), "FP32", lambda tensor: tensor.view(-1, 3, 8, 8), {}),
        ((-1,), "BYTES", None, {}),
        ((-1, 1), "BYTES", None, {}),
    ],
)
def test_kserve_v2_declared_input_gives_model_scores(service, shape, datatype, to_images, settings):
    url = serve_kserve_v2(service, shape, datatype, to_images)
    assert_probabilities(Endpoint(url, api="kserve_v2", **settings))


@pytest.mark.parametrize(
    ("shape", "dtype", "to_images"),
    [
        ((-1, 8, 8, 3), "DT_FLOAT", to_channels_first),
        ((-1, 3, 8, 8), "DT_FLOAT", torch.tensor),
        ((-1, 8, 8, 3), "DT_UINT8", lambda rows: to_channels_first(rows) / 255),
        ((8, 8, 3), "DT_FLOAT", lambda image: to_channels_first([image])),
        ((-1,), "DT_STRING", lambda rows: decode_base64_images(row["b64"] for row in rows)),
    ],
)
def test_tf_serving_declared_input_gives_model_scores(service, shape, dtype, to_images):
    url = serve_tf_serving(service, shape, dtype, to_images)
    assert_probabilities(Endpoint(url, api="tf_serving"))
    assert len(service.requests) == (2 if shape[0] == -1 else 6)


def test_tf_serving_class_beside_probabilities_gives_probabilities(service):
    def to_row(logits):
        return {"classes": int(logits.argmax()), "probabilities": logits.softmax(0).tolist()}

    url = serve_tf_serving(service, (-1, 8, 8, 3), "DT_FLOAT", to_channels_first, to_row)
    assert_probabilities(Endpoint(url.removesuffix(":predict"), api="tf_serving"))
    assert service.requests[0].path == "/v1/models/toy:predict"


@pytest.mark.parametrize(
    "name_outputs",
    [
        lambda logits: {"out": logits.softmax(1)[..., None, None]},
        lambda logits: {"logits": logits + 100},
        lambda logits: {"features": logits[:, :3], "fc": logits},
        lambda logits: {"label": logits.argmax(1), "probabilities": logits.softmax(1)},
        lambda logits: dict(zip(("scores", "indices"), logits.softmax(1).sort(), strict=True)),
    ],
)
def test_kserve_v2_named_outputs_give_model_scores(service, name_outputs):
    url = serve_kserve_v2(service, name_outputs=name_outputs)
    assert_probabilities(Endpoint(url, api="kserve_v2", classes=10))


def test_kserve_v2_class_output_gives_labels(service):
    url = serve_kserve_v2(service, name_outputs=lambda logits: {"predict": logits.argmax(1)})
    assert Endpoint(url, api="kserve_v2", classes=10)(IMAGES).argmax(1).equal(LABELS)


def test_kserve_v2_rejected_batch_is_halved_once_for_all_calls(service):
    endpoint = Endpoint(serve_kserve_v2(service, max_batch_size=3), api="kserve_v2", workers=1)
    assert_probabilities(endpoint)
    assert_probabilities(endpoint)
    assert list_batch_sizes(service) == [1, 5, 2, 2, 1, 2, 2, 2]


def test_kserve_v2_one_row_per_request_sends_single_images(service):
    url = serve_kserve_v2(service, name_outputs=lambda logits: {"out": logits[0]})
    assert_probabilities(Endpoint(url, api="kserve_v2"))


@pytest.mark.parametrize(
    "to_predictions",
    [
        lambda score: [1 - score, score],
        lambda score: [{"label": "cat", "score": 1 - score}, {"label": "dog", "score": score}],
        lambda score: [{"dog": score} if score > 0.5 else {"cat": 1 - score}],
    ],
)
def test_tf_serving_reply_for_first_instance_only_gives_each_image_its_scores(
    service, to_predictions
):
    def respond(body):
        score = json.loads(body)["instances"][0][0][0][0]
        return 200, {"predictions": to_predictions(score)}, {}

    service.respond, scores = respond, torch.tensor([0.2, 0.8, 0.6])
    endpoint = Endpoint(service.url, api="tf_serving", classes=["cat", "dog"])
    actual = endpoint(scores.view(3, 1, 1, 1).expand(3, 3, 8, 8))
    assert actual[:, 1].tolist() == pytest.approx(scores.tolist(), abs=1e-6)


@pytest.mark.parametrize(("name", "to_score"), [("0", torch.sigmoid), ("logits", torch.clone)])
def test_kserve_v2_one_score_per_image_gives_two_classes(service, name, to_score):
    url = serve_kserve_v2(service, name_outputs=lambda logits: {name: to_score(logits[:, :1])})
    expected = NETWORK(IMAGES.double())[:, 0].sigmoid()
    actual = Endpoint(url, api="kserve_v2")(IMAGES)[:, 1]
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=0)


def test_print_request_estimate_batches_count_images(service, capsys):
    Endpoint(service.url, api="kserve_v2", max_requests=50).print_request_estimate(300)
    assert re.search("300 images, up to 8 per request.* 50 requests", capsys.readouterr().err)


def test_kserve_v2_forbidden_batch_rejects_only_its_forbidden_image(service):
    url = serve_kserve_v2(service, (-1, 3, 8, 8), "UINT8", lambda tensor: tensor / 255)
    respond, pixels = service.respond, (255 * IMAGES[3]).round().int().flatten().tolist()
    forbidden_text = ",".join(map(str, pixels)).encode()
    service.respond = lambda body: (403, "", {}) if forbidden_text in body else respond(body)
    expected = PROBABILITIES.index_fill(0, torch.tensor(3), torch.nan)
    actual = Endpoint(url, api="kserve_v2")(IMAGES)
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=0, equal_nan=True)


def test_kserve_v2_model_loaded_after_failure_reads_metadata(service):
    endpoint = Endpoint(serve_kserve_v2(service, has_metadata=False), api="kserve_v2")
    with pytest.raises(EndpointError, match="HTTP 400"):
        endpoint(IMAGES)
    serve_kserve_v2(service)
    assert_probabilities(endpoint)


def test_kserve_v2_query_string_reaches_both_paths(service):
    url = serve_kserve_v2(service).removesuffix("infer") + "?tenant=a"
    service.metadata = {f"{V2_PATH}?tenant=a": service.metadata[V2_PATH]}
    assert_probabilities(Endpoint(url, api="kserve_v2"))
    assert service.requests[0].path == f"{V2_PATH}/infer?tenant=a"


def test_evaluate_kserve_v2_matches_local_module(service):
    endpoint = Endpoint(serve_kserve_v2(service), api="kserve_v2", deterministic=True)
    options = {"attack": Square(eps=0.05), "queries": 10}
    result = evaluate(endpoint, IMAGES, LABELS, **options)
    assert result.rows.equals(evaluate(NETWORK, IMAGES, LABELS, bits=8, **options).rows)
    assert result.rows.success.any()
    assert sum(list_batch_sizes(service)) == result.calls["evaluated"]


def test_command_kserve_v2_takes_image_size_from_metadata(user_directory, service):
    url = serve_kserve_v2(service, (-1, 3, 16, 16), to_images=lambda tensor: tensor[..., ::2, ::2])
    overrides = f"model=endpoint model.api=kserve_v2 model.url={url} model.classes=10 samples=4"
    overrides += " dataset=folder dataset.path=photos queries=2 clean_samples=4 results_dir=out"
    assert main.run([*overrides.split(), "allow_chance=true"]) == 0
    assert read_runs()[0].manifest["preprocessing"]["size"] == [16, 16]


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        ((-1, 3, 224, 200), (3, (224, 200))),
        ((1, 28, 30, 1), (1, (28, 30))),
        ((-1, 28, 30), (1, (28, 30))),
        ((-1, -1, -1, 3), (3, None)),
        ((-1, 784), (None, None)),
    ],
)
def test_find_image_format_declared_shape_gives_channels_and_size(shape, expected):
    assert TensorSpec("x", "FP32", shape).find_image_format() == expected


def test_select_layout_grayscale_without_channel_axis_is_batched():
    image = torch.zeros(28, 30, 1, dtype=torch.uint8).numpy()
    layout = select_layout(TensorSpec("x", "FP32", (-1, 28, 30)), image, False, is_set=False)
    assert (layout.row_shape, layout.has_batch_axis, layout.fixed_size) == ((28, 30), True, None)


@pytest.mark.parametrize(
    "reply",
    [
        {"tiger_cat": 0.8, "dog": 0.1},
        [{"1": 0.8, "0": 0.1}],
        {"predictions": [{"tiger_cat": 0.8, "dog": 0.1}]},
        {"predicted_class": "tiger_cat", "confidence": 0.8},
        {"class_name": "tiger_cat", "class_idx": 1, "conf": 0.8},
        {"pred_label": "tiger_cat", "pred_score": 0.8},
        {"predicted_class_id": 1, "predicted_probability": 0.8},
        {"top_class": "tiger_cat", "top_prob": 0.8},
        {"class_label": "tiger_cat", "confidence_score": 0.8},
        {"classes": ["tiger_cat", "dog"], "probs": [0.8, 0.1]},
        {"body": {"label": "tiger_cat", "probability": 0.8}},
        {"outputs": [{"name": "a", "datatype": "FP32", "shape": [1, 3], "data": [0.1, 0.8, 0.1]}]},
    ],
)
def test_endpoint_torchserve_reply_gives_probabilities(service, reply):
    service.respond = lambda _: (200, reply, {})
    actual = Endpoint(service.url, classes=["dog", "tiger cat", "fox"])(IMAGES[:1])
    assert actual[0].tolist() == pytest.approx([0.1, 0.8, 0.1])


@pytest.mark.parametrize(
    ("file_name", "content"),
    [
        ("index_to_name.json", '{"1": ["n02123159", "tiger_cat"], "0": "chien bâté"}'.encode()),
        ("classes.txt", "chien bâté\r\ntiger cat\r\n".encode("utf-16")),
        ("classes.txt", "chien bâté\ntiger cat\n\n".encode("utf-8-sig")),
    ],
)
def test_endpoint_class_file_orders_scores(service, tmp_path, file_name, content):
    (tmp_path / file_name).write_bytes(content)
    service.respond = lambda _: (200, {"tiger_cat": 0.8, "chien bâté": 0.2}, {})
    actual = Endpoint(service.url, classes=tmp_path / file_name)(IMAGES[:1])
    assert actual[0].tolist() == pytest.approx([0.2, 0.8])
