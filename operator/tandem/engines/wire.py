"""What the data plane needs to know of an engine. Each engine's `wire` module has `Options` and `build`."""

import importlib
import math
import pkgutil
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import Annotated, Protocol

import msgspec

from tandem import engines
from tandem.engines.fields import Fields
from tandem.engines.handoffs import Handoff
from tandem.engines.resuming import Resuming
from tandem.engines.route import Route

Port = Annotated[int, msgspec.Meta(ge=1, le=65535)]

_LABEL = re.compile(rb'(\w+)="((?:[^"\\]|\\.)*)"')

Patterns = Sequence[tuple[re.Pattern[bytes], Route]]  # routes with a name in their path


@dataclass(frozen=True, slots=True)
class Transfers:
    """A decode engine's counters of KV that came from elsewhere."""

    count: int = 0
    bytes: int = 0
    seconds: float = 0.0
    pulled_tokens: int | None = None
    computed_tokens: int | None = None

    @property
    def ended(self) -> int:
        """Grows when a transfer ends. Mooncake's decode side counts none, but vLLM counts their tokens."""
        return self.count or self.pulled_tokens or 0


@dataclass(frozen=True, slots=True)
class Rank:
    """What moves while one data-parallel rank works."""

    progress: float
    kv_usage: float


@dataclass(frozen=True, slots=True)
class Sample:
    """One reading of an engine's metrics."""

    started: float = 0.0  # when its process did, where it says so
    progress: float = 0.0  # grows with every step of work, and never falls within one run
    ends_only: bool = False  # ... or, if this is set, only when a request ends
    running: int = 0
    waiting: int = 0
    fetching: int = 0  # of those waiting, how many wait for KV from a peer
    fetching_includes_arrived: bool = False  # ... or have it, and wait for a slot
    kv_usage: float = 0.0
    block_size: int = 0
    cache_tokens: int = 0  # what its KV cache holds, where it says so
    written_tokens: int = 0  # put in that cache during this run
    offloaded_bytes: int = 0
    transfers: Transfers | None = None
    ranks: Mapping[int, Rank] = field(default_factory=dict)  # where there are several

    @property
    def mean_progress(self) -> float:
        """Of one rank, so that probes add as little to it however many there are."""
        return self.progress / (len(self.ranks) or 1)


class Restreaming(Protocol):
    """For an engine that notices a departed client only when it streams."""

    def as_stream(self, path: bytes, fields: Fields) -> Fields | None:
        """The request as a streamed one; None if it is one already, or cannot be."""

    def assemble(self, path: bytes, fields: Fields, events: list[bytes]) -> bytes:
        """The answer that the client would have had, from the data of a whole stream's events."""


@dataclass(frozen=True, slots=True)
class Probe:
    """The smallest request that makes the engine work, and needs no peer."""

    path: bytes
    body: bytes = b""  # with none it is a GET
    content_type: bytes = b"application/json"
    headers: bytes = b""  # further ones, as lines


@dataclass(frozen=True, slots=True)
class StepCounter:
    """For an engine whose metrics show no work until a request ends. It is too costly to read often."""

    path: bytes
    last_step: Callable[[bytes], int | None]


@dataclass(frozen=True, slots=True)
class MaxLength:
    """Where an engine states the longest sequence that it takes."""

    path: bytes
    pattern: re.Pattern[bytes]  # its first group is the number


@dataclass(frozen=True, slots=True)
class Priorities:
    """Of an engine that schedules by the body's `priority`."""

    is_lowest_first: bool
    header: bytes = b""  # that would win over it


class AdapterApi(Protocol):
    """Of an engine that was started to load adapters while it runs."""

    def load(self, name: str, location: str) -> Probe: ...

    def unload(self, name: str) -> Probe: ...


MAX_MODEL_LEN = MaxLength(b"/v1/models", re.compile(rb'"max_model_len": ?(\d+)'))


@dataclass(frozen=True, slots=True)
class Wire:
    routes: Mapping[bytes, Route]
    probes: Mapping[str, Probe]  # by task
    read_metrics: Callable[[bytes], Sample]
    default_slots: int  # the most requests that it runs at once if nobody says
    rank_probes: Mapping[str, Callable[[int], Probe]] = field(default_factory=dict)  # by task
    patterns: Patterns = ()
    admin_routes: str = ""  # patterns of paths, with spaces between. A leading POST leaves GET free
    metrics_path: bytes = b"/metrics"
    metrics_port: int | None = None  # if not the engine's own
    step_counter: StepCounter | None = None
    has_own_queue: bool = True  # if not, requests beyond its slots wait in the sidecar
    warms_up: bool = False  # with requests of its own, so its counters do not show that it has served
    reports_one_node: bool = False  # its metrics leave out the ranks in a replica's other pods
    reports_faults_as_400: bool = False  # it answers 400 for its own failures too
    has_direct_clients: bool = False  # whose requests do not pass the sidecar
    private_headers: frozenset[bytes] = frozenset()  # which a client may not send it
    transfer_fields: frozenset[str] = frozenset()  # with these, a client could make it dial any address
    sanitize: Callable[[Fields], Fields | None] = lambda _: None  # returns the request, if it must change
    has_raw_embeddings: Callable[[Fields, bytearray], bool] = lambda _fields, _body: False
    max_length: MaxLength | None = None
    handoff: Handoff | None = None
    restream: Restreaming | None = None
    resume: Resuming | None = None
    tells_usage_if_asked: bool = False  # in a stream of chat or completions, by `stream_options`
    priorities: Priorities | None = None
    adapters: AdapterApi | None = None


class Forbidden(Exception):
    """From a `sanitize`: the request may not reach the engine."""


class WireOptions(msgspec.Struct, rename="kebab", forbid_unknown_fields=True):
    """How this engine was started, from the sidecar's `--engine-option KEY=VALUE`."""


def names() -> list[str]:
    """The engines that have a wire."""
    folders = (module.name for module in pkgutil.iter_modules(engines.__path__) if module.ispkg)
    return sorted(name for name in folders if find_spec(f"{engines.__name__}.{name}.wire"))


def load_all() -> list[Wire]:
    """Every engine's, with its default options."""
    return [load(name) for name in names()]


def load(name: str, options: Mapping[str, str] | None = None) -> Wire:
    module = importlib.import_module(f"{engines.__name__}.{name}.wire")
    try:
        checked = msgspec.convert(options or {}, module.Options, strict=False)
    except msgspec.ValidationError as error:
        known = ", ".join(field.encode_name for field in msgspec.structs.fields(module.Options))
        raise ValueError(f"--engine-option: {error}; {name} takes {known or 'none'}") from None
    wire: Wire = module.build(checked)
    return wire


class Series:
    """The values of a few metrics. A full parser takes fifty times as long over an engine's 60 kB."""

    def __init__(self, text: bytes, pattern: re.Pattern[bytes]) -> None:
        self._rows: dict[str, list[tuple[bytes, float]]] = {}
        for name, labels, value in pattern.findall(b"\n" + text):
            try:
                number = float(value)
            except ValueError:
                continue
            if math.isfinite(number):
                self._rows.setdefault(name.decode(), []).append((labels, number))

    @staticmethod
    def pattern(prefix: str, wanted: str) -> re.Pattern[bytes]:
        return re.compile(rf"\n{prefix}({'|'.join(wanted.split())})(\{{.*\}})? (\S+)".encode())

    def values(self, name: str, label: bytes = b"") -> list[float]:
        return [value for labels, value in self._rows.get(name, ()) if label in labels]

    def total(self, name: str, label: bytes = b"") -> float:
        return sum(self.values(name, label))

    def by(self, name: str, *keys: str) -> dict[tuple[bytes, ...], float]:
        """The totals for each value of these labels. A label that a series lacks is empty."""
        totals: dict[tuple[bytes, ...], float] = {}
        for labels, value in self._rows.get(name, ()):
            own = dict(_LABEL.findall(labels))
            group = tuple(own.get(key.encode(), b"") for key in keys)
            totals[group] = totals.get(group, 0.0) + value
        return totals

    def count(self, name: str, label: bytes = b"") -> int | None:
        """None where the engine has no such series."""
        values = self.values(name, label)
        return int(sum(values)) if values else None

    def labels(self, name: str) -> bytes:
        return b"".join(labels for labels, _ in self._rows.get(name, ()))
