"""Replicas on several nodes: which ones to keep, and how many to start. No ReplicaSet does that for these."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Final

from tandem.kube.objects import is_deleting, name_of, node_of
from tandem.plan.observe import replicas
from tandem.plan.observe.nodes import is_leaving, is_lost
from tandem.plan.observe.snapshot import Snapshot
from tandem.plan.rollout.count_pods import by_replica, pool_revision
from tandem.plan.rollout.counts import PoolRevision
from tandem.plan.rollout.spares import Spare
from tandem.render.pool import FrozenPool

# Of one pool. It bounds the work of a reconcile, whatever count the spec asks for.
MAX_PENDING_GANGS: Final = 16


def number(group: str) -> int:
    return int(group.rpartition("-")[2])


class Groups:
    def __init__(self, snapshot: Snapshot, spares: Sequence[Spare]) -> None:
        self._nodes, self._reports = snapshot.nodes, snapshot.reports
        self._pods = {
            replicas.group_of(own[0]): own for found in by_replica(snapshot.pods).values() for own in found
        }
        self._lost = {
            group
            for group, own in self._pods.items()
            if group and any(is_lost(pod, snapshot.nodes, snapshot.now) for pod in own)
        }
        self._dropped = {spare.group for spare in spares if spare.group and not spare.is_kept}
        self._made: dict[PoolRevision, list[str]] = {}
        for child in snapshot.children:
            if child["kind"] == "StatefulSet" and name_of(child) not in self._dropped:
                self._made.setdefault(pool_revision(child), []).append(name_of(child))
        for made in self._made.values():
            made.sort(key=self._health, reverse=True)

    def preferred(self, pool: PoolRevision) -> list[int]:
        """The numbers of the pool's groups, the best first."""
        return [number(group) for group in self._made.get(pool, ())]

    def taken(self, pool: PoolRevision) -> set[int]:
        """The numbers that no new group can have, since an earlier one's pods keep their names."""
        lingering = self._lost | self._dropped
        return {number(group) for group in lingering if pool_revision(self._pods[group][0]) == pool}

    def paced(
        self, counts: Mapping[PoolRevision, int], frozen: Mapping[PoolRevision, FrozenPool]
    ) -> dict[PoolRevision, int]:
        """The counts, less the groups that must wait their turn.

        The default scheduler places pods one by one, so groups that started together could each hold some
        GPUs and wait for the others' for ever. The next group is made once every pod of the last has a node.
        """
        allowed, in_turn = dict(counts), []
        pending: Counter[PoolRevision] = Counter()
        for pool in (pool for pool in counts if pool in frozen and frozen[pool].group_size):
            kept = self._made.get(pool, [])[: counts[pool]]
            pending[pool] = sum(self._is_pending(group, frozen[pool].group_size) for group in kept)
            if frozen[pool].is_ganged:
                allowed[pool] = min(counts[pool], len(kept) + max(MAX_PENDING_GANGS - pending[pool], 0))
            else:
                allowed[pool] = len(kept)
                in_turn.append(pool)
        short = [pool for pool in in_turn if allowed[pool] < counts[pool]]
        if short and not any(pending[pool] for pool in in_turn):
            # The pools take turns. Decode begins, since it can serve alone.
            allowed[min(short, key=lambda pool: (allowed[pool], pool.role != "decode"))] += 1
        return allowed

    def _is_pending(self, group: str, size: int) -> bool:
        placed = sum(bool(node_of(pod)) and not is_deleting(pod) for pod in self._pods.get(group, ()))
        return placed < size and group not in self._lost

    def _health(self, group: str) -> tuple[int, ...]:
        own = self._pods.get(group, [])
        is_placed = bool(own) and all(map(node_of, own))
        stays = not any(is_leaving(pod, self._nodes) for pod in own)
        usage = self._reports.usage_of(f"{group}-0")
        return group not in self._lost, replicas.ready(own).total(), is_placed, stays, *usage, -number(group)
