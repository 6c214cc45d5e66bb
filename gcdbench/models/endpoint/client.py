"""The HTTP client: concurrent requests, with limits and retries."""

import re
from base64 import b64encode
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http import HTTPStatus
from threading import Event
from typing import NamedTuple
from urllib.parse import unquote, urljoin, urlsplit

import requests
import tenacity
from urllib3.exceptions import InvalidHeader
from urllib3.util import Retry

from gcdbench.errors import InputError
from gcdbench.models.endpoint import advice
from gcdbench.models.endpoint.errors import EndpointError
from gcdbench.models.endpoint.limits import RequestLimiter
from gcdbench.models.endpoint.settings import EndpointSettings
from gcdbench.storage import redaction

RETRYABLE_STATUS_CODES = {408, 429, *range(500, 600)} - {501, 505}
MAX_RETRY_AFTER_SECONDS = 600
MAX_CONNECT_ATTEMPTS = 4  # before the first response, when a wrong address is the likely cause
BACKOFF = tenacity.wait_random_exponential(0.1, max=10)
# A 403 with such a body concerns the account, even if a cache still answers repeated images.
ACCOUNT_ERROR_PATTERN = re.compile(rb"quota|expired|credit|billing|rate.?limit", re.IGNORECASE)
MAX_QUOTE_LENGTH = 300


class Request(NamedTuple):
    url: str
    body: bytes | None = None
    """None for a GET request, whose failure is not an error."""
    content_type: str | None = None
    may_be_too_large: bool = False
    """Whether the body is a larger batch than any that the service has accepted."""


class Response(NamedTuple):
    status_code: int
    body: bytes

    @property
    def is_successful(self) -> bool:
        return self.status_code < HTTPStatus.MULTIPLE_CHOICES

    @property
    def is_forbidden(self) -> bool:
        """Whether the status is 403, which can concern either the image or the account."""
        return self.status_code == HTTPStatus.FORBIDDEN


class RetryableError(Exception):
    """A transient failure of one request. Its arguments are the cause and the advice."""


class Client:
    """Sends requests to one service.

    Attributes:
        address: The URL without its credentials and query string, for messages.
    """

    def __init__(
        self,
        url: str,
        headers: Mapping[str, str],
        limiter: RequestLimiter,
        settings: EndpointSettings,
    ) -> None:
        self.address = redaction.strip_url_credentials(url)
        self._url, self._settings, self._limiter = url, settings, limiter
        self._headers = _add_basic_auth(url, headers)
        self._has_connected = False
        self._session = session = requests.Session()
        # Without an auth callable, requests replaces the Authorization header by a netrc login.
        session.auth = lambda request: request
        adapter = requests.adapters.HTTPAdapter(pool_maxsize=settings.workers)
        session.mount(f"{urlsplit(url).scheme}://", adapter)

    def send_requests(
        self, batch: Sequence[Request], handle_response: Callable[[int, Response], None]
    ) -> None:
        """Send `batch` concurrently, and call `handle_response(index, response)` in order.

        The first error cancels the requests that have not started. It is raised after all
        responses that did arrive have been handled.
        """
        cancel_event = Event()
        with ThreadPoolExecutor(self._settings.workers) as pool:
            pending_futures = deque(
                enumerate(pool.submit(self.send_request, item, cancel_event) for item in batch)
            )
            try:
                while pending_futures:
                    response = pending_futures[0][1].result()
                    handle_response(pending_futures.popleft()[0], response)
            finally:
                cancel_event.set()
                for index, future in pending_futures:
                    with suppress(EndpointError):
                        handle_response(index, future.result())

    def send_request(self, request: Request, cancel_event: Event | None = None) -> Response:
        """Send one request, with retries, unless `cancel_event` is set."""
        cancel_event = cancel_event or Event()

        def should_stop(state: tenacity.RetryCallState) -> bool:
            is_unreachable = (
                not self._has_connected and state.attempt_number >= MAX_CONNECT_ATTEMPTS
            )
            has_no_retries = state.attempt_number > self._settings.retries
            return is_unreachable or has_no_retries or cancel_event.is_set()

        def sleep(seconds: float) -> None:
            cancel_event.wait(seconds)

        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(RetryableError),
            stop=should_stop,
            wait=BACKOFF,
            sleep=sleep,
            reraise=True,
        )
        try:
            return retrying(self._send_once, request, cancel_event)
        except RetryableError as error:
            cause, advice_text = error.args
            raise EndpointError(f"{self.address} keeps failing {cause}. {advice_text}") from None

    def quote_body(self, body: bytes) -> str:
        """Return the start of `body` in quotes, without any echoed credentials."""
        return repr(self.redact_text(body[:10_000].decode(errors="replace"))[:MAX_QUOTE_LENGTH])

    def redact_text(self, text: str) -> str:
        """Return `text` on one line, without credentials, even in JSON or URL escapes."""
        credentials = self._headers | {"": requests.utils.get_auth_from_url(self._url)[0]}
        text = redaction.redact_response(text, self._url, credentials)
        text = re.sub(r"\\+u([0-9a-fA-F]{4})", lambda match: chr(int(match[1], 16)), text)
        text = redaction.redact_response(
            unquote(re.sub(r"\\+/", "/", text)), self._url, credentials
        )
        return " ".join(text.split())

    def _send_once(self, request: Request, cancel_event: Event) -> Response:
        self._acquire_rate_limit(cancel_event)
        try:
            http_response = self._session.request(
                "GET" if request.body is None else "POST",
                request.url,
                data=request.body,
                headers={"Content-Type": request.content_type} | self._headers,
                timeout=self._settings.timeout,
                allow_redirects=False,  # a redirect could send the headers to another host
            )
        except requests.RequestException as error:  # its message holds the full URL
            if tls_text := advice.describe_tls_error(error):
                raise EndpointError(f"{self.address} {tls_text}") from None
            is_slow = isinstance(error, requests.ReadTimeout)
            advice_text = advice.TIMEOUT_ADVICE if is_slow else advice.RETRY_ADVICE
            raise RetryableError(f"({type(error).__name__})", advice_text) from None
        self._has_connected = True
        response = Response(http_response.status_code, http_response.content)
        if not response.is_successful:
            self._check_error_status(request, response, http_response.headers)
        return response

    def _check_error_status(
        self, request: Request, response: Response, headers: Mapping[str, str]
    ) -> None:
        """Raise unless the error may concern only this request's images, or the metadata."""
        status_code, is_optional = response.status_code, request.body is None
        quote = self.quote_body(response.body)
        cause = f"HTTP {status_code}: {quote}"
        advice_text = advice.advise_on_status(status_code, self._settings.api)
        is_retryable = status_code in RETRYABLE_STATUS_CODES or (
            response.is_forbidden and "Retry-After" in headers
        )
        # Servers report an exception of the model, as from a batch that is too large, with 500.
        if is_optional or request.may_be_too_large:
            is_retryable &= status_code != HTTPStatus.INTERNAL_SERVER_ERROR
        if is_retryable:
            self._apply_retry_after(headers.get("Retry-After", "0"), cause)
            raise RetryableError(f"(HTTP {status_code}): {quote}", advice_text)
        is_rejection = response.is_forbidden and not ACCOUNT_ERROR_PATTERN.search(response.body)
        if is_optional or request.may_be_too_large or is_rejection:
            return
        if status_code < HTTPStatus.BAD_REQUEST and "Location" in headers:
            target = redaction.strip_url_credentials(urljoin(self.address, headers["Location"]))
            advice_text = (
                "Redirects are not followed. If you trust its target, set "
                f"model.url={self.redact_text(target)} with any query string that it needs."
            )
        raise EndpointError(f"{self.address} returned {cause}. {advice_text}")

    def _acquire_rate_limit(self, cancel_event: Event) -> None:
        wait_seconds = 0.0
        while not cancel_event.wait(wait_seconds):
            if not (wait_seconds := self._limiter.try_acquire()):
                return
        raise RetryableError("(cancelled)", advice.RETRY_ADVICE)

    def _apply_retry_after(self, header_value: str, cause: str) -> None:
        """Delay all workers, not only the one that received the header."""
        try:
            seconds = Retry().parse_retry_after(header_value)
        except InvalidHeader:
            return
        if seconds > MAX_RETRY_AFTER_SECONDS:
            raise EndpointError(
                f"{self.address} returned {cause} with Retry-After: {seconds:.0f} s, which exceeds "
                f"{MAX_RETRY_AFTER_SECONDS} s. Repeat the command or call after that time."
            )
        self._limiter.delay_requests(seconds)


def _add_basic_auth(url: str, headers: Mapping[str, str]) -> dict[str, str]:
    """Return `headers`, with an Authorization header for any login in `url`."""
    if not any(login := requests.utils.get_auth_from_url(url)):
        return dict(headers)
    if "authorization" in map(str.lower, headers):
        raise InputError("Both the url's login and an Authorization header are set. Remove one.")
    credentials = b64encode(":".join(login).encode("latin-1", "replace")).decode()
    return {**headers, "Authorization": f"Basic {credentials}"}
