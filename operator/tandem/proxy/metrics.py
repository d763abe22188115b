"""Prometheus metrics that router and sidecar share, in its text format.

Importing prometheus_client for that would add a tenth to each process's memory.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate

CONTENT_TYPE = b"content-type: text/plain; version=0.0.4; charset=utf-8\r\n"

Counts = defaultdict[tuple[object, ...], int]  # by the labels' values. A Counter is slower to add to
Series = list[tuple[tuple[str, ...], float]]  # the labels' values, and the value

_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})
_WAITS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 900, 3600)
_GAPS = (0.001, 0.0025, 0.005, 0.01, 0.015, 0.02, 0.03, 0.05, 0.075, 0.1, 0.25, 0.5, 1, 2.5, 10)


class Histogram:
    """prometheus_client's takes a lock and walks its buckets, which is too slow to do for every token."""

    __slots__ = ("bounds", "counts", "total")

    def __init__(self, bounds: Iterable[float]) -> None:
        self.bounds = [float(bound) for bound in bounds]
        self.counts = [0] * (len(self.bounds) + 1)
        self.total = 0.0

    def observe(self, value: float) -> None:
        self.counts[bisect_left(self.bounds, value)] += 1
        self.total += value

    def observe_equal_parts(self, total: float, parts: int) -> None:
        self.counts[bisect_left(self.bounds, total / parts)] += parts
        self.total += total


class Metrics:
    def __init__(self, program: str) -> None:
        self._prefix = f"tandem_{program}_"
        self._families: list[Callable[[], str]] = []
        self.requests = self.counter("requests", "Requests ended; 499: the client left.", "route", "status")
        self.refusals = self.counter("refusals", "Requests ended by an error of Tandem's own.", "reason")
        self.duration = self.histogram("request_duration_seconds", "From arrival to the end.")
        self.first_token = self.histogram("time_to_first_token_seconds", "Until a stream's first event.")
        self.token_gap = self.histogram("inter_token_latency_seconds", "Between a stream's events.", _GAPS)
        self.per_token = self.histogram("time_per_output_token_seconds", "A stream's mean gap.", _GAPS)

    def counter(self, name: str, help: str, *labels: str) -> Counts:
        counts: Counts = defaultdict(int, {} if labels else {(): 0})
        self.totals(
            name, help, labels, lambda: [(tuple(map(str, key)), float(n)) for key, n in counts.items()]
        )
        return counts

    def total(self, name: str, help: str, read: Callable[[], float]) -> None:
        """A counter that is kept elsewhere."""
        self.totals(name, help, (), lambda: [((), float(read()))])

    def totals(self, name: str, help: str, labels: tuple[str, ...], read: Callable[[], Series]) -> None:
        """The same, with labels."""
        full = f"{self._prefix}{name}_total"
        self._families.append(lambda: _head(full, help, "counter") + _lines(full, labels, read()))

    def gauge(self, name: str, help: str, read: Callable[[], float]) -> None:
        full = self._prefix + name
        self._families.append(lambda: f"{_head(full, help, 'gauge')}{full} {float(read())}\n")

    def gauges(self, name: str, help: str, labels: tuple[str, ...], read: Callable[[], Series]) -> None:
        full = self._prefix + name
        self._families.append(lambda: _head(full, help, "gauge") + _lines(full, labels, read()))

    def histogram(self, name: str, help: str, bounds: Iterable[float] = _WAITS) -> Histogram:
        histogram, full = Histogram(bounds), self._prefix + name

        def family() -> str:
            edges, counts = [*map(str, histogram.bounds), "+Inf"], list(accumulate(histogram.counts))
            buckets: Series = [((edge,), float(count)) for edge, count in zip(edges, counts, strict=True)]
            sums = f"{full}_count {float(counts[-1])}\n{full}_sum {histogram.total}\n"
            return _head(full, help, "histogram") + _lines(f"{full}_bucket", ("le",), buckets) + sums

        self._families.append(family)
        return histogram

    def render(self) -> bytes:
        return "".join([family() for family in self._families]).encode(errors="replace")


def _head(name: str, help: str, kind: str) -> str:
    return f"# HELP {name} {help}\n# TYPE {name} {kind}\n"


def _lines(name: str, labels: Sequence[str], series: Series) -> str:
    lines = []
    for values, value in series:
        pairs = sorted(
            [f'{key}="{text.translate(_ESCAPES)}"' for key, text in zip(labels, values, strict=True)]
        )
        lines.append(f"{name}{{{','.join(pairs)}}} {value}\n" if pairs else f"{name} {value}\n")
    return "".join(lines)
