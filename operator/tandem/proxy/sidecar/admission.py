"""The admission stage: whether the engine takes requests, how many it is given, and how many may wait."""

import asyncio
from collections import deque
from time import monotonic
from typing import Final

from tandem.proxy import header_names
from tandem.proxy.prompt.tokens import estimate_tokens
from tandem.proxy.relay.errors import HttpError
from tandem.proxy.runtime import Runtime
from tandem.proxy.sidecar.engine_client import EngineClient
from tandem.proxy.sidecar.options import PodOptions
from tandem.proxy.sidecar.prompt_queue import PromptQueue
from tandem.proxy.sidecar.request import SidecarRequest
from tandem.proxy.sidecar.timings import EngineTimer
from tandem.state import Phase

SETTLE_SECONDS: Final = 2.0  # a draining pod takes requests this long, until routers and Services have heard
_PREFIXES_KEPT: Final = 64


class Admission:
    def __init__(self, runtime: Runtime, pod: PodOptions, engine: EngineClient) -> None:
        self._runtime, self._engine, self._is_prefill = runtime, engine, pod.role == "prefill"
        self.slots = pod.max_sequences or engine.wire.default_slots
        self.takes_turns = not engine.wire.has_own_queue
        self._turns = asyncio.Semaphore(self.slots)
        self.draining_since: float | None = None
        self.inflight = 0
        self.queued_tokens = 0  # on prefill, by estimate
        self.prompts, self.timer = PromptQueue(), EngineTimer()
        self.last_prefill = float("-inf")  # when the engine last answered as prefill, by the `AwakeClock`
        self.prefixes: deque[str] = deque(maxlen=_PREFIXES_KEPT)  # of the latest prompts, for other routers

    @property
    def running(self) -> int:
        sample = self._engine.sample
        if self._engine.wire.reports_one_node:
            return max(sample.running, self.inflight - max(sample.waiting, self.waiting))
        return sample.running

    @property
    def waiting(self) -> int:
        # The engine knows best when its memory holds fewer than its slots, but its metrics are a second old.
        sample = self._engine.sample
        return max(self.inflight - self.slots, min(sample.waiting, self.inflight - sample.running), 0)

    def check_open(self) -> None:
        if self._engine.phase != Phase.READY:
            raise self._not_ready()
        if self.draining_since is not None and monotonic() - self.draining_since > SETTLE_SECONDS:
            raise HttpError(503, "not_ready", "The engine is draining.")

    def enter(self, request: SidecarRequest) -> None:
        settings = self._runtime.settings
        most = (settings.prefill if self._is_prefill else settings.decode).max_queue
        waiting = self.waiting if self._engine.sample.waiting or self.inflight > self.slots else 0
        if waiting >= most and (waiting or self.inflight >= self.slots):
            raise HttpError(429, "queue_full", f"{most} requests are waiting already (batching.maxQueue).")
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
        """For an engine that must never be given more requests than it has slots."""
        await self._turns.acquire()
        request.has_turn = True
        # A request that has waited is still served in a drain or a stall, but not in a restart.
        if self._engine.phase != Phase.READY and self._engine.health.restart_requested is not None:
            raise self._not_ready()

    def leave(self, request: SidecarRequest) -> None:
        if request.has_turn:
            self._turns.release()
        if request.admitted is not None:
            self.inflight -= 1
            self.queued_tokens -= request.queued_tokens
        if request.queued_prompt:
            self.prompts.remove(request.queued_prompt, self._runtime.clock.now())
        if not request.is_accepted and request.prefix in self.prefixes:  # so nothing of it is cached
            self.prefixes.remove(request.prefix)

    def _not_ready(self) -> HttpError:
        return HttpError(503, "not_ready", f"The engine is {self._engine.phase}.")
