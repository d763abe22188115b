"""What the data plane needs to know of an engine. Each engine's `wire` module gives one `Wire`, as `WIRE`."""

import importlib
import math
import pkgutil
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Protocol

from msgspec import Raw

from tandem import engines

Fields = dict[str, Raw]  # a request's top level; the values stay as the client wrote them


@dataclass(frozen=True, slots=True)
class Route:
    name: str  # its label in metrics
    method: bytes = b"POST"
    computes: bool = True  # it takes a slot, and its answer shows that the engine works
    prompted: bool = True  # its prompt fills the prefix cache
    last_event: bytes = b""  # a stream that ends without this was cut


OPENAI_ROUTES: Mapping[bytes, Route] = {
    b"/v1/completions": Route("completions", last_event=b"[DONE]"),
    b"/v1/chat/completions": Route("chat", last_event=b"[DONE]"),
    b"/v1/responses": Route("responses"),
    b"/v1/messages": Route("messages", last_event=b"message_stop"),
    b"/v1/embeddings": Route("embeddings", prompted=False),
    b"/v1/models": Route("models", b"GET", computes=False, prompted=False),
    b"/v1/messages/count_tokens": Route("count_tokens", computes=False, prompted=False),
    b"/tokenize": Route("tokenize", computes=False, prompted=False),
    b"/detokenize": Route("detokenize", computes=False, prompted=False),
}

# With these a client could make an engine dial an address of the client's choosing.
TRANSFER_FIELDS = frozenset(
    {"kv_transfer_params", "ec_transfer_params", "disaggregated_params"}
    | {"bootstrap_host", "bootstrap_port", "bootstrap_room", "bootstrap_pair_key"}
)


@dataclass(frozen=True, slots=True)
class Transfers:
    """A decode engine's counters of KV that came from elsewhere."""

    count: int = 0
    bytes: int = 0
    seconds: float = 0.0
    pulled_tokens: int | None = None
    computed_tokens: int | None = None


@dataclass(frozen=True, slots=True)
class Sample:
    """One reading of an engine's metrics."""

    started: float = 0.0  # when its process did, where it says so
    progress: float = 0.0  # grows with every step of work, and never falls within one run
    running: int = 0
    waiting: int = 0
    fetching: int = 0  # of those waiting, how many wait for KV from a peer
    kv_usage: float = 0.0
    block_size: int = 0
    offloaded_bytes: int = 0
    transfers: Transfers | None = None


class TwoStep(Protocol):
    """A hand-off in which prefill answers with parameters, and decode uses them to pull the KV."""

    def carries(self, path: bytes, fields: Fields) -> bool: ...

    def for_prefill(self, path: bytes, fields: Fields) -> Fields: ...

    def at_prefill(self, fields: Fields) -> Fields:
        """The transfer fields that a prefill engine may be given for this request: none if it asks none."""

    def parameters(self, answer: bytes) -> Raw | None: ...

    def for_decode(self, fields: Fields, parameters: Raw) -> Fields: ...

    def for_release(self, path: bytes, fields: Fields, parameters: Raw) -> Fields:
        """The least request to decode that makes prefill free the blocks."""

    def proof(self, tokens: list[int]) -> tuple[bytes, Fields]: ...


class Restreaming(Protocol):
    """For an engine that notices a departed client only when it streams."""

    def as_stream(self, path: bytes, fields: Fields) -> Fields | None:
        """The request as a streamed one; None if it is one already, or cannot be."""

    def assemble(self, path: bytes, events: list[bytes]) -> bytes:
        """The answer that the client would have had, from the data of a whole stream's events."""


@dataclass(frozen=True, slots=True)
class Wire:
    routes: Mapping[bytes, Route]
    probes: Mapping[
        str, tuple[bytes, bytes]
    ]  # by task: path and body of the least request that needs no peer
    read_metrics: Callable[[bytes], Sample]
    default_slots: int  # the most requests that it runs at once if nobody says
    queues_well: bool = True  # if not, requests beyond its slots wait in the sidecar
    screen: Callable[[Fields], Fields | None] = lambda _: None  # the request less what else is unsafe, if any
    handoff: TwoStep | None = None
    restream: Restreaming | None = None


def names() -> list[str]:
    """The engines that have a wire."""
    folders = (module.name for module in pkgutil.iter_modules(engines.__path__) if module.ispkg)
    return sorted(name for name in folders if find_spec(f"{engines.__name__}.{name}.wire"))


def load(name: str) -> Wire:
    wire: Wire = importlib.import_module(f"{engines.__name__}.{name}.wire").WIRE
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

    def count(self, name: str, label: bytes = b"") -> int | None:
        """None where the engine has no such series."""
        values = self.values(name, label)
        return int(sum(values)) if values else None

    def labels(self, name: str) -> bytes:
        return b"".join(labels for labels, _ in self._rows.get(name, ()))
