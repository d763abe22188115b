"""What happened in a soak, and whether that meets the targets. No I/O."""

import statistics
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum


class Outcome(StrEnum):
    ANSWERED = "answered"
    BROKEN = "broken"  # right tokens, then an error event
    FAILED = "failed"  # any other end
    WRONG = "wrong"
    HUNG = "hung"


@dataclass(frozen=True)
class Request:
    id: str
    outcome: Outcome
    detail: str = ""


@dataclass
class Fault:
    kind: str
    role: str
    pod: str
    restarts_engine: bool
    seconds_to_leave: float | None = None  # until no router would choose the engine
    seconds_to_recover: float | None = None
    caught: set[str] = field(default_factory=set)  # ids of the requests that its engine died with


@dataclass(frozen=True)
class Summary:
    sent: int
    outcomes: Counter[Outcome]
    unexcused: list[Request]
    false_restarts: dict[str, int]
    unrecovered: list[Fault]

    @property
    def met(self) -> bool:
        quiet = not (self.unexcused or self.false_restarts or self.unrecovered)
        return quiet and self.outcomes[Outcome.ANSWERED] > 0


def summarise(requests: Sequence[Request], faults: Sequence[Fault], restarts: Mapping[str, int]) -> Summary:
    """`restarts` is the last count seen of each pod's engine container."""
    caught = {request for fault in faults if fault.role == "decode" for request in fault.caught}
    earned = Counter(fault.pod for fault in faults if fault.restarts_engine)
    return Summary(
        sent=len(requests),
        outcomes=Counter(request.outcome for request in requests),
        unexcused=[
            request
            for request in requests
            if request.outcome != Outcome.ANSWERED
            and not (request.outcome == Outcome.BROKEN and request.id in caught)
        ],
        false_restarts=dict(Counter(restarts) - earned),
        unrecovered=[fault for fault in faults if fault.seconds_to_recover is None],
    )


def markdown(summary: Summary, faults: Sequence[Fault]) -> str:
    counts = summary.outcomes
    wrong, hung = counts[Outcome.WRONG], counts[Outcome.HUNG]
    excused = summary.sent - counts[Outcome.ANSWERED] - len(summary.unexcused)
    lines = [
        "| Measure | Count | Target |",
        "| --- | --: | --: |",
        f"| Requests sent | {summary.sent} | |",
        f"| Streams whose own engine died after the first byte | {excused} | |",
        f"| Other failures | {len(summary.unexcused) - wrong - hung} | 0 |",
        f"| Wrong answers | {wrong} | 0 |",
        f"| Hung requests | {hung} | 0 |",
        f"| False restarts | {sum(summary.false_restarts.values())} | 0 |",
        f"| Faults not recovered from | {len(summary.unrecovered)} | 0 |",
        "",
        "| Fault | Times | Out of rotation, median / most | Ready again, median / most |",
        "| --- | --: | --: | --: |",
    ]
    for kind in sorted({fault.kind for fault in faults}):
        alike = [fault for fault in faults if fault.kind == kind]
        left = _spread([fault.seconds_to_leave for fault in alike])
        recovered = _spread([fault.seconds_to_recover for fault in alike])
        lines.append(f"| {kind} | {len(alike)} | {left} | {recovered} |")
    lines.append("")
    lines += [f"- {each.outcome} request {each.id}: {each.detail}" for each in summary.unexcused[:20]]
    lines += [f"- {count} false restarts of {pod}" for pod, count in summary.false_restarts.items()]
    lines += [f"- no recovery from: {fault.kind}, {fault.pod}" for fault in summary.unrecovered]
    return "\n".join(lines)


def _spread(seconds: Sequence[float | None]) -> str:
    known = [each for each in seconds if each is not None]
    return f"{statistics.median(known):.1f} / {max(known):.1f} s" if known else ""
