"""Passing on an answer that is not whole yet: a stream of tokens, or a very large body."""

import re
from typing import ClassVar, Final

from tandem.proxy import sse
from tandem.proxy.metrics import Metrics
from tandem.proxy.relay.client import Call
from tandem.proxy.relay.errors import REFUSAL_HEADER, HttpError, UpstreamError, quote
from tandem.proxy.relay.exchange import Exchange, Tap
from tandem.proxy.request import Request

# Load balancers close a connection that is idle for 30 or 60 s. Until then, an error keeps its HTTP status.
KEEP_ALIVE_SECONDS: Final = 10.0
_CODE: Final = re.compile(rb"[a-z_]{1,40}")
_ONLY_USAGE: Final = b'"choices":[]'  # inside a text, the quotes would be escaped


class TokenStream(Tap):
    """Times a request's stream as its bytes go by, and fills its silences. An event counts as one token."""

    headers: ClassVar[bytes] = sse.CONTENT_TYPE

    def __init__(self, request: Request, metrics: Metrics) -> None:
        self.request, self._metrics = request, metrics
        self._events = sse.Follower()
        self._last_comment = request.arrived

    def saw(self, piece: bytes, now: float) -> None:
        request, tokens = self.request, self._events.feed(piece)
        if tokens and piece.find(_ONLY_USAGE) >= 0:
            tokens -= 1
        if not request.first_token:
            request.first_token = request.last_token = now
            self._metrics.first_token.observe(now - request.arrived)
        elif tokens:
            self._metrics.token_gap.observe_equal_parts(now - request.last_token, tokens)
            request.later_tokens += tokens
            request.last_token = now
            self.saw_tokens()

    def saw_tokens(self) -> None:
        pass

    def filler(self, now: float) -> bytes:
        is_idle = now - max(self._last_comment, self.request.last_token) >= KEEP_ALIVE_SECONDS
        if not (is_idle and self._events.is_between_events):
            return b""
        self._last_comment = now
        return sse.COMMENT

    def error_bytes(self, error: HttpError) -> bytes:
        return self._events.append(error.body, self.request.route.error_event)

    @property
    def has_ended(self) -> bool:
        return self._events.ended_with(self.request.route.last_event) or self._events.ended_with_error()

    def read_usage(self) -> None:
        """From the last events, at no cost to the others. It may miss one that came in several pieces."""
        for data in sse.Framer().feed(self._events.tail):
            self.request.usage.read(data)

    def observe_end(self) -> None:
        request = self.request
        if request.later_tokens:
            self._metrics.per_token.observe((request.last_token - request.first_token) / request.later_tokens)

    def finish(self) -> None:
        self.observe_end()
        if not self.has_ended:
            raise stream_broken()


async def pass_on(call: Call, exchange: Exchange, stream: TokenStream) -> None:
    """From here on there is no retry, so the client is told if the answer breaks off."""
    if exchange.status and not (call.streaming and call.status == 200):
        raise _late_error(call)
    stream.request.release_body()
    exchange.release_body()
    exchange.tap = stream if call.streaming else None
    try:
        await call.pipe(exchange)
    except UpstreamError as error:
        raise stream_broken(str(error)) from None
    if call.streaming:
        stream.finish()
    exchange.end()


def stream_broken(detail: str = "") -> HttpError:
    """With no `detail`, the call ended well but the stream lacks its last event."""
    ending = f": {detail}" if detail else " before its last event"
    return HttpError(502, "stream_broken", f"The answer broke off{ending}.")


def _late_error(call: Call) -> HttpError:
    """The client has had a 200 and comments, so the answer that came instead of a stream becomes an event."""
    if call.status < 400:
        return HttpError(502, "engine_failed", "The engine did not answer with a stream.")
    code = call.headers.get(REFUSAL_HEADER, b"")
    return HttpError(
        call.status, code.decode() if _CODE.fullmatch(code) else "engine_error", quote(call.body)
    )
