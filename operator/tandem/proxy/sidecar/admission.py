"""The admission stage: whether the engine takes requests, how many it is given, and how many may wait."""

from collections import deque
from time import monotonic
from typing import Final

from tandem.engines.handoffs import Concurrent
from tandem.proxy import header_names
from tandem.proxy.prompt.tokens import estimate_tokens
from tandem.proxy.relay.errors import HttpError
from tandem.proxy.runtime import Runtime
from tandem.proxy.sidecar.batch_limit import BatchLimit
from tandem.proxy.sidecar.engine_client import EngineClient
from tandem.proxy.sidecar.options import PodOptions
from tandem.proxy.sidecar.prompt_queue import PromptQueue
from tandem.proxy.sidecar.request import SidecarRequest
from tandem.proxy.sidecar.timings import EngineTimer
from tandem.proxy.sidecar.turns import Turns
from tandem.state import Phase

SETTLE_SECONDS: Final = 2.0  # a draining pod takes requests this long, until routers and Services have heard
_PREFIXES_KEPT: Final = 64


class Admission:
    def __init__(self, runtime: Runtime, pod: PodOptions, engine: EngineClient) -> None:
        self._runtime, self._engine, self._is_prefill = runtime, engine, pod.role == "prefill"
        self.slots = pod.max_sequences or engine.wire.default_slots
        self._turns, self._limited_at = Turns(), 0.0
        is_paired_decode = bool(runtime.options.prefill_service) and not self._is_prefill
        self._limit = BatchLimit(pod.max_sequences or 0, may_exceed=is_paired_decode)
        # Such a prefill engine waits for decode, so holding its requests back could stop both for good.
        self._may_hold = not (self._is_prefill and isinstance(engine.wire.handoff, Concurrent))
        self.draining_since: float | None = None
        self.inflight = 0
        self.queued_tokens = 0  # on prefill, by estimate
        self.prompts, self.timer = PromptQueue(), EngineTimer()
        self.last_prefill = float("-inf")  # when the engine last answered as prefill, by the `AwakeClock`
        self.prefixes: deque[str] = deque(maxlen=_PREFIXES_KEPT)  # of the latest prompts, for other routers

    @property
    def takes_turns(self) -> bool:
        """Requests wait here if the engine cannot queue them, or if their order matters."""
        return not self._engine.wire.has_own_queue or (self._runtime.keys.has_tenants and self._may_hold)

    @property
    def running(self) -> int:
        sample = self._engine.sample
        if self._engine.wire.reports_one_node:
            return max(sample.running, self.inflight - max(sample.waiting, self.waiting))
        return sample.running

    @property
    def waiting(self) -> int:
        # The engine knows best when its memory holds fewer than its slots, but its metrics are a second old.
        sample, held = self._engine.sample, self._turns.queue.length
        given = self.inflight - held
        return held + max(given - self.slots, min(sample.waiting, given - sample.running), 0)

    def check_open(self) -> None:
        if self._engine.phase != Phase.READY:
            raise self._not_ready()
        if self.draining_since is not None and monotonic() - self.draining_since > SETTLE_SECONDS:
            raise HttpError(503, "not_ready", "The engine is draining.")

    def enter(self, request: SidecarRequest) -> None:
        settings = self._runtime.settings
        most = (settings.prefill if self._is_prefill else settings.decode).max_queue
        waiting = self.waiting if self._engine.sample.waiting or self.inflight > self.slots else 0
        if max(waiting, self._turns.queue.length) >= most and (
            waiting or self._turns.queue.length or self.inflight >= self.slots
        ):
            self._handle_full_queue(request, most)
        request.admitted = self._runtime.clock.now()
        self.inflight += 1
        if self._is_prefill:
            request.queued_tokens = estimate_tokens(request.body, len(request.body))
            self.queued_tokens += request.queued_tokens
        if (summary := request.headers.get(header_names.PREFIX, b"")[:128]).isalnum():
            request.prefix = summary.decode()
            self.prefixes.append(request.prefix)
        sample = self._engine.sample
        request.has_waited = self.inflight > self.slots or sample.waiting > sample.fetching

    def queue_prompt(self, request: SidecarRequest) -> None:
        """This engine is to compute the request's prompt."""
        uncached = request.headers.get(header_names.UNCACHED, b"")
        if uncached.isdigit() and request.admitted is not None and not request.queued_prompt:
            tokens = min(int(uncached[:9]), len(request.body))
            # After a failed hand-off, the router's estimate is for another engine's cache.
            is_timed = request.prefills is None and (self._is_prefill or request.shows_first_token)
            request.has_waited |= not self.prompts.is_empty
            request.queued_prompt = self.prompts.add(tokens, self._runtime.clock.now(), is_timed=is_timed)

    def saw_answer(self, request: SidecarRequest) -> None:
        """The engine has given its first token, or the whole answer if that is not streamed."""
        prompt, admitted = request.queued_prompt, request.admitted
        if admitted is None or not request.is_accepted:
            return
        now = self._runtime.clock.now()
        if prompt:
            self.prompts.saw_first_token(prompt, now)
            if prompt.is_timed and self._runtime.settings.targets:
                self.timer.saw_prompt(prompt.tokens, now - admitted, now, has_waited=request.has_waited)
        elif request.prefilled and request.shows_first_token and not request.has_waited:
            tokens = estimate_tokens(request.body, len(request.body))
            self.timer.saw_transfer(tokens, now - request.prefilled, now)

    async def wait_for_turn(self, request: SidecarRequest) -> None:
        turns, began = self._turns, self._runtime.clock.now()
        uncached = request.headers.get(header_names.UNCACHED, b"")
        tokens = int(uncached[:9]) if uncached.isdigit() else estimate_tokens(request.body, len(request.body))
        request.ticket = ticket = turns.queue.ticket(self._runtime.tenant(request.tenant), tokens, began)
        if not turns.queue.length and self._free_capacity() >= 0:  # this request is counted already
            turns.queue.serve(ticket)
            return
        request.has_waited, turn = True, turns.hold(ticket)
        self._release()
        refusal = await turn
        request.held_seconds = self._runtime.clock.now() - began
        if refusal:
            raise refusal
        # A request that has waited is still served in a drain or a stall, but not in a restart.
        if self._engine.phase != Phase.READY and self._engine.health.restart_requested is not None:
            raise self._not_ready()

    def tick(self) -> None:
        engine, queue = self._engine, self._turns.queue
        if engine.sampled > self._limited_at and self.takes_turns:
            self._limited_at, sample = engine.sampled, engine.sample
            given, queued = self.inflight - queue.length, sample.waiting - sample.fetching
            self._limit.follow(given, queue.length, sample.running, min(max(queued, 0), given))
            queue.forget_idle()
        if queue.length:
            self._turns.refuse_passed_over(self._runtime.clock.now())
            self._release()

    def _free_capacity(self) -> int:
        """How many more the engine may be given."""
        limit = self._limit.value if self._engine.wire.has_own_queue else self.slots
        return limit - (self.inflight - self._turns.queue.length)

    def _release(self) -> None:
        self._turns.release(self._free_capacity() if self.takes_turns else self.inflight)

    def _handle_full_queue(self, request: SidecarRequest, most: int) -> None:
        """In a full queue, the 429 goes to the tenant of lowest priority, and then with most waiting."""
        if self._turns.queue.length and self._engine.wire.has_own_queue and not self._limit.is_reached:
            self._limit.value += 1
            self._release()
            return
        refusal = HttpError(429, "queue_full", f"{most} requests are waiting already (batching.maxQueue).")
        if not self._turns.displace_for(self._runtime.tenant(request.tenant), refusal):
            raise refusal

    def leave(self, request: SidecarRequest) -> None:
        if request.ticket:
            self._turns.leave(request.ticket, request.tokens_used()[1])
        if request.admitted is not None:
            self.inflight -= 1
            self.queued_tokens -= request.queued_tokens
        if self._turns.queue.length:
            self._release()
        if request.queued_prompt:
            self.prompts.remove(request.queued_prompt, self._runtime.clock.now())
        if not request.is_accepted and request.prefix in self.prefixes:  # so nothing of it is cached
            self.prefixes.remove(request.prefix)

    def _not_ready(self) -> HttpError:
        return HttpError(503, "not_ready", f"The engine is {self._engine.phase}.")
