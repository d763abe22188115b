"""Which revisions run next, and with how many replicas. Counts in, counts out."""

from collections.abc import Mapping
from typing import NamedTuple


class PoolRevision(NamedTuple):
    role: str
    revision: str


class Count(NamedTuple):
    replicas: int  # that its workload asks for
    ready: int


def next_step(
    target: Mapping[PoolRevision, int], running: Mapping[PoolRevision, Count]
) -> dict[PoolRevision, int]:
    """A plain replace. A running revision that is left out is removed, and its pods drain.

    Nothing old waits for anything new, so new pods that need the old ones' GPUs always get them.
    """
    return dict(target)
