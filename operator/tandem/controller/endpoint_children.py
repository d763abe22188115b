"""Reads and writes the children of one InferenceEndpoint, during one reconcile."""

import time
from collections.abc import Sequence

from tandem.api.endpoint import Endpoint
from tandem.api.faults import Fault
from tandem.api.status import Status
from tandem.controller import monitors
from tandem.controller.cache import ClusterCache
from tandem.controller.writer import Writer, path_of
from tandem.kube import ownership
from tandem.kube.client import Cluster, ClusterError
from tandem.kube.objects import Object, identity, key_of, owns
from tandem.plan.endpoint.table import Table
from tandem.plan.observe.finding import Finding
from tandem.plan.observe.snapshot import Snapshot
from tandem.plan.rollout.children import Write
from tandem.plan.status import blockers
from tandem.render.endpoint import endpoint_children
from tandem.render.image import TandemImage
from tandem.render.monitor import Monitoring


class EndpointChildren:
    def __init__(
        self,
        cluster: Cluster,
        cache: ClusterCache,
        resource: Object,
        image: TandemImage,
        monitoring: Monitoring,
    ) -> None:
        self._cluster, self._cache, self._resource, self._image = cluster, cache, resource, image
        self.writer = Writer(cluster, cache)
        self._monitors = monitors.Monitors(cluster, cache, self.writer, monitoring)

    def snapshot(self, endpoint: Endpoint | None, warnings: Sequence[Fault]) -> Snapshot:
        cache, resource = self._cache, self._resource
        pods = cache.endpoint_pods(key_of(resource))
        return Snapshot(
            resource=resource,
            status=Status(),
            accepted=endpoint.front if endpoint else None,
            errors=(),
            warnings=warnings,
            image=self._image,
            now=time.time(),
            children=cache.children(resource),
            workloads=cache.workloads(resource),
            pods=pods,
            pod_events=cache.events(pods),
        )

    async def keep_monitor(self, snapshot: Snapshot) -> list[Finding]:
        return await self._monitors.keep(snapshot) if snapshot.accepted else []

    async def apply(self, endpoint: Endpoint, table: Table) -> list[Finding]:
        """Returns what stood in the way."""
        children = endpoint_children(endpoint, self._image, table.services, table.extra_routes)
        wanted = [ownership.with_owner_and_hash(child, endpoint.front) for child in children]
        live = {
            identity(each): each
            for each in self._cache.children(self._resource)
            if each["kind"] != monitors.KIND
        }
        writes = [Write(child, live.pop(identity(child), None)) for child in wanted]
        writes = [
            each for each in writes if each.live is None or ownership.needs_apply(each.wanted, each.live)
        ]
        if await self.writer.is_owner_deleted(self._resource, writes):
            return []
        if blocker := writes and (await self._obstacle(endpoint, writes) or await self._write(writes)):
            return [blocker]
        for child in live.values():
            await self.writer.delete(child)
        return []

    async def _obstacle(self, endpoint: Endpoint, writes: Sequence[Write]) -> Finding | None:
        for api, missing in blockers.integrations(endpoint.front):
            if await self._cluster.get(f"/apis/{api}") is None:
                return missing
        for write in (each for each in writes if each.live is None):
            if (holder := await self._cluster.get(path_of(write.wanted))) and not owns(
                self._resource, holder
            ):
                return blockers.name_taken(self._resource, holder)
        return None

    async def _write(self, writes: Sequence[Write]) -> Finding | None:
        """All are tried first, since half of a change must not reach what runs."""
        steps = [(self.writer.dry_run, each) for each in writes if not each.is_repair]
        for step, write in (*steps, *((self.writer.apply, each) for each in writes)):
            try:
                await step(write)
            except ClusterError as error:
                if refusal := blockers.refused(write.wanted, error.status, str(error)):
                    return refusal
                raise
        await self.writer.refresh_settings(writes, self._cache.endpoint_pods(key_of(self._resource)))
        return None
