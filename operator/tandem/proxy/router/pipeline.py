"""A request's stages in the router.

    parse -> limit -> choose a side -> schedule -> send -> record -> deliver -> resume -> count
                                          ^         |
                                          +- retry -+

Only a canary has sides, and a request for a stored response goes to the pod that holds it instead.
With no pod to choose, `schedule` waits. Once the client has had a token there is no retry, and a stream that
breaks is resumed. Preflights and the list of models are answered by the router itself.
"""

from collections.abc import Callable
from time import monotonic

from tandem.engines import routes
from tandem.engines.route import Route
from tandem.proxy import cors, header_names, prefiller
from tandem.proxy.logs import AccessLine
from tandem.proxy.pipeline import ClientPipeline
from tandem.proxy.relay.client import Call, Rewriter
from tandem.proxy.relay.errors import NO_RETRY, RETRY_HEADER, HttpError, UpstreamError
from tandem.proxy.relay.exchange import Exchange
from tandem.proxy.request import Request
from tandem.proxy.router import accounting, adapters, forward, model_list
from tandem.proxy.router.backend import Backend
from tandem.proxy.router.canary import CanarySplit
from tandem.proxy.router.dispatch import Dispatcher
from tandem.proxy.router.limits import RATE_LIMITED, Limiter
from tandem.proxy.router.parse import parse
from tandem.proxy.router.request import RouterRequest
from tandem.proxy.router.resume import Resumer
from tandem.proxy.router.scheduler import Decision
from tandem.proxy.router.stored_responses import StoredResponses
from tandem.proxy.router.tracing import Tracer
from tandem.proxy.router.usage_stream import UsageEvents, UsageTail
from tandem.proxy.router.views import STABLE
from tandem.proxy.runtime import Runtime
from tandem.proxy.stream import TokenStream, pass_on


class RouterPipeline(ClientPipeline):
    def __init__(self, runtime: Runtime, backend: Backend, is_ready: Callable[[], bool]) -> None:
        super().__init__(runtime, is_ready)
        self._backend = backend
        self._dispatcher = Dispatcher(runtime, backend)
        self._resumer = Resumer(runtime, backend, self._dispatcher)
        self._models = model_list.ModelList(runtime, backend)
        self._responses = StoredResponses(runtime, backend)
        self._accounting = accounting.Accounting(runtime)
        self.limiter = Limiter(runtime, backend.members, runtime.name.decode())
        self.tracer = Tracer(runtime)
        self.canary = CanarySplit(runtime, backend)

    def begin(self, exchange: Exchange, route: Route) -> Request:
        return RouterRequest(exchange, route)

    async def serve(self, request: RouterRequest, exchange: Exchange) -> None:
        if request.route is cors.PREFLIGHT:
            return cors.answer_preflight(exchange, self.runtime.settings.cors_origins)
        if request.route is routes.MODELS:
            return await self._models.answer(request, exchange)
        backend, dispatcher = self._backend, self._dispatcher
        if self.tracer.spans:
            self.tracer.spans.begin(request)
        parse(request, self.runtime, backend.views().adapters)
        if self.runtime.settings.tenants and request.route.computes:
            tenant = self.runtime.tenant(request.tenant)
            if tenant.max_requests or tenant.tokens_per_minute:
                await self.limiter.admit(request, tenant)
        if request.expects_stream:
            exchange.tap = TokenStream(request, self.runtime.metrics)
        if named := prefiller.requested(request.headers):
            await self._check_prefiller(named)
        backend.inflight += 1
        backend.requests += 1
        try:
            if request.response_id:
                request.holder = await self._responses.find_holder(request)
            if (canary := self.runtime.settings.canary) and request.holder is None:
                self.canary.assign(request, canary)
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
                                await self._pass_on(request, call, exchange)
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

    def end(self, request: RouterRequest, status: int, seconds: float, line: AccessLine) -> None:
        self._accounting.end(request, status, line)
        if request.given_side:
            self.canary.end(request, status, seconds)
            line.side = STABLE if request.canary_status else request.given_side
        if request.spending:
            request.end_spending(monotonic(), has_cost=line.prompt_tokens is not None)
        is_demand = request.route.computes and line.error != RATE_LIMITED
        if self._backend.traffic and request.expects_stream and is_demand:
            self._backend.traffic.saw_end(request, status, seconds)
        if request.span is not None and self.tracer.spans:
            self.tracer.spans.end(request, line)

    async def _pass_on(self, request: RouterRequest, call: Call, exchange: Exchange) -> None:
        if request.route.computes and call.status == 200:
            usage = request.usage
            reader: Rewriter = (
                UsageEvents(usage, hides=request.hides_usage) if call.streaming else UsageTail(usage)
            )
            call.rewrite_with(adapters.hiding_version(request, reader))
        await pass_on(call, exchange, TokenStream(request, self.runtime.metrics))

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
            retries = self._dispatcher.retry_after_error(request, error)
            if self.canary.falls_back(request, 502) or retries:
                return False
            raise HttpError(502, "member_failed", f"No engine answered: {error}.") from None
        if call.status < 400:
            return True
        retries = self._dispatcher.retry_after_answer(request, call.status, call.headers)
        return not (self.canary.falls_back(request, call.status) or retries)

    def _record(self, request: RouterRequest, decision: Decision, call: Call) -> None:
        """Learns from the answer, and sets its headers."""
        accounting.read_timing(request, call)
        if call.status < 400:
            self._dispatcher.accepted(request, decision)
            if call.complete and not call.streaming and request.route.computes:
                request.usage.read(call.body)
            if request.route is routes.RESPONSES:
                self._responses.remember(call.body, request.attempts[-1].state.boot)
        elif self._dispatcher.may_be_poison(request):
            call.headers[RETRY_HEADER] = b"false"
        if request.adapter_version and call.complete and not call.streaming:
            call.body = adapters.without_version(request, call.body)
        if self.runtime.settings.cors_origins:
            cors.drop_engine_headers(call.headers)
