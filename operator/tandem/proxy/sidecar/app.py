"""The sidecar's process: its parts, its state and its admin routes. pipeline.py has what a request meets."""

import asyncio
import contextlib
from collections.abc import Coroutine
from time import monotonic
from typing import Any, Final
from urllib.parse import parse_qs

import msgspec

from tandem.engines import wire
from tandem.engines.handoffs import SlotFiles
from tandem.proxy.base import Proxy
from tandem.proxy.clock import wait_until
from tandem.proxy.members import Members
from tandem.proxy.relay.errors import HttpError
from tandem.proxy.relay.exchange import Exchange
from tandem.proxy.runtime import Options, Runtime
from tandem.proxy.sidecar.adapter_loader import AdapterLoader
from tandem.proxy.sidecar.admission import Admission
from tandem.proxy.sidecar.drain import BEGINS_WITHIN, Drain
from tandem.proxy.sidecar.engine_client import EngineClient
from tandem.proxy.sidecar.engine_monitor import EngineMonitor
from tandem.proxy.sidecar.handoff.base import HandoffDeps
from tandem.proxy.sidecar.handoff.kinds import handoffs_for
from tandem.proxy.sidecar.handoff.proof import Prover
from tandem.proxy.sidecar.multinode.leader import Leader
from tandem.proxy.sidecar.options import GroupOptions, PodOptions
from tandem.proxy.sidecar.pipeline import SidecarPipeline
from tandem.proxy.sidecar.slots import Slots
from tandem.state import AdapterState, Capability, MemberState, Phase

_POLLS_PER_SECOND: Final = 12
_EXIT_WITHIN: Final = 5.0
_FRESH_METRICS_WITHIN: Final = 2.0


class Sidecar(Proxy):
    def __init__(self, options: Options, pod: PodOptions, group: GroupOptions | None = None) -> None:
        runtime = Runtime("sidecar", options)
        self._pod = pod
        self.engine = engine = EngineClient(runtime, pod.upstream, wire.load(pod.engine, pod.engine_options))
        self.admission = admission = Admission(runtime, pod, engine)
        protocol = engine.wire.handoff
        self._slots = slots = (
            Slots(protocol, engine.pool, admission.slots) if isinstance(protocol, SlotFiles) else None
        )
        self._monitor = EngineMonitor(runtime, pod, engine, slots)
        api = engine.wire.adapters
        self._loader = AdapterLoader(runtime, engine, api) if api else None
        optional = ((Capability.RESUME, engine.wire.resume), (Capability.LIVE_ADAPTERS, api))
        self._capabilities = (*Capability.ALL, *[name for name, is_there in optional if is_there])
        # A revision from before the service had a prefill pool can share its KV key, but has no connector.
        is_paired = pod.role == "decode" and protocol and (options.prefill_service or not pod.revision)
        peers = options.members if is_paired else ()
        self.members = members = Members(peers, options.service_uid, runtime.clock, _POLLS_PER_SECOND)
        outcomes = runtime.metrics.counter(
            "handoffs", "Requests that named a prefill, by outcome.", "outcome"
        )
        deps = HandoffDeps(runtime, pod, engine, members, outcomes)
        self.handoffs = handoffs = handoffs_for(deps, slots) if peers else None
        self._drain = drain = Drain(runtime, pod, engine, admission, handoffs)
        self._prover = Prover(handoffs, drain.is_active) if handoffs else None
        self._leader = Leader(runtime, group, engine.health, drain) if group else None
        pipeline = SidecarPipeline(runtime, pod, engine, admission, members, slots, handoffs, self.is_ready)
        self._ledger = pipeline.ledger
        super().__init__(runtime, pipeline)

        gauge = runtime.metrics.gauge
        gauge("requests_inflight", "Requests admitted and not yet ended.", lambda: admission.inflight)
        gauge("requests_waiting", "Of those, the ones without a slot.", lambda: admission.waiting)
        gauge("engine_ready", "1 while the engine is in rotation.", self.is_ready)
        gauge("engine_stalled", "1 while the engine makes no progress.", lambda: not self.is_live())
        self._restarts = runtime.metrics.counter(
            "engine_restarts", "Restarts that this sidecar has asked for."
        )

    @property
    def phase(self) -> str:
        return Phase.DRAINING if self._drain.is_active() and self.is_live() else self.engine.phase

    def is_ready(self) -> bool:
        return self.phase == Phase.READY

    def is_live(self) -> bool:
        return self.engine.phase != Phase.STALLED

    def state(self) -> MemberState:
        runtime, pod, admission, handoffs = self.runtime, self._pod, self.admission, self.handoffs
        health, sample, protocol = self.engine.health, self.engine.sample, self.engine.wire.handoff
        state = MemberState(
            service=runtime.options.service_uid,
            pod=runtime.options.pod,
            role=pod.role,
            engine=pod.engine,
            kv_key=pod.kv_key,
            revision=pod.revision,
            boot=health.boot,
            phase=self.phase,
            detail=health.detail(runtime.clock.now(), runtime.settings),
            restarts=health.restarts,
            restart_cause=health.restart_cause,
            inflight=admission.inflight,
            running=admission.running,
            waiting=max(sample.waiting, admission.waiting),
            kv_usage=sample.kv_usage,
            queued_tokens=admission.queued_tokens,
            offloaded_bytes=sample.offloaded_bytes,
            pairs=handoffs.verdicts() if handoffs else (),
            needs_prefill=bool(handoffs and handoffs.needs_prefill),
            transfer_port=protocol.port if protocol else 0,
            progress=sample.mean_progress,
            slots=admission.slots,
            prefixes=tuple(admission.prefixes),
            capabilities=self._capabilities,
            model=pod.model,
            prompts=admission.prompts.report(runtime.clock.now()),
            timings=admission.timer.report(
                runtime.clock.now(), is_for_targets=bool(runtime.settings.targets)
            ),
            cache_tokens=sample.cache_tokens,
            written_tokens=sample.written_tokens,
            tenants=self._ledger.report(monotonic()),
            adapters=self._adapters(),
        )
        return self._leader.describe(state) if self._leader else state

    def _adapters(self) -> tuple[AdapterState, ...] | None:
        if self._loader:
            return self._loader.report()
        # Only the operator is sure to name them all.
        return tuple([AdapterState(name) for name in self._pod.adapters]) or (
            () if self._pod.revision else None
        )

    def background_loops(self) -> list[Coroutine[Any, Any, None]]:
        loops = [*self._monitor.background_loops(), self.members.run()]
        if self._loader:
            loops.append(self._loader.run())
        if self._prover:
            loops.append(self._prover.run())
        if self._slots:
            loops.append(self._slots.files.keep_tidy())
        if self._leader:
            loops.append(self._leader.group.members.run())
        return loops

    def tick(self) -> None:
        if self._leader:
            self._leader.follow_workers()
        if self._loader:
            self._loader.tick()
        self._monitor.tick()
        if self.engine.phase == Phase.STARTING:
            self.admission.prefixes.clear()
        if self.handoffs:
            self.handoffs.tick()
        self.admission.tick()
        self._time_steps()
        self._drain.tick()
        self._monitor.follow_drain(self._drain.is_active() and self._drain.is_done())
        if self._leader:
            self._leader.restart_with_group()

    def _time_steps(self) -> None:
        admission, gaps = self.admission, self.runtime.metrics.token_gap
        if self.runtime.settings.targets:
            # Requests that are still on prefill are in flight too, but in no batch here.
            batch = min(admission.running or admission.inflight, admission.inflight - admission.waiting)
            admission.timer.follow_steps(batch, sum(gaps.counts), gaps.total, self.runtime.clock.now())

    async def shut_down(self) -> None:
        # In a pod the engine has exited by now, and only answers on their way to slow clients are left.
        self._drain.begin()
        await wait_until(lambda: not self.server.busy, _EXIT_WITHIN)

    # The admin port.

    async def serve_admin(self, exchange: Exchange) -> None:
        if exchange.path == b"/drained" and exchange.method == b"GET":
            await self._wait_for_drain()
            exchange.respond(200, b'{"ok":true}')
        elif exchange.path == b"/verify" and exchange.method == b"POST":
            await self._verify(exchange)
        else:
            await super().serve_admin(exchange)

    async def metrics_page(self) -> bytes:
        with contextlib.suppress(TimeoutError):  # the last reading will do
            async with asyncio.timeout(_FRESH_METRICS_WITHIN):
                await self.engine.read()
        self._restarts[()] = self.engine.health.restarts
        return self.runtime.metrics.render() + self.engine.metrics_text

    async def _verify(self, exchange: Exchange) -> None:
        # A port-forward arrives on loopback, so Kubernetes' RBAC decides who may.
        if exchange.transport.get_extra_info("peername")[0] not in ("127.0.0.1", "::1"):
            raise HttpError(403, "not_local", "Use `tandem verify`, or a port-forward.")
        self.admission.check_open()
        wanted = parse_qs(exchange.query.decode("latin-1")).get("prefill")
        results = []
        if self._prover and self.handoffs:
            for member in self.handoffs.prefills():
                if member.usable and (not wanted or member.state.pod in wanted):
                    results.append(await self._prover.prove(member))
        exchange.respond(200, msgspec.json.encode(results))

    async def _wait_for_drain(self) -> None:
        """The engine's preStop hook, which runs on a liveness kill as well as on deletion."""
        self.engine.health.saw_kill(self.runtime.clock.now())
        await wait_until(
            lambda: self._drain.is_active() or not self._drain.engine_may_be_working(), BEGINS_WITHIN
        )
        if self._drain.is_active():
            await wait_until(self._drain.is_done, float("inf"))
            self._monitor.abort_requests()
