"""An HTTP service as a model: a function from images to probabilities."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor

from gcdbench.errors import InputError
from gcdbench.models.base import print_notice
from gcdbench.models.endpoint.advice import ACCESS_ADVICE
from gcdbench.models.endpoint.client import Response
from gcdbench.models.endpoint.decoding import ResponseDecoder
from gcdbench.models.endpoint.errors import EndpointError
from gcdbench.models.endpoint.limits import RequestLimiter
from gcdbench.models.endpoint.response_log import ResponseLog, Scores
from gcdbench.models.endpoint.service import Service
from gcdbench.models.endpoint.settings import HEADERS_VARIABLE, EndpointSettings
from gcdbench.models.endpoint.tensor_input import Pixels, TensorSpec

REPLAY_TOLERANCE = 1e-3  # on a probability; a deterministic service may still round differently
REPEAT_COUNT = 12  # equal responses after which a difference from the log is not noise


class Endpoint:
    """An image classification service, usable wherever a model is.

    It logs the responses until a call completes, so that the same call resumes after an
    `EndpointError`. The log is replayed unless the first image now gets other scores: at once if
    `deterministic`, and otherwise in 12 more requests. Set `classes` unless the service returns
    all scores in class order.

    Args:
        url: The http or https address to which images are posted.
        headers: HTTP headers, added to those in the environment variable GCDBENCH_HEADERS.
            They are never stored or printed.
        **settings: `api` ("png", "kserve_v2" or "tf_serving"), `classes`, `deterministic`,
            `max_requests`, `rate` and the other fields of `EndpointSettings`.

    Raises:
        InputError: The URL, a header or a setting is invalid.
    """

    bits = 8
    outputs = "probabilities"
    can_reject = True

    def __init__(
        self, url: str, *, headers: Mapping[str, str] | None = None, **settings: Any
    ) -> None:
        self.settings = endpoint_settings = EndpointSettings(url=url, **settings)
        if not re.match(r"https?://[^/\s]", url):
            raise InputError("model.url must begin with http:// or https:// and a host.")
        class_names = endpoint_settings.load_class_names()
        self.class_names = None if isinstance(endpoint_settings.classes, int) else class_names
        self.deterministic = endpoint_settings.deterministic
        self.decoder = ResponseDecoder(
            class_names, endpoint_settings.scores, endpoint_settings.ignored_fields
        )
        self._limiter = RequestLimiter(endpoint_settings.max_requests, endpoint_settings.rate)
        self._service = Service(
            endpoint_settings, _merge_headers(headers or {}), self._limiter, self.decoder
        )
        self._client = self._service.client
        self._log: ResponseLog | None = None
        self._is_log_verified = self._has_rejected = False
        self._control_images: list[Pixels] = []
        """The first and the latest image that the service answered."""

    def __repr__(self) -> str:
        return f"Endpoint({self._client.address!r})"

    def __call__(self, images: Tensor) -> Tensor:
        """Query the service.

        Args:
            images: [N,C,H,W], as floats in [0,1] or as uint8. They are sent with 8 bits.

        Returns:
            float64 probabilities [N,K]. The row of an image that the service rejects is NaN.

        Raises:
            EndpointError: The service is down, denies access or sends an unreadable response, or
                the requests would exceed `max_requests`.
        """
        batch = _quantize_images(images)
        scores_by_index = self._replay_scores(batch)
        if self._log is None:  # the responses to a partial batch would be lost
            self._limiter.require_capacity(self._service.count_requests(len(batch)))
        pending_indices = [index for index in range(len(batch)) if index not in scores_by_index]
        # A 403 counts as a rejection if it repeats between two answered control requests.
        for _ in range(2):
            if forbidden_responses := self._send_images(batch, pending_indices, scores_by_index):
                self._require_access(next(iter(forbidden_responses.values())))
            pending_indices = list(forbidden_responses)
        for index in pending_indices:
            scores_by_index[index] = self._record_rejection(batch[index])
        return torch.from_numpy(np.stack([scores_by_index[index] for index in range(len(batch))]))

    @property
    def sent(self) -> int:
        """The number of requests that this object has sent, retries included."""
        return self._limiter.sent_count

    @property
    def max_requests(self) -> int:
        """The cap on requests. Increase it to resume a call that reached it."""
        return self._limiter.max_requests

    @max_requests.setter
    def max_requests(self, max_requests: int) -> None:
        self._limiter.max_requests = EndpointSettings(
            url="", max_requests=max_requests
        ).max_requests

    @property
    def seconds_per_image(self) -> float:
        """The time per image that the requests so far have taken at best; 0 before the first."""
        return self._service.seconds_per_image

    def fetch_input_spec(self) -> TensorSpec | None:
        """Return a model server's input, from its metadata. With `api="png"` there is none."""
        return self._service.input_spec

    def share_request_count(self, directory: Path) -> None:
        """Apply `max_requests` and `rate` jointly to all endpoints that are given `directory`."""
        self._limiter.shared_path = directory / "requests.json"

    def print_request_estimate(self, request_count: int) -> None:
        """Print the number of requests that the work may need, and the number allowed."""
        extra_request_text = (
            "retries" if self.deterministic else "retries and confirmations of successes"
        )
        batch_size = self._service.max_batch_size
        unit_text = f"images, up to {batch_size} per request," if batch_size > 1 else "requests"
        print_notice(
            f"this may send {request_count:,} {unit_text} to {self._client.address}, besides "
            f"{extra_request_text}. "
            f"It stops at {self._limiter.get_remaining_count():,} requests in all (max_requests)."
        )

    @cached_property
    def _temporary_directory(self) -> TemporaryDirectory[str]:
        return TemporaryDirectory(prefix="gcdbench-responses-")

    def _replay_scores(self, batch: Sequence[Pixels]) -> dict[int, Scores]:
        """Return the logged scores of the images that have any, by their index in `batch`."""
        if self._log is None:
            return {}
        logged_scores = (self._log.pop(self._compute_key(image)) for image in batch)
        scores_by_index = {index: row for index, row in enumerate(logged_scores) if row is not None}
        answered_indices = [index for index, row in scores_by_index.items() if not np.isnan(row[0])]
        if answered_indices and not self._is_log_verified:
            # This request also gives the decoder its first response, as in the original run.
            if self._has_changed(batch[answered_indices[0]], scores_by_index[answered_indices[0]]):
                print_notice(
                    f"{self._client.address} has changed, so its responses are not replayed."
                )
                self._log.clear()
                return {}
            self._is_log_verified = True
        for index in answered_indices:
            self._add_control_image(batch[index])
        return scores_by_index

    def _has_changed(self, image: Pixels, logged: Scores) -> bool:
        """Return whether the scores for `image` differ from `logged`, other than by noise."""
        actual = self._fetch_scores(image)
        if actual is None or _is_close(actual, logged):
            return False
        repeats = (
            self._fetch_scores(image) for _ in range(0 if self.deterministic else REPEAT_COUNT)
        )
        return all(scores is not None and np.array_equal(scores, actual) for scores in repeats)

    def _send_images(
        self, batch: Sequence[Pixels], indices: list[int], scores_by_index: dict[int, Scores]
    ) -> dict[int, Response]:
        """Add the scores at `indices` to `scores_by_index`, and return the 403 responses."""
        forbidden_responses = {}

        def handle_result(position: int, result: Scores | Response) -> None:
            index = indices[position]
            if isinstance(result, Response):
                forbidden_responses[index] = result
            else:
                scores_by_index[index] = self._record_scores(batch[index], result)
                self._add_control_image(batch[index])

        self._service.query([batch[index] for index in indices], handle_result)
        return forbidden_responses

    def _fetch_scores(self, image: Pixels) -> Scores | None:
        """Return the current scores of `image` without logging them, or None after a 403."""
        results: list[Scores | Response] = []
        self._service.query([image], lambda _, result: results.append(result))
        return None if isinstance(results[0], Response) else results[0]

    def _require_access(self, forbidden_response: Response) -> None:
        """Raise unless the service still answers an image that it answered before."""
        if all(self._fetch_scores(image) is None for image in self._control_images):
            scope = "images that it answered before" if self._control_images else "every image"
            raise EndpointError(
                f"{self._client.address} returned HTTP 403 for {scope}: "
                f"{self._client.quote_body(forbidden_response.body)}. {ACCESS_ADVICE}"
            )

    def _add_control_image(self, image: Pixels) -> None:
        self._control_images[1:] = [image.copy()]

    def _record_rejection(self, image: Pixels) -> Scores:
        if not self._has_rejected:
            self._has_rejected = True
            print_notice(
                f"{self._client.address} rejects some images with HTTP 403. Such a query counts "
                "against the budget and in the column `refused`, and is never a success."
            )
        return self._record_scores(image, np.full(self.decoder.class_count or 0, np.nan))

    def _record_scores(self, image: Pixels, scores: Scores) -> Scores:
        if self._log is not None:
            self._log.append(self._compute_key(image), scores)
        return scores

    def _compute_key(self, image: Pixels) -> bytes:
        return xxhash.xxh3_128_digest(f"{image.shape}".encode() + image.tobytes(), self._key_seed)

    @cached_property
    def _key_seed(self) -> int:
        """The log holds decoded scores, so its keys depend on the settings of the decoder."""
        settings = self._client.address, self.decoder.classes.names, self.settings.scores
        return xxhash.xxh3_64_intdigest(ascii(settings).encode())


@contextmanager
def replay_responses(model: object, directory: Path | None) -> Iterator[None]:
    """Log an endpoint's responses, and replay those that interrupted work has logged.

    Args:
        model: Any model. Only an `Endpoint` is affected.
        directory: The log's directory, which the caller deletes when the work is complete. None
            selects a temporary one that belongs to the endpoint and is cleared on a normal exit.
    """
    if not isinstance(model, Endpoint):
        yield
        return
    log = ResponseLog(directory or Path(model._temporary_directory.name))
    model._is_log_verified = False
    with _use_log(model, log):
        yield
    if directory is None:
        log.clear()


def discard_responses(model: object) -> None:
    """Delete the logged responses of an `Endpoint`. Other models ignore it."""
    if isinstance(model, Endpoint) and model._log is not None:
        model._log.clear()


@contextmanager
def bypass_replay(model: object) -> Iterator[None]:
    """Send all queries of an `Endpoint` to the service, and log none. Other models ignore it."""
    if isinstance(model, Endpoint):
        with _use_log(model, None):
            yield
    else:
        yield


@contextmanager
def _use_log(endpoint: Endpoint, log: ResponseLog | None) -> Iterator[None]:
    previous_log, endpoint._log = endpoint._log, log
    try:
        yield
    finally:
        endpoint._log = previous_log


def _is_close(actual: Scores, expected: Scores) -> bool:
    return actual.shape == expected.shape and np.allclose(actual, expected, 0, REPLAY_TOLERANCE)


def _quantize_images(images: Tensor) -> list[Pixels]:
    if images.ndim != 4 or images.shape[1] > 4:
        raise InputError(
            f"Expected images [N,C,H,W] with at most 4 channels, got {list(images.shape)}."
        )
    images = images.detach().cpu()
    if images.dtype != torch.uint8:
        images = (255 * images).round().clamp(0, 255).byte()
    return list(images.permute(0, 2, 3, 1).contiguous().numpy())


def _merge_headers(headers: Mapping[str, str]) -> dict[str, str]:
    """Return the validated headers of the environment, overridden by `headers`."""
    header_lines = [
        line for line in os.environ.get(HEADERS_VARIABLE, "").splitlines() if line.strip()
    ]
    header_lines += [f"{name}: {value}" for name, value in headers.items()]
    matches = [
        re.fullmatch(r"([\w-]+): *([ -~]+)", line.strip(), re.ASCII) for line in header_lines
    ]
    if not all(matches):
        raise InputError(f"Each header, as in {HEADERS_VARIABLE}, must be one line `Name: value`.")
    return {match[1]: match[2] for match in matches if match}
