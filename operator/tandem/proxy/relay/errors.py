"""The two ways in which a request ends badly: we refuse it, or a call that we made fails."""

import msgspec

REFUSAL_HEADER = b"x-tandem-refusal"
RETRY_HEADER = b"x-should-retry"  # OpenAI's client obeys it, and so does the router
NO_RETRY = RETRY_HEADER + b": false\r\n"

_LONGEST_QUOTE = 400
_LONGEST_ERROR = 64 << 10  # an engine may repeat the whole request in it

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class HttpError(Exception):
    """An answer of our own, in OpenAI's shape. Its header tells the next hop that no engine said this."""

    def __init__(self, status: int, code: str, message: str, headers: bytes = b"", wait: int = 1) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        retry = b"retry-after: %d\r\n" % wait if status in (429, 503) else b""
        self.headers = b"%b: %b\r\n%b%b" % (REFUSAL_HEADER, code.encode(), retry, headers)

    @property
    def body(self) -> bytes:
        kind = _TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "server_error")
        error = {"message": str(self), "type": kind, "param": None, "code": self.code}
        return msgspec.json.encode({"error": error})


def quote(error: bytes) -> str:
    """An engine's error in its own words, on one line."""
    error = error[:_LONGEST_ERROR]
    try:
        found = msgspec.json.decode(error)
    except (ValueError, msgspec.MsgspecError, RecursionError):
        found = error.decode(errors="replace")
    for key in ("error", "message"):
        if isinstance(found, dict) and key in found:
            found = found[key]
    return " ".join(str(found).split())[:_LONGEST_QUOTE]


class Cause:
    REFUSED = "refused"  # nothing listens there
    UNREACHABLE = "unreachable"  # no connection for another reason, so nothing was sent
    EXHAUSTED = "exhausted"  # this process is out of sockets or memory
    CLOSED = "closed"  # the peer hung up, or spoke something other than HTTP
    STALLED = "stalled"
    LEAVING = "leaving"  # we hung up, since the peer's node is about to go
    # A reused connection closed with no answer, though the peer still listens. It may have had the request.
    CONNECTION_LOST = "connection_lost"


class UpstreamError(Exception):
    """A call ended without a whole answer."""

    def __init__(self, cause: str, message: str) -> None:
        super().__init__(message)
        self.cause = cause

    @property
    def unsent(self) -> bool:
        return self.cause in (Cause.REFUSED, Cause.UNREACHABLE, Cause.EXHAUSTED)
