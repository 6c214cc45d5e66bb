"""A scripted classification service for loopback tests."""

import io
import json
import time
from email.message import Message
from http.server import BaseHTTPRequestHandler
from typing import NamedTuple

import torch
from PIL import Image
from torchvision.transforms.functional import to_tensor
from toy_models import build_small_network, create_generator

NETWORK = build_small_network().double().requires_grad_(False)
IMAGES = torch.randint(256, (6, 3, 8, 8), generator=create_generator()) / 255
LABELS = NETWORK(IMAGES.double()).argmax(1)


class Request(NamedTuple):
    time: float
    headers: Message
    body: bytes
    path: str


class ScriptedHandler(BaseHTTPRequestHandler):
    """Appends to `server.requests`, and sends the (status, JSON, headers) of `server.respond`."""

    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.requests.append(Request(time.monotonic(), self.headers, body, self.path))
        self.send_json(*self.server.respond(body))

    def do_GET(self):
        """Send the metadata that `server.metadata` has for the path."""
        metadata = self.server.metadata.get(self.path)
        self.send_json(200 if metadata else 404, metadata or {"error": "Not Found"}, {})

    def send_json(self, status, payload, headers):
        content = json.dumps(payload).encode()
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass


def decode_image(body):
    return to_tensor(Image.open(io.BytesIO(body)))


def respond_with_scores(body):
    return 200, NETWORK(decode_image(body)[None].double())[0].softmax(0).tolist(), {}
