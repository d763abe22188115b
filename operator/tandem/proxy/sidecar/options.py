"""The flags that only `tandem sidecar` has."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class PodOptions:
    engine: str
    role: str
    upstream: tuple[str, int]
    task: str = "generate"
    model: str = ""
    adapters: tuple[str, ...] = ()  # those that the engine was started with
    kv_key: str = ""
    revision: str = ""
    allows_raw_embeddings: bool | None = None  # None: unless it is paired with a prefill
    lease: float = 30.0
    max_sequences: int | None = None
    run_dir: Path | None = None
    engine_options: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class GroupOptions:
    """For a pod of a replica on several nodes."""

    replica: str
    nodes: int
    rank: int
    sidecars: tuple[tuple[str, int], ...]  # the names or addresses of all of the replica's
    run_dir: Path
