"""Replicas that run beyond a pool's size while one takes over from another, whose node is lost or leaving.

The planner and the Ready condition see a pool without them, and its workloads ask for that many more. So
nothing in a pod's template has to change, and a replica that comes back has cost nothing.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tandem.kube.objects import Object, name_of
from tandem.plan.observe.replicas import group_of
from tandem.plan.observe.snapshot import Snapshot
from tandem.plan.rollout.counts import PoolRevision


@dataclass(frozen=True)
class Spare:
    pool: PoolRevision
    pods: Sequence[Object]  # none, for a successor that has yet to be made
    is_desired: bool  # its workload counts it now
    is_kept: bool = True  # and is to go on doing so

    @property
    def group(self) -> str:
        """The name of its StatefulSet, if it is a replica on several nodes."""
        return group_of(self.pods[0]) if self.pods else ""


def without_spares(snapshot: Snapshot, spares: Sequence[Spare]) -> Snapshot:
    if not spares:
        return snapshot
    left_out = {name_of(pod) for spare in spares for pod in spare.pods}
    return replace(snapshot, pods=[pod for pod in snapshot.pods if name_of(pod) not in left_out])


def desired_spares(spares: Sequence[Spare]) -> Counter[tuple[str, str]]:
    return Counter(spare.pool for spare in spares if spare.is_desired)


def kept_spares(spares: Sequence[Spare]) -> Counter[PoolRevision]:
    return Counter(spare.pool for spare in spares if spare.is_kept)
