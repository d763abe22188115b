"""An engine's health, judged by its progress. No I/O: the `saw_` methods are told what happens.

| Phase | From | When |
| --- | --- | --- |
| starting | Any | A new run of the engine: it refused a connection, or its counters began again |
| ready | starting, stalled | It has made a token, for a client or for a probe |
| stalled | ready | It has been probed, and has made no progress for `stall_timeout` |
| stalled, with a restart requested | stalled | No progress for `restart_after` |
| | starting | No token within `startup_timeout` |

An idle engine is probed after a third of `stall_timeout`, so silence always means that work was asked for.
The silence of one data-parallel rank (ranks.py) counts as the engine's.
"""

import os

from tandem.engines.wire import Sample
from tandem.proxy.sidecar.ranks import PROBE_AFTER, PROBE_PAUSE, RankWatch
from tandem.state import Phase, Settings

_RESTART_WITHIN = 60.0  # if nobody has restarted the engine by then, nobody will
_GIVE_UP_AFTER = 5  # stall time-outs, where the engine is never restarted
_UNSTREAMED_FACTOR = 8  # times as long, while unstreamed requests may explain the silence


class Health:
    def __init__(self, now: float) -> None:
        self.error = ""  # the engine's last; it outlives the run, since it may be why the run ended
        self.restarts = 0
        self.restart_cause = ""
        self._begin_run(now)

    def _begin_run(self, now: float) -> None:
        self.boot = os.urandom(8).hex()
        self.began = self.life = now  # `life`: the last sign of life
        self.sample: Sample | None = None
        self.ranks = RankWatch()
        self.listening = False
        self.worked = False  # we have seen this run work
        self.probed: float | None = None  # when the first probe since the last sign of life was sent
        self.unstreamed_work = float("-inf")  # when requests that show no progress last ran
        self.next_probe = now
        self.restart_requested: float | None = None
        self.marked = False  # the kubelet is being asked for a restart

    def saw_work(self, now: float) -> None:
        self.saw_life(now)
        self.worked = self.listening = True
        self.error = ""

    def saw_life(self, now: float) -> None:
        self.life, self.probed = now, None

    def saw_unstreamed_work(self, now: float) -> None:
        """The engine may be at work on requests that show nothing until they end."""
        self.unstreamed_work = now

    def saw_sample(self, sample: Sample, now: float) -> None:
        last = self.sample
        if last and (sample.started != last.started or sample.progress < last.progress):
            self._begin_run(now)  # it was restarted between two readings
        elif last and sample.progress > last.progress and (self.worked or self._was_healthy):
            # Under a new sidecar a busy engine may leave the probe queued for long. The probe's own first
            # step must not count, though: it may be the one that kills the engine.
            self.saw_work(now)
        elif (last and sample.kv_usage != last.kv_usage) or (sample.progress and not self.has_served):
            # A long prefill moves nothing but KV use, and the time spent loading is no silence.
            self.saw_life(now)
        self.sample, self.listening = sample, True
        self.ranks.saw_reading(sample.ranks, now)

    @property
    def _was_healthy(self) -> bool:
        return self.has_served and not self.error

    def saw_exit(self, now: float) -> None:
        if self.listening:
            self._begin_run(now)

    def saw_start(self, now: float) -> None:
        self._begin_run(now)

    def saw_kill(self, now: float) -> None:
        """The kubelet has begun the restart. Left in place, the marker would kill the next run too."""
        if self.marked and not self.listening:
            self._begin_run(now)
        self.marked = False

    def sent_probe(self, now: float) -> None:
        if self.probed is None:
            self.probed = now

    def ended_probe(self, now: float) -> None:
        self.next_probe = now + PROBE_PAUSE

    def wants_probe(self, now: float, settings: Settings) -> bool:
        quiet = now - self.life >= settings.stall_timeout * PROBE_AFTER
        return now >= self.next_probe and self.restart_requested is None and (quiet or not self.worked)

    def silence(self, now: float, settings: Settings) -> float:
        """How long there has been no progress though some was asked for. An idle engine is not silent."""
        return max(self._own_silence(now, settings), self.ranks.longest_silence(settings)[0])

    def _no_progress(self, seconds: float, now: float, settings: Settings) -> str:
        silence, rank = self.ranks.longest_silence(settings)
        where = f" on data-parallel rank {rank}" if silence > self._own_silence(now, settings) else ""
        return f"no progress for {seconds:g}s{where}"

    def _own_silence(self, now: float, settings: Settings) -> float:
        if self.probed is None:
            return 0.0
        return min(now - self.life, now - self.probed + settings.stall_timeout * PROBE_AFTER)

    @property
    def has_served(self) -> bool:
        """Also true of an engine that hung before this sidecar started."""
        return self.worked or bool(self.sample and self.sample.progress)

    def phase(self, now: float, settings: Settings) -> str:
        stalled = self.has_served and self.silence(now, settings) >= settings.stall_timeout
        if stalled or self.restart_requested is not None:
            return Phase.STALLED
        return Phase.READY if self.worked else Phase.STARTING

    def detail(self, now: float, settings: Settings) -> str:
        phase = self.phase(now, settings)
        if phase == Phase.STALLED:
            stall = self._no_progress(settings.stall_timeout, now, settings)
            stall += f": {self.error}" if self.error else ""
            return stall if self.restart_requested is None else self.restart_cause
        return self.error if phase == Phase.STARTING else ""

    def should_abort_requests(self, now: float, settings: Settings) -> bool:
        """Whether the requests that are caught in the engine should be told so."""
        limit = settings.restart_after or settings.stall_timeout * _GIVE_UP_AFTER
        return self.restart_requested is not None or (
            self.has_served and self._is_overdue(limit, now, settings)
        )

    def may_be_working(self, now: float, settings: Settings) -> bool:
        """On requests that show nothing until they end. After the last, the probe still needs its time."""
        return now - self.unstreamed_work < settings.stall_timeout

    def _is_overdue(self, limit: float, now: float, settings: Settings) -> bool:
        factor = _UNSTREAMED_FACTOR if self.may_be_working(now, settings) else 1
        of_ranks, _ = self.ranks.longest_silence(settings, grace=settings.startup_timeout)
        return max(self._own_silence(now, settings), of_ranks) >= limit * factor

    def check_restart(self, now: float, settings: Settings) -> None:
        if self.restart_requested is not None:
            if now - self.restart_requested > _RESTART_WITHIN:
                self.restart_requested, self.marked, self.began = None, False, now
                self.life = max(self.life, now - settings.stall_timeout)
                self.ranks.ignore_silence_until(now - settings.stall_timeout)
            return
        if self.has_served:
            limit = max(settings.restart_after, settings.stall_timeout)
            if settings.restart_after and self._is_overdue(limit, now, settings):
                self.request_restart(self._no_progress(limit, now, settings), now)
        elif now - self.began >= settings.startup_timeout:
            self.request_restart(f"no token within startupTimeout ({settings.startup_timeout:g}s)", now)

    def request_restart(self, cause: str, now: float) -> None:
        self.restart_requested, self.marked = now, True
        self.restarts += 1
        self.restart_cause = f"{cause}: {self.error}" if self.error else cause
