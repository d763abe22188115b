"""A request's stages in the sidecar.

    parse -> find prefills -> record or continue -> admit -> claim a slot -> get the answer -> deliver

To get the answer, decode tries a hand-off if the request names a prefill, and falls back to computing the
prompt itself. Prefill always computes it. A stream that the router may resume has further stages, in resume/.
"""

from collections.abc import Callable
from time import monotonic
from typing import Any
from urllib.parse import quote as url_quote

from tandem.engines import routes, wire
from tandem.engines.bounded_json import read_object
from tandem.engines.fields import Fields, is_true, without
from tandem.engines.route import Route
from tandem.proxy import form, header_names, prefiller
from tandem.proxy.members import Members, identity
from tandem.proxy.metrics import Metrics
from tandem.proxy.pipeline import Pipeline
from tandem.proxy.relay.client import Call
from tandem.proxy.relay.errors import NO_RETRY, RETRY_HEADER, HttpError, UpstreamError, quote
from tandem.proxy.relay.exchange import Exchange
from tandem.proxy.relay.headers import crossing
from tandem.proxy.request import Request, read_json
from tandem.proxy.runtime import Runtime
from tandem.proxy.sidecar import restream, tenancy
from tandem.proxy.sidecar.admission import Admission
from tandem.proxy.sidecar.engine_client import EngineClient, http_error_for
from tandem.proxy.sidecar.handoff import slot_files
from tandem.proxy.sidecar.handoff.base import Handoffs
from tandem.proxy.sidecar.options import PodOptions
from tandem.proxy.sidecar.request import SidecarRequest
from tandem.proxy.sidecar.resume import stages
from tandem.proxy.sidecar.slots import SlotClaim, Slots
from tandem.proxy.stream import TokenStream, pass_on
from tandem.state import DEFAULT_TENANT


class _EngineStream(TokenStream):
    """Each token also shows that the engine works."""

    def __init__(self, request: Request, metrics: Metrics, engine: EngineClient) -> None:
        super().__init__(request, metrics)
        self._engine = engine

    def saw_tokens(self) -> None:
        self._engine.has_worked = True

    def observe_end(self) -> None:
        super().observe_end()
        if self.request.spending or self.request.tenant != DEFAULT_TENANT:
            self.read_usage()


class SidecarPipeline(Pipeline):
    def __init__(
        self,
        runtime: Runtime,
        pod: PodOptions,
        engine: EngineClient,
        admission: Admission,
        members: Members,
        slots: Slots | None,
        handoffs: Handoffs[Any] | None,
        is_ready: Callable[[], bool],
    ) -> None:
        super().__init__(runtime, [engine.wire], is_ready)
        self._pod, self._engine, self._admission = pod, engine, admission
        self._members, self._slots, self._handoffs = members, slots, handoffs
        self._is_prefill = pod.role == "prefill"
        self.ledger = tenancy.TenantLedger()
        self._identity = identity(runtime.options.service_uid, pod.role, pod.kv_key)
        self._not_forwarded = header_names.NOT_FORWARDED | engine.wire.private_headers
        priorities = engine.wire.priorities
        self._not_for_tenants = self._not_forwarded | {priorities.header if priorities else b""}
        # Those of every engine, since one engine can be the back end of another.
        self._transfer_fields = frozenset(name for each in wire.load_all() for name in each.transfer_fields)
        allowed = pod.allows_raw_embeddings
        self._refuses_embeddings = handoffs is not None if allowed is None else not allowed
        # A body that is edited is held twice, and a hand-off may send both engines their copy at once.
        self.server.limits.body_copies = 3 if handoffs and handoffs.needs_prefill else 2

    def begin(self, exchange: Exchange, route: Route) -> Request:
        if exchange.headers.get(header_names.MEMBER, self._identity) != self._identity:
            raise HttpError(421, "wrong_member", "This address has passed to another pod.")
        path = route.engine_path or exchange.path
        return SidecarRequest(exchange.id, route, path, exchange.headers, exchange.arrived)

    async def serve(self, request: SidecarRequest, exchange: Exchange) -> None:
        admission = self._admission
        resumption = stages.begin(self._engine, admission, request)
        self._parse(request, exchange)
        if not self._find_prefills(request):
            await self._discover_prefills(request)
        admission.check_open()
        if resumption and resumption.continues:
            await resumption.continue_answer()
        elif resumption:
            resumption.record()
        if not (request.is_edited or self._slots or request.prefills is not None):
            exchange.hold(len(request.body))  # no copy will be made
        if request.expects_stream and header_names.MEMBER not in request.headers:
            # A router sends the comments itself, so that it can still move the request.
            exchange.tap = TokenStream(request, self.runtime.metrics)
        try:
            if request.route.computes:
                admission.enter(request)
                if self.runtime.settings.tenants and not self._is_prefill:
                    self._count_for_limits(request)
                if request.prefills is None:
                    admission.queue_prompt(request)
                if admission.takes_turns:
                    await admission.wait_for_turn(request)
                if self._slots:
                    request.slot = SlotClaim(self._slots, request.path, request.fields, request.body)
            if request.slot and self._is_prefill:  # the answer is the slot's file
                await slot_files.prefill_and_send(self._engine, request, request.slot, exchange)
                admission.saw_answer(request)
                return
            with await self._get_answer(request) as call:
                request.is_accepted = call.status == 200
                admission.saw_answer(request)
                if request.held_seconds or request.prefilled or request.attempts:
                    self._tell_timing(request, call)
                if (request.ticket or request.spending) and call.complete and not call.streaming:
                    request.usage.read(call.body)
                if call.status >= 500 and request.has_broken_prefill:
                    call.headers[RETRY_HEADER] = b"false"
                if request.unstreamed is not None and call.streaming:
                    await restream.deliver_whole(self._engine.wire, request, call, exchange)
                elif resumption and call.streaming and call.status == 200:
                    await resumption.deliver(call, exchange, self._stream(request))
                elif not call.deliver(exchange):
                    await pass_on(call, exchange, self._stream(request))
        except UpstreamError as error:
            raise http_error_for(error, is_second_engine=request.has_broken_prefill) from None
        finally:
            self._finish(request)

    def _stream(self, request: SidecarRequest) -> TokenStream:
        return _EngineStream(request, self.runtime.metrics, self._engine)

    def _count_for_limits(self, request: SidecarRequest) -> None:
        tenant = self.runtime.tenant(request.tenant)
        if tenant.max_requests or tenant.tokens_per_minute:
            self.ledger.begin(request)

    def _tell_timing(self, request: SidecarRequest, call: Call) -> None:
        if header_names.MEMBER not in request.headers or request.admitted is None or self._is_prefill:
            return
        prefill, transfer, pod = 0.0, 0.0, ""
        if request.attempts and not request.is_computed_here:
            now, last = self.runtime.clock.now(), request.attempts[-1]
            prefill = (request.prefilled or now) - request.admitted - request.held_seconds
            transfer, pod = (
                now - (request.prefilled or now),
                url_quote(last.state.pod or last.member.address, ":"),
            )
        times = int(request.held_seconds * 1000), int(max(prefill, 0.0) * 1000), int(transfer * 1000)
        call.headers[header_names.TIMING] = b"%d %d %d %b" % (*times, pod.encode() or b"-")

    def _parse(self, request: SidecarRequest, exchange: Exchange) -> None:
        """Reads the body's top level, and removes whatever would make the engine dial out."""
        passed = crossing(
            request.headers, self._not_for_tenants if self.runtime.settings.tenants else self._not_forwarded
        )
        request.forwarded = b"%bx-request-id: %b\r\n" % (passed, request.id)
        route = request.route
        if request.is_form:
            form.short_fields(request.headers, request.body)  # or JSON could pass for a form, unread
        elif (request.body or route.prompted) and not route.opaque:
            read_json(self._parse_json, request.body, request, exchange)
        elif route is routes.RETRIEVE_RESPONSE or route is routes.CANCEL_RESPONSE:
            tenancy.guard_responses(request)

    def _parse_json(self, body: bytearray, request: SidecarRequest, exchange: Exchange) -> None:
        engine, given = self._engine.wire, read_object(body)
        try:
            request.fields = engine.sanitize(given) or given
        except wire.Forbidden as error:
            raise HttpError(400, "forbidden_field", str(error)) from None
        if self._refuses_embeddings and engine.has_raw_embeddings(given, body):
            message = "Raw embeddings are not enabled for this model. Send the image, audio or video itself."
            raise HttpError(400, "forbidden_field", message)
        if not self._transfer_fields.isdisjoint(request.fields):
            self._replace_transfer_fields(request, given, exchange)
        if request.route.name == routes.RESPONSES.name and not self._is_prefill:
            tenancy.guard_responses(request)
        if engine.priorities and self.runtime.settings.tenants and request.route.computes:
            request.fields = tenancy.with_priority(
                request, self.runtime.tenant(request.tenant), engine.priorities
            )
        request.answers_at_once = request.asks_for_stream = is_true(given, "stream")
        if is_true(given, "background"):  # it is answered before the engine has done anything
            request.shows_work = False
        if request.route.computes and not self._is_prefill:
            restream.ask_for_stream(engine, request)
        request.is_edited = request.fields is not given

    def _replace_transfer_fields(self, request: SidecarRequest, given: Fields, exchange: Exchange) -> None:
        """Only prefill keeps any: those that its protocol makes of them."""
        allowed: Fields = {}
        if self._is_prefill and (protocol := self._engine.wire.handoff):
            host = exchange.transport.get_extra_info("sockname")[0] if protocol.port else ""
            allowed = protocol.at_prefill(given, host)
            request.single_use = protocol.single_use_at_prefill and bool(allowed)
        sent = self._transfer_fields.intersection(request.fields)
        if allowed != {name: request.fields[name] for name in sent}:
            request.fields = without(request.fields, sent) | allowed

    def _find_prefills(self, request: SidecarRequest) -> bool:
        """False if a header names a pod that is not known yet."""
        if named := prefiller.requested(request.headers):
            service = self.runtime.options.prefill_service
            request.prefills = prefiller.look_up(named, self._members, service, self._pod.kv_key)
            return request.prefills is not None
        # With no header, decode serves alone. If it cannot, any prefill will do.
        if self._handoffs and self._handoffs.needs_prefill:
            request.prefills = []
        return True

    async def _discover_prefills(self, request: SidecarRequest) -> None:
        await self._members.refresh()
        if not self._find_prefills(request):
            raise prefiller.unknown_prefill()

    async def _get_answer(self, request: SidecarRequest) -> Call:
        """Hand off, fall back, blame. The call holds a first result, and is the caller's to close."""
        engine, handoffs, computes = self._engine, self._handoffs, request.route.computes
        if handoffs and computes and request.prefills is not None and (call := await handoffs.run(request)):
            return call
        if handoffs and computes:
            handoffs.begin_local_work(request)
            self._admission.queue_prompt(request)
        if request.slot:
            await request.slot.take()
        call = engine.call(request)
        fault = await engine.answer(call, computes=request.shows_work)
        if fault and call.streaming:  # it came under a 200, which would hide it from the router
            call.close()
            raise HttpError(
                502, "engine_failed", quote(fault), NO_RETRY if request.has_broken_prefill else b""
            )
        if handoffs and call.status == 200:
            handoffs.blame_for_failure(request)
        if self._is_prefill and request.admitted is not None:
            self._admission.last_prefill = now = self.runtime.clock.now()
            call.headers[header_names.PREFILL_SECONDS] = b"%.3f" % (now - request.admitted)
        return call

    def _finish(self, request: SidecarRequest) -> None:
        if self._handoffs:
            self._handoffs.end_local_work(request)
        if request.slot:
            request.slot.release()
        self._admission.leave(request)
        if request.spending:
            request.end_spending(monotonic(), has_cost=request.is_accepted)
