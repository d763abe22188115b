"""Every write that the operator makes. Each enters the cache at once."""

import json
import logging
import re
import uuid
from collections.abc import Sequence
from typing import Final

from tandem.api import names
from tandem.api.status import Status
from tandem.controller.cache import ClusterCache
from tandem.kube import ownership
from tandem.kube.client import Cluster, ClusterError
from tandem.kube.kinds import CHILDREN, EVENT, INFERENCE_ENDPOINT, INFERENCE_SERVICE, POD, Kind
from tandem.kube.objects import (
    Object,
    annotations,
    controller_of,
    is_deleting,
    key_of,
    name_of,
    node_of,
    role_of,
    title,
)
from tandem.plan.rollout.children import Write
from tandem.plan.status.events import Event
from tandem.render.shared import stored_settings

log = logging.getLogger(__name__)

# With the charset, the client sends our bytes as they are.
_APPLY: Final = "application/apply-patch+yaml; charset=utf-8"
_NOT_TEXT_IN_YAML: Final = re.compile(r"[\x7f-\x9f\u2028\u2029\ufeff\ufffe\uffff]")
_AS_US: Final = {"fieldManager": ownership.FIELD_MANAGER}


def path_of(child: Object) -> str:
    return CHILDREN[child["kind"]].path(*key_of(child))


def _as_yaml(body: Object) -> bytes:
    """An apply is parsed as YAML, which refuses JSON's escapes for emoji and needs others of its own."""
    text = json.dumps(body, ensure_ascii=False)
    return _NOT_TEXT_IN_YAML.sub(lambda found: f"\\u{ord(found[0]):04x}", text).encode()


class Writer:
    def __init__(self, cluster: Cluster, cache: ClusterCache) -> None:
        self._cluster = cluster
        self._cache = cache

    async def is_owner_deleted(self, owner: Object, writes: Sequence[Write]) -> bool:
        """Asks the API server if a write would make or adopt a child, since a watch can be late."""
        if all(write.live and controller_of(write.live) for write in writes):
            return False
        kind = INFERENCE_ENDPOINT if owner["kind"] == INFERENCE_ENDPOINT.name else INFERENCE_SERVICE
        fresh = await self._cluster.get(kind.path(*key_of(owner)))
        return fresh is None or is_deleting(fresh) or fresh["metadata"]["uid"] != owner["metadata"]["uid"]

    async def dry_run(self, write: Write) -> Object:
        """Returns what would be stored."""
        return await self._apply(write, dryRun="All")

    async def apply(self, write: Write) -> None:
        live = write.live
        if live and (patch := ownership.takeover(live)):
            live = await self._merge_patch(path_of(live), patch)
        try:
            applied = await self._apply(write)
        except ClusterError as error:
            # What another added can clash with what we put back, as two ports of one name do.
            if not (error.status == 422 and live and write.is_repair):
                raise
            if not (patch := ownership.takeover(live, everyone=True)):
                raise
            await self._merge_patch(path_of(live), patch)
            applied = await self._apply(write)
        self._cache.stores[applied["kind"]].wrote(applied)
        log.info("applied %s", title(applied))

    async def delete(self, child: Object) -> None:
        options = {"propagationPolicy": "Background", "preconditions": {"uid": child["metadata"]["uid"]}}
        try:
            await self._cluster.call("DELETE", path_of(child), options)
        except ClusterError as error:
            if error.status not in (404, 409):  # gone, or replaced by another's
                raise
        self._cache.stores[child["kind"]].forget(child["metadata"]["uid"])
        log.info("deleted %s", title(child))

    async def annotate(self, pod: Object, key: str, value: str) -> None:
        """Only ever a hint to Kubernetes, so the reconcile goes on if this fails."""
        patch = {"metadata": {"annotations": {key: value}}}
        try:
            await self._merge_patch(POD.path(*key_of(pod)), patch)
        except ClusterError as error:
            log.warning("cannot set %s on %s: %s", key, title(pod), error)

    async def refresh_settings(self, applied: Sequence[Write], pods: Sequence[Object]) -> None:
        """The kubelet refreshes a ConfigMap's files once a minute, and at once when their pod changes."""
        for write in applied:
            if write.live and write.wanted["kind"] == "ConfigMap":
                version = annotations(write.wanted)[ownership.HASH_ANNOTATION]
                before, after = (stored_settings([each]).live_adapters for each in (write.live, write.wanted))
                roles = (names.ROUTER,) if before == after else (names.ROUTER, *names.ROLES)
                for pod in (pod for pod in pods if role_of(pod) in roles and node_of(pod)):
                    await self.annotate(pod, names.SETTINGS_ANNOTATION, version)

    async def status(self, service: Object, status: Status) -> None:
        written = await self.patch_status(INFERENCE_SERVICE, service, status.to_json())
        if key_of(service) in self._cache.services:
            self._cache.remember(written)

    async def patch_status(self, kind: Kind, resource: Object, status: Object) -> Object:
        """Fails with 409 if the resource has changed, since status was made from that copy."""
        patch = [
            {
                "op": "replace",
                "path": "/metadata/resourceVersion",
                "value": resource["metadata"]["resourceVersion"],
            },
            {"op": "add", "path": "/status", "value": status},
        ]
        path = kind.path(*key_of(resource)) + "/status"
        return await self._cluster.call(
            "PATCH", path, patch, query=_AS_US, content_type="application/json-patch+json"
        )

    async def event(self, service: Object, event: Event, now: str) -> None:
        metadata = service["metadata"]
        body = {
            "metadata": {"name": f"{name_of(service)[:200]}.{uuid.uuid4().hex[:16]}"},
            "involvedObject": {"apiVersion": service["apiVersion"], "kind": service["kind"]}
            | {key: metadata[key] for key in ("namespace", "name", "uid")},
            "source": {"component": "tandem"},
            "reportingComponent": "tandem",
            "firstTimestamp": now,
            "lastTimestamp": now,
            "count": 1,
            **event._asdict(),
        }
        log.info("%s: %s", event.reason, event.message)
        try:
            await self._cluster.call("POST", EVENT.path(metadata["namespace"]), body)
        except ClusterError as error:
            log.warning("cannot post the Event: %s", error)

    async def _apply(self, write: Write, **options: str) -> Object:
        body = write.wanted
        if write.live:
            # The UID keeps the write off an object that has taken the name since, and so makes force safe.
            body = body | {"metadata": body["metadata"] | {"uid": write.live["metadata"]["uid"]}}
            options["force"] = "true"
        query = _AS_US | options
        return await self._cluster.call(
            "PATCH", path_of(body), _as_yaml(body), query=query, content_type=_APPLY
        )

    async def _merge_patch(self, path: str, patch: Object) -> Object:
        return await self._cluster.call(
            "PATCH", path, patch, query=_AS_US, content_type="application/merge-patch+json"
        )
