"""Stores each service's history. No spec asks for it, so it is outside the plan and stalls nothing."""

import logging
from collections.abc import Sequence

from tandem.api import names
from tandem.controller.cache import ClusterCache
from tandem.controller.writer import Writer, path_of
from tandem.kube import ownership
from tandem.kube.client import Cluster, ClusterError
from tandem.kube.kinds import CHILDREN
from tandem.kube.objects import Object, controller_of, identity, key_of, name_of, owns
from tandem.plan import history
from tandem.plan.decide import Decision
from tandem.plan.observe.snapshot import Snapshot
from tandem.plan.rollout.children import Write
from tandem.plan.status import blockers
from tandem.render import metadata
from tandem.render.template import fill

log = logging.getLogger(__name__)


def is_history(child: Object, resource: Object) -> bool:
    return identity(child) == ("ConfigMap", names.history(name_of(resource)))


class HistoryKeeper:
    def __init__(self, cluster: Cluster, cache: ClusterCache, writer: Writer) -> None:
        self._cluster, self._cache, self._writer = cluster, cache, writer

    async def keep(self, snapshot: Snapshot, decision: Decision, before: Sequence[Object]) -> None:
        """`before` are the children as this reconcile found them."""
        plan, resource = decision.attempt.plan, snapshot.resource
        if plan is None or decision.attempt.blockers or snapshot.service.spec.paused:
            return
        service, name = snapshot.service, names.history(name_of(resource))
        cached = [
            each
            for each in self._cache.stores["ConfigMap"].of(key_of(resource))
            if is_history(each, resource)
        ]
        live = (
            cached[0]
            if cached
            else await self._cluster.get(CHILDREN["ConfigMap"].path(service.namespace, name))
        )
        if live and not owns(resource, live):
            return
        try:
            stored = history.read(live)
        except history.LaterFormat:
            return
        entries = history.with_current(stored, snapshot, decision.status, plan.rollout.spec_revisions, before)
        if entries == stored and cached and controller_of(cached[0]):
            return
        wanted = fill(
            "settings", metadata=metadata.child(service, name), data={history.FILE: history.written(entries)}
        )
        write = Write(ownership.with_owner_and_hash(wanted, service), live)
        if await self._writer.is_owner_deleted(resource, [write]):
            return
        try:
            await self._writer.apply(write)
        except ClusterError as error:
            if not blockers.refused(wanted, error.status, str(error)):
                raise
            log.warning("cannot store %s: %s", path_of(wanted), error)
