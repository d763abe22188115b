"""What every kind of hand-off shares on decode: the choice of prefill, the retries and the outcomes."""

import asyncio
import logging
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Awaitable, Coroutine
from dataclasses import dataclass
from time import monotonic
from typing import Any, Final, Generic, TypeVar

import msgspec

from tandem.engines.fields import Fields
from tandem.engines.handoffs import Handoff
from tandem.proxy import header_names
from tandem.proxy.members import Member, Members
from tandem.proxy.metrics import Counts
from tandem.proxy.relay.client import Call
from tandem.proxy.relay.errors import NO_RETRY, REFUSAL_HEADER, Cause, HttpError, UpstreamError, quote
from tandem.proxy.request import Attempt
from tandem.proxy.runtime import Runtime
from tandem.proxy.sidecar.engine_client import EngineClient
from tandem.proxy.sidecar.handoff.inflow import Inflow
from tandem.proxy.sidecar.handoff.pairs import Pairs
from tandem.proxy.sidecar.handoff.usage import CachedTokens
from tandem.proxy.sidecar.options import PodOptions
from tandem.proxy.sidecar.request import SidecarRequest
from tandem.state import Pair, Verdict

Kind = TypeVar("Kind", bound=Handoff)

log = logging.getLogger(__name__)

# The `outcome` label of the hand-off counter.
TRANSFERRED: Final = "transferred"
ENDED_ON_PREFILL: Final = "ended_on_prefill"
NOT_CARRIED: Final = "not_carried"
NO_PREFILL: Final = "no_prefill"
PREFILL_REFUSED: Final = "prefill_refused"
PREFILL_FAILED: Final = "prefill_failed"
NO_PARAMETERS: Final = "no_parameters"
EXPIRED: Final = "expired"
PULL_FAILED: Final = "pull_failed"
CONNECTION_LOST: Final = "connection_lost"
REJECTED: Final = "rejected"
CLIENT_LEFT: Final = "client_left"

_MAX_ATTEMPTS: Final = 3
_FAILURES_TO_BLAME: Final = 3

_encode: Final = msgspec.json.encode


class HandoffFailed(Exception):
    """This hand-off will not work. The request may still be served."""

    def __init__(self, outcome: str, detail: str, engine_error: bytes = b"") -> None:
        super().__init__(f"{detail}: {quote(engine_error)}" if engine_error else detail)
        self.outcome = outcome
        self.loggable = detail  # the engine's error may quote the prompt
        self.broke_engine = False  # prefill's died or failed, as opposed to stalling


@dataclass(frozen=True)
class HandoffDeps:
    runtime: Runtime
    pod: PodOptions
    engine: EngineClient
    members: Members
    outcomes: Counts


class Handoffs(ABC, Generic[Kind]):
    needs_prefill = False  # the engine cannot serve a request alone

    def __init__(self, protocol: Kind, deps: HandoffDeps) -> None:
        self.protocol, self.runtime, self.clock = protocol, deps.runtime, deps.runtime.clock
        self.engine, self.members, self._outcomes = deps.engine, deps.members, deps.outcomes
        self.kv_key, self.lease = deps.pod.kv_key, deps.pod.lease
        self.pairs = Pairs(self.engine.health.boot)
        self.inflow = Inflow(deps.runtime.options.listen[1])
        self.background_tasks: set[asyncio.Task[None]] = set()  # a drain waits for them
        # Requests whose prompt decode computes itself. Its counters cannot tell those from a failed pull.
        self.local_begun = self.local_ended = 0
        self._failures: Counter[str] = Counter()  # by a prefill's boot id, since its last good hand-off

    # What each kind says.

    @abstractmethod
    def attempt(self, request: SidecarRequest, member: Member) -> Awaitable[Call]:
        """The call with the answer for the client. Raises HandoffFailed, or an UpstreamError of decode."""

    @abstractmethod
    async def trial(self, pair: Pair, request: SidecarRequest, member: Member, tokens: int) -> Pair:
        """The verdict on a hand-off of a random prompt of `tokens` tokens. Raises as `attempt` does."""

    # For the pipeline.

    async def run(self, request: SidecarRequest) -> Call | None:
        """A call with a result in it, for the caller to close; or None, to have decode compute the prompt."""
        outcome = NO_PREFILL
        try:
            if not self.protocol.carries(request.path, request.fields):
                outcome = NOT_CARRIED
                return None
            detail = ""
            while member := self._next_prefill(request):
                attempt = Attempt(member, monotonic())
                request.attempts.append(attempt)
                try:
                    call = await self.attempt(request, member)
                except HandoffFailed as failed:
                    outcome = failed.outcome
                    detail = detail if outcome == PREFILL_REFUSED else str(failed)
                    self._note_failure(request, attempt, failed)
                else:
                    outcome = TRANSFERRED if call.pool is not member.pool else ENDED_ON_PREFILL
                    outcome = outcome if call.status == 200 else REJECTED
                    if self._failures:
                        self._failures.pop(attempt.state.boot, None)
                    return call
            if self.needs_prefill:
                raise _cannot_serve_alone(request.attempts, detail)
            return None
        except asyncio.CancelledError:
            outcome = CLIENT_LEFT
            raise
        except UpstreamError:
            outcome = PULL_FAILED
            raise
        finally:
            self._outcomes[outcome,] += 1

    def begin_local_work(self, request: SidecarRequest) -> None:
        request.is_computed_here, request.prefilled = True, 0.0
        self.local_begun += 1

    def end_local_work(self, request: SidecarRequest) -> None:
        self.local_ended += request.is_computed_here

    def blame_for_failure(self, request: SidecarRequest) -> None:
        """Decode has served the request alone. So if its hand-off failed, the request was not at fault."""
        if not request.attempts:
            return
        attempt, now = request.attempts[-1], self.clock.now()
        if attempt.failure == PULL_FAILED:
            self.pairs.blame(attempt.state, "a request failed with its KV, and succeeded without", now)
        elif attempt.broke_engine:
            self._failures[attempt.state.boot] += 1
            if self._failures[attempt.state.boot] >= _FAILURES_TO_BLAME:
                self.pairs.blame(attempt.state, "prefill fails requests that decode then serves", now)

    def _next_prefill(self, request: SidecarRequest) -> Member | None:
        tried: list[Member] = []
        if request.attempts:
            failures = sum(attempt.failure != PREFILL_REFUSED for attempt in request.attempts)
            # What broke one engine must not break them all: a second only if there is no other way.
            if failures > self.needs_prefill or len(request.attempts) >= _MAX_ATTEMPTS:
                return None
            tried = [attempt.member for attempt in request.attempts if attempt.failure != CONNECTION_LOST]
        for member in request.prefills or ():
            if member not in tried and self._is_fit(member):
                return member
        others = (member for member in self.prefills() if member not in tried and self._is_fit(member))
        return min(others, key=_queue_length, default=None)

    def _is_fit(self, member: Member) -> bool:
        return member.usable and self.pairs.verdict(member.state.boot) != Verdict.BROKEN

    def _note_failure(self, request: SidecarRequest, attempt: Attempt, failed: HandoffFailed) -> None:
        attempt.failure = outcome = failed.outcome
        attempt.broke_engine = failed.broke_engine
        about = request.id.decode(), attempt.state.pod or attempt.member.address, outcome, failed.loggable
        log.info("request %s has no hand-off from %s (%s): %s", *about)
        if outcome == NO_PARAMETERS or (outcome == PULL_FAILED and self.needs_prefill):
            self.pairs.retest_soon(attempt.state, self.clock.now())

    # For the sidecar's state and timer.

    def prefills(self) -> list[Member]:
        peers = self.members.by_address.values()
        return [each for each in peers if each.state.role == "prefill" and each.state.kv_key == self.kv_key]

    def verdicts(self) -> tuple[Pair, ...]:
        return self.pairs.all() if self.pairs.own_boot == self.engine.health.boot else ()

    def tick(self) -> None:
        running = {member.state.boot for member in self.prefills() if member.reachable}
        self.pairs.keep_only(self.engine.health.boot, running)
        for boot in self._failures.keys() - running:
            del self._failures[boot]
        for member in self.members.by_address.values():
            if member.pool.calls and member.hung:
                for call in list(member.pool.calls):
                    call.abort(UpstreamError(Cause.STALLED, "it stopped working"))

    # For the kinds.

    def call_prefill(
        self, request: SidecarRequest, member: Member, fields: Fields, extra: bytes = b""
    ) -> Call:
        credentials = self.runtime.keys.credentials_for(member.state.revision, request.headers)
        headers = request.forwarded + credentials + member.header + extra
        for name in (header_names.PREFIX, header_names.UNCACHED):
            if value := request.headers.get(name):
                headers += b"%b: %b\r\n" % (name, value)
        call = member.pool.call(b"POST", request.path, headers, _encode(fields))
        call.single_use = self.protocol.single_use_at_prefill
        return call

    def call_decode(self, request: SidecarRequest, fields: Fields, cached: int | None = None) -> Call:
        """With transfer parameters. Sent twice, they would read freed blocks and give wrong text."""
        call = self.engine.call(request, fields)
        call.single_use = True
        call.rewriter = None if cached is None else CachedTokens(cached)
        return call

    def prefill_unanswered(self, member: Member, error: UpstreamError) -> HandoffFailed:
        if error.cause == Cause.CONNECTION_LOST:
            return connection_lost("prefill")
        if error.cause != Cause.STALLED:
            self.members.suspend(member)
        return HandoffFailed(PREFILL_REFUSED if error.unsent else PREFILL_FAILED, str(error))

    async def trial_answer(self, request: SidecarRequest, member: Member) -> bytes:
        """Decode's whole answer to a trial. Raises HandoffFailed unless that is a 200."""
        with await self.attempt(request, member) as call:
            if call.status != 200:
                side = "prefill" if call.pool is member.pool else "decode"
                raise HandoffFailed(REJECTED, f"{side} answered {call.status}", call.body)
            if call.pool is member.pool:
                raise HandoffFailed(ENDED_ON_PREFILL, "prefill ended the request by itself")
            return call.body

    def in_background(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self.background_tasks.add(task)
        task.add_done_callback(self.background_tasks.discard)
        return task


def connection_lost(side: str) -> HandoffFailed:
    return HandoffFailed(CONNECTION_LOST, f"{side} closed the connection")


def prefill_rejected(call: Call) -> HandoffFailed:
    """For an answer of prefill's other than 200."""
    refusal = call.headers.get(REFUSAL_HEADER)
    if refusal == Cause.CONNECTION_LOST.encode():
        return connection_lost("prefill")
    never_reached_engine = refusal and call.status != 502
    outcome = PREFILL_REFUSED if never_reached_engine else PREFILL_FAILED if call.status >= 500 else REJECTED
    failed = HandoffFailed(outcome, f"prefill answered {call.status}", call.body)
    failed.broke_engine = outcome == PREFILL_FAILED and refusal in (None, b"engine_failed")
    return failed


def _cannot_serve_alone(attempts: list[Attempt], detail: str) -> HttpError:
    failures = [attempt.failure for attempt in attempts if attempt.failure != PREFILL_REFUSED]
    if not failures:
        return HttpError(503, "no_prefill", "No prefill engine can take it, and decode cannot serve alone.")
    # After two failed prefill engines, another decode pod would only take the request to two more.
    final = NO_RETRY if failures.count(PREFILL_FAILED) > 1 else b""
    return HttpError(502, "handoff_failed", f"The hand-off failed: {detail}.", final)


def _queue_length(member: Member) -> tuple[int, int]:
    return len(member.pool.calls), member.state.queued_tokens
