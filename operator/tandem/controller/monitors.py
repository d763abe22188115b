"""Keeps a PodMonitor for each service. No spec asks for it, so it is outside the plan and stalls nothing."""

from dataclasses import replace
from typing import Final

from tandem.controller.cache import ClusterCache
from tandem.controller.writer import Writer, path_of
from tandem.kube import ownership
from tandem.kube.client import Cluster, ClusterError
from tandem.kube.objects import key_of, owns
from tandem.plan.observe import reasons
from tandem.plan.observe.finding import Finding, Level
from tandem.plan.observe.snapshot import Snapshot
from tandem.plan.rollout.children import Write
from tandem.plan.status import blockers
from tandem.render.monitor import Monitoring, pod_monitor

KIND: Final = "PodMonitor"


class Monitors:
    def __init__(self, cluster: Cluster, cache: ClusterCache, writer: Writer, monitoring: Monitoring) -> None:
        self._cluster = cluster
        self._cache = cache
        self._writer = writer
        self._monitoring = monitoring

    async def keep(self, snapshot: Snapshot) -> list[Finding]:
        """Returns warnings."""
        resource, service = snapshot.resource, snapshot.service
        if service.spec.paused or not self._cache.serves(KIND):
            return []
        cached = [each for each in self._cache.stores[KIND].of(key_of(resource)) if owns(resource, each)]
        if not self._monitoring.enabled:
            for monitor in cached:
                await self._writer.delete(monitor)
            return []
        wanted = ownership.with_owner_and_hash(pod_monitor(service, self._monitoring), service)
        write = Write(wanted, cached[0] if cached else await self._cluster.get(path_of(wanted)))
        # One of this name that someone else wrote takes the place of ours.
        if write.live and not (owns(resource, write.live) and ownership.needs_apply(wanted, write.live)):
            return []
        if await self._writer.is_owner_deleted(resource, [write]):
            return []
        try:
            await self._writer.apply(write)
        except ClusterError as error:
            if not (refusal := blockers.refused(wanted, error.status, str(error))):
                raise
            headline = "the PodMonitor is refused, so the pods may not be scraped"
            return [replace(refusal, level=Level.TROUBLE, reason=reasons.MONITOR_REFUSED, headline=headline)]
        return []
