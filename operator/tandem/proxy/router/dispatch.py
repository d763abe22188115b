"""The router's stages that choose a pod: schedule, wait, retry, and record the result.

The rules are in scheduler.py, retry.py and ejection.py. This applies them to one service's pods.
"""

import logging
from time import monotonic
from typing import Final

from tandem.proxy.pod import Pod
from tandem.proxy.relay.errors import REFUSAL_HEADER, RETRY_HEADER, HttpError, UpstreamError
from tandem.proxy.relay.headers import Headers
from tandem.proxy.router import adapters, retry, scheduler
from tandem.proxy.router.backend import Backend
from tandem.proxy.router.request import RouterRequest
from tandem.proxy.router.scheduler import Decision, Snapshot
from tandem.proxy.runtime import Runtime

log = logging.getLogger(__name__)

_HOLD_SECONDS: Final = 3.0  # with no usable pod: long enough for a sidecar to restart


class Dispatcher:
    def __init__(self, runtime: Runtime, backend: Backend) -> None:
        self._runtime, self._backend, counter = runtime, backend, runtime.metrics.counter
        self._ejector, self._backlog = backend.ejector, backend.backlog
        self._retries = counter("retries", "Attempts made again on another member.", "reason")
        self._dispatches = counter("dispatches", "Prompts sent to decode, by prefill choice.", "prefill")
        self._queried = counter("prefix_query_tokens", "Prompt tokens placed, by estimate.")
        self._hit = counter("prefix_hit_tokens", "Of those, already sent to the chosen decode member.")

    # Schedule.

    def schedule(self, request: RouterRequest) -> Decision | None:
        """None if the request has to wait."""
        if (self._backlog.length or request.was_held) and _takes_turns(request):
            return None
        return self.choose(request)

    async def wait_and_schedule(self, request: RouterRequest) -> Decision:
        while True:
            if not self._has_pod_for(request):
                await self._wait_for_pod(request)
            if _takes_turns(request):
                if not (request.was_held or request.attempts) and self._backlog.is_full:
                    raise HttpError(429, "queue_full", "Too many requests are waiting (batching.maxQueue).")
                await self._backlog.wait_for_turn(is_retry=bool(request.attempts))
            if decision := self.choose(request):
                return decision

    async def _wait_for_pod(self, request: RouterRequest) -> None:
        settings, needs_any = self._runtime.settings, not (request.excluded or request.holder)
        seconds = max(_HOLD_SECONDS, settings.wake_timeout if needs_any else 0.0)
        limit = settings.max_held - self._backlog.length
        backend = self._backend
        if not adapters.is_absent(request, backend):
            await backend.queue.wait(
                lambda: self._has_pod_for(request) or adapters.is_absent(request, backend), seconds, limit
            )
        if adapters.is_absent(request, backend):
            raise HttpError(404, "model_not_found", "No engine has this adapter; `tandem status` says why.")
        if not self._has_pod_for(request):
            who = "No engine with this adapter is" if request.adapter else "No engine is"
            who = "The engine that holds this response is not" if request.holder else who
            raise HttpError(503, "no_engine", f"{who} ready; `tandem status` says why.")
        request.was_held = needs_any

    def choose(self, request: RouterRequest) -> Decision | None:
        snapshot, prompt = self.view(request), request.prompt
        snapshot.now = monotonic()
        excluded = self._avoided(request) if request.holder or request.suspicion else request.excluded
        decision = scheduler.schedule(snapshot, prompt, excluded, skip_prefill=request.skip_prefill)
        if decision:
            scheduler.record_load(snapshot, decision)
            if decision.prefill_choice:
                self._dispatches[decision.prefill_choice,] += 1
            if self._backend.traffic and decision.uncached_tokens and not request.is_metered:
                request.is_metered = True
                self._backend.traffic.saw_prompt(decision.uncached_tokens)
            if request.route.computes and not self._ejector.is_idle:
                self._ejector.sent(decision.decode, request.suspicion, monotonic())
        return decision

    def view(self, request: RouterRequest) -> Snapshot:
        return self._backend.views().best(request.side, request.adapter)

    def _avoided(self, request: RouterRequest) -> list[Pod]:
        """A request's one retry should not go to a second pod that fails everything."""
        pods, failing = self.view(request).table.decode.pods, self._ejector.failing()
        allowed = [pod for pod in pods if _may_go_to(request, pod)]
        wanted = {pod for pod in allowed if pod not in failing} or set(allowed)
        return [pod for pod in pods if pod not in wanted]

    def _has_pod_for(self, request: RouterRequest) -> bool:
        return any(_may_go_to(request, pod) for pod in self.view(request).table.decode.pods)

    # Record.

    def accepted(self, request: RouterRequest, decision: Decision) -> None:
        if prompt := request.prompt:
            scheduler.record_prompt(self._backend.views().whole, prompt, decision)
            self._queried[()] += prompt.tokens
            self._hit[()] += decision.cached_tokens
        if request.route.computes and not self._ejector.is_idle:
            self._ejector.succeeded(decision.decode, request.suspicion, monotonic())

    def end_attempt(self, decision: Decision) -> None:
        decision.decode.load = max(decision.decode.load - 1, 0)
        if self._backlog.length:
            self._backlog.release()

    def end(self, request: RouterRequest) -> None:
        if request.suspicion:
            self._ejector.dismiss(request.suspicion)

    # Retry. Each of the first two notes why the last attempt failed, and says whether there is another.

    def retry_after_error(self, request: RouterRequest, error: UpstreamError) -> bool:
        return self._retry(request, retry.reason_for_error(error), has_answer=False)

    def retry_after_answer(self, request: RouterRequest, status: int, headers: Headers) -> bool:
        attempt, refusal, now = request.attempts[-1], headers.get(REFUSAL_HEADER), monotonic()
        reason = retry.reason_for_answer(status, refusal, headers.get(RETRY_HEADER), attempt.state)
        if status == 404 and not refusal and adapters.was_sent_blindly(request):
            self._backend.note_missing(attempt.member, request.adapter)
            reason = retry.NO_ADAPTER
        if reason == retry.FULL and request.was_held and _takes_turns(request):
            request.attempts.pop()
            self._backlog.saw_full_pod()
            return True
        if request.route.computes and retry.is_decodes_fault(reason, refusal):
            self.end(request)
            request.suspicion = self._ejector.failed(attempt.member, now - attempt.began, now)
        return reason is not None and self._retry(request, reason, has_answer=True)

    def may_be_poison(self, request: RouterRequest) -> bool:
        """Whether a client's own retry could take a request that has failed an engine to others."""
        has_failed = any(attempt.failure in retry.REPEATS_WORK for attempt in request.attempts)
        return has_failed and len(self._backend.decode_members()) > 1

    def _retry(self, request: RouterRequest, reason: str, *, has_answer: bool) -> bool:
        attempt = request.attempts[-1]
        attempt.failure = reason
        self.end(request)  # the retry failed too, so the earlier pod is not blamed
        request.skip_prefill |= reason in retry.SKIPS_PREFILL
        if reason in retry.SUSPENDS:
            self._backend.members.suspend(attempt.member)
        if reason in retry.EXCLUDES:
            request.excluded.append(attempt.member)
            if has_answer and not self._has_pod_for(request):
                return False  # the pod's own 429 or error tells the client more than a wait would
        if not self._backend.retry_budget.allows([each.failure for each in request.attempts]):
            return False
        self._retries[reason,] += 1
        log.info("request %s is retried: %s", request.id.decode(), reason)
        return True


def _may_go_to(request: RouterRequest, pod: Pod) -> bool:
    return pod not in request.excluded and (request.holder is None or request.holder is pod)


def _takes_turns(request: RouterRequest) -> bool:
    """The backlog counts free slots on all pods, so it is for requests that can use any."""
    return request.route.computes and not (request.excluded or request.holder)
