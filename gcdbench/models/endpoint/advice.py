"""What to change after a request has failed."""

import ssl
from http import HTTPStatus

from gcdbench.models.endpoint.apis import TENSOR_APIS
from gcdbench.models.endpoint.settings import HEADERS_VARIABLE

NAME_MISMATCH_CODES = 62, 64  # OpenSSL's, for a host name and for an IP address
VALIDITY_PERIOD_CODES = 9, 10
GATEWAY_STATUS_CODES = 408, 502, 504
NO_TLS_REASONS = "WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE"

RETRY_ADVICE = "Check model.url, and repeat the command or call when the service is up."
TIMEOUT_ADVICE = "If the service is slow, raise model.timeout."
ACCESS_ADVICE = (
    f"Check the quota and the token, as in {HEADERS_VARIABLE}='Authorization: Bearer TOKEN', then "
    "repeat the command or call."
)


def advise_on_status(status_code: int, api: str) -> str:
    """Return the advice for an error status of a service with that `api` setting."""
    if status_code in (HTTPStatus.UNAUTHORIZED, HTTPStatus.PAYMENT_REQUIRED, HTTPStatus.FORBIDDEN):
        return ACCESS_ADVICE
    if status_code == HTTPStatus.TOO_MANY_REQUESTS:
        return "Set model.rate to the requests per second that it allows."
    if status_code in (HTTPStatus.NOT_FOUND, HTTPStatus.METHOD_NOT_ALLOWED):
        if tensor_api := TENSOR_APIS.get(api):
            return f"Check model.url, whose path is usually {tensor_api.example_path}."
        return "Check the path of model.url."
    if status_code in GATEWAY_STATUS_CODES:
        return RETRY_ADVICE
    if api in TENSOR_APIS:
        advice = (
            "If its metadata does not describe its input, set model.input_name, model.datatype "
            "or model.channels_last, and for image files model.size. If it fails only on "
            "batches, set model.max_batch_size=1."
        )
    else:
        advice = (
            "It was sent a PNG. If it expects a form, set model.field to the name of the file "
            f"field; if tensors, set model.api to {' or '.join(TENSOR_APIS)}; if another size, "
            "resize the images, or for image files set model.size."
        )
    # TorchServe answers a handler's exception with 503, and KServe with 500.
    return f"{RETRY_ADVICE} {advice}" if status_code >= 500 else advice


def describe_tls_error(error: BaseException | None) -> str | None:
    """Return the cause and the fix if `error` is due to a TLS failure that no retry can end."""
    while error and not isinstance(error, ssl.SSLError):
        error = error.__cause__ or error.__context__
    if isinstance(error, ssl.SSLCertVerificationError):
        if error.verify_code in NAME_MISMATCH_CODES:
            advice = "In model.url, use a host name that the certificate lists."
        elif error.verify_code in VALIDITY_PERIOD_CODES:
            advice = "Renew the certificate, or correct this machine's clock."
        else:
            advice = (
                "If you trust its issuer, set the environment variable REQUESTS_CA_BUNDLE to the "
                "issuer's PEM file."
            )
        return f"has an invalid certificate ({error.verify_message.rstrip('.')}). {advice}"
    if isinstance(error, ssl.SSLError) and error.reason in NO_TLS_REASONS:
        return "does not use TLS. Begin model.url with http://."
    return None
