"""The errors that are meant for a person to read."""


class TaclError(Exception):
    """Something the user can mend. The message names the cause, and commands print it without a traceback."""


class Unreachable(TaclError):
    """Redis did not answer. A write that ends this way may or may not have landed."""


class Refused(Unreachable):
    """Redis is up but rejects commands until a person fixes something. Daemons keep retrying, as in an outage."""


class Lost(TaclError):
    """Redis does not know the request, so its outcome will never come."""


class NotFound(TaclError):
    """There is no model, update, worker or log of that name."""


class Denied(TaclError):
    """The API's token is missing or wrong, or its role or team does not allow the call."""
