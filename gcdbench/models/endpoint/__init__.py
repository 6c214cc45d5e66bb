"""A model behind a URL. Aim it only at a service that you own or may test."""

from gcdbench.models.endpoint.errors import EndpointError
from gcdbench.models.endpoint.model import (
    Endpoint,
    bypass_replay,
    discard_responses,
    replay_responses,
)
from gcdbench.models.endpoint.settings import CLIENT_SETTINGS
from gcdbench.models.endpoint.source import Remote

__all__ = [
    "CLIENT_SETTINGS",
    "Endpoint",
    "EndpointError",
    "Remote",
    "bypass_replay",
    "discard_responses",
    "replay_responses",
]
