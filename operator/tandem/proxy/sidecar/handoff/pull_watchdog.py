"""Whether a decode request that should be pulling KV is stuck. No I/O.

An unstreamed request says nothing until its last token, and a busy engine queues requests for long. So
silence alone proves nothing, and the engine's gauges have to tell. Nor does a long wait for KV: the pair is
blamed only if nothing at all has come from its prefill in that time (inflow.py).
"""

from dataclasses import dataclass

from tandem.engines.wire import Sample

# What to do about a pull.
STUCK = "stuck"  # give it up, and blame the pair
UNSAFE = "unsafe"  # give it up: the blocks may have expired, or computing the prompt is quicker
SUSPECT = "suspect"  # retest the pair; if that fails, the pull is given up

_LEASES = 2  # how long an engine with no such gauges may take
_SLOW_PULL_DEADLINES = 8  # for a pull that does not end though KV comes from its prefill


class Pull:
    def __init__(self, sent: float, transfers: int, answers_at_once: bool) -> None:
        self.sent = sent
        self.transfers = transfers  # the engine's count at that time
        self.answers_at_once = answers_at_once  # as soon as it has the KV: a stream, or one token
        self.is_overtaken = False  # a later one has arrived, so this one is not merely in a backlog


@dataclass(frozen=True)
class Peer:
    stalled: bool = False
    gone: bool = False  # or restarted, or the pair is known to be broken
    moved: float = 0.0  # when KV last came from it


class PullWatchdog:
    def __init__(self) -> None:
        self._sample = Sample()
        self._read = 0.0
        self._worked_after = 0.0  # the last reading after which the engine made progress
        self._most_running = 0
        self._fetching: float | None = None  # since when some request has been waiting for KV
        self._no_transfer_ended: float | None = None  # ... and no transfer has ended
        self._only_fetching: float | None = None  # ... and none has been waiting for anything else

    @property
    def transfers(self) -> int:
        return self._sample.transfers.ended if self._sample.transfers else 0

    def observe(self, sample: Sample, asked: float) -> None:
        before = self.transfers
        if sample.progress > self._sample.progress:
            self._worked_after = self._read
        self._sample, self._read = sample, asked
        self._most_running = max(self._most_running, sample.running)
        may_be_full = 0 < sample.running == self._most_running
        fetching = sample.fetching > 0 and not (sample.fetching_includes_arrived and may_be_full)
        self._fetching = _since(self._fetching, fetching, asked)
        self._no_transfer_ended = _since(
            self._no_transfer_ended, fetching and self.transfers == before, asked
        )
        self._only_fetching = _since(
            self._only_fetching, fetching and sample.waiting <= sample.fetching, asked
        )

    def has_arrived(self, pull: Pull, lease: float) -> bool:
        if self._sample.transfers is None:  # or else the engine's own time-out has failed the request
            return not pull.answers_at_once and self._read - pull.sent > _LEASES * lease
        # A frozen engine shows no queue, and its count may have risen just before it got the request.
        is_working = self._worked_after > pull.sent
        return is_working and not self._sample.waiting and self.transfers > pull.transfers

    def diagnose(
        self, pull: Pull, peer: Peer, now: float, life: float, deadline: float, lease: float
    ) -> str | None:
        def lasted(since: float | None) -> float:
            return 0.0 if since is None else self._read - max(since, pull.sent)

        is_moving = peer.moved > pull.sent and self._read - peer.moved <= deadline
        if self._sample.transfers is None and not peer.stalled:  # it fails a pull of expired blocks itself
            overdue = pull.answers_at_once and now - pull.sent > _LEASES * lease and not is_moving
            return (STUCK if life > pull.sent else UNSAFE) if overdue else None
        # An engine renews the lease of a queued request, but only while it runs.
        if peer.stalled or now - max(life, pull.sent) > lease / 2:
            return UNSAFE
        if peer.gone and lasted(self._fetching) > 1.0:
            return UNSAFE
        is_left_behind = pull.answers_at_once and pull.is_overtaken
        waited = max(lasted(self._no_transfer_ended), lasted(self._only_fetching) if is_left_behind else 0.0)
        if is_moving:
            return UNSAFE if waited > _SLOW_PULL_DEADLINES * deadline else None
        if waited > deadline:
            return STUCK
        return SUSPECT if lasted(self._fetching) > deadline else None


def _since(since: float | None, holds: bool, now: float) -> float | None:
    if not holds:
        return None
    return now if since is None else since
