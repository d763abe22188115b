"""A decode sidecar's two calls: to prefill for the parameters, then to its own engine with them."""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from time import monotonic
from typing import Any

import msgspec
from msgspec import Raw

from tandem.engines.wire import Fields, TwoStep
from tandem.proxy.members import Member, Members
from tandem.proxy.relay.client import Call
from tandem.proxy.relay.errors import REFUSAL_HEADER, Cause, Failure
from tandem.proxy.sidecar import pulls
from tandem.proxy.sidecar.engine import Engine, quote
from tandem.proxy.sidecar.pairs import Pairs
from tandem.proxy.sidecar.pulls import Peer, Pull, PullWatch
from tandem.state import MemberState, Phase, Settings, Verdict

log = logging.getLogger(__name__)

# How long the prefill engine took. The rest of the round trip may have been spent from the lease.
PREFILL_SECONDS_HEADER = b"x-tandem-prefill-seconds"

# The `outcome` label of the hand-off counter.
TRANSFERRED = "transferred"
NOT_CARRIED = "not_carried"
NO_PREFILL = "no_prefill"
PREFILL_REFUSED = "prefill_refused"
PREFILL_FAILED = "prefill_failed"
NO_PARAMETERS = "no_parameters"
EXPIRED = "expired"
PULL_FAILED = "pull_failed"
REJECTED = "rejected"
CLIENT_LEFT = "client_left"

_PARTING_SECONDS = 1.0  # hanging up on a prefill that is just answering would strand its blocks
_MOST_PREFILLS = 3

_encode = msgspec.json.encode


class Miss(Exception):
    """This hand-off will not work. The request can still be served."""

    def __init__(self, outcome: str, detail: str) -> None:
        super().__init__(detail)
        self.outcome = outcome


@dataclass(slots=True)
class Request:
    path: bytes
    fields: Fields
    to_prefill: bytes  # header lines
    to_engine: bytes
    prompt: bool  # see Pull


@dataclass(slots=True)
class _Leg:
    pull: Pull
    member: Member
    prefill: MemberState
    ruling: str | None = None


class Handoffs:
    def __init__(
        self,
        protocol: TwoStep,
        engine: Engine,
        members: Members,
        kv_key: str,
        lease: float,
        settings: Callable[[], Settings],
        outcomes: Counter[tuple[object, ...]],
    ) -> None:
        self.protocol, self.engine, self.members = protocol, engine, members
        self.kv_key, self.lease, self._settings, self.outcomes = kv_key, lease, settings, outcomes
        self.clock = engine.clock
        self.pairs = Pairs()
        self.watch = PullWatch()
        self.used: dict[str, MemberState] = {}  # the prefill engines that have served since the last audit
        self.releases: set[asyncio.Task[None]] = set()
        self._legs: dict[Call, _Leg] = {}

    def prefills(self) -> list[Member]:
        peers = self.members.by_address.values()
        return [m for m in peers if m.state.role == "prefill" and m.state.kv_key == self.kv_key]

    def tick(self) -> None:
        now, settings = self.clock.now(), self._settings()
        for member in self.members.by_address.values():
            if member.pool.calls and member.hung:
                for call in list(member.pool.calls):
                    call.abort(Failure(Cause.STALLED, "it stopped working"))
        deadline = min(settings.stall_timeout, self.lease / 2)
        for call, leg in list(self._legs.items()):
            if self.watch.has_landed(leg.pull):
                del self._legs[call]
                continue
            ruling = self.watch.judge(
                leg.pull, self._peer(leg), now, self.engine.health.life, deadline, self.lease
            )
            if ruling == pulls.SUSPECT:
                self.pairs.doubt(leg.prefill, now)
            elif ruling:
                leg.ruling = ruling
                call.abort(Failure(Cause.STALLED, f"the KV did not arrive within {deadline:g}s"))

    def _peer(self, leg: _Leg) -> Peer:
        state, boot = leg.member.state, leg.prefill.boot
        broken = self.pairs.verdict(boot) == Verdict.BROKEN and not leg.pull.prompt
        return Peer(state.phase == Phase.STALLED, broken or state.boot != boot or not leg.member.reachable)

    async def run(self, request: Request, named: list[Member]) -> tuple[Call | None, MemberState | None]:
        """The engine's call with a result in it, for the caller to close; or None to serve the request alone.

        In that case the second value is the prefill to blame, if the request then turns out to be sound.
        """
        outcome, prefill = NO_PREFILL, None
        try:
            if not self.protocol.carries(request.path, request.fields):
                outcome = NOT_CARRIED
                return None, None
            tried: list[Member] = []
            while len(tried) < _MOST_PREFILLS and (member := self._choose(named, tried)):
                tried.append(member)
                prefill = member.state
                try:
                    call = await self.attempt(request, member)
                except Miss as miss:
                    outcome = miss.outcome
                    log.info("no hand-off from %s (%s): %s", prefill.pod or member.address, outcome, miss)
                    if outcome == NO_PARAMETERS:
                        self.pairs.doubt(prefill, self.clock.now())
                    # Only a refusal is worth another prefill: what broke one engine must not break them all.
                    if outcome != PREFILL_REFUSED:
                        break
                else:
                    outcome = TRANSFERRED if call.status == 200 else REJECTED
                    self.used[prefill.boot] = prefill
                    return call, None
            return None, prefill if outcome == PULL_FAILED else None
        except asyncio.CancelledError:
            outcome = CLIENT_LEFT
            raise
        except Failure:
            outcome = PULL_FAILED
            raise
        finally:
            self.outcomes[outcome,] += 1

    def _choose(self, named: list[Member], tried: list[Member]) -> Member | None:
        for member in named:
            if member not in tried and self._is_fit(member):
                return member
        return min(
            (m for m in self.prefills() if m not in tried and self._is_fit(m)), key=_queue, default=None
        )

    def _is_fit(self, member: Member) -> bool:
        return member.usable and self.pairs.verdict(member.state.boot) != Verdict.BROKEN

    async def attempt(self, request: Request, member: Member) -> Call:
        prefill = member.state
        parameters = await self._prefill(request, member)
        body = _encode(self.protocol.for_decode(request.fields, parameters))
        call = self.engine.pool.call(b"POST", request.path, request.to_engine, body)
        self._legs[call] = leg = _Leg(
            Pull(self.clock.now(), self.watch.transfers, request.prompt), member, prefill
        )
        try:
            if error := await self.engine.answer(call):
                raise Miss(PULL_FAILED, f"decode failed to pull the KV: {quote(error)}")
        except BaseException as error:
            call.close()
            if leg.ruling == pulls.STUCK:
                self.pairs.blame(prefill, str(error), self.clock.now())
                raise Miss(PULL_FAILED, str(error)) from None
            if leg.ruling:
                raise Miss(EXPIRED, "an engine stopped while the KV was waiting") from None
            # On /v1/responses, vLLM reports a failed pull by cutting the stream.
            if isinstance(error, Failure) and error.cause == Cause.CLOSED and call.streaming:
                raise Miss(PULL_FAILED, "decode cut its stream before the first token") from None
            raise
        finally:
            self._legs.pop(call, None)
        return call

    async def _prefill(self, request: Request, member: Member) -> Raw:
        body = _encode(self.protocol.for_prefill(request.path, request.fields))
        call = member.pool.call(b"POST", request.path, request.to_prefill + member.header, body)
        asked = monotonic()
        try:
            await call.answer()
            answer = call.body if call.complete else await call.rest()
        except asyncio.CancelledError:
            self._part(self._release(request, call))
            raise
        except Failure as failure:
            call.close()
            if failure.cause != Cause.STALLED:
                self.members.bench(member)
            raise Miss(PREFILL_REFUSED if failure.unsent else PREFILL_FAILED, str(failure)) from None
        call.close()
        if call.status != 200:
            refused = call.headers.get(REFUSAL_HEADER) and call.status != 502
            outcome = PREFILL_REFUSED if refused else PREFILL_FAILED if call.status >= 500 else REJECTED
            # An engine's 4xx may quote the prompt.
            words = f": {quote(answer)}" if outcome != REJECTED else ""
            raise Miss(outcome, f"prefill answered {call.status}{words}")
        parameters = self.protocol.parameters(answer)
        if parameters is None:
            raise Miss(NO_PARAMETERS, "prefill answered, but offered no KV")
        if (age := monotonic() - asked - _seconds(call)) > self.lease / 2:
            raise Miss(EXPIRED, f"the KV had waited for {age:.1f}s of its {self.lease:g}s lease")
        return parameters

    def _part(self, release: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(release)
        self.releases.add(task)
        task.add_done_callback(self.releases.discard)

    async def _release(self, request: Request, call: Call) -> None:
        """The client left. Hanging up ends prefill's unfinished work, but finished work must be fetched."""
        try:
            with call:
                if not (call.link or call.complete):
                    return
                async with asyncio.timeout(_PARTING_SECONDS):
                    answer = await call.rest()
            if parameters := self.protocol.parameters(answer):
                body = _encode(self.protocol.for_release(request.path, request.fields, parameters))
                with self.engine.pool.call(b"POST", request.path, request.to_engine, body) as pull:
                    async with asyncio.timeout(self.lease):
                        await pull.answer()
        except (Failure, TimeoutError):
            return  # the lease frees whatever is left


def _queue(member: Member) -> tuple[int, int]:
    return len(member.pool.calls), member.state.queued_tokens


def _seconds(call: Call) -> float:
    try:
        return float(call.headers.get(PREFILL_SECONDS_HEADER, 0))
    except ValueError:
        return 0.0
