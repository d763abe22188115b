"""Ejects a decode pod that fails requests which other pods serve. No I/O.

Such a pod answers at once, so its load is zero and it would draw nearly all requests. An engine also answers
5xx to some mistakes of a client's, so a failure is only a suspicion until the request's retry has gone well.

| State | Gets | Leaves it |
| --- | --- | --- |
| Serving | Its share | After 3 confirmed failures with no success between, if another pod is serving |
| Ejected | Nothing | After its back-off: 1 s, doubling to 30 s |
| On trial | One request | With that request it is ejected again |

Any success, or a restart of its engine, makes it a serving pod.
"""

import logging
from collections.abc import Callable, Sequence
from typing import Final

from tandem.proxy.pod import Pod

log = logging.getLogger(__name__)

REASON: Final = "it fails requests that other engines then serve"

_FAILURES: Final = 3
_FIRST_BACKOFF: Final = 1.0
_LAST_BACKOFF: Final = 30.0
_FORGET_AFTER: Final = 300.0
# An unstreamed retry may take minutes. One that has run this long has not failed as the first try did.
_OUTLASTS_SECONDS: Final = 3.0
_OUTLASTS_FACTOR: Final = 2.0


class _Record:
    """One run of an engine that has failed a request lately."""

    def __init__(self, boot: str) -> None:
        self.boot = boot
        self.successes = 0
        self.is_failing = False  # its last request failed, whoever was at fault
        self.confirmed = 0  # since its last success
        self.is_out = False  # ejected or on trial
        self.backoff = _FIRST_BACKOFF
        self.until = 0.0  # the end of its back-off, or the time of its last failure


class Suspicion:
    def __init__(self, pod: Pod, record: _Record, seconds: float) -> None:
        self.pod, self.record, self.successes = pod, record, record.successes
        self.seconds = seconds  # that the failure took
        self.retry_pod: Pod | None = None
        self.due = 0.0


class Ejector:
    def __init__(self, serving: Callable[[], Sequence[Pod]], on_change: Callable[[], None]) -> None:
        self._serving, self._on_change = serving, on_change
        self._records: dict[Pod, _Record] = {}
        self._pending: set[Suspicion] = set()
        self.ejections = 0

    @property
    def is_idle(self) -> bool:
        """No pod has failed lately, so callers need to report only failures."""
        return not self._records

    def is_out(self, pod: Pod) -> bool:
        return pod in self._records and self._records[pod].is_out

    def failing(self) -> list[Pod]:
        return [pod for pod, record in self._records.items() if record.is_failing]

    def sent(self, pod: Pod, suspicion: Suspicion | None, now: float) -> None:
        """`suspicion` is that of the request's earlier try."""
        if self.is_out(pod) and not pod.ejected:
            self._eject(pod, self._records[pod], now)
        if suspicion:
            suspicion.retry_pod = pod
            suspicion.due = now + max(_OUTLASTS_SECONDS, _OUTLASTS_FACTOR * suspicion.seconds)
            self._pending.add(suspicion)

    def failed(self, pod: Pod, seconds: float, now: float) -> Suspicion:
        record = self._records.setdefault(pod, _Record(pod.state.boot))
        record.is_failing, record.until = True, max(record.until, now) if not pod.ejected else record.until
        return Suspicion(pod, record, seconds)

    def succeeded(self, pod: Pod, suspicion: Suspicion | None, now: float) -> None:
        if record := self._records.get(pod):
            record.successes += 1
            record.is_failing, record.confirmed = False, 0
            self._restore(pod, record)
        if suspicion:
            self._confirm(suspicion, now)

    def dismiss(self, suspicion: Suspicion) -> None:
        self._pending.discard(suspicion)

    def tick(self, now: float) -> None:
        for suspicion in list(self._pending):
            # A retry that is still queued has shown nothing.
            if now >= suspicion.due and suspicion.retry_pod and not suspicion.retry_pod.state.waiting:
                self._confirm(suspicion, now)
        for pod, record in list(self._records.items()):
            if pod.state.boot != record.boot or now > record.until + _FORGET_AFTER:
                del self._records[pod]
                self._restore(pod, record)
            elif pod.ejected and now >= record.until:
                pod.ejected = False
                self._on_change()

    def _confirm(self, suspicion: Suspicion, now: float) -> None:
        pod, record = suspicion.pod, suspicion.record
        is_current = self._records.get(pod) is record and record.successes == suspicion.successes
        if suspicion in self._pending and is_current and not record.is_out:
            record.confirmed += 1
            if record.confirmed >= _FAILURES and self._has_another(pod):
                log.warning("member %s (%s) is ejected: %s", pod.address, pod.state.pod, REASON)
                self.ejections += 1
                self._eject(pod, record, now)
        self._pending.discard(suspicion)

    def _has_another(self, pod: Pod) -> bool:
        return any(other is not pod and not self.is_out(other) for other in self._serving())

    def _eject(self, pod: Pod, record: _Record, now: float) -> None:
        pod.ejected = record.is_out = True
        record.until, record.backoff = now + record.backoff, min(2 * record.backoff, _LAST_BACKOFF)
        self._on_change()

    def _restore(self, pod: Pod, record: _Record) -> None:
        if record.is_out:
            log.info("member %s (%s) is no longer ejected", pod.address, pod.state.pod)
            pod.ejected = record.is_out = False
            self._on_change()
