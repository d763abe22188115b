"""Trials of what a contender spends: CPU for each request and each chunk, and memory."""

import sys
import time
from dataclasses import dataclass

import uvloop

from bench import load
from bench.contenders import START, Engines, Front
from bench.load import Load
from bench.rig import Rig, cpu_seconds, free_port, megabytes
from sandbox.process import SandboxError

Figures = dict[str, float]
_CONNECTIONS = 16


def _start(
    rig: Rig, contender: str, members: int, *, handoff: bool, rate: float = 50
) -> tuple[Engines, Front]:
    decode = [free_port() for _ in range(members)]
    engines = Engines(decode, [free_port()] if handoff else [], sidecars=handoff)
    ports = ("--decode", *engines.decode, "--prefill", *engines.prefill)
    rig.start("engines", sys.executable, "-m", "bench.upstream", "--rate", rate, *ports)
    rig.wait(decode[-1] + 1, "/health")
    return engines, START[contender](rig, engines)


def _check_handoffs(rig: Rig, engines: Engines, answered: int) -> None:
    """Serving on decode alone would look cheap."""
    for port in engines.prefill:
        if (seen := rig.get(port, "/counts").json()["requests"]) < answered:
            raise SandboxError(f"only {seen} of {answered} requests went through prefill")


@dataclass(frozen=True)
class Requests:
    size: int
    count: int
    members: int = 8
    handoff: bool = False

    def __call__(self, rig: Rig, contender: str, share: float) -> Figures:
        engines, front = _start(rig, contender, self.members, handoff=self.handoff)
        pids, count, source = (
            front.routers + front.sidecars,
            int(self.count * share),
            load.requests(self.size),
        )
        warm_up, run = Load(source, count // 5), Load(source, count)
        uvloop.run(warm_up.run(front.ports[0], _CONNECTIONS))
        spent, started = cpu_seconds(pids), time.monotonic()
        uvloop.run(run.run(front.ports[0], _CONNECTIONS))
        spent, elapsed = cpu_seconds(pids) - spent, time.monotonic() - started
        _check_handoffs(rig, engines, warm_up.answered + run.answered)
        return {"cpu_us": spent * 1e6 / count, "per_second": count / elapsed, "lost": count - run.answered}


@dataclass(frozen=True)
class Streams:
    streams: int
    rate: float  # chunks a second in each
    seconds: float
    members: int = 8
    handoff: bool = False

    def __call__(self, rig: Rig, contender: str, share: float) -> Figures:
        engines, front = _start(rig, contender, self.members, handoff=self.handoff, rate=self.rate)
        chunks = max(10, int(self.rate * self.seconds * share))
        total = chunks * self.streams
        samples: list[tuple[float, int, float]] = []
        memory: Figures = {}

        def sample(received: int) -> None:
            samples.append((cpu_seconds(front.routers + front.sidecars), received, time.monotonic()))
            memory["router_mb"] = megabytes(front.routers[0])
            if front.sidecars:
                memory["sidecar_mb"] = max(map(megabytes, front.sidecars))

        # Between these two marks every stream is open, and none is being set up or ended.
        marks = dict.fromkeys((total // 4, total * 85 // 100), sample)
        run = Load(load.requests(1024, tokens=chunks, stream=True), self.streams, dict(marks))
        uvloop.run(run.run(front.ports[0], self.streams))
        if len(samples) < 2:
            raise SandboxError(f"only {run.tokens} of {total} chunks arrived")
        _check_handoffs(rig, engines, run.answered)
        spent, received, elapsed = (last - first for first, last in zip(*samples, strict=True))
        lost = self.streams - run.answered + abs(total - run.tokens)
        return {"cpu_us": spent * 1e6 / received, "per_second": received / elapsed, "lost": lost} | memory
