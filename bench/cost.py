"""Trials of what a contender spends: CPU for each request and each chunk, and memory."""

import sys
import time
from collections.abc import Generator
from dataclasses import dataclass

import uvloop
from prometheus_client.parser import text_string_to_metric_families

from bench import load
from bench.contenders import NO_RESUME, TANDEM, Engines, Front, start_contender
from bench.load import Load
from bench.rig import Rig, cpu_seconds, free_port, megabytes
from sandbox.process import SandboxError

Figures = dict[str, float]
Turns = Generator[None, None, Figures]  # a trial that yields the machine to the other contenders now and then
_CONNECTIONS = 16
_TURNS = 20
_STREAM_BODY = 1024  # bytes


def _start(
    rig: Rig,
    contender: str,
    members: int,
    *,
    handoff: bool,
    rate: float = 50,
    tenants: int = 0,
    is_endpoint: bool = False,
) -> tuple[Engines, Front]:
    decode = [free_port() for _ in range(members)]
    engines = Engines(
        decode,
        [free_port()] if handoff else [],
        sidecars=handoff or (tenants > 0 and not is_endpoint),
        tenants=tenants,
        is_endpoint=is_endpoint,
    )
    ports = ("--decode", *engines.decode, "--prefill", *engines.prefill)
    rig.start("engines", sys.executable, "-m", "bench.upstream", "--rate", rate, *ports)
    rig.wait(decode[-1] + 1, "/health")
    return engines, start_contender(contender, rig, engines)


def _check_handoffs(rig: Rig, engines: Engines, answered: int) -> None:
    """Serving on decode alone would look cheap."""
    for port in engines.prefill:
        if (seen := rig.get(port, "/counts").json()["requests"]) < answered:
            raise SandboxError(f"only {seen} of {answered} requests went through prefill")


def _journals(rig: Rig, front: Front) -> tuple[float, int]:
    """Their bytes, and how many streams are open. On a busy machine some have ended already."""
    families = text_string_to_metric_families(rig.get(front.ports[0] + 1, "/metrics").text)
    values = {sample.name: sample.value for family in families for sample in family.samples}
    return values["tandem_router_journal_bytes"], int(values["tandem_router_requests_inflight"])


def check_recording(contender: str, journal_bytes: float, streams: int) -> None:
    """Passing streams on unrecorded would look cheap. A journal holds a body and its prompt's longer ids."""
    if contender == TANDEM and journal_bytes < max(streams, 1) * 2 * _STREAM_BODY:
        raise SandboxError(f"the router keeps only {journal_bytes:.0f} bytes to resume {streams} streams")
    if contender == NO_RESUME and journal_bytes:
        raise SandboxError("the router records streams though resuming is off")


@dataclass(frozen=True)
class Requests:
    size: int
    count: int
    members: int = 8
    handoff: bool = False
    tenants: int = 0
    is_endpoint: bool = False

    def __call__(self, rig: Rig, contender: str, share: float) -> Turns:
        engines, front = _start(
            rig,
            contender,
            self.members,
            handoff=self.handoff,
            tenants=self.tenants,
            is_endpoint=self.is_endpoint,
        )
        pids, source = front.routers + front.sidecars, load.requests(self.size)
        if self.tenants:
            source = load.shared(source, self.tenants, self.members if self.is_endpoint else 0)
        turns = max(1, int(_TURNS * share))
        count = self.count // _TURNS * turns
        warm_up = Load(source, count // 5)
        uvloop.run(warm_up.run(front.ports[0], _CONNECTIONS))
        # CPU between its turns counts too, or work that is put off would be free.
        before, elapsed, answered = cpu_seconds(pids), 0.0, 0
        for _ in range(turns):
            yield
            run, started = Load(source, count // turns), time.monotonic()
            uvloop.run(run.run(front.ports[0], _CONNECTIONS))
            elapsed += time.monotonic() - started
            answered += run.answered
        spent = cpu_seconds(pids) - before
        _check_handoffs(rig, engines, warm_up.answered + answered)
        return {"cpu_us": spent * 1e6 / count, "per_second": count / elapsed, "lost": count - answered}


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
        journals: list[tuple[float, int]] = []

        def sample(received: int) -> None:
            samples.append((cpu_seconds(front.routers + front.sidecars), received, time.monotonic()))
            memory["router_mb"] = megabytes(front.routers[0])
            if front.sidecars:
                memory["sidecar_mb"] = max(map(megabytes, front.sidecars))
            if len(samples) == 2 and contender in (TANDEM, NO_RESUME):  # not before, as a scrape costs CPU
                journals.append(_journals(rig, front))

        # Between these two marks every stream is open, and none is being set up or ended.
        marks = dict.fromkeys((total // 4, total * 85 // 100), sample)
        run = Load(load.requests(_STREAM_BODY, tokens=chunks, stream=True), self.streams, dict(marks))
        uvloop.run(run.run(front.ports[0], self.streams))
        if len(samples) < 2:
            raise SandboxError(f"only {run.tokens} of {total} chunks arrived")
        _check_handoffs(rig, engines, run.answered)
        for journal_bytes, open_streams in journals:
            check_recording(contender, journal_bytes, open_streams)
        spent, received, elapsed = (last - first for first, last in zip(*samples, strict=True))
        lost = self.streams - run.answered + abs(total - run.tokens)
        return {"cpu_us": spent * 1e6 / received, "per_second": received / elapsed, "lost": lost} | memory
