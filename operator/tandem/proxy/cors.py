"""Lets pages from the origins in `expose.cors` call the service from a browser."""

import re
from collections.abc import Sequence
from typing import Final

from tandem.engines.route import Route
from tandem.proxy.relay.errors import HttpError
from tandem.proxy.relay.exchange import Exchange
from tandem.proxy.relay.headers import Headers, announces_body

PREFLIGHT: Final = Route("preflight", b"OPTIONS", computes=False, prompted=False)

_VARY: Final = b"vary: origin\r\n"
_EXPOSED: Final = (
    b"access-control-expose-headers: x-request-id, x-should-retry, x-tandem-refusal, retry-after, "
    b"x-ratelimit-limit-requests, x-ratelimit-remaining-requests, x-ratelimit-reset-requests, "
    b"x-ratelimit-limit-tokens, x-ratelimit-remaining-tokens, x-ratelimit-reset-tokens\r\n"
)
_ALLOWED: Final = b"access-control-allow-methods: GET, POST\r\naccess-control-max-age: 7200\r\n"
_HEADER_NAMES: Final = re.compile(rb"[\w, -]{1,4096}")


def prepare(exchange: Exchange, origins: Sequence[str]) -> bool:
    """Adds the headers that any answer needs. True for a preflight, which is let in with no key."""
    exchange.added_headers = answer_headers(exchange.headers, origins)
    return is_preflight(exchange)


def is_preflight(exchange: Exchange) -> bool:
    """A browser sends it with no key. It has no body, so it cannot be used to fill the buffer."""
    headers = exchange.headers
    is_asked = exchange.method == b"OPTIONS" and b"access-control-request-method" in headers
    return is_asked and not announces_body(headers)


def answer_headers(request: Headers, origins: Sequence[str]) -> bytes:
    """For every answer, errors included."""
    origin = _allowed_origin(request, origins)
    return b"access-control-allow-origin: %b\r\n%b%b" % (origin, _EXPOSED, _VARY) if origin else _VARY


def answer_preflight(exchange: Exchange, origins: Sequence[str]) -> None:
    if not _allowed_origin(exchange.headers, origins):
        raise HttpError(403, "origin_not_allowed", "This origin is not in expose.cors.origins.")
    # Each client library adds headers of its own, and a wildcard would not cover Authorization.
    asked = exchange.headers.get(b"access-control-request-headers", b"")
    names = asked if _HEADER_NAMES.fullmatch(asked) else b"authorization, content-type, x-api-key"
    exchange.respond(204, b"", b"%baccess-control-allow-headers: %b\r\n" % (_ALLOWED, names))


def drop_engine_headers(answer: Headers) -> None:
    """vLLM and llama.cpp allow every origin by default."""
    for name in [name for name in answer if name.startswith(b"access-control-")]:
        del answer[name]


def _allowed_origin(request: Headers, origins: Sequence[str]) -> bytes:
    origin = request.get(b"origin", b"")
    if origin and "*" in origins:
        return b"*"
    return origin if origin.decode("latin-1") in origins else b""
