"""Watches the engine: reads its metrics, probes it when it is quiet, and acts on what health.py concludes."""

import asyncio
from collections.abc import Coroutine
from contextlib import nullcontext, suppress
from dataclasses import replace
from time import monotonic
from typing import Any, Final

from tandem.proxy.clock import TICK
from tandem.proxy.relay.client import Call
from tandem.proxy.relay.errors import Cause, UpstreamError, quote
from tandem.proxy.runtime import Runtime
from tandem.proxy.sidecar.engine_client import EngineClient
from tandem.proxy.sidecar.options import PodOptions
from tandem.proxy.sidecar.rank_prober import RankProber
from tandem.proxy.sidecar.restart_marker import RestartMarker
from tandem.proxy.sidecar.slots import Slots

_READ_STEPS_AFTER: Final = 1 / 6  # of the stall time-out


class EngineMonitor:
    def __init__(self, runtime: Runtime, pod: PodOptions, engine: EngineClient, slots: Slots | None) -> None:
        if pod.task not in engine.wire.probes:
            raise ValueError(f"--task {pod.task} is not one that this engine has")
        self._runtime, self._clock, self._engine, self._slots = runtime, runtime.clock, engine, slots
        self._health = engine.health
        self._probe = engine.wire.probes[pod.task]
        self._probe_call: Call | None = None
        self._rank_prober = RankProber(runtime, engine, pod.task)
        self._is_drained = False
        self._marker = RestartMarker(pod.run_dir)
        self._reading_due = asyncio.Event()

    def background_loops(self) -> list[Coroutine[Any, Any, None]]:
        return [self._keep_reading(), self._keep_probing(), self._keep_reading_steps()]

    def tick(self) -> None:
        engine, health, now, settings = self._engine, self._health, self._clock.now(), self._runtime.settings
        if engine.has_worked:
            engine.has_worked = False
            health.saw_work(now)
        if self._probe_call and not health.worked:
            health.sent_probe(now)  # it is still out, whatever has moved since
        elif self._probe_call and health.probed is None:
            self._probe_call.abort(UpstreamError(Cause.STALLED, "other work has answered for it"))
        if engine.sample.ends_only and self._may_have_silent_requests():
            health.saw_unstreamed_work(now)
        if engine.sample.ranks and not self._is_drained:
            self._rank_prober.send_due()
        health.check_restart(now, settings)
        engine.update_phase()
        if health.should_abort_requests(now, settings):
            self.abort_requests()
        for pool in engine.pools:
            pool.sweep(monotonic())
        self._marker.update(health.marked, health.restart_cause)

    def follow_drain(self, is_done: bool) -> None:
        """vLLM exits only once its clients have left, so an unanswered probe would keep its GPUs taken."""
        self._is_drained = is_done
        for call in self._probes() if is_done else ():
            call.abort(UpstreamError(Cause.STALLED, "the drain is over"))

    def abort_requests(self) -> None:
        """The probe stays out unless the engine is being restarted: its answer would show a recovery."""
        for call in self._requests() if self._health.restart_requested is None else self._posts():
            call.abort(UpstreamError(Cause.STALLED, "the engine makes no progress"))

    def _may_have_silent_requests(self) -> bool:
        """A full batch keeps the probe waiting. It does not make the probe fail."""
        unseen = self._engine.wire.has_direct_clients and not self._health.error
        return unseen or any(not call.sink for call in self._requests())

    def _posts(self) -> list[Call]:
        return [call for pool in self._engine.pools for call in pool.calls if call.head.startswith(b"POST")]

    def _requests(self) -> list[Call]:
        probes = self._probes()
        return [call for call in self._posts() if call not in probes]

    def _probes(self) -> list[Call]:
        return [call for call in (self._probe_call, *self._rank_prober.calls.values()) if call]

    async def _keep_reading(self) -> None:
        while True:
            self._reading_due.clear()
            await self._engine.read()
            pause = min(max(self._runtime.settings.stall_timeout / 10, 2 * TICK), 1.0)
            with suppress(TimeoutError):
                async with asyncio.timeout(pause):
                    await self._reading_due.wait()

    async def _keep_probing(self) -> None:
        while True:
            if not self._is_drained and self._health.wants_probe(self._clock.now(), self._runtime.settings):
                plain = self._probe.body
                async with self._slots.for_probe(plain) if self._slots else nullcontext(plain) as body:
                    await self._send_probe(body)
                self._health.ended_probe(self._clock.now())
            await asyncio.sleep(TICK)

    async def _keep_reading_steps(self) -> None:
        """Only while a probe waits, which it also does behind a full batch of long, unstreamed requests."""
        counter, last = self._engine.wire.step_counter, None
        while counter:
            await asyncio.sleep(TICK)
            probed, delay = self._health.probed, self._runtime.settings.stall_timeout * _READ_STEPS_AFTER
            if probed is None or not self._probe_call or self._clock.now() - probed < delay:
                continue
            with suppress(UpstreamError):
                step = counter.last_step((await self._engine.pool.fetch(counter.path))[1])
                if step not in (None, last):
                    last = step
                    self._health.saw_life(self._clock.now())
            await asyncio.sleep(min(delay, 1.0))

    async def _send_probe(self, body: bytes) -> None:
        engine, health = self._engine, self._health
        health.sent_probe(self._clock.now())
        with engine.probe_call(replace(self._probe, body=body)) as call:
            self._probe_call = call
            try:
                fault = await engine.answer(call)
            except UpstreamError as error:
                if error.cause == Cause.CLOSED and not health.error:
                    health.error = "the engine closed the connection on a one-token request"
                return
            finally:
                self._probe_call = None
        health.listening = True
        if call.status == 200 and not fault:
            if health.sample is None:  # a quick restart shows only against a reading of this run
                self._reading_due.set()
            self.tick()
            return
        health.error = f"a one-token request got {call.status}: {quote(fault or call.body)}"
        # It rejects our probe, which no restart would fix. A client's 4xx is no such sign of life: the
        # engine's HTTP server gives those while the engine behind it hangs.
        if not fault and call.status != 429 and not (engine.wire.reports_faults_as_400 and health.worked):
            health.saw_life(self._clock.now())
