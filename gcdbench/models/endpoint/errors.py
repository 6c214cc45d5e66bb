"""The error that stops the work on an endpoint."""

from typing import TYPE_CHECKING

from gcdbench.errors import InputError

if TYPE_CHECKING:
    import pandas as pd

FUNCTION_ADVICE = (
    "For another format, write a function from images to scores, and replace the endpoint's "
    "settings with model=custom model.function=MODULE.NAME bits=8."
)


class EndpointError(InputError):
    """The service is down, denies access or sent an unreadable response, or the cap is reached.

    The message names settings as `model.NAME`. In Python, NAME is a keyword of `Endpoint`.

    Attributes:
        rows: If `evaluate` raised it during the attack, the rows of the images that had finished.
            Successes finish first, so they are not a sample of the success rate.
    """

    rows: "pd.DataFrame | None" = None
