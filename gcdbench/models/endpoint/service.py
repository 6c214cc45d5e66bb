"""Sends images to a service in the format of its API, and returns each image's scores."""

import json
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from itertools import batched
from math import ceil, inf
from time import perf_counter
from typing import Any

from pydantic_core import to_json
from urllib3 import encode_multipart_formdata

from gcdbench.errors import InputError
from gcdbench.models.base import print_notice
from gcdbench.models.endpoint.apis import TENSOR_APIS
from gcdbench.models.endpoint.client import Client, Request, Response
from gcdbench.models.endpoint.decoding import ResponseDecoder
from gcdbench.models.endpoint.errors import FUNCTION_ADVICE, EndpointError
from gcdbench.models.endpoint.limits import RequestLimiter
from gcdbench.models.endpoint.outputs import (
    RowCountError,
    has_one_row,
    is_kserve_v2_response,
    select_output,
    split_response,
)
from gcdbench.models.endpoint.parsing import load_body
from gcdbench.models.endpoint.response_log import Scores
from gcdbench.models.endpoint.settings import EndpointSettings
from gcdbench.models.endpoint.tensor_input import (
    Layout,
    Pixels,
    TensorSpec,
    build_tensor,
    check_datatype,
    encode_png,
    select_layout,
)

ResultHandler = Callable[[int, Scores | Response], None]
"""Takes an image's index, and its probabilities [K] or else the 403 response to it."""


class Service:
    """A service's API, over a `Client`."""

    def __init__(
        self,
        settings: EndpointSettings,
        headers: Mapping[str, str],
        limiter: RequestLimiter,
        decoder: ResponseDecoder,
    ) -> None:
        self._settings, self._decoder = settings, decoder
        self._api = TENSOR_APIS.get(settings.api)
        self._url, self._metadata_url = (
            self._api.resolve_urls(settings.url) if self._api else (settings.url, "")
        )
        self.client = Client(self._url, headers, limiter, settings)
        self.max_batch_size = settings.max_batch_size if self._api else 1
        """The most images that the next request may hold."""
        self._accepted_batch_size = 0
        """The largest batch that the service has answered."""
        self._min_seconds_per_image = inf

    @property
    def seconds_per_image(self) -> float:
        """The time per image of the fastest call so far, or that which `rate` imposes."""
        rate_seconds = 1 / (self._settings.rate or inf) / self.max_batch_size
        return max(rate_seconds, self._min_seconds_per_image if self._accepted_batch_size else 0)

    def count_requests(self, image_count: int) -> int:
        """Return the fewest requests that `image_count` images take."""
        return ceil(image_count / self.max_batch_size)

    @cached_property
    def input_spec(self) -> TensorSpec | None:
        """The model's input, from the settings and the server's metadata; None for `api=png`."""
        if self._api is None:
            return None
        response = self.client.send_request(Request(self._metadata_url))
        try:
            specs = self._api.parse_inputs(json.loads(response.body))
        except (ValueError, LookupError, TypeError, AttributeError):
            specs = []  # a gateway may serve no metadata, and a custom model may declare none
        name = self._settings.input_name
        matching_specs = [spec for spec in specs if name in (None, spec.name)]
        if specs and len(matching_specs) != 1:
            raise InputError(
                f"The model at {self.client.address} has the inputs "
                f"{', '.join(spec.name for spec in specs)}. Set model.input_name to the image's."
            )
        spec = matching_specs[0] if specs else TensorSpec(name or "")
        spec = spec._replace(datatype=self._settings.datatype or spec.datatype)
        check_datatype(spec, self._settings)
        return spec

    def query(self, images: Sequence[Pixels], handle_result: ResultHandler) -> None:
        """Send `images`, and pass each one's result to `handle_result`.

        A batch that the service does not accept is sent again in smaller ones, which are used from
        then on. After a 403 these are single images, since it may concern only one of them.
        """
        layout = self._select_layout(images[0]) if images else None
        pending_indices, start_time = list(range(len(images))), perf_counter()
        while pending_indices:
            batches = list(batched(pending_indices, self.max_batch_size))
            if self.max_batch_size > 1 and not self._accepted_batch_size:
                batches = [(pending_indices[0],)]  # so that an error cannot be due to the batch
            try:
                finished_indices = self._send_batches(images, batches, layout, handle_result)
            except EndpointError:
                if not self._accepted_batch_size:  # the model may not have been loaded yet
                    vars(self).pop("input_spec", None)
                raise
            pending_indices = [index for index in pending_indices if index not in finished_indices]
        seconds_per_image = (perf_counter() - start_time) / len(images) if images else inf
        self._min_seconds_per_image = min(self._min_seconds_per_image, seconds_per_image)

    def _send_batches(
        self,
        images: Sequence[Pixels],
        batches: list[tuple[int, ...]],
        layout: Layout | None,
        handle_result: ResultHandler,
    ) -> set[int]:
        """Send one request per batch of indices, and return the indices that got a result."""
        finished_indices = set[int]()

        def handle_response(position: int, response: Response) -> None:
            batch = batches[position]
            results: Sequence[Scores | Response] | None = None
            if response.is_successful:
                row_count = (layout and layout.fixed_size) or len(batch)
                results = self._decode_response(response, row_count, may_split=len(batch) > 1)
            elif len(batch) == 1:
                results = [response]
            if results is None:
                smaller_size = 1 if response.is_forbidden else len(batch) // 2
                self.max_batch_size = min(self.max_batch_size, smaller_size)
                return
            if response.is_successful:
                self._accepted_batch_size = max(self._accepted_batch_size, len(batch))
            for index, result in zip(batch, results, strict=False):
                handle_result(index, result)
            finished_indices.update(batch)

        requests = [self._build_request([images[i] for i in batch], layout) for batch in batches]
        self.client.send_requests(requests, handle_response)
        return finished_indices

    def _select_layout(self, image: Pixels) -> Layout | None:
        if not (self._api and (spec := self.input_spec)):
            return None
        is_set = self._settings.channels_last is not None
        channels_last = bool(self._settings.channels_last) if is_set else self._api.channels_last
        layout = select_layout(spec, image, channels_last, is_set)
        self.max_batch_size = min(self.max_batch_size, layout.fixed_size or self.max_batch_size)
        if self._min_seconds_per_image == inf and spec.datatype.startswith("FP"):
            order_text = "BGR " if self._settings.bgr else ""
            print_notice(
                f"images are sent as {spec.datatype} {list(layout.row_shape)}: {order_text}pixels "
                f"in [0,1], normalized by {self._settings.build_normalization().format_settings()}."
            )
        return layout

    def _build_request(self, images: list[Pixels], layout: Layout | None) -> Request:
        if self._api and layout and (spec := self.input_spec):
            tensor = build_tensor(images, spec, layout, self._settings)
            body = to_json(self._api.build_request(tensor, spec, layout))
            may_be_too_large = len(images) > max(1, self._accepted_batch_size)
            return Request(self._url, body, "application/json", may_be_too_large)
        if field := self._settings.field:
            form = {field: ("image.png", encode_png(images[0]), "image/png")}
            return Request(self._url, *encode_multipart_formdata(form))
        return Request(self._url, encode_png(images[0]), "image/png")

    def _decode_response(
        self, response: Response, row_count: int, may_split: bool
    ) -> list[Scores] | None:
        """Return each row's probabilities; with `may_split`, None if the row count differs."""
        advice = FUNCTION_ADVICE
        try:
            value: Any = load_body(response.body)
            if not (self._api or is_kserve_v2_response(value)):
                return [self._decoder.decode_value(value)]
            output_name, class_count = self._settings.output_name, self._decoder.class_count
            rows = split_response(value, row_count)
            if row_count == 1 and not has_one_row(value):
                self.max_batch_size = 1  # the elements of a response could pass for a batch's rows
            rows = [select_output(row, output_name, class_count) for row in rows]
            if isinstance(rows[0], dict) and len(rows[0]) > 1:
                names = self.client.redact_text(", ".join(rows[0]))[:200]
                advice = f"If one of {names} has all scores, set model.output_name to it. {advice}"
            return list(map(self._decoder.decode_value, rows))
        except (ValueError, TypeError) as error:
            if may_split and isinstance(error, RowCountError):
                return None
            raise EndpointError(
                f"Cannot read the response {self.client.quote_body(response.body)} of "
                f"{self.client.address}: {self.client.redact_text(str(error))[:600]}. {advice}"
            ) from None
