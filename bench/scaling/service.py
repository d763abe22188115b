"""A service on paper, in virtual time: modelled engines, with Tandem's own meters and scaler.

Prefill computes one prompt at a time. A decode step takes longer with each request in the batch, and with
each token of their contexts. Prompts go to the engine that is free first, and answers to the smallest batch.
"""

import heapq
import itertools
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Final

from bench.scaling.azure import Request
from tandem.proxy.router.traffic import TrafficMeter
from tandem.proxy.sidecar.prompt_queue import PromptQueue
from tandem.proxy.sidecar.timings import EngineTimer
from tandem.state import MemberState, MemberView, Phase, RouterState, Targets

ROLES: Final = ("prefill", "decode")
Sizes = Mapping[str, int]
Control = Callable[[RouterState, float], Sizes]  # asked once a second


@dataclass(frozen=True)
class Hardware:
    prompt_tokens_per_second: float = 8000
    prompt_seconds: float = 0.02  # for each, whatever its length
    transfer_seconds: float = 0.03
    transfer_tokens_per_second: float = 100_000
    step_seconds: float = 0.015
    step_seconds_per_request: float = 0.0004
    step_seconds_per_token: float = 1e-7
    slots: int = 256
    start_seconds: float = 180


@dataclass
class Outcome:
    first_tokens: list[float]  # by request, as is the next
    per_token: list[float]
    replica_seconds: float = 0.0  # starting and draining ones too
    sizes: list[Sizes] = field(default_factory=list)  # for each second

    def share(self, targets: Targets) -> float:
        both = zip(self.first_tokens, self.per_token, strict=True)
        return sum(a <= targets.first_token and b <= targets.per_token for a, b in both) / len(self.per_token)


class _Engine:
    def __init__(self, name: str, role: str, ready_at: float) -> None:
        self.name, self.role, self.ready_at = name, role, ready_at
        self.is_draining = False
        self.inflight = 0
        self.queue, self.timer = PromptQueue(), EngineTimer()
        # On prefill.
        self.free_at, self.queued_tokens = 0.0, 0
        # On decode. Each request of the batch is kept with the step that is its last.
        self.batch: list[tuple[float, int, float]] = []
        self.waiting: deque[int] = deque()
        self.context = self.version = 0
        self.steps = self.stepped_at = self.tokens = self.token_seconds = 0.0


class PaperService:
    def __init__(self, requests: Sequence[Request], targets: Targets, hardware: Hardware) -> None:
        self._requests, self._hardware, self._traffic = requests, hardware, TrafficMeter(targets, 0.0)
        self._pools: dict[str, list[_Engine]] = {role: [] for role in ROLES}
        self._serving: dict[str, list[_Engine]] = {}
        self._events: list[tuple[float, int, Callable[[], None]]] = []
        self._order, self._now, self._arrived, self._ended = itertools.count(), 0.0, 0, 0
        self._outcome = Outcome([0.0] * len(requests), [0.0] * len(requests))

    def run(self, first: Sizes, control: Control, *, is_measured: bool = True) -> Outcome:
        self._resize(first, ready_at=0.0)
        self._at(0.0, partial(self._tick, control, is_measured))
        self._at(self._requests[0].time, self._arrive)
        while self._ended < len(self._requests):
            self._now, _, event = heapq.heappop(self._events)
            event()
        return self._outcome

    def _at(self, time: float, event: Callable[[], None]) -> None:
        heapq.heappush(self._events, (time, next(self._order), event))

    # Pools.

    def _tick(self, control: Control, is_measured: bool) -> None:
        if self._arrived < len(self._requests):
            sizes = control(self._state() if is_measured else RouterState(), self._now)
            self._resize(sizes, self._now + self._hardware.start_seconds)
            self._outcome.sizes.append(sizes)
            self._outcome.replica_seconds += sum(map(len, self._pools.values()))
            self._at(self._now + 1, partial(self._tick, control, is_measured))

    def _resize(self, sizes: Sizes, ready_at: float) -> None:
        for role, pool in self._pools.items():
            kept = [engine for engine in pool if not engine.is_draining]
            for engine in kept[sizes[role] :]:
                engine.is_draining = True
            pool += [
                _Engine(f"{role}-{next(self._order)}", role, ready_at) for _ in range(sizes[role] - len(kept))
            ]
            pool[:] = [engine for engine in pool if engine.inflight or not engine.is_draining]
            self._serving[role] = [
                each for each in pool if each.ready_at <= self._now and not each.is_draining
            ]

    def _state(self) -> RouterState:
        self._traffic.fade(self._now)
        views = [
            MemberView(reachable=True, state=self._member(each))
            for role in ROLES
            for each in self._serving[role]
        ]
        inflight = self._arrived - self._ended
        return RouterState(
            inflight=inflight, requests=self._arrived, members=tuple(views), traffic=self._traffic.report()
        )

    def _member(self, engine: _Engine) -> MemberState:
        self._advance(engine)
        engine.timer.follow_steps(len(engine.batch), round(engine.tokens), engine.token_seconds, self._now)
        return MemberState(
            pod=engine.name,
            role=engine.role,
            phase=Phase.READY,
            inflight=engine.inflight,
            running=len(engine.batch),
            waiting=len(engine.waiting),
            queued_tokens=engine.queued_tokens,
            slots=self._hardware.slots,
            prompts=engine.queue.report(self._now),
            timings=engine.timer.report(self._now, is_for_targets=True),
        )

    # A request's way.

    def _arrive(self) -> None:
        number, now, hardware = self._arrived, self._now, self._hardware
        self._arrived += 1
        if self._arrived < len(self._requests):
            self._at(self._requests[self._arrived].time, self._arrive)
        tokens, engine = (
            self._requests[number].prompt,
            min(self._serving["prefill"], key=lambda each: each.free_at),
        )
        self._traffic.saw_prompt(tokens)
        has_waited, queued = not engine.queue.is_empty, engine.queue.add(tokens, now, is_timed=True)
        engine.inflight += 1
        engine.queued_tokens += tokens
        engine.free_at = (
            max(engine.free_at, now) + hardware.prompt_seconds + tokens / hardware.prompt_tokens_per_second
        )

        def computed() -> None:
            engine.inflight -= 1
            engine.queued_tokens -= tokens
            engine.queue.saw_first_token(queued, self._now)
            engine.timer.saw_prompt(tokens, self._now - now, self._now, has_waited=has_waited)
            self._transfer(number)

        self._at(engine.free_at, computed)

    def _transfer(self, number: int) -> None:
        tokens, engine = (
            self._requests[number].prompt,
            min(self._serving["decode"], key=lambda each: each.inflight),
        )
        seconds = self._hardware.transfer_seconds + tokens / self._hardware.transfer_tokens_per_second
        engine.inflight += 1
        engine.timer.saw_transfer(tokens, seconds, self._now)

        def arrived() -> None:
            self._advance(engine)
            engine.waiting.append(number)
            self._fill(engine)

        self._at(self._now + seconds, arrived)

    def _fill(self, engine: _Engine) -> None:
        while engine.waiting and len(engine.batch) < self._hardware.slots:
            number = engine.waiting.popleft()
            request = self._requests[number]
            self._outcome.first_tokens[number] = self._now - request.time
            heapq.heappush(engine.batch, (engine.steps + request.answer - 1, number, self._now))
            engine.context += request.prompt + request.answer // 2
        engine.version += 1
        if engine.batch:
            left = max(engine.batch[0][0] - engine.steps, 0) * self._step(engine)
            self._at(self._now + left, partial(self._finish, engine, engine.version))

    def _finish(self, engine: _Engine, version: int) -> None:
        if version != engine.version:
            return
        self._advance(engine)
        _, number, began = heapq.heappop(engine.batch)
        request = self._requests[number]
        engine.context -= request.prompt + request.answer // 2
        engine.inflight -= 1
        self._ended += 1
        self._outcome.per_token[number] = (self._now - began) / max(request.answer - 1, 1)
        self._traffic.saw_stream(began - request.time, request.answer - 1, self._now - began)
        self._fill(engine)

    def _advance(self, engine: _Engine) -> None:
        passed, engine.stepped_at = self._now - engine.stepped_at, self._now
        steps = passed / self._step(engine)
        engine.steps += steps
        engine.tokens += steps * len(engine.batch)
        engine.token_seconds += passed * len(engine.batch)

    def _step(self, engine: _Engine) -> float:
        hardware = self._hardware
        growing = (
            len(engine.batch) * hardware.step_seconds_per_request
            + engine.context * hardware.step_seconds_per_token
        )
        return hardware.step_seconds + growing
