"""A request's stages in the router.

    parse -> find its stored response -> schedule -> send -> record -> deliver -> resume
                                            ^         |
                                            +- retry -+

With no pod to choose, `schedule` waits. Once the client has had a token there is no retry, and a stream
that breaks is resumed. Preflights and the list of models are answered by the router itself.
"""

from collections.abc import Callable

from tandem.engines import routes, wire
from tandem.engines.route import Route
from tandem.proxy import header_names, prefiller
from tandem.proxy.pipeline import Pipeline
from tandem.proxy.relay.client import Call
from tandem.proxy.relay.errors import NO_RETRY, RETRY_HEADER, HttpError, UpstreamError
from tandem.proxy.relay.exchange import Exchange
from tandem.proxy.request import Request
from tandem.proxy.router import cors, forward, model_list
from tandem.proxy.router.backend import Backend
from tandem.proxy.router.dispatch import Dispatcher
from tandem.proxy.router.parse import parse
from tandem.proxy.router.request import RouterRequest
from tandem.proxy.router.resume import Resumer
from tandem.proxy.router.scheduler import Decision
from tandem.proxy.router.stored_responses import StoredResponses
from tandem.proxy.runtime import Runtime
from tandem.proxy.stream import TokenStream, pass_on


class RouterPipeline(Pipeline):
    def __init__(self, runtime: Runtime, backend: Backend, is_ready: Callable[[], bool]) -> None:
        super().__init__(runtime, wire.load_all(), is_ready)  # a sidecar refuses what its own engine lacks
        self.patterns.append(model_list.ONE_MODEL)
        self._backend = backend
        self._dispatcher = Dispatcher(runtime, backend)
        self._resumer = Resumer(runtime, backend, self._dispatcher)
        self._models = model_list.ModelList(runtime, backend)
        self._responses = StoredResponses(runtime, backend)

    def accept(self, exchange: Exchange) -> None:
        origins = self.runtime.settings.cors_origins
        if origins:
            exchange.added_headers = cors.answer_headers(exchange.headers, origins)
        if origins and cors.is_preflight(exchange):
            exchange.context = self.begin(exchange, cors.PREFLIGHT)
        else:
            super().accept(exchange)

    def begin(self, exchange: Exchange, route: Route) -> Request:
        return RouterRequest(exchange, route)

    async def serve(self, request: RouterRequest, exchange: Exchange) -> None:
        if request.route is cors.PREFLIGHT:
            return cors.answer_preflight(exchange, self.runtime.settings.cors_origins)
        if request.route is routes.MODELS:
            return await self._models.answer(request, exchange)
        backend, dispatcher = self._backend, self._dispatcher
        parse(request, self.runtime)
        if request.expects_stream:
            exchange.tap = TokenStream(request, self.runtime.metrics)
        if named := prefiller.requested(request.headers):
            await self._check_prefiller(named)
        backend.inflight += 1
        backend.requests += 1
        try:
            if request.response_id:
                request.holder = await self._responses.find_holder(request)
            while True:
                decision = dispatcher.schedule(request) or await dispatcher.wait_and_schedule(request)
                broken = None
                try:
                    with forward.call_for(self.runtime, request, decision) as call:
                        if await self._send(request, call):
                            self._record(request, decision, call)
                            if call.deliver(exchange):
                                return None
                            if header_names.RECORD in call.headers:
                                broken = await self._resumer.pass_on(request, call, exchange)
                            else:
                                await pass_on(call, exchange, TokenStream(request, self.runtime.metrics))
                finally:
                    dispatcher.end_attempt(decision)
                if broken:
                    await self._resumer.resume(request, exchange, broken)
                if exchange.finished:
                    return None
        except HttpError as error:
            if dispatcher.may_be_poison(request):
                error.headers += NO_RETRY
            raise
        finally:
            backend.inflight -= 1
            dispatcher.end(request)
            self._resumer.end(request)

    def end(self, request: RouterRequest, status: int, seconds: float) -> None:
        if self._backend.traffic and request.expects_stream and request.route.computes:
            self._backend.traffic.saw_end(request, status, seconds)

    async def _check_prefiller(self, named: bytes) -> None:
        """So that a client's mistake shows. The choice stays ours."""
        members, service = self._backend.members, self.runtime.options.prefill_service
        if prefiller.look_up(named, members, service, None) is None:
            await members.refresh()
            if prefiller.look_up(named, members, service, None) is None:
                raise prefiller.unknown_prefill()

    async def _send(self, request: RouterRequest, call: Call) -> bool:
        """True if the call holds the answer for the client, and False if the request is to be retried."""
        try:
            await call.answer()
        except UpstreamError as error:
            if self._dispatcher.retry_after_error(request, error):
                return False
            raise HttpError(502, "member_failed", f"No engine answered: {error}.") from None
        return call.status < 400 or not self._dispatcher.retry_after_answer(
            request, call.status, call.headers
        )

    def _record(self, request: RouterRequest, decision: Decision, call: Call) -> None:
        """Learns from the answer, and sets its headers."""
        if call.status < 400:
            self._dispatcher.accepted(request, decision)
            if request.route is routes.RESPONSES:
                self._responses.remember(call.body, request.attempts[-1].state.boot)
        elif self._dispatcher.may_be_poison(request):
            call.headers[RETRY_HEADER] = b"false"
        if self.runtime.settings.cors_origins:
            cors.drop_engine_headers(call.headers)
