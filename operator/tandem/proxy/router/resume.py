"""The router's last stage for a recorded stream: pass it on, and after a break have another pod continue it.

    pass on -> (it breaks) -> wait for a pod -> send the body and the journal -> pass on

The new pod's sidecar builds the continuation and checks it. If none can, the client gets the error event of
the last break.
"""

import logging
from time import monotonic
from typing import Final

from tandem.engines.resuming import Obstacle
from tandem.proxy import header_names
from tandem.proxy.frames import Break
from tandem.proxy.relay.client import Call
from tandem.proxy.relay.errors import REFUSAL_HEADER, RETRY_HEADER, Cause, UpstreamError, quote
from tandem.proxy.relay.exchange import Exchange
from tandem.proxy.router import adapters, forward, resume_rules, retry, views
from tandem.proxy.router.backend import Backend
from tandem.proxy.router.dispatch import Dispatcher
from tandem.proxy.router.journal import Journal, JournalMemory, known_cause
from tandem.proxy.router.request import RouterRequest
from tandem.proxy.router.scheduler import Decision
from tandem.proxy.router.usage_stream import UsageEvents
from tandem.proxy.runtime import Runtime
from tandem.proxy.stream import TokenStream, stream_broken

log = logging.getLogger(__name__)

_LOOK_AGAIN: Final = 0.5  # seconds
_NO_LIMIT: Final = 1 << 30  # these requests have their memory already
_BY_CAUSE: Final = {Cause.STALLED: Break.ENGINE_FAILED, Cause.LEAVING: Break.HANDED_OVER}
_AS_RETRY: Final = {Break.ENGINE_FAILED: retry.ENGINE_FAULT, Break.POD_LOST: retry.CLOSED}


class BrokenStream:
    def __init__(self, cause: str, event: bytes, detail: str) -> None:
        self.cause, self.detail = cause, detail
        self.event = event  # the sidecar's error event, if it sent one
        self.began = monotonic()
        self.skip_until: dict[str, float] = {}  # by boot id: until when that engine is not asked


class Resumer:
    def __init__(self, runtime: Runtime, backend: Backend, dispatcher: Dispatcher) -> None:
        self._runtime, self._backend, self._dispatcher = runtime, backend, dispatcher
        self._memory = memory = JournalMemory()
        metrics = runtime.metrics
        self._resumed = metrics.counter("streams_resumed", "Streams that went on from another pod.", "cause")
        self._lost = metrics.counter("streams_not_resumed", "Broken streams that could not.", "cause")
        self._pause = metrics.histogram(
            "resume_pause_seconds", "From the last token to the next pod's first."
        )
        metrics.gauge("journal_bytes", "Of body_bytes, what is kept for resuming.", lambda: memory.used)

    async def pass_on(self, request: RouterRequest, call: Call, exchange: Exchange) -> BrokenStream | None:
        """Passes one pod's frames on. None if the answer has ended."""
        journal = request.journal
        if journal is None:
            kv_key = request.attempts[-1].state.kv_key
            usage = UsageEvents(request.usage, hides=request.hides_usage)
            request.journal = journal = Journal(request, exchange, self._memory, kv_key, usage)
            exchange.tap = TokenStream(request, self._runtime.metrics)
        journal.begin()
        del call.headers[header_names.RECORD]
        call.rewrite_with(adapters.hiding_version(request, journal))
        cause, detail = Break.POD_LOST, ""
        try:
            await call.pipe(exchange)
        except UpstreamError as error:
            cause, detail = _BY_CAUSE.get(error.cause, Break.POD_LOST), str(error)
        if not journal.has_finished:
            return BrokenStream(journal.cause or cause, journal.error, detail)
        assert isinstance(exchange.tap, TokenStream)
        exchange.tap.observe_end()
        exchange.end()
        return None

    async def resume(self, request: RouterRequest, exchange: Exchange, broken: BrokenStream) -> None:
        journal, last = request.journal, broken
        assert journal
        request.side = views.EITHER  # any pod with the same weights will do
        self._note_failure(request, journal, last, last.cause)
        while decision := await self._wait_for_pod(request, journal, last):
            try:
                with forward.call_for(self._runtime, request, decision) as call:
                    if await self._send(request, journal, last, call):
                        self._note_success(request, last, decision)
                        again = await self.pass_on(request, call, exchange)
                        if again is None:
                            return
                        last = again
                        self._note_failure(request, journal, last, last.cause)
            finally:
                self._dispatcher.end_attempt(decision)
        self._lost[journal.obstacle,] += 1
        log.warning("request %s is not resumed: %s", request.id.decode(), journal.obstacle)
        if not last.event:
            raise stream_broken(last.detail)
        exchange.write(last.event)
        exchange.end()

    def end(self, request: RouterRequest) -> None:
        if request.journal:
            request.journal.give_up(Obstacle.UNSUPPORTED)
            request.journal = None  # it refers back to the request

    async def _wait_for_pod(
        self, request: RouterRequest, journal: Journal, broken: BrokenStream
    ) -> Decision | None:
        backend = self._backend
        while not journal.obstacle:
            usable = self._dispatcher.view(request).table.decode.pods
            eligible = resume_rules.eligible(usable, journal.kv_key, broken.skip_until, monotonic())
            if request.adapter:
                eligible = [pod for pod in eligible if pod.has(request.adapter, request.adapter_version)]
            request.excluded, request.skip_prefill = [pod for pod in usable if pod not in eligible], True
            waited = monotonic() - broken.began
            if (
                eligible
                and waited < resume_rules.WAIT_SECONDS
                and (decision := self._dispatcher.choose(request))
            ):
                return decision
            pods = backend.decode_members()
            if resume_rules.has_lost_adapter(pods, request.adapter, request.adapter_version):
                journal.give_up(Obstacle.OTHER_WEIGHTS)
            elif obstacle := resume_rules.obstacle_to_waiting(pods, journal.kv_key, waited):
                journal.give_up(obstacle)
            else:
                await self._wait_for_change()
        return None

    async def _wait_for_change(self) -> None:
        backend, table = self._backend, self._backend.table
        await backend.queue.wait(lambda: backend.table is not table, _LOOK_AGAIN, _NO_LIMIT)

    async def _send(self, request: RouterRequest, journal: Journal, broken: BrokenStream, call: Call) -> bool:
        """True if the call holds the continuation."""
        attempt = request.attempts[-1]
        try:
            await call.answer()
        except UpstreamError as error:
            cause = Break.HANDED_OVER if error.unsent else _BY_CAUSE.get(error.cause, Break.POD_LOST)
            self._note_failure(request, journal, broken, cause)
            return False
        if call.status == 200 and header_names.RECORD in call.headers:
            return True
        headers = call.headers
        reason = retry.reason_for_answer(
            call.status, headers.get(REFUSAL_HEADER), headers.get(RETRY_HEADER), attempt.state
        )
        if reason == retry.ENGINE_FAULT:
            self._note_failure(request, journal, broken, Break.ENGINE_FAILED)
            return False
        request.attempts.pop()
        if headers.get(RETRY_HEADER) == b"false":
            journal.give_up(Obstacle.SECOND_ENGINE)
            return False
        if reason:  # it is full, or not ready after all
            broken.skip_until[attempt.state.boot] = monotonic() + _LOOK_AGAIN
            return False
        obstacle = known_cause(headers.get(header_names.OBSTACLE, Obstacle.REFUSED.encode()))
        if headers.get(REFUSAL_HEADER) == b"cannot_resume" and obstacle != Obstacle.OVERLAP:
            log.info("request %s: %r", request.id.decode(), quote(call.body))
        request.failed_continuations += 1
        if (
            obstacle not in (Obstacle.OVERLAP, Obstacle.REFUSED)
            or request.failed_continuations >= resume_rules.MAX_TRIES
        ):
            journal.give_up(obstacle)
        return False

    def _note_failure(
        self, request: RouterRequest, journal: Journal, broken: BrokenStream, cause: str
    ) -> None:
        """As with retries, a request that has broken two engines is not sent to a third."""
        attempt = request.attempts[-1]
        if cause in Obstacle.ALL:
            journal.give_up(cause)
            return
        is_engine_fault = cause == Break.ENGINE_FAILED
        broken.skip_until[attempt.state.boot] = monotonic() + (
            resume_rules.SETTLE_SECONDS if is_engine_fault else _LOOK_AGAIN
        )
        if cause == Break.HANDED_OVER:  # no failure, but the attempt stays, so that its tokens are counted
            return
        attempt.failure = _AS_RETRY[cause]
        failures = [each.failure for each in request.attempts if each.failure in retry.REPEATS_WORK]
        if not (journal.obstacle or self._backend.retry_budget.allows(failures)):
            journal.give_up(Obstacle.SECOND_ENGINE)

    def _note_success(self, request: RouterRequest, broken: BrokenStream, decision: Decision) -> None:
        self._dispatcher.accepted(request, decision)
        self._resumed[broken.cause,] += 1
        self._pause.observe(monotonic() - (request.last_token or broken.began))
        request.failed_continuations = 0
        log.info("request %s is resumed: %s", request.id.decode(), broken.cause)
