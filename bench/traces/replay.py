"""A trace through Tandem's own scheduler and sidecars' queues, in virtual time. It takes seconds."""

import heapq
import itertools
import random
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal, NamedTuple

from msgspec.structs import replace

from bench.traces import model
from bench.traces.trace import BLOCK_BYTES, Arrival
from tandem.proxy.pod import Pod
from tandem.proxy.prompt.hashes import Prompt, read_prompt, read_summary
from tandem.proxy.router import scheduler
from tandem.proxy.router.table import Table
from tandem.proxy.sidecar.prompt_queue import PromptQueue
from tandem.state import MemberState, Phase, Settings

_POLL_SECONDS = 0.25


class Served(NamedTuple):
    first_token: float  # in seconds
    cached_tokens: int
    engine: int


class _Member:
    """An engine and its sidecar."""

    def __init__(self, number: int, speed: float, blocks: int) -> None:
        self.number, self.engine, self.queue = number, model.Engine(speed, blocks), PromptQueue()
        self.inflight = 0
        self.summaries: deque[bytes] = deque(maxlen=64)


class _Router:
    def __init__(self, members: Sequence[_Member]) -> None:
        self.members = {Pod(f"192.0.2.{member.number}:8000"): member for member in members}
        for pod, member in self.members.items():
            pod.state, pod.reachable = MemberState(boot=str(member.number), phase=Phase.READY), True
        self.snapshot = scheduler.Snapshot(
            Table(self.members), scheduler.History(), scheduler.History(), Settings()
        )
        self.known: dict[Pod, set[bytes]] = {pod: set() for pod in self.members}


class Replay:
    """`predicts=False` has sidecars of the first release, so that routers go by counts of requests.

    `evictions` is what routers learn of those: nothing, the engines' counters, or each block as it goes.
    The last is the most that KV events could tell them.
    """

    def __init__(
        self,
        speeds: Sequence[float],
        *,
        routers: int = 2,
        predicts: bool = True,
        evictions: Literal["unknown", "counted", "exact"] = "counted",
        blocks: int = model.BLOCKS,
        seed: int = 1,
    ) -> None:
        members = [_Member(number, speed, blocks) for number, speed in enumerate(speeds)]
        self._routers = [_Router(members) for _ in range(routers)]
        self._predicts, self._evictions, self._random = predicts, evictions, random.Random(seed)
        self._events: list[tuple[float, int, Callable[[], None]]] = []
        self._order, self._now = itertools.count(), 0.0
        self._served: list[Served] = []

    def run(self, trace: Sequence[tuple[float, Arrival]]) -> list[Served]:
        for router in self._routers:
            for pod in router.members:
                self._at(0.0, partial(self._poll, router, pod))
        for time, arrival in trace:
            self._at(time, partial(self._send, arrival, read_prompt(bytearray(arrival.body()))))
        while len(self._served) < len(trace):
            self._now, _, event = heapq.heappop(self._events)
            event()
        return self._served

    def _at(self, time: float, event: Callable[[], None]) -> None:
        heapq.heappush(self._events, (time, next(self._order), event))

    def _poll(self, router: _Router, pod: Pod) -> None:
        member, history = router.members[pod], router.snapshot.decode
        work = member.queue.report(self._now) if self._predicts else None
        state = MemberState(boot=pod.state.boot, phase=Phase.READY, inflight=member.inflight, prompts=work)
        if self._predicts and self._evictions == "counted":
            engine = member.engine
            state = replace(state, cache_tokens=engine.cache_tokens, written_tokens=engine.written_tokens)
        pod.take_report(state, 0, self._now)
        if member.summaries and member.summaries[-1] not in router.known[pod]:
            for summary in member.summaries:
                if summary not in router.known[pod]:
                    history.index.learn(read_summary(summary), state.boot)
            router.known[pod] = set(member.summaries)
        self._at(self._now + _POLL_SECONDS * self._random.uniform(0.8, 1.2), partial(self._poll, router, pod))

    def _send(self, arrival: Arrival, prompt: Prompt) -> None:
        router = self._random.choice(self._routers)
        snapshot, now = router.snapshot, self._now
        snapshot.now = now
        snapshot.decode.follow(snapshot.table.decode.pods, snapshot.settings)
        if self._evictions == "exact":
            _forget_exactly(router, arrival, prompt)
        decision = scheduler.schedule(snapshot, prompt)
        assert decision
        scheduler.record_load(snapshot, decision)
        member = router.members[decision.decode]
        member.inflight += 1
        member.summaries.append(prompt.summary())
        queued = member.queue.add(decision.uncached_tokens, now, is_timed=True)
        first, cached = member.engine.take(arrival.hash_ids, arrival.input_length, now)
        self._served.append(Served(first - now, cached, member.number))

        def answer() -> None:
            member.queue.saw_first_token(queued, first)
            scheduler.record_prompt(snapshot, prompt, decision)

        def end() -> None:
            member.inflight -= 1
            decision.decode.load = max(decision.decode.load - 1, 0)

        self._at(first, answer)
        self._at(first + arrival.output_length * model.STEP_SECONDS, end)


def _forget_exactly(router: _Router, arrival: Arrival, prompt: Prompt) -> None:
    caches = {pod.state.boot: member.engine.cache for pod, member in router.members.items()}
    index, blocks = router.snapshot.decode.index, arrival.hash_ids
    for prefix, end in zip(prompt.hashes, prompt.ends, strict=True):
        block = blocks[min(max(end // BLOCK_BYTES - 1, 0), len(blocks) - 1)]
        index._young[prefix] = tuple(each for each in index.holders(prefix) if block in caches[each.boot])
        index._old.pop(prefix, None)
