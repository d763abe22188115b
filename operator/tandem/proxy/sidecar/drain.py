"""When a draining pod may let its engine go. No I/O."""

from dataclasses import dataclass

from tandem.state import Phase

SETTLE_SECONDS = 2.0  # requests are still taken this long, until routers and Services have heard


@dataclass(frozen=True)
class Work:
    engine_phase: str
    inflight: int
    lease_left: float = 0.0  # of the last blocks that prefill handed over
    blocks_pulled: bool = True  # a reading taken after that hand-off found the KV cache empty


def is_drained(work: Work, elapsed: float, timeout: float) -> bool:
    if work.engine_phase != Phase.READY or elapsed >= timeout:
        return True
    return elapsed >= SETTLE_SECONDS and not work.inflight and (work.blocks_pulled or work.lease_left <= 0)
