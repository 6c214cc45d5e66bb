"""Redacts secrets from stored and printed text.

A secret is a value that a config reads from the environment, or the value of a setting whose name
matches `SECRET_NAME_PATTERN`.
"""

import hashlib
import os
import re
from collections.abc import Mapping
from functools import cache
from typing import Any
from urllib.parse import parse_qsl, urlsplit

SECRET_NAME_PATTERN = (
    r"(?:api|access|private|\b|_)key\b|secret|token\b|passw|credential|auth(?:orization)?\b"
)
MIN_URL_SECRET_LENGTH = 8  # a URL parameter of this length may be a key under any name
MIN_TEXT_SECRET_LENGTH = 4  # a shorter secret is redacted only as an entire value

_secret_labels: dict[str, str] = {}


def register_secrets(settings: Any, name: str = "") -> None:
    """Register the secrets in nested settings, whose interpolations may be unresolved."""
    if isinstance(settings, Mapping):
        for key, value in settings.items():
            register_secrets(value, f"{name} {key}")
    elif isinstance(settings, list | tuple):
        for value in settings:
            register_secrets(value, name)
    elif isinstance(settings, str | int) and not isinstance(settings, bool):
        text = str(settings)
        for variable in re.findall(r"oc\.env:\s*['\"]?(\w+)", text):
            _secret_labels[os.environ.get(variable, "")] = f"${variable}"
        has_secret_name = re.search(SECRET_NAME_PATTERN, name, re.IGNORECASE) and "${" not in text
        for secret in [text] if has_secret_name else _find_url_secrets(text):
            _secret_labels.setdefault(secret, "secret")


def _find_url_secrets(text: str) -> list[str]:
    query_parameters = re.findall(r"[?&]([^=&]+)=([^&#\s]+)", text) if "://" in text else []
    secret_values = [
        value
        for name, value in query_parameters
        if len(value) >= MIN_URL_SECRET_LENGTH
        or re.search(SECRET_NAME_PATTERN, name, re.IGNORECASE)
    ]
    return secret_values + re.findall(r"(?<=://)[^/@\s]+(?=@)", text)


def redact_number(number: int) -> int | str:
    text = str(number)
    return (
        _format_placeholder(text)
        if text in _secret_labels and len(text) >= MIN_TEXT_SECRET_LENGTH
        else number
    )


def redact_secrets(text: str) -> str:
    if text and text in _secret_labels:
        return _format_placeholder(text)
    secrets = sorted(
        (secret for secret in _secret_labels if len(secret) >= MIN_TEXT_SECRET_LENGTH),
        key=len,
        reverse=True,
    )
    pattern = "|".join(map(re.escape, secrets))
    return re.sub(pattern, lambda match: _format_placeholder(match[0]), text) if secrets else text


def strip_url_credentials(url: str) -> str:
    url_parts = urlsplit(url)
    return f"{url_parts.scheme}://{url_parts.netloc.rpartition('@')[2]}{url_parts.path}"


def redact_response(text: str, url: str, headers: Mapping[str, str]) -> str:
    """Redact every word of `headers` and of the credentials in `url`, which a service may echo.

    The words are not registered: redacting one such as `json` in settings would change run keys.
    """
    url_parts = urlsplit(url)
    credentials = [
        *headers.values(),
        url_parts.password or "",
        *dict(parse_qsl(url_parts.query)).values(),
    ]
    for word in " ".join(credentials).split():
        text = text.replace(word, "***") if len(word) >= MIN_TEXT_SECRET_LENGTH else text
    return text


def _format_placeholder(secret: str) -> str:
    return f"[{_secret_labels[secret]} {_hash_secret(secret)}]"


@cache
def _hash_secret(secret: str) -> str:
    """Return a short scrypt hash, so that different secrets get different run keys."""
    return hashlib.scrypt(os.fsencode(secret), salt=b"gcdbench", n=2**14, r=8, p=1, dklen=4).hex()
