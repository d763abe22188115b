"""A request's stages in an endpoint.

    find its service -> admit -> send -> deliver

All else is the service's own business: its keys, tenants, waking, retries and resuming.
"""

import asyncio
import re
from collections.abc import Callable
from time import monotonic
from typing import Final
from urllib.parse import parse_qs

from tandem.engines import routes
from tandem.engines.route import Route
from tandem.proxy import cors, header_names, model_names
from tandem.proxy.endpoint.model_list import ModelList
from tandem.proxy.endpoint.services import Service, Services
from tandem.proxy.pipeline import ClientPipeline
from tandem.proxy.relay.client import Call
from tandem.proxy.relay.errors import REFUSAL_HEADER, HttpError, UpstreamError
from tandem.proxy.relay.exchange import Exchange
from tandem.proxy.relay.headers import crossing
from tandem.proxy.request import Request
from tandem.proxy.runtime import Runtime
from tandem.proxy.stream import TokenStream, pass_on

_IN_PATH: Final = re.compile(rb"/v2/models/([^/]+)")  # Triton's routes
_CONNECT_FOR: Final = 3.0  # seconds: a Service may lead to a router that has just gone
_CONNECT_AGAIN: Final = 0.1
_MAX_ASKED: Final = 16  # services at once, for a stored response


class EndpointPipeline(ClientPipeline):
    def __init__(self, runtime: Runtime, services: Services, is_ready: Callable[[], bool]) -> None:
        super().__init__(runtime, is_ready)
        self._services, self._models = services, ModelList(services)
        self.inflight = 0

    def begin(self, exchange: Exchange, route: Route) -> Request:
        return Request(exchange.id, route, exchange.path, exchange.headers, exchange.arrived)

    async def serve(self, request: Request, exchange: Exchange) -> None:
        route, credentials = request.route, self.runtime.keys.credentials_for("", request.headers)
        if route is cors.PREFLIGHT:
            return cors.answer_preflight(exchange, self.runtime.settings.cors_origins)
        if route is routes.MODELS:
            return await self._models.answer(request, exchange, credentials)
        if route is routes.RETRIEVE_RESPONSE or route is routes.CANCEL_RESPONSE:
            service = await self._find_holder(request, credentials)
        else:
            service = self._find_by_model(request, exchange)
        self._admit(service)
        passed = crossing(request.headers, header_names.NOT_FORWARDED)
        request.forwarded = b"%b%bx-request-id: %b\r\n" % (passed, credentials, request.id)
        service.requests += 1
        self.inflight += 1
        try:
            with await self._send(request, service) as call:
                if self.runtime.settings.cors_origins:
                    cors.drop_engine_headers(call.headers)
                if not call.deliver(exchange):
                    await pass_on(call, exchange, TokenStream(request, self.runtime.metrics))
        finally:
            service.requests -= 1
            self.inflight -= 1
        return None

    def _find_by_model(self, request: Request, exchange: Exchange) -> Service:
        found = _IN_PATH.match(request.path)
        name = found[1].decode() if found else model_names.model_of(request)
        name = name or parse_qs(exchange.query.decode("latin-1")).get("model", [""])[0]
        if not name:
            raise HttpError(400, "model_required", "Name a `model`. GET /v1/models lists them.")
        service = self._services.by_model.get(name)
        if service is None:
            raise model_names.unknown_model()
        return service

    async def _find_holder(self, request: Request, credentials: bytes) -> Service:
        """Such a request names no model, so the services are asked."""
        target, services = b"/v1/responses/" + request.path.split(b"/")[3], self._services.all
        for start in range(0, len(services), _MAX_ASKED):
            asked = services[start : start + _MAX_ASKED]
            answers = await asyncio.gather(*[each.get(target, credentials, request) for each in asked])
            for service, answer in zip(asked, answers, strict=True):
                if answer[0] == 200:
                    return service
        raise HttpError(404, "response_not_found", "No service that answered has such a response.")

    def _admit(self, service: Service) -> None:
        """A service may hold no more memory or connections than stay free, so it cannot starve others."""
        bodies, connections = self.server.bodies, self.server.limits.connections
        if (
            service.waiting_bytes > bodies.capacity - bodies.used
            or service.requests > connections - self.inflight
        ):
            raise HttpError(429, "queue_full", "Too many requests for this model are waiting.")

    async def _send(self, request: Request, service: Service) -> Call:
        """Returns a call that holds the answer. Only a request that no router took is sent again."""
        deadline, size = monotonic() + _CONNECT_FOR, len(request.body)
        service.waiting_bytes += size
        try:
            call = await self._try(request, service)
            while call is None and monotonic() < deadline:
                await asyncio.sleep(_CONNECT_AGAIN)
                call = await self._try(request, service)
        finally:
            service.waiting_bytes -= size
        if call is None:
            raise HttpError(
                503, "no_router", "This model's service does not answer; `tandem status` says why."
            )
        return call

    async def _try(self, request: Request, service: Service) -> Call | None:
        call = service.pool.call(request.route.method, request.target, request.forwarded, request.body)
        try:
            await call.answer()
        except UpstreamError as error:
            call.close()
            if error.unsent:
                return None
            raise HttpError(502, "router_failed", f"This model's router did not answer: {error}.") from None
        except BaseException:
            call.close()
            raise
        if call.headers.get(REFUSAL_HEADER) != b"too_many_connections":
            return call
        call.close()
        return None
