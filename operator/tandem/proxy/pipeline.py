"""The first and last stages of every request, which are the same in a router and in a sidecar.

    identify -> authenticate -> match the route -> (the body is read) -> serve -> report

`serve` is the program's own stages: see router/pipeline.py and sidecar/pipeline.py.
"""

import re
from codecs import BOM_UTF8
from collections.abc import Callable, Coroutine, Sequence
from random import getrandbits
from time import monotonic, time
from typing import Any, Final

from tandem.engines.route import Route
from tandem.engines.routes import ONE_MODEL, extra_routes
from tandem.engines.wire import Wire, load_all
from tandem.proxy import cors, form
from tandem.proxy.logs import AccessLine, AccessLog
from tandem.proxy.relay.errors import HttpError
from tandem.proxy.relay.exchange import Exchange
from tandem.proxy.relay.headers import announces_body
from tandem.proxy.relay.server import Server
from tandem.proxy.request import STATUS_CLIENT_LEFT, Request
from tandem.proxy.runtime import Runtime

_HEALTH: Final = b"/health"
_REQUEST_ID: Final = re.compile(rb"[\w.:=/+-]+")
_LONGEST_ID: Final = 128
_OPENING_BRACE: Final = 0x7B


class Pipeline:
    """By itself it has no routes, and answers only `/health`."""

    def __init__(self, runtime: Runtime, wires: Sequence[Wire], is_ready: Callable[[], bool]) -> None:
        self.runtime, self._is_ready = runtime, is_ready
        self._routes = {path: route for wire in wires for path, route in wire.routes.items()}
        self.patterns = [entry for wire in wires for entry in wire.patterns]
        self._extra_entries: tuple[str, ...] = ()
        self._extra_routes: dict[tuple[bytes, bytes], Route] = {}
        self.access_log = AccessLog()
        self.server = Server(self._handle, self._identify_and_accept, self._report)

    def begin(self, exchange: Exchange, route: Route) -> Request:
        """The request, before its body is read. This may still refuse it."""
        raise NotImplementedError

    async def serve(self, request: Any, exchange: Exchange) -> None:
        """Answers the request that `begin` made."""
        raise NotImplementedError

    def end(self, request: Any, status: int, seconds: float, line: AccessLine) -> None:
        """The request is over, however it went. The status is 499 if its client left."""

    def _identify_and_accept(self, exchange: Exchange) -> None:
        self._identify(exchange)
        self.accept(exchange)

    def accept(self, exchange: Exchange) -> None:
        is_health = exchange.path == _HEALTH
        # Bodies share one buffer, which a caller with no key must not be able to fill.
        tenant = self._authenticate(exchange) if not is_health or announces_body(exchange.headers) else ""
        if not is_health:
            exchange.context = request = self.begin(exchange, self._match_route(exchange))
            request.tenant = tenant

    def _identify(self, exchange: Exchange) -> None:
        offered = exchange.headers.get(b"x-request-id")
        is_safe = (
            offered and len(offered) <= _LONGEST_ID and (offered.isalnum() or _REQUEST_ID.fullmatch(offered))
        )
        exchange.id = offered if offered and is_safe else b"%032x" % getrandbits(128)

    def _authenticate(self, exchange: Exchange) -> str:
        """Returns the tenant."""
        if not (tenant := self.runtime.keys.tenant_of(exchange.headers)):
            message = "Send a valid API key, as `Authorization: Bearer KEY` or `x-api-key: KEY`."
            raise HttpError(401, "invalid_api_key", message, b"www-authenticate: Bearer\r\n")
        return tenant

    def _match_route(self, exchange: Exchange) -> Route:
        route = self._find_route(exchange.path)
        if route is None or route.method != exchange.method:
            route = self._find_extra_route(exchange) or route
        if route is None:
            raise HttpError(404, "not_found", "No such route.")
        if route.method != exchange.method:
            allow = b"allow: %b\r\n" % route.method
            raise HttpError(405, "method_not_allowed", f"Use {route.method.decode()}.", allow)
        return route

    def _find_route(self, path: bytes) -> Route | None:
        # A path is matched whole and as written, so no spelling can reach another route of an engine.
        if route := self._routes.get(path):
            return route
        return next((each for pattern, each in self.patterns if pattern.fullmatch(path)), None)

    def _find_extra_route(self, exchange: Exchange) -> Route | None:
        entries = self.runtime.settings.extra_routes
        if entries != self._extra_entries:
            self._extra_entries, self._extra_routes = entries, extra_routes(entries)
        return self._extra_routes.get((exchange.method, exchange.path))

    def _handle(self, exchange: Exchange) -> Coroutine[Any, Any, None]:
        request = exchange.context
        if not isinstance(request, Request):
            return self._answer_health(exchange)
        _take_input(request, exchange)
        return self.serve(request, exchange)

    async def _answer_health(self, exchange: Exchange) -> None:
        answer_probe(exchange, self._is_ready())

    def _report(self, exchange: Exchange) -> None:
        if exchange.path == _HEALTH:
            return
        request, error, metrics = exchange.context, exchange.error, self.runtime.metrics
        route = request.route if isinstance(request, Request) else self._find_route(exchange.path)
        name = route.name if route else "unknown"
        status = error.status if error else exchange.status if exchange.finished else STATUS_CLIENT_LEFT
        seconds = monotonic() - exchange.arrived
        metrics.requests[name, status] += 1
        if error:
            metrics.refusals[error.code,] += 1
        else:
            metrics.duration.observe(seconds)
        code = error.code if error else ""
        line = AccessLine(
            time(), exchange.id.decode(), name, status, int(seconds * 1000), exchange.upstream, code
        )
        if isinstance(request, Request):
            self.end(request, status, seconds, line)
        self.access_log.add(line)


class ClientPipeline(Pipeline):
    """Of a program that clients call, and browsers too: a router, or an endpoint."""

    def __init__(self, runtime: Runtime, is_ready: Callable[[], bool]) -> None:
        super().__init__(runtime, load_all(), is_ready)  # a sidecar refuses what its own engine lacks
        self.patterns.append(ONE_MODEL)

    def accept(self, exchange: Exchange) -> None:
        origins = self.runtime.settings.cors_origins
        if origins and cors.prepare(exchange, origins):
            exchange.context = self.begin(exchange, cors.PREFLIGHT)
        else:
            super().accept(exchange)


def _take_input(request: Request, exchange: Exchange) -> None:
    """The request becomes the body's one owner, so a stage that replaces the body frees it."""
    route, body = request.route, exchange.body
    if route.method == b"GET" or route.drops_body:
        exchange.release_body()
    else:
        request.body, exchange.body = body, request.body
        request.is_form = route.takes_form and form.is_form(request.headers)
        if body and body[0] != _OPENING_BRACE and body.startswith(BOM_UTF8) and not route.opaque:
            del body[: len(BOM_UTF8)]  # as PowerShell and .NET write it
    if route.keeps_query and exchange.query:
        request.query = b"?" + exchange.query


def answer_probe(exchange: Exchange, good: bool) -> None:
    exchange.respond(200 if good else 503, b'{"ok":true}' if good else b'{"ok":false}')
