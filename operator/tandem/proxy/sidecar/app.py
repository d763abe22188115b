"""The sidecar's process: one request's way to the engine, and the pod's admin routes."""

import asyncio
import contextlib
import logging
from collections import deque
from collections.abc import Coroutine
from dataclasses import dataclass
from pathlib import Path
from time import monotonic
from typing import Any
from urllib.parse import parse_qs

import msgspec

from tandem.engines import wire
from tandem.engines.wire import TRANSFER_FIELDS, Fields, Route
from tandem.proxy import events, prefiller
from tandem.proxy.live import CREDENTIALS
from tandem.proxy.members import Member, Members, identity
from tandem.proxy.metrics import Metrics, StreamTimer
from tandem.proxy.proxy import MEMBER_HEADER, NOT_FORWARDED, PREFIX_HEADER, Options, Proxy, read_json
from tandem.proxy.relay.client import Body, Call
from tandem.proxy.relay.errors import Cause, Failure, Refusal
from tandem.proxy.relay.exchange import Exchange
from tandem.proxy.relay.headers import crossing
from tandem.proxy.sidecar import drain, handoff
from tandem.proxy.sidecar.admission import Admission
from tandem.proxy.sidecar.engine import Engine, quote
from tandem.proxy.sidecar.handoff import Handoffs, Request
from tandem.proxy.sidecar.proof import LocalWork, Prover
from tandem.state import DRAIN_MARKER, MemberState, Phase

log = logging.getLogger(__name__)

_POLLS_A_SECOND = 12
_DRAIN_BEGINS_WITHIN = 5.0  # the two preStop hooks start together, in either order
_EXIT_WITHIN = 5.0
_FRESH_METRICS_WITHIN = 2.0
_BYTES_A_TOKEN = 4
_PREFIXES_KEPT = 64
_FOR_PREFILL = (*CREDENTIALS, PREFIX_HEADER)
_NOT_FOR_THE_ENGINE = NOT_FORWARDED | set(CREDENTIALS)

_TRUE = msgspec.Raw(b"true")
_read_fields = msgspec.json.Decoder(Fields).decode


@dataclass(frozen=True)
class PodOptions:
    engine: str
    role: str
    upstream: tuple[str, int]
    task: str = "generate"
    kv_key: str = ""
    revision: str = ""
    lease: float = 30.0
    max_sequences: int | None = None
    run_dir: Path | None = None


class _WorkTimer(StreamTimer):
    __slots__ = ("engine",)

    def __init__(self, metrics: Metrics, arrived: float, engine: Engine) -> None:
        StreamTimer.__init__(self, metrics, arrived)
        self.engine = engine

    def tap(self, piece: bytes, now: float) -> None:
        gaps = self.gaps
        StreamTimer.tap(self, piece, now)
        if self.gaps != gaps:  # an event, not a keep-alive comment
            self.engine.worked = True


class Sidecar(Proxy):
    def __init__(self, options: Options, pod: PodOptions) -> None:
        self.pod, self.wire = pod, wire.load(pod.engine)
        super().__init__("sidecar", options, self.wire.routes)
        self.engine = Engine(
            pod.upstream, self.wire, pod.task, pod.run_dir, self.clock, lambda: self.settings
        )
        slots = pod.max_sequences or self.wire.default_slots
        self.admission = Admission(slots, queue_here=not self.wire.queues_well)
        peers = options.members if pod.role == "decode" and self.wire.handoff else ()
        self.members = Members(peers, options.service_uid, self.clock, _POLLS_A_SECOND)
        outcomes = self.metrics.counter("handoffs", "Requests that named a prefill, by outcome.", "outcome")
        self.prover: Prover | None = None
        if peers and self.wire.handoff:
            handoffs = Handoffs(
                self.wire.handoff,
                self.engine,
                self.members,
                pod.kv_key,
                pod.lease,
                lambda: self.settings,
                outcomes,
            )
            self.prover = Prover(handoffs, lambda: self.keys.value.header if self.keys else b"")
        self.local = self.prover.local if self.prover else LocalWork()
        self.queued_tokens = 0
        self.prefixes: deque[str] = deque(maxlen=_PREFIXES_KEPT)
        self.handed_over = float("-inf")  # when prefill last did
        self.drain_began: float | None = None
        self._drain_marker = pod.run_dir / DRAIN_MARKER if pod.run_dir else None
        if self._drain_marker:  # our own liveness kill runs the preStop hook too
            self._drain_marker.unlink(missing_ok=True)
        self._identity = identity(self.state())
        self._export()

    def _export(self) -> None:
        gauge, engine = self.metrics.gauge, self.engine
        gauge("requests_inflight", "Requests admitted and not yet ended.", lambda: self.admission.inflight)
        gauge(
            "requests_waiting",
            "Of those, the ones without a slot.",
            lambda: self.admission.waiting(engine.sample),
        )
        gauge("engine_ready", "1 while the engine is in rotation.", lambda: self.ready)
        gauge("engine_stalled", "1 while the engine makes no progress.", lambda: not self.live)
        self._restarts = self.metrics.counter("engine_restarts", "Restarts that this sidecar has asked for.")

    @property
    def phase(self) -> str:
        draining = self.drain_began is not None and self.engine.phase != Phase.STALLED
        return Phase.DRAINING if draining else self.engine.phase

    @property
    def ready(self) -> bool:
        return self.phase == Phase.READY

    @property
    def live(self) -> bool:
        return self.engine.phase != Phase.STALLED

    def state(self) -> MemberState:
        health, sample = self.engine.health, self.engine.sample
        return MemberState(
            service=self.options.service_uid,
            pod=self.options.pod,
            role=self.pod.role,
            engine=self.pod.engine,
            kv_key=self.pod.kv_key,
            revision=self.pod.revision,
            boot=health.boot,
            phase=self.phase,
            detail=health.detail(self.clock.now(), self.settings),
            restarts=health.restarts,
            restart_cause=health.restart_cause,
            inflight=self.admission.inflight,
            running=sample.running,
            waiting=max(sample.waiting, self.admission.waiting(sample)),
            kv_usage=sample.kv_usage,
            queued_tokens=self.queued_tokens,
            offloaded_bytes=sample.offloaded_bytes,
            pairs=self.prover.known() if self.prover else (),
            slots=self.admission.slots,
            prefixes=tuple(self.prefixes),
        )

    def duties(self) -> list[Coroutine[Any, Any, None]]:
        proofs = [self.prover.run()] if self.prover else []
        return [self.engine.keep_reading(), self.engine.keep_probing(), self.members.run(), *proofs]

    def tick(self) -> None:
        self.engine.tick()
        if self.engine.phase == Phase.STARTING:
            self.prefixes.clear()
        if self.prover:
            self.prover.handoffs.tick()
        if self.drain_began is None and self._drain_marker and self._drain_marker.exists():
            self._begin_drain()

    # Requests.

    def screen(self, exchange: Exchange) -> None:
        if exchange.headers.get(MEMBER_HEADER, self._identity) != self._identity:
            raise Refusal(421, "wrong_member", "This address has passed to another pod.")

    async def serve(self, exchange: Exchange, route: Route) -> None:
        fields, body = self._read(exchange, route)
        asked = prefiller.requested(exchange.headers)
        named = None
        if asked:
            named = prefiller.known(asked, self.members, self.pod.kv_key) or await prefiller.resolve(
                asked, self.members, self.options.prefill_service, self.pod.kv_key
            )
        self._check_open()
        headers = b"%bx-request-id: %b\r\n" % (crossing(exchange.headers, _NOT_FOR_THE_ENGINE), exchange.id)
        if not route.computes:
            await self._compute(exchange, route, headers, body)
            return
        pool = self.settings.prefill if self.pod.role == "prefill" else self.settings.decode
        admission = self.admission
        admission.enter(self.engine.sample, pool.max_queue)
        if (summary := exchange.headers.get(PREFIX_HEADER, b"")[:128]).isalnum():
            self.prefixes.append(summary.decode())
        try:
            if admission.turns:
                async with admission.turns:
                    self._check_open(queued=True)
                    await self._restream(exchange, route, headers, body, fields)
            elif self.pod.role == "prefill":
                await self._prefill(exchange, route, headers, body)
            elif self.prover and named is not None:
                to_prefill = headers
                for name in _FOR_PREFILL:
                    if name in exchange.headers:
                        to_prefill += name + b": " + exchange.headers[name] + b"\r\n"
                request = Request(exchange.path, fields, to_prefill, headers, fields.get("stream") == _TRUE)
                await self._hand_off(self.prover.handoffs, request, named, exchange, route, body)
            else:
                await self._compute(exchange, route, headers, body)
        finally:
            admission.leave()

    def _read(self, exchange: Exchange, route: Route) -> tuple[Fields, Body]:
        """The request without whatever would make the engine dial out."""
        if route.method == b"GET":
            return {}, b""
        given = read_json(_read_fields, exchange.body)
        fields = self.wire.screen(given) or given
        if sent := TRANSFER_FIELDS.intersection(fields):
            protocol = self.wire.handoff if self.pod.role == "prefill" else None
            allowed = protocol.at_prefill(given) if protocol else {}
            if allowed != {name: fields[name] for name in sent}:
                fields = {name: value for name, value in fields.items() if name not in sent} | allowed
        return fields, exchange.body if fields is given else msgspec.json.encode(fields)

    def _check_open(self, *, queued: bool = False) -> None:
        if self.engine.phase != Phase.READY and not (queued and self.engine.health.condemned is None):
            raise Refusal(503, "not_ready", f"The engine is {self.engine.phase}.")
        if (
            not queued
            and self.drain_began is not None
            and monotonic() - self.drain_began > drain.SETTLE_SECONDS
        ):
            raise Refusal(503, "not_ready", "The engine is draining.")

    async def _prefill(self, exchange: Exchange, route: Route, headers: bytes, body: Body) -> None:
        tokens = len(body) // _BYTES_A_TOKEN
        self.queued_tokens += tokens
        began = self.clock.now()
        try:
            with self.engine.pool.call(exchange.method, exchange.path, headers, body) as call:
                await self._answer(call, route)
                self.handed_over = self.clock.now()
                call.headers[handoff.PREFILL_SECONDS_HEADER] = b"%.3f" % (self.handed_over - began)
                if not call.deliver(exchange):
                    await self._stream(call, exchange, route)
        finally:
            self.queued_tokens -= tokens

    async def _hand_off(
        self,
        handoffs: Handoffs,
        request: Request,
        named: list[Member],
        exchange: Exchange,
        route: Route,
        body: Body,
    ) -> None:
        try:
            call, suspect = await handoffs.run(request, named)
        except Failure as failure:
            raise _refusal(failure) from None
        if call:
            with call:
                self.engine.worked |= call.status == 200
                if not call.deliver(exchange):
                    await self._stream(call, exchange, route)
            return
        await self._compute(exchange, route, request.to_engine, body, suspect)

    async def _compute(
        self, exchange: Exchange, route: Route, headers: bytes, body: Body, suspect: MemberState | None = None
    ) -> None:
        self.local.begun += 1
        try:
            with self.engine.pool.call(exchange.method, exchange.path, headers, body) as call:
                await self._answer(call, route)
                if suspect and self.prover and call.status == 200:
                    detail = "a request failed with its KV, and succeeded without"
                    self.prover.handoffs.pairs.blame(suspect, detail, self.clock.now())
                if not call.deliver(exchange):
                    await self._stream(call, exchange, route)
        finally:
            self.local.ended += 1

    def _stream(self, call: Call, exchange: Exchange, route: Route) -> Coroutine[Any, Any, None]:
        return self.relay(call, exchange, route, _WorkTimer(self.metrics, exchange.arrived, self.engine))

    async def _restream(
        self, exchange: Exchange, route: Route, headers: bytes, body: Body, fields: Fields
    ) -> None:
        restream = self.wire.restream
        if not (restream and (streamed := restream.as_stream(exchange.path, fields))):
            await self._compute(exchange, route, headers, body)
            return
        with self.engine.pool.call(b"POST", exchange.path, headers, msgspec.json.encode(streamed)) as call:
            await self._answer(call, route)
            try:
                answer = await call.rest()
            except Failure as failure:
                raise _refusal(failure) from None
        last = answer[-1024:]
        if not call.streaming:
            exchange.respond(call.status, answer)
        elif events.is_error(last):
            error = next(filter(events.is_error, events.split(answer)), last)
            exchange.respond(events.status_of(error), error)
        elif route.last_event not in last:
            raise Refusal(502, "engine_failed", "The engine's answer broke off before its last event.")
        else:
            exchange.respond(200, restream.assemble(exchange.path, events.split(answer)))

    async def _answer(self, call: Call, route: Route) -> None:
        try:
            error = await self.engine.answer(call)
        except Failure as failure:
            raise _refusal(failure) from None
        if error and call.streaming:  # it came under a 200, which would hide it from the router
            raise Refusal(502, "engine_failed", quote(error))
        if route.computes and call.status == 200:
            self.engine.worked = True

    # The admin port.

    async def administer(self, exchange: Exchange) -> None:
        if exchange.path == b"/drained" and exchange.method == b"GET":
            await self._drained()
            exchange.respond(200, b'{"ok":true}')
        elif exchange.path == b"/verify" and exchange.method == b"POST":
            await self._verify(exchange)
        else:
            await super().administer(exchange)

    async def exposition(self) -> bytes:
        with contextlib.suppress(TimeoutError):  # the last reading will do
            async with asyncio.timeout(_FRESH_METRICS_WITHIN):
                await self.engine.read()
        self._restarts[()] = self.engine.health.restarts
        return self.metrics.render() + self.engine.metrics_text

    async def _verify(self, exchange: Exchange) -> None:
        # A port-forward arrives on loopback, so Kubernetes' RBAC decides who may.
        if exchange.transport.get_extra_info("peername")[0] not in ("127.0.0.1", "::1"):
            raise Refusal(403, "not_local", "Use `tandem verify`, or a port-forward.")
        self._check_open()
        wanted = parse_qs(exchange.query.decode("latin-1")).get("prefill")
        results = []
        if self.prover:
            for member in self.prover.handoffs.prefills():
                if member.usable and (not wanted or member.state.pod in wanted):
                    results.append(await self.prover.prove(member))
        exchange.respond(200, msgspec.json.encode(results))

    # Draining.

    def _begin_drain(self) -> None:
        log.info("draining, with %d requests in flight", self.admission.inflight)
        self.drain_began = monotonic()
        if self.prover:
            self.prover.paused = True

    def _is_drained(self) -> bool:
        engine = self.engine
        releases = len(self.prover.handoffs.releases) if self.prover else 0
        work = drain.Work(
            engine.phase,
            self.admission.inflight + releases,
            lease_left=self.handed_over + self.pod.lease - self.clock.now(),
            blocks_pulled=engine.sampled > self.handed_over and not engine.sample.kv_usage,
        )
        return drain.is_drained(work, monotonic() - (self.drain_began or 0.0), self.settings.drain_timeout)

    async def _drained(self) -> None:
        """The engine's preStop hook, which runs on a liveness kill as well as on deletion."""
        self.engine.health.saw_kill(self.clock.now())
        await self.until(lambda: self.drain_began or self.engine.phase != Phase.READY, _DRAIN_BEGINS_WITHIN)
        if self.drain_began:
            await self.until(self._is_drained, float("inf"))
            self.engine.abandon_calls()

    async def wind_down(self) -> None:
        # In a pod the engine has exited by now, and only answers on their way to slow clients are left.
        if self.drain_began is None:
            self._begin_drain()
        await self.until(lambda: not self.server.busy, _EXIT_WITHIN)


def _refusal(failure: Failure) -> Refusal:
    if failure.unsent:
        return Refusal(503, "not_ready", f"The engine cannot be reached: {failure}.")
    code = "engine_stalled" if failure.cause == Cause.STALLED else "engine_failed"
    return Refusal(502, code, f"The engine gave no answer: {failure}.")
