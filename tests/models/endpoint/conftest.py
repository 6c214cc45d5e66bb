import threading
from contextlib import ExitStack
from http.server import ThreadingHTTPServer

import pytest
import tenacity
from support.http_service import ScriptedHandler, respond_with_scores

from gcdbench.models.endpoint import client


@pytest.fixture(autouse=True)
def disable_backoff(monkeypatch):
    monkeypatch.setattr(client, "BACKOFF", tenacity.wait_none())


@pytest.fixture
def start_server():
    """Provide a function that runs a server until the test ends, and returns its URL."""
    with ExitStack() as stack:

        def start(server):
            stack.enter_context(server)
            threading.Thread(target=server.serve_forever, args=[0.01]).start()
            stack.callback(server.shutdown)
            return f"http://127.0.0.1:{server.server_port}/predict"

        yield start


@pytest.fixture
def service(start_server):
    server = ThreadingHTTPServer(("127.0.0.1", 0), ScriptedHandler)
    server.requests, server.respond, server.url = [], respond_with_scores, start_server(server)
    server.metadata = {}
    return server
