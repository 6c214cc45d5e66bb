"""Errors quote the service's reply, and their advice works when it is followed."""

import re
import shlex
import shutil
import ssl
import subprocess
import time
from http.server import ThreadingHTTPServer
from pathlib import Path

import pytest
import torch
from hydra.core.override_parser.overrides_parser import OverridesParser
from support.http_service import IMAGES, LABELS, Request, ScriptedHandler, respond_with_scores
from support.model_servers import V2_PATH, serve_kserve_v2

from gcdbench import Endpoint
from gcdbench.cli import main
from gcdbench.errors import InputError
from gcdbench.models.endpoint import EndpointError
from gcdbench.storage.catalog import build_config_root

CLASSES = ["cat", "dog", "fox"]


def get_error_message(url, **settings):
    with pytest.raises(InputError) as error_info:
        Endpoint(url, **{"retries": 1} | settings)(IMAGES[:1])
    return str(error_info.value)


def parse_settings(text):
    """Return the settings that the shell words `model.NAME=VALUE` in `text` stand for."""
    overrides = OverridesParser.create().parse_overrides(shlex.split(text))
    return {item.key_or_group.removeprefix("model."): item.value() for item in overrides}


def assert_answered(url, **settings):
    assert Endpoint(url, **settings)(IMAGES).argmax(1).equal(LABELS)


def test_advice_every_named_setting_is_a_config_key():
    sources = Path(main.__file__).parents[1].glob("models/endpoint/*.py")
    text = " ".join(re.findall(r'"[^"\n]* [^"\n]*"', " ".join(map(Path.read_text, sources))))
    names = set(re.findall(r"\bmodel\.([a-z_]+)", text)) - {"function"}
    assert len(names) > 10
    assert names <= set(build_config_root({"model": "endpoint"}).model)


@pytest.mark.parametrize("status", [400, 429, 500, 503])
def test_error_status_quotes_reply_without_credentials(service, status):
    echo = r"s3cret/key= s3cret\/key\u003d s3cret%2Fkey%3D hunter22 username1"
    service.respond = lambda _: (status, {"message": f"expected 224x224; got {echo}"}, {})
    url = service.url.replace("//", "//username1:hunter22@") + "?k=s3cret%2Fkey%3D"
    message = get_error_message(url)
    assert "expected 224x224" in message
    assert not re.search("s3cret|hunter22|username1", message)


def test_long_retry_after_quotes_reply(service):
    service.respond = lambda _: (429, "daily limit", {"Retry-After": 5000})
    assert re.search("daily limit.*5000 s", get_error_message(service.url))


@pytest.mark.parametrize(
    ("reply", "pattern", "expected"),
    [
        ([1.0, 2.0, 2.0], "model.scores=logits", torch.tensor([1.0, 2, 2]).softmax(0).tolist()),
        ([10, 70, 20], "model.scores=percentages", [0.1, 0.7, 0.2]),
        ({"label": "dog", "score": 0.8, "extra": {"a b": 0.3}}, "'model.ign.*?'", [0.1, 0.8, 0.1]),
        ({"probs": [0.1, 0.7, 0.2], "known": "fox,dog,cat"}, "'model.ign.*?'", [0.1, 0.7, 0.2]),
    ],
)
def test_unreadable_reply_advised_override_works(service, reply, pattern, expected):
    service.respond = lambda _: (200, reply, {})
    settings = parse_settings(
        re.findall(pattern, get_error_message(service.url, classes=CLASSES))[0]
    )
    actual = Endpoint(service.url, classes=CLASSES, **settings)(IMAGES[:1])
    assert actual[0].tolist() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("classes", "advice"),
    [
        (["cat", "fox"], "list them all in model.classes"),
        (["dog", "dog", "fox"], "only one of them in model.classes"),
        ("missing.txt", "Set model.classes to"),
    ],
)
def test_wrong_classes_advised_list_works(service, classes, advice):
    service.respond = lambda _: (200, "dog", {})
    assert advice in get_error_message(service.url, classes=classes)
    assert Endpoint(service.url, classes=CLASSES)(IMAGES[:1]).argmax() == 1


@pytest.mark.filterwarnings("ignore:The model misclassifies")
def test_unknown_format_advised_function_works(user_directory, service):
    service.respond = lambda _: (200, {"a": [1], "b": [2]}, {})
    advice = re.findall(r"model=custom.*bits=8", get_error_message(service.url))[0]
    overrides = advice.replace("MODULE.NAME", f"{__name__}.predict")
    overrides += " dataset=folder dataset.path=photos samples=2 queries=1 clean_samples=2"
    assert main.run([*overrides.split(), "allow_chance=true"]) == 0


def predict(images):
    return images.flatten(1)[:, :10] - 1


def test_unauthorized_advised_variable_works(service, monkeypatch):
    service.respond = lambda body: (
        respond_with_scores(body)
        if service.requests[-1].headers["Authorization"] == "Bearer TOKEN"
        else (401, "", {})
    )
    monkeypatch.setenv(*re.findall(r"(\w+)='(.*?)'", get_error_message(service.url))[0])
    assert_answered(service.url, workers=1)


def test_redirect_advised_url_works(service):
    service.respond = lambda body: (
        respond_with_scores(body)
        if service.requests[-1].path == "/new/"
        else (307, "", {"Location": "/new/?signature=abcdefgh"})
    )
    message = get_error_message(service.url)
    assert "abcdefgh" not in message
    assert_answered(re.findall(r"model.url=(\S+)", message)[0])


def test_form_service_advised_field_works(service):
    service.respond = lambda body: (
        (200, [0.2, 0.8], {}) if b'name="file"' in body else (422, {"missing": "file"}, {})
    )
    assert "set model.field" in get_error_message(service.url)
    assert Endpoint(service.url, field="file")(IMAGES[:1]).argmax() == 1


def test_tensor_service_advised_api_works(service):
    url, respond = serve_kserve_v2(service), service.respond
    service.respond = lambda body: respond(body) if body[:1] == b"{" else (400, "not JSON", {})
    assert "set model.api to kserve_v2" in get_error_message(url)
    assert_answered(url, api="kserve_v2")


def test_wrong_path_advised_path_works(service):
    serve_kserve_v2(service)
    respond = service.respond
    service.respond = lambda body: (
        respond(body) if service.requests[-1].path.startswith(V2_PATH) else (404, "", {})
    )
    path = re.findall(r"usually (\S+)\.", get_error_message(service.url, api="kserve_v2"))[0]
    assert_answered(service.url.replace("/predict", path.replace("NAME", "toy")), api="kserve_v2")


def test_slow_service_advised_timeout_works(service):
    service.respond = lambda body: time.sleep(0.05) or respond_with_scores(body)
    service.handle_error = lambda *_: None  # the response finds its connection closed
    assert "raise model.timeout" in get_error_message(service.url, timeout=0.02, retries=0)
    assert_answered(service.url, timeout=20)


def test_rate_limited_service_advised_rate_works(service):
    service.respond = lambda body: (
        (429, "", {})
        if service.requests[4:] and service.requests[-1].time - service.requests[-5].time < 0.04
        else respond_with_scores(body)
    )
    service.requests += [Request(time.monotonic() + 60, None, b"", "")] * 4
    assert "Set model.rate" in get_error_message(service.url)
    service.requests.clear()
    assert_answered(service.url, rate=40, retries=0, workers=1)


def test_missing_metadata_advised_settings_work(service):
    url = serve_kserve_v2(
        service, (-1, 8, 8, 3), "UINT8", lambda x: x.movedim(3, 1) / 255, has_metadata=False
    )
    settings = {"input_name": "x", "datatype": "UINT8", "channels_last": True}
    message = get_error_message(url, api="kserve_v2")
    assert all(f"model.{name}" in message for name in settings)
    assert_answered(url, api="kserve_v2", **settings)


def test_several_inputs_advised_input_name_works(service):
    url = serve_kserve_v2(service)
    service.metadata[V2_PATH]["inputs"].append({"name": "y", "datatype": "FP32", "shape": [1]})
    assert "inputs x, y. Set model.input_name" in get_error_message(url, api="kserve_v2")
    assert_answered(url, api="kserve_v2", input_name="x")


def test_several_outputs_advised_output_name_works(service):
    url = serve_kserve_v2(service, name_outputs=lambda logits: {"aux": -logits, "fc": logits})
    assert "set model.output_name" in get_error_message(url, api="kserve_v2", classes=10)
    assert "one of aux, fc" in get_error_message(url, api="kserve_v2", output_name="head")
    assert_answered(url, api="kserve_v2", output_name="fc")


def test_other_size_advised_resizing_works(service):
    url = serve_kserve_v2(service, (-1, 3, 16, 16), to_images=lambda x: x[..., ::2, ::2])
    assert "[-1, 3, 16, 16]" in get_error_message(url, api="kserve_v2")
    images = IMAGES.repeat_interleave(2, 2).repeat_interleave(2, 3)
    assert Endpoint(url, api="kserve_v2")(images).argmax(1).equal(LABELS)


@pytest.mark.parametrize("setting", [{"channels_last": True}, {"mean": 0.5}, {"field": "file"}])
def test_inapplicable_setting_advised_removal_works(service, setting):
    url = serve_kserve_v2(service, datatype="UINT8", to_images=lambda x: x / 255)
    [name] = setting
    assert f"Remove the setting model.{name}" in get_error_message(url, api="kserve_v2", **setting)
    assert_answered(url, api="kserve_v2")


def test_byte_units_advised_normalization_works(service):
    url = serve_kserve_v2(service, to_images=lambda x: (x + 1) / 2)
    message = get_error_message(url, api="kserve_v2", mean=127.5, std=127.5)
    settings = parse_settings(message.rpartition(": ")[2].rstrip("."))
    assert settings == {"mean": [0.5], "std": [0.5]}
    assert "model.api to kserve_v2" in get_error_message(url, **settings)
    assert_answered(url, api="kserve_v2", **settings)


def test_https_to_plain_service_advised_scheme_works(service):
    service.handle_error = lambda *_: None
    endpoint = Endpoint(service.url.replace("http:", "https:"), timeout=5)
    with pytest.raises(EndpointError, match=r"Begin model\.url with http://"):
        endpoint(IMAGES[:1])
    assert endpoint.sent == 1
    assert_answered(service.url)


@pytest.mark.skipif(not shutil.which("openssl"), reason="openssl creates the certificate")
def test_certificate_error_is_not_retried_and_advice_works(start_server, tmp_path, monkeypatch):
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key.pem"
    command += " -out ca.pem -subj /CN=localhost -addext subjectAltName=DNS:localhost"
    subprocess.run(command.split(), cwd=tmp_path, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "ca.pem", tmp_path / "key.pem")
    server = ThreadingHTTPServer(("127.0.0.1", 0), ScriptedHandler)
    server.socket = context.wrap_socket(server.socket, server_side=True)
    server.requests, server.respond = [], respond_with_scores
    url = start_server(server).replace("http:", "https:")

    endpoint = Endpoint(url)
    with pytest.raises(EndpointError, match=r"self.signed.*REQUESTS_CA_BUNDLE"):
        endpoint(IMAGES[:1])
    assert endpoint.sent == 1
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(tmp_path / "ca.pem"))
    assert "a host name that the certificate lists" in get_error_message(url)
    assert_answered(url.replace("127.0.0.1", "localhost"), workers=1)
