"""Which pods go when a pool's Deployment shrinks: those with the least to lose.

A ReplicaSet removes unready pods first, and then those with the lowest deletion cost. So the chosen ones are
given a cost just before the Deployment is written.
"""

from collections.abc import Iterator, Sequence
from typing import Final

from tandem.api import names
from tandem.kube.objects import Object, annotations, is_deleting, is_ready, name_of, role_of
from tandem.plan.observe.nodes import is_leaving
from tandem.plan.observe.snapshot import Snapshot
from tandem.plan.rollout.count_pods import pool_revision
from tandem.plan.rollout.spares import Spare

DELETION_COST: Final = "controller.kubernetes.io/pod-deletion-cost"
_EPOCH: Final = 1_700_000_000  # so that a cost fits 32 bits


def deletion_cost(now: float) -> str:
    """It falls with time, so that this choice wins over an earlier one that was never acted on."""
    return str(_EPOCH - int(now))


def pods_to_remove(snapshot: Snapshot, wanted: Object, spares: Sequence[Spare]) -> list[Object]:
    """None where it makes no difference, so that Kubernetes keeps the pods spread over nodes."""
    if wanted["kind"] != "Deployment" or role_of(wanted) not in names.ROLES:
        return []
    if any(spare.pool == pool_revision(wanted) for spare in spares):
        return []  # a replica has been replaced, and the others are to be left alone
    count = wanted["spec"]["replicas"]
    if not count or DELETION_COST in annotations(wanted["spec"]["template"]):
        return []
    ranked = sorted(_ranked(snapshot, wanted), key=lambda each: each[0])
    if len(ranked) <= count:
        return []
    return [pod for rank, pod in ranked[:-count] if rank < ranked[-1][0]]


def _ranked(snapshot: Snapshot, wanted: Object) -> Iterator[tuple[tuple[int, ...], Object]]:
    for pod in snapshot.pods_by_revision.get(pool_revision(wanted), ()):
        if is_ready(pod) and not is_deleting(pod):
            is_sound = not (is_leaving(pod, snapshot.nodes) or snapshot.reports.ejection(name_of(pod)))
            yield (is_sound, *snapshot.reports.usage_of(name_of(pod))), pod
