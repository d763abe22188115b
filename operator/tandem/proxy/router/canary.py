"""The router's stages for a canary: choose a request's side, fall back to the stable one, and count both.

A conversation that a pod already holds stays on that pod's side. A new one goes by a hash of its first turn,
so routers agree without coordination. Where chance has taken the canary too far from its share, a few
new ones go against their hash, and then stay by the first rule.
"""

import logging
from math import exp, log
from typing import Final

from xxhash import xxh3_64_intdigest as digest

from tandem.proxy.metrics import Series
from tandem.proxy.prompt.hashes import Prompt
from tandem.proxy.request import STATUS_CLIENT_LEFT
from tandem.proxy.router import retry
from tandem.proxy.router.backend import Backend
from tandem.proxy.router.request import RouterRequest
from tandem.proxy.router.views import CANARY, EITHER, STABLE, Views
from tandem.proxy.runtime import Runtime
from tandem.state import Canary, CanaryTraffic, Latencies, SideTraffic

logger = logging.getLogger(__name__)

# How far a router lets the canary's count stray: the greater of a number of conversations and a share.
_MIN_SLACK: Final = 16
_SLACK: Final = 0.015
_SHORTEST: Final = 1e-4  # seconds
_NOT_ITS_FAULT: Final = (401, 429)  # a key file on its way, or a full queue


class _Latencies:
    def __init__(self) -> None:
        self.count = 0
        self.log_sum = self.log_squares = 0.0

    def add(self, seconds: float) -> None:
        value = log(max(seconds, _SHORTEST))
        self.count += 1
        self.log_sum += value
        self.log_squares += value * value

    def report(self) -> Latencies:
        return Latencies(self.count, self.log_sum, self.log_squares)


class _Side:
    def __init__(self) -> None:
        self.conversations = self.requests = self.errors = 0
        self.first_token, self.per_token, self.unstreamed = _Latencies(), _Latencies(), _Latencies()

    def time(self, request: RouterRequest, seconds: float) -> None:
        if not request.first_token:
            self.unstreamed.add(seconds / max(request.usage.completion, 1))
            return
        self.first_token.add(request.first_token - request.arrived)
        if request.later_tokens:
            self.per_token.add((request.last_token - request.first_token) / request.later_tokens)

    def report(self) -> SideTraffic:
        latencies = self.first_token.report(), self.per_token.report(), self.unstreamed.report()
        return SideTraffic(self.requests, self.errors, *latencies)


class CanarySplit:
    def __init__(self, runtime: Runtime, backend: Backend) -> None:
        self._runtime, self._backend = runtime, backend
        self._attempt = ""
        self._sides: dict[str, _Side] = {}
        totals, labels = runtime.metrics.totals, ("side",)
        totals("canary_conversations", "New ones, by the side that they were given.", labels, self._new)
        totals("canary_requests", "Requests that each side was sent first.", ("side", "outcome"), self._ended)
        runtime.metrics.gauges(
            "canary_latency_seconds", "Geometric means, since it began.", ("side", "measure"), self._means
        )

    def assign(self, request: RouterRequest, canary: Canary) -> None:
        views = self._backend.views()
        request.side = STABLE
        if canary.percent and _is_up(views, canary, request.adapter):
            self._follow(canary)
            request.side = _side_that_holds(request.prompt, views, canary) or self._place(request, canary)
            request.given_side = request.side

    def falls_back(self, request: RouterRequest, status: int) -> bool:
        """After an attempt has failed with this status: whether the stable side is to try."""
        views = self._backend.views()
        if request.side != CANARY or not views.only(STABLE, request.adapter).table.decode.pods:
            return False
        is_busy = not request.attempts or request.attempts[-1].failure in (retry.FULL, retry.UNAVAILABLE)
        request.side, request.canary_status = STABLE, 429 if is_busy else status
        # What went wrong there says nothing of the request, so it starts afresh.
        request.attempts, request.excluded, request.skip_prefill = [], [], False
        logger.info("request %s goes to the stable side: the canary gave %d", request.id.decode(), status)
        return True

    def end(self, request: RouterRequest, status: int, seconds: float) -> None:
        side, refused = self._sides.get(request.given_side), request.canary_status
        if side is None or not request.route.computes or refused in _NOT_ITS_FAULT:
            return
        if refused:  # a 4xx is the client's mistake, unless the stable side then answers
            has_failed = refused >= 500 or status < 400
        else:
            has_failed = status >= 500 or any(each.failure in retry.REPEATS_WORK for each in request.attempts)
        if has_failed or status != STATUS_CLIENT_LEFT:
            side.requests += 1
            side.errors += has_failed
        if status == 200 and not has_failed:
            side.time(request, seconds)

    def report(self) -> CanaryTraffic | None:
        canary = self._runtime.settings.canary
        if canary is None:
            return None
        self._follow(canary)
        return CanaryTraffic(canary.attempt, self._sides[STABLE].report(), self._sides[CANARY].report())

    def _follow(self, canary: Canary) -> None:
        if canary.attempt != self._attempt or not self._sides:
            self._attempt, self._sides = canary.attempt, {STABLE: _Side(), CANARY: _Side()}

    def _place(self, request: RouterRequest, canary: Canary) -> str:
        key = b"%d" % request.prompt.first_turn if request.prompt and request.prompt.size else request.id
        # The attempt is left out, so that a higher percent keeps all that the canary had.
        draw = digest(key + "".join(canary.revisions.values()).encode()) % 100
        side = CANARY if draw < canary.percent else STABLE
        count = self._sides[CANARY].conversations + self._sides[STABLE].conversations
        surplus = self._sides[CANARY].conversations - count * canary.percent / 100
        if abs(surplus) >= max(float(_MIN_SLACK), _SLACK * count):
            side = STABLE if surplus > 0 else CANARY
        self._sides[side].conversations += 1
        return side

    def _new(self) -> Series:
        return [((name,), float(side.conversations)) for name, side in self._sides.items()]

    def _ended(self) -> Series:
        return [
            ((name, outcome), float(count))
            for name, side in self._sides.items()
            for outcome, count in (("ok", side.requests - side.errors), ("error", side.errors))
        ]

    def _means(self) -> Series:
        return [
            ((name, measure), exp(each.log_sum / each.count))
            for name, side in self._sides.items()
            for measure, each in (
                ("first_token", side.first_token),
                ("per_token", side.per_token),
                ("unstreamed", side.unstreamed),
            )
            if each.count
        ]


def _is_up(views: Views, canary: Canary, adapter: str) -> bool:
    table = views.only(CANARY, adapter).table
    has_prefill = bool(table.prefill) or "prefill" not in canary.revisions
    return has_prefill and any(not pod.ejected for pod in table.decode.pods)


def _side_that_holds(prompt: Prompt | None, views: Views, canary: Canary) -> str:
    """Of the pod that was sent the conversation's latest turn."""
    if prompt is None:
        return EITHER
    index = (views.whole.decode if "decode" in canary.revisions else views.whole.prefill).index
    for at in range(len(prompt.hashes) - 1, -1, -1):
        if prompt.ends[at] < prompt.first_turn_end:
            break
        for holder in reversed(index.holders(prompt.hashes[at])):
            if side := views.sides.get(holder.boot, EITHER) if holder.boot else EITHER:
                return side
    return EITHER
