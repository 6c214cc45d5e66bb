"""Serves CIFAR-10's ResNet-20 behind a defense, on this machine only. POST a 32×32 PNG.

python serve.py --defense gcd --port 8000
"""

import argparse
import io
import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from PIL import Image
from torchvision.transforms.functional import to_tensor

import gcdbench
from gcdbench.data.cifar10 import CLASSES
from gcdbench.data.download import cache_folder
from gcdbench.defenses import GCD, LabelOnly
from gcdbench.models.sources import ResNet20

DEFENSES = {"none": None, "gcd": GCD(), "label_only": LabelOnly()}
MAX_BYTES = 2**16


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"  # keeps connections open
    disable_nagle_algorithm = True

    def do_POST(self):
        try:
            image = self.read_image()
        except (OSError, ValueError, Image.DecompressionBombError):
            self.send_error(400, explain="Post a PNG of 32x32 pixels.")
            return
        scores = self.server.model(image[None])[0].tolist()
        response = [{"label": name, "score": p} for name, p in zip(CLASSES, scores, strict=True)]
        body = json.dumps(response).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def read_image(self):
        length = int(self.headers.get("Content-Length", 0))
        if not 0 < length <= MAX_BYTES:
            raise ValueError(length)
        image = Image.open(io.BytesIO(self.rfile.read(length)), formats=["PNG"])
        if image.size != (32, 32):
            raise ValueError(image.size)
        return to_tensor(image.convert("RGB"))

    def log_request(self, *_):
        """Suppress the access log: an audit sends thousands of requests."""


def make_server(network, defense, port, handler=Handler):
    server = ThreadingHTTPServer(("127.0.0.1", port), handler)
    server.model = gcdbench.defend(network, defense)
    return server


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--defense", choices=DEFENSES, default="none")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--data-root", type=Path, default=cache_folder())
    options = parser.parse_args()
    network = ResNet20().load(options.data_root).network
    with make_server(network, DEFENSES[options.defense], options.port) as server:
        print(f"Serving at http://127.0.0.1:{server.server_port}", flush=True)
        server.serve_forever()
