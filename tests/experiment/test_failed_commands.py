"""What the next command reuses after a command on a function or an endpoint has failed."""

import io
import json
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
import torch
from commands import read_runs
from PIL import Image

from gcdbench import Endpoint, audit, evaluate
from gcdbench.attacks import Square
from gcdbench.cli import main
from gcdbench.defenses import LogitDefense
from gcdbench.errors import InputError
from gcdbench.models.endpoint import EndpointError

LABELS = torch.arange(40) % 2
IMAGES = ((60 + 100 * LABELS + torch.arange(40)) / 255).view(-1, 1, 1, 1).repeat(1, 3, 8, 8)
AUDIT_OPTIONS = {"attacks": {"square": Square(eps=2 / 255)}, "queries": 1}


class ThresholdHandler(BaseHTTPRequestHandler):
    """Serves the scores of dark and light, which change sides at `server.threshold`."""

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.request_count += 1
        brightness = np.asarray(Image.open(io.BytesIO(body))).mean() / 255
        light = 0.5 + self.server.slope * (brightness - self.server.threshold)
        light += self.server.rng.uniform(0, self.server.noise)
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"dark": 1 - light, "light": light}).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), ThresholdHandler) as server:
        server.url, server.rng = f"http://127.0.0.1:{server.server_port}", np.random.default_rng(0)
        server.request_count, server.threshold, server.slope, server.noise = 0, 0.5, 0.5, 0
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture
def run_command(server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for index, (image, label) in enumerate(zip(IMAGES[:16], LABELS, strict=False)):
        (directory := Path("photos", ["dark", "light"][label])).mkdir(parents=True, exist_ok=True)
        pixels = (255 * image).round().byte().permute(1, 2, 0).numpy()
        Image.fromarray(pixels).save(directory / f"{index}.png")

    def run(*overrides, url=server.url):
        server.request_count = 0
        defaults = ["model=endpoint", f"model.url='{url}'", "model.deterministic=true"]
        defaults += ["dataset=folder", "dataset.path=photos", "samples=16", "results_dir=out"]
        return main.run([*defaults, "queries=2", "attack.eps=0.01", *overrides])

    return run


def test_command_with_rejected_cell_is_computed_anew(run_command):
    for run_count in (1, 2):
        assert run_command("defense=none,gcd") == 1  # GCD needs gradients
        assert len(read_runs()) == run_count


def test_command_stopped_by_request_cap_keeps_its_finished_cells(run_command, server):
    assert run_command("seed=0,1", "results_dir=reference") == 0
    assert run_command("seed=0,1", f"model.max_requests={server.request_count - 5}") == 1
    assert sum(run.complete for run in read_runs()) == 1
    assert run_command("seed=0,1") == 0
    assert len(read_runs()) == 2


def test_command_stopped_at_chance_accuracy_queries_the_repaired_service(run_command, server):
    server.slope, server.noise = -0.5, 0.01
    assert run_command("model.deterministic=false") == 1
    server.slope = 0.5
    assert run_command("model.deterministic=false") == 0
    assert read_runs()[0].rows.attacked.all()


def test_notice_redacts_a_secret_in_the_url_path(run_command, server, monkeypatch, capsys):
    monkeypatch.setenv("SERVICE_TOKEN", "s3cr3t-in-path")
    assert run_command(url=server.url + "/${oc.env:SERVICE_TOKEN}/predict") == 0
    output = "".join(capsys.readouterr())
    assert "this may send" in output
    assert "s3cr3t" not in output


def interrupt_audit(server, directory, classes):
    with pytest.raises(EndpointError, match="cap"):
        endpoint = Endpoint(server.url, classes=classes, max_requests=30)
        audit(endpoint, IMAGES, LABELS, results_dir=directory, **AUDIT_OPTIONS)


def test_resume_with_corrected_class_order_replays_no_response(server, tmp_path):
    server.noise = 0.01
    interrupt_audit(server, tmp_path, ["light", "dark"])
    endpoint = Endpoint(server.url, classes=["dark", "light"])
    result = audit(endpoint, IMAGES, LABELS, results_dir=tmp_path, **AUDIT_OPTIONS)
    assert result.verdicts.accuracy.tolist() == [100]


def test_resume_after_redeployment_replays_no_response(server, tmp_path):
    interrupt_audit(server, tmp_path, ["dark", "light"])
    server.threshold = 69.5 / 255  # the dark images from index 10 become light
    endpoint = Endpoint(server.url, classes=["dark", "light"])
    result = audit(endpoint, IMAGES, LABELS, results_dir=tmp_path, **AUDIT_OPTIONS)
    assert result.verdicts.accuracy.tolist() == [62.5]


def test_resume_on_noisy_service_replays_its_responses(server):
    server.noise, endpoint = 0.05, Endpoint(server.url, classes=["dark", "light"], max_requests=30)
    options = {"attack": Square(eps=2 / 255), "queries": 1}
    with pytest.raises(EndpointError, match="cap"):
        evaluate(endpoint, IMAGES, LABELS, **options)
    endpoint.max_requests = 1000
    evaluate(endpoint, IMAGES, LABELS, **options)
    assert server.request_count <= 2 * len(IMAGES) + 2  # two requests check the service


class MeteredFunction:
    """A model function that raises once it has classified `quota` images."""

    deterministic = True

    def __init__(self):
        self.quota, self.threshold, self.seen = float("inf"), 0.5, []

    def __call__(self, images):
        if len(self.seen) + len(images) > self.quota:
            raise ConnectionError
        brightness = images.mean((1, 2, 3))
        self.seen += brightness.tolist()
        return torch.stack([self.threshold - brightness, brightness - self.threshold], 1)

    def run_audit(self, directory, quota=float("inf")):
        self.quota, self.seen = quota, []
        with suppress(ConnectionError):
            options = AUDIT_OPTIONS | {"batch_size": 4, "outputs": "logits"}
            return audit(self, IMAGES, LABELS, results_dir=directory, **options)


def test_function_interrupted_clean_pass_is_resumed(tmp_path):
    function = MeteredFunction()
    function.run_audit(tmp_path, quota=28)
    answered = set(function.seen)
    function.run_audit(tmp_path, quota=16)
    assert len(answered & set(function.seen)) == 4  # the images that open the model
    assert len(answered | set(function.seen)) == len(IMAGES)
    assert function.run_audit(tmp_path).verdicts.accuracy.tolist() == [100]
    assert not list(tmp_path.glob("progress/clean-*"))


def test_function_changed_during_clean_pass_is_evaluated_anew(tmp_path):
    function = MeteredFunction()
    function.run_audit(tmp_path, quota=28)
    function.threshold = 69.5 / 255
    assert function.run_audit(tmp_path).verdicts.accuracy.tolist() == [62.5]


class LabelReversal(LogitDefense):
    preserves_label = True

    def reshape(self, logits, rng):
        return (-logits).softmax(1)


def test_audit_with_false_label_declaration_runs_no_attack(net, data, tmp_path):
    defenses = {"none": None, "reversal": LabelReversal()}
    with pytest.raises(InputError, match="declares `preserves_label = True`"):
        audit(net, *data, defenses=defenses, results_dir=tmp_path, **AUDIT_OPTIONS)
    assert not read_runs(tmp_path)
