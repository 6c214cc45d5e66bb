"""A stored command against an endpoint repeats no answered request, and reports any reuse."""

import io
import json
import threading
from collections import Counter
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import torch
from commands import read_runs
from PIL import Image

from gcdbench import Endpoint, audit
from gcdbench.attacks import Square
from gcdbench.cli import main
from gcdbench.defenses import InputNoise
from gcdbench.models.endpoint import EndpointError


class BrightnessHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.requests.append(body)
        brightness = np.asarray(Image.open(io.BytesIO(body))).mean() / 255
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps([1 - brightness, brightness]).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), BrightnessHandler) as server:
        server.requests, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("max_requests", [15, 120], ids=["clean_pass", "utility_cost_pass"])
def test_audit_interrupted_before_its_attacks_repeats_no_pass(server, tmp_path, max_requests):
    labels = torch.arange(20) % 2
    images = (0.2 + 0.6 * labels).view(-1, 1, 1, 1) + 0.1 * torch.rand(20, 3, 8, 8)
    options = {"defenses": {"irnd": InputNoise()}, "attacks": {"square": Square()}, "queries": 1}

    def count_requests(directory, max_requests):
        server.requests.clear()
        endpoint = Endpoint(server.url, deterministic=True, max_requests=max_requests)
        with suppress(EndpointError):
            audit(endpoint, images, labels, results_dir=tmp_path / directory, **options)
        return Counter(server.requests)

    expected = count_requests("uninterrupted", 1000)
    interrupted_requests, resumed_requests = (
        count_requests("resumed", max_requests),
        count_requests("resumed", 1000),
    )
    assert interrupted_requests.total() <= max_requests < expected.total()
    # The first image is sent again, to check that the service is unchanged.
    assert (interrupted_requests + resumed_requests - expected).total() == 1
    assert read_runs(tmp_path / "resumed")[0].complete
    assert not list(tmp_path.glob("resumed/progress/responses-*"))


def test_command_line_recomputes_a_finished_run_unless_reuse_is_set(server, user_directory, capsys):
    for label in (0, 1):
        (user_directory / f"gray/{label}").mkdir(parents=True)
        for index in range(4):
            pixels = np.full((8, 8, 3), 40 + 160 * label + index, np.uint8)
            Image.fromarray(pixels).save(f"gray/{label}/{index}.png")
    overrides = ["model=endpoint", f"model.url={server.url}", "model.deterministic=true"]
    overrides += [
        "dataset=folder",
        "dataset.path=gray",
        "samples=8",
        "queries=5",
        "results_dir=out",
    ]
    for reuse, run_count, is_computed in [(False, 1, True), (False, 2, True), (True, 2, False)]:
        server.requests.clear()
        assert main.run([*overrides, f"reuse={reuse}"]) == 0
        assert len(read_runs()) == run_count
        assert (len(server.requests) >= 8 * 5) == is_computed
        assert ("set reuse=true" in capsys.readouterr().err) == (run_count == 2 and not reuse)
