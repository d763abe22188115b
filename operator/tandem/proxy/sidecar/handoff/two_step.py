"""The two-step hand-off: to prefill for the parameters, then to our own engine, which pulls the KV."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from time import monotonic
from typing import Final

from msgspec import Raw
from msgspec.structs import replace

from tandem.engines.fields import Fields, is_true
from tandem.engines.handoffs import TwoStep
from tandem.engines.wire import Sample, Transfers
from tandem.proxy import header_names, sse
from tandem.proxy.clock import TICK
from tandem.proxy.members import Member
from tandem.proxy.relay.client import Call
from tandem.proxy.relay.errors import Cause, UpstreamError
from tandem.proxy.sidecar.engine_client import first_result
from tandem.proxy.sidecar.handoff import base, pairs, pull_watchdog
from tandem.proxy.sidecar.handoff.base import HandoffDeps, HandoffFailed, Handoffs
from tandem.proxy.sidecar.handoff.pull_watchdog import Peer, Pull, PullWatchdog
from tandem.proxy.sidecar.request import SidecarRequest
from tandem.state import MemberState, Pair, Phase, Verdict

_DECODE_READS_WITHIN: Final = 1.0
_PREFILL_SILENCE: Final = 2.0
_TWO_BATCHES: Final = 128 << 10  # bytes of prompts: twice the 16,384 tokens of vLLM's largest default step
_COUNTER_LAG: Final = 2.0
_AUDIT_EVERY: Final = 2.0
_RECOMPUTED_TOKENS: Final = 64

ReadParameters = Callable[[bytes], Raw | None]  # from prefill's answer


class _PendingPull:
    def __init__(self, pull: Pull, member: Member, prefill: MemberState) -> None:
        self.pull, self.member = pull, member
        self.prefill = prefill  # when it gave the parameters
        self.diagnosis: str | None = None  # the watchdog's, if it gave the pull up


class TwoStepHandoffs(Handoffs[TwoStep]):
    def __init__(self, protocol: TwoStep, deps: HandoffDeps) -> None:
        super().__init__(protocol, deps)
        self._watchdog = PullWatchdog()
        self._pending: dict[Call, _PendingPull] = {}
        self._observed = 0.0  # the time of the last reading that the watchdog has seen
        self._used: dict[str, MemberState] = {}  # by boot id: the prefill engines used since the last audit
        self._audited: tuple[float, Transfers | None, int] = (0.0, None, 0)

    def attempt(self, request: SidecarRequest, member: Member) -> Awaitable[Call]:
        fields = self.protocol.for_prefill(request.path, request.fields)
        return self.hand_off(request, member, fields, b"", self.protocol.parameters)

    async def hand_off(
        self,
        request: SidecarRequest,
        member: Member,
        for_prefill: Fields,
        headers: bytes,
        read: ReadParameters,
    ) -> Call:
        prefill, protocol = member.state, self.protocol
        asking = self.call_prefill(request, member, for_prefill, headers)
        prefilled, age = await self._prefill(request, member, asking, read)
        parameters = read(prefilled.body)
        if parameters is None:
            return self._final_answer(request, prefilled)
        if age > self.lease / 2:
            raise HandoffFailed(
                base.EXPIRED, f"the KV had waited for {age:.1f}s of its {self.lease:g}s lease"
            )
        fields = protocol.for_decode(request.path, request.fields, parameters)
        call = self.call_decode(request, fields, protocol.cached_on_prefill(prefilled.body))
        pull = Pull(self.clock.now(), self._watchdog.transfers, request.answers_at_once)
        request.prefilled = pull.sent
        self._pending[call] = pending = _PendingPull(pull, member, prefill)
        try:
            fault = await self.engine.answer(call, outlives_client=True)
        except asyncio.CancelledError:
            self.in_background(self._abandon_pull(request, call, parameters))
            raise
        except UpstreamError as error:
            raise self._explain(error, call, pending) from None
        finally:
            self._pending.pop(call, None)
        # Prefill found nothing wrong with the request, so such a 400 is the engine's own failure.
        if fault or (call.status == 400 and self.engine.wire.reports_faults_as_400):
            call.close()
            raise self._failed_pull(pending, fault or call.body)
        if self.inflow.is_watching and call.status == 200:
            self.inflow.saw_arrival(
                member, pull.sent, self.clock.now() if pull.answers_at_once else pull.sent
            )
        if call.status == 200 and request.attempts:  # a trial has none, and is judged by itself
            self._used[prefill.boot] = prefill
        return call

    @property
    def _deadline(self) -> float:
        return min(self.runtime.settings.stall_timeout, self.lease / 2)

    def _failed_pull(self, pending: _PendingPull, engine_error: bytes) -> HandoffFailed:
        """An engine's own time-out also ends transfers that are only slow."""
        if pending.pull.sent < self.clock.now() - self._deadline < self.inflow.last_moved(pending.member):
            return HandoffFailed(base.EXPIRED, "decode gave up on KV that was still coming", engine_error)
        return HandoffFailed(base.PULL_FAILED, "decode failed to pull the KV", engine_error)

    def _explain(self, error: UpstreamError, call: Call, pending: _PendingPull) -> Exception:
        """Whether decode's silence is the hand-off's failure, or its own."""
        if pending.diagnosis == pull_watchdog.STUCK:
            self.pairs.blame(pending.prefill, str(error), self.clock.now())
            return HandoffFailed(base.PULL_FAILED, str(error))
        if pending.diagnosis:
            return HandoffFailed(
                base.EXPIRED, "an engine stopped while the KV was waiting, or it came too slowly"
            )
        if error.cause == Cause.CONNECTION_LOST:
            return base.connection_lost("decode")
        if error.cause == Cause.CLOSED and call.streaming:  # on some routes, that is how a pull fails
            return HandoffFailed(base.PULL_FAILED, "decode cut its stream before the first token")
        return error

    async def _prefill(
        self, request: SidecarRequest, member: Member, call: Call, read: ReadParameters
    ) -> tuple[Call, float]:
        """The call, with its whole answer, and for how long the KV may have been waiting."""
        asked = monotonic()
        try:
            await call.answer()
            if not call.complete:
                await call.rest()
        except asyncio.CancelledError:
            self.in_background(self._abandon_prefill(request, call, read))
            raise
        except UpstreamError as error:
            call.close()
            raise self.prefill_unanswered(member, error) from None
        call.close()
        if call.status != 200:
            raise base.prefill_rejected(call)
        try:
            computing = float(call.headers.get(header_names.PREFILL_SECONDS, 0))
        except ValueError:
            computing = 0.0
        return call, monotonic() - asked - computing

    def _final_answer(self, request: SidecarRequest, call: Call) -> Call:
        """Prefill's own answer, in the form that the client asked for."""
        parts = self.protocol.final_answer(request.path, request.fields, call.body)
        if parts is None:
            raise HandoffFailed(base.NO_PARAMETERS, "prefill answered, but offered no KV")
        call.streaming = is_true(request.fields, "stream")
        call.body = b"".join([sse.event(part) for part in parts] if call.streaming else parts)
        call.headers = {b"content-type": b"text/event-stream" if call.streaming else b"application/json"}
        return call

    # The client has left. Where one of these fails, the lease frees whatever is left.

    async def _abandon_prefill(self, request: SidecarRequest, call: Call, read: ReadParameters) -> None:
        """Hanging up ends prefill's work. But if that has just ended, nobody learns which blocks it holds.

        So we hang up only where it is far from its end: deep in the queue, or in a long computation.
        """
        left, pool = monotonic(), call.pool
        ahead = sum([len(other.payload) for other in pool.calls if 0 < other.sent < call.sent])
        with call:
            while call.sent and ahead < _TWO_BATCHES and not (call.complete or call.failure):
                if monotonic() - max(left, pool.last_answer) > _PREFILL_SILENCE:
                    return
                with suppress(UpstreamError, TimeoutError):
                    async with asyncio.timeout(_PREFILL_SILENCE / 4):
                        await call.more()
        if call.complete and (parameters := read(call.body)):
            await self._release_blocks(request, parameters)

    async def _abandon_pull(self, request: SidecarRequest, call: Call, parameters: Raw) -> None:
        """Decode tells prefill to free the blocks of a request that it aborts, but only once it has that."""
        with suppress(UpstreamError, TimeoutError), call:
            if call.sent:
                async with asyncio.timeout(call.sent + _DECODE_READS_WITHIN - monotonic()):
                    await first_result(call)
        if not call.sent:
            await self._release_blocks(request, parameters)

    async def _release_blocks(self, request: SidecarRequest, parameters: Raw) -> None:
        fields = self.protocol.for_release(request.path, request.fields, parameters)
        with suppress(UpstreamError, TimeoutError), self.call_decode(request, fields) as pull:
            async with asyncio.timeout(self.lease):
                await pull.answer()

    async def trial(self, pair: Pair, request: SidecarRequest, member: Member, tokens: int) -> Pair:
        ended = self.local_ended
        before = await self.engine.read()
        await self.trial_answer(request, member)
        if before and not before.transfers:  # such an engine never computes a prompt that it was to pull
            return replace(pair, verdict=Verdict.PROVEN, tokens=tokens)
        deadline = self.clock.now() + _COUNTER_LAG
        while True:
            after = await self.engine.read()
            alone = self.local_begun == ended
            result = pairs.verdict_by_counters(
                pair, tokens, _transfers(before), _transfers(after), alone=alone
            )
            if (result.verdict == Verdict.PROVEN and result.bytes) or self.clock.now() > deadline:
                return result
            await asyncio.sleep(2 * TICK)

    def tick(self) -> None:
        super().tick()
        if self.engine.sampled > self._observed:
            self._observed = self.engine.sampled
            self._watchdog.observe(self.engine.sample, self._observed)
            self._audit(self.engine.sample.transfers, self._observed)
        self._check_pulls()

    def _check_pulls(self) -> None:
        now, deadline, sample = self.clock.now(), self._deadline, self.engine.sample
        may_wait = list(self._pending.values()) if sample.fetching or not sample.transfers else []
        self.inflow.watch([(each.member, each.pull.sent) for each in may_wait], now, deadline)
        # Each rank renews the leases of its own requests, and we do not know which has which.
        life = min(
            self.engine.health.life, self.engine.health.ranks.all_ran_until(now, self.runtime.settings)
        )
        for call, pending in list(self._pending.items()):
            pull = pending.pull
            if self._watchdog.has_arrived(pull, self.lease):
                del self._pending[call]
                continue
            pull.is_overtaken = self.inflow.newest_arrived > pull.sent
            diagnosis = self._watchdog.diagnose(pull, self._peer(pending), now, life, deadline, self.lease)
            if diagnosis == pull_watchdog.SUSPECT:
                self.pairs.retest_soon(pending.prefill, now)
            elif diagnosis:
                pending.diagnosis = diagnosis
                call.abort(
                    UpstreamError(Cause.STALLED, f"the KV did not arrive within {now - pull.sent:.0f}s")
                )

    def _peer(self, pending: _PendingPull) -> Peer:
        member, boot = pending.member, pending.prefill.boot
        broken = self.pairs.verdict(boot) == Verdict.BROKEN and not pending.pull.answers_at_once
        gone = broken or member.state.boot != boot or not member.reachable
        return Peer(member.state.phase == Phase.STALLED, gone, self.inflow.last_moved(member))

    def _audit(self, after: Transfers | None, now: float) -> None:
        """Retests the pairs that served while the engine pulled nothing, or computed their prompts."""
        when, before, ended = self._audited
        if now - when < _AUDIT_EVERY:
            return
        if before and after and before.pulled_tokens is not None:
            computed = (after.computed_tokens or 0) - (before.computed_tokens or 0)
            recomputed = computed >= _RECOMPUTED_TOKENS and self.local_begun == ended
            if recomputed or after.pulled_tokens == before.pulled_tokens:
                for prefill in self._used.values():
                    self.pairs.retest_soon(prefill, now)
        self._used.clear()
        self._audited = (now, after, self.local_ended)


def _transfers(sample: Sample | None) -> Transfers | None:
    return sample.transfers if sample else None
