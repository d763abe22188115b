"""What is measured, and the targets that the results are held to."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

from bench import chats
from bench.chats import Chats
from bench.contenders import HAPROXY, NO_RESUME, RUST, SMG, TANDEM
from bench.cost import Figures, Requests, Streams, Turns
from bench.fairness import Fairness
from bench.rig import Rig
from bench.traces.scenarios import IDLE, SCENARIOS, Scenario
from bench.traces.trial import Traces
from bench.workload import Workload

EVERYONE = (TANDEM, *RUST, HAPROXY)
ROUTERS = (TANDEM, *RUST)
CONTENDERS = (TANDEM, NO_RESUME, *RUST, HAPROXY)

Results = dict[str, dict[str, list[Figures]]]  # by trial and contender, one entry for each round
Run = Callable[[Rig, str, float], Figures | Turns]


@dataclass(frozen=True)
class Trial:
    run: Run | Sequence[Run]  # several: one for each round
    contenders: Sequence[str] = EVERYONE
    rounds: int = 5

    def for_round(self, number: int) -> Run:
        return self.run if callable(self.run) else self.run[(number - 1) % len(self.run)]


_BUSY_CHATS = Workload(
    chats=160,
    seconds=30,
    system_prompts=16,
    think_seconds=1,
    turns=(3, 8),
    system=(1000, 2000),
    question=(40, 200),
    answer=(30, 90),
)
_SMALL_CHATS = Workload(
    chats=12,
    seconds=60,
    system_prompts=6,
    think_seconds=3,
    turns=(3, 5),
    system=(150, 250),
    question=(15, 40),
    answer=(8, 16),
)
_MIXED_PROMPTS = Workload(
    chats=50,
    seconds=120,  # any faster, and two cores are overloaded whatever the router does
    system_prompts=1,
    think_seconds=1,
    turns=(1, 1),
    system=(5, 5),
    question=(10, 40),
    answer=(20, 40),
    long_share=0.15,
    long_question=(500, 900),
)

TRIALS = {
    "requests-8k": Trial(Requests(8 << 10, 20_000)),
    "requests-128k": Trial(Requests(128 << 10, 6000)),
    "streams": Trial(Streams(200, rate=50, seconds=5), CONTENDERS),
    "handoff-requests": Trial(Requests(8 << 10, 20_000, members=1, handoff=True), ROUTERS),
    "handoff-streams": Trial(
        Streams(200, rate=50, seconds=5, members=1, handoff=True), (*ROUTERS, NO_RESUME)
    ),
    # As many chunks a second in all as with 200 streams, so that only the number of streams differs.
    "streams-2000": Trial(Streams(2000, rate=5, seconds=10)),
    "requests-20-members": Trial(Requests(8 << 10, 20_000, members=20), [TANDEM]),
    "requests-200-members": Trial(Requests(8 << 10, 20_000, members=200), [TANDEM]),
    "streams-20-members": Trial(Streams(200, rate=50, seconds=5, members=20), [TANDEM]),
    "streams-200-members": Trial(Streams(200, rate=50, seconds=5, members=200), [TANDEM]),
    "requests-100-tenants": Trial(Requests(8 << 10, 20_000, 2, tenants=100), [TANDEM]),
    "requests-1000-tenants": Trial(Requests(8 << 10, 20_000, 2, tenants=1000), [TANDEM]),
    "endpoint-20-models": Trial(Requests(8 << 10, 20_000, 20, tenants=100, is_endpoint=True), [TANDEM]),
    "endpoint-200-models": Trial(Requests(8 << 10, 20_000, 200, tenants=1000, is_endpoint=True), [TANDEM]),
    "fairness-llamacpp-uneven": Trial(Fairness("llamacpp", spread=6), [TANDEM], rounds=1),
    "fairness-llamacpp": Trial(Fairness("llamacpp"), [TANDEM], rounds=1),
    "fairness-vllm": Trial(Fairness("vllm"), [TANDEM], rounds=1),
    "chats": Trial(Chats(chats.simulated, _BUSY_CHATS), rounds=3),
    # The load cap was tuned on the seed above. Never tune on these.
    "chats-held-out": Trial([Chats(chats.simulated, _BUSY_CHATS, seed) for seed in range(101, 106)], ROUTERS),
    "chats-llamacpp": Trial(Chats(chats.llamacpp, _SMALL_CHATS), [TANDEM, HAPROXY], rounds=3),
    "mixed-llamacpp": Trial(
        [Chats(partial(chats.llamacpp, count=2, slots=8), _MIXED_PROMPTS, seed) for seed in (1, 2, 3)],
        [TANDEM, SMG, HAPROXY],
        rounds=3,
    ),
    "traces": Trial(Traces(), rounds=1),
}


@dataclass(frozen=True)
class Line:
    """One figure of one trial. The target bounds Tandem's value, divided by what `against` names."""

    title: str
    trial: str
    figure: str
    bound: float | None = None  # None: reported only
    against: Literal[
        "the best Rust router",
        "the best other",
        "round robin",
        "a tenth of the size",
        "the baseline",
        "resuming off",
        "",
    ] = "the best Rust router"
    smaller_trial: str = ""
    higher_is_better: bool = False
    baseline: str = ""  # the contender that "the baseline" stands for


def _scaled(title: str, trial: str, smaller: str) -> Line:
    return Line(title, trial, "cpu_us", 1.3, "a tenth of the size", smaller)


def _fair(engine: str) -> list[Line]:
    trial = f"fairness-{engine}"
    return [
        Line(f"Beside a flood, {engine}: p99 first token over its bound", trial, "light_of_bound", 1.0, ""),
        Line(
            f"Fair queue, {engine}: throughput, %", trial, "throughput_percent", 95, "", higher_is_better=True
        ),
    ]


def _on_trace(scenario: Scenario) -> list[Line]:
    name = scenario.name
    mean = Line(f"{name}: mean first token, ms", "traces", f"{name}: mean", 0.7, "the best other")
    if name.endswith(IDLE):  # too few requests for a p99, or to fill a cache
        return [replace(mean, bound=1.0)]
    return [
        mean,
        Line(f"{name}: p99, ms", "traces", f"{name}: p99", 1.0, "the best other"),
        Line(f"{name}: hits, % of one cache's", "traces", f"{name}: hits", 95, "", higher_is_better=True),
    ]


ROWS: Mapping[str, Sequence[Line]] = {
    "request-8k": [Line("CPU per 8 KB request, µs", "requests-8k", "cpu_us", 0.5)],
    "request-128k": [Line("CPU per 128 KB request, µs", "requests-128k", "cpu_us", 1.0)],
    "chunk": [Line("CPU per chunk, 200 streams, µs", "streams", "cpu_us", 1.0)],
    "handoff": [
        Line("Prefill/decode path: CPU per 8 KB request, µs", "handoff-requests", "cpu_us", 1.1),
        Line("Prefill/decode path: CPU per chunk, µs", "handoff-streams", "cpu_us", 1.5),
    ],
    "memory": [
        Line("Router memory, 200 streams, MB", "streams", "router_mb", 0.6),
        Line("Sidecar memory, 200 streams, MB", "handoff-streams", "sidecar_mb", 50, ""),
        Line("Router memory with resuming, 200 streams, MB", "streams", "router_mb", 1.15, "resuming off"),
    ],
    "scale": [
        _scaled("CPU per chunk, 2,000 streams, µs", "streams-2000", "streams"),
        _scaled("CPU per 8 KB request, 200 members, µs", "requests-200-members", "requests-20-members"),
        _scaled("CPU per chunk, 200 members, µs", "streams-200-members", "streams-20-members"),
    ],
    "tenants": [
        _scaled(
            "Router and sidecar: CPU per 8 KB request, 1,000 tenants, µs",
            "requests-1000-tenants",
            "requests-100-tenants",
        ),
        _scaled(
            "Endpoint: CPU per 8 KB request, 1,000 keys and 200 models, µs",
            "endpoint-200-models",
            "endpoint-20-models",
        ),
    ],
    "fairness": [line for each in ("llamacpp-uneven", "llamacpp", "vllm") for line in _fair(each)],
    "chats": [
        Line("Chats, simulator: cache hits, %", "chats", "hit_percent", 1.0, higher_is_better=True),
        Line("Chats, simulator: mean first token, ms", "chats", "first_token_ms", 0.5, "round robin"),
    ],
    "held-out": [
        Line("Held-out chats: cache hits, %", "chats-held-out", "hit_percent", 1.0, higher_is_better=True),
        Line("Held-out chats: mean first token, ms", "chats-held-out", "first_token_ms"),
    ],
    "llamacpp": [
        Line(
            "Chats, llama.cpp: cache hits, %", "chats-llamacpp", "hit_percent", 1.0, "round robin", "", True
        ),
        Line(
            "Chats, llama.cpp: mean first token, ms", "chats-llamacpp", "first_token_ms", 0.5, "round robin"
        ),
    ],
    "mixed": [
        Line(
            "Mixed prompts, llama.cpp: mean first token, ms",
            "mixed-llamacpp",
            "first_token_ms",
            None,
            "round robin",
        )
    ],
    "traces": [line for scenario in SCENARIOS for line in _on_trace(scenario)],
}


def against_baseline(lines: Sequence[Line], baseline: str) -> list[Line]:
    """For each line of CPU or memory, one that allows the checkout 10% more than the baseline."""
    costs = (line for line in lines if line.figure in ("cpu_us", "router_mb", "sidecar_mb"))
    return [
        replace(line, bound=1.1, against="the baseline", smaller_trial="", baseline=baseline)
        for line in costs
        if line.against != "resuming off"  # another line has its figure
    ]


def trials_for(lines: Sequence[Line]) -> list[str]:
    needed = {name for line in lines for name in (line.trial, line.smaller_trial)}
    return [name for name in TRIALS if name in needed]


@dataclass(frozen=True)
class Outcome:
    line: Line
    medians: dict[str, float]  # by contender
    value: float | None  # what the target bounds; None if a contender that it needs has no result
    lost: int  # requests and chunks, by Tandem, in all rounds
    failed: int  # rounds of Tandem's that gave no figures

    @property
    def met(self) -> bool | None:
        if self.lost or self.failed:
            return False
        if self.line.bound is None or self.value is None:
            return None
        return self.value >= self.line.bound if self.line.higher_is_better else self.value <= self.line.bound


def _medians(results: Results, trial: str, figure: str) -> dict[str, float]:
    rounds = results.get(trial, {})
    values = {name: [each[figure] for each in rounds[name] if figure in each] for name in rounds}
    return {name: statistics.median(each) for name, each in values.items() if each}


def total(rounds: Sequence[Figures], figure: str) -> int:
    return int(sum(each.get(figure, 0) for each in rounds))


def evaluate(line: Line, results: Results) -> Outcome:
    medians = _medians(results, line.trial, line.figure)
    base: float | None = 1.0
    if line.against in ("the best Rust router", "the best other"):
        others = (*RUST, HAPROXY) if line.against == "the best other" else RUST
        best = max if line.higher_is_better else min
        base = best(medians[name] for name in others) if medians.keys() >= set(others) else None
    elif line.against == "round robin":
        base = medians.get(HAPROXY)
    elif line.against == "resuming off":
        base = medians.get(NO_RESUME)
    elif line.against == "the baseline":
        base = medians.get(line.baseline)
    elif line.against == "a tenth of the size":
        base = _medians(results, line.smaller_trial, line.figure).get(TANDEM)
    value = medians[TANDEM] / base if TANDEM in medians and base else None
    rounds = [each for trial in trials_for([line]) for each in results.get(trial, {}).get(TANDEM, [])]
    return Outcome(line, medians, value, total(rounds, "lost"), total(rounds, "failed"))
