"""An informer: a store of the objects of one kind, kept current by list and watch."""

import asyncio
import logging
import random
import time
import zlib
from collections.abc import Callable, KeysView, Mapping
from typing import Final

import msgspec

from tandem.kube.client import Cluster, ClusterError
from tandem.kube.kinds import Kind
from tandem.kube.objects import Key, Object

log = logging.getLogger(__name__)

# A frozen connection is noticed only when its watch should have ended.
WATCH_SECONDS: Final = (45, 75)
MAX_RETRY_SECONDS: Final = 15.0
MAX_BUSY_SECONDS: Final = 0.02


def version(obj: Object) -> int:
    return int(obj["metadata"]["resourceVersion"])


class Packed(msgspec.Struct, gc=False):
    """An object as compressed JSON. As dicts, a large cluster's objects would take hundreds of MB."""

    uid: str
    version: int
    group: Key | None
    data: bytes


class Store:
    """Objects, grouped by a key such as their owner's. `changed` is called with each group that changes.

    Our own writes are stored at once, so a reconcile never acts on the state from before them.
    """

    def __init__(self, group_by: Callable[[Object], Key | None], changed: Callable[[Key], None]) -> None:
        self._group_by = group_by
        self._changed = changed
        self._objects: dict[str, Packed] = {}  # by UID
        self._groups: dict[Key, list[Packed]] = {}
        self._sample = b""  # zlib's dictionary: the first object, which the others closely resemble
        self.resource_version = 0  # how far the watch has reported

    def of(self, group: Key) -> list[Object]:
        """Copies, which the caller may change."""
        held = self._groups.get(group, ())
        return [msgspec.json.decode(zlib.decompressobj(zdict=self._sample).decompress(p.data)) for p in held]

    def groups(self) -> KeysView[Key]:
        return self._groups.keys()

    def group_of(self, uid: str) -> Key | None:
        return self._objects[uid].group if uid in self._objects else None

    def pack(self, obj: Object) -> Packed:
        data = b""
        if group := self._group_by(obj):
            text = msgspec.json.encode(obj)
            self._sample = self._sample or text
            packer = zlib.compressobj(4, zdict=self._sample)
            data = packer.compress(text) + packer.flush()
        return Packed(obj["metadata"]["uid"], version(obj), group, data)

    def observed(self, event: str, obj: Object) -> None:
        self.resource_version = version(obj)
        if event == "BOOKMARK" or self._version(obj["metadata"]["uid"]) > version(obj):
            return
        uid = obj["metadata"]["uid"]
        self._notify({self.forget(uid)} if event == "DELETED" else self._keep(self.pack(obj)))

    def listed(self, objects: list[Packed], resource_version: int) -> None:
        """Store a complete list. An object that it lacks was deleted while no watch ran."""
        # Only our own writes can be newer than a list. Versions that a watch reported before an etcd
        # restore may be higher too, but they no longer exist.
        stale_up_to = max(resource_version, self.resource_version)
        missing = self._objects.keys() - {each.uid for each in objects}
        groups = {self.forget(uid) for uid in missing if self._version(uid) <= stale_up_to}
        for each in objects:
            held = self._version(each.uid)
            if held != each.version and held <= stale_up_to:
                groups |= self._keep(each)
        self.resource_version = resource_version
        self._notify(groups)

    def wrote(self, obj: Object) -> None:
        # If the watch is already past this write, it may have seen the object's deletion too.
        if version(obj) > self.resource_version:
            self._keep(self.pack(obj))

    def forget(self, uid: str) -> Key | None:
        held = self._objects.pop(uid, None)
        if held is None or held.group is None:
            return None
        self._groups[held.group].remove(held)
        if not self._groups[held.group]:
            del self._groups[held.group]
        return held.group

    def _keep(self, packed: Packed) -> set[Key | None]:
        left = self.forget(packed.uid)
        if packed.group:
            self._objects[packed.uid] = packed
            self._groups.setdefault(packed.group, []).append(packed)
        return {left, packed.group}

    def _notify(self, groups: set[Key | None]) -> None:
        for group in filter(None, groups):
            self._changed(group)

    def _version(self, uid: str) -> int:
        return self._objects[uid].version if uid in self._objects else 0


class Watch:
    """Keeps a store current. `trim` drops the fields that nobody reads, to save memory."""

    def __init__(
        self,
        cluster: Cluster,
        kind: Kind,
        namespace: str | None,
        selector: Mapping[str, str],
        store: Store,
        trim: Callable[[Object], Object] = lambda obj: obj,
        on_served_change: Callable[[], None] = lambda: None,
        on_listed: Callable[[], None] = lambda: None,
    ) -> None:
        self._cluster = cluster
        self._kind = kind
        self._path = kind.path(namespace)
        self._selector = selector
        self._store = store
        self._trim = trim
        self._on_served_change = on_served_change
        self._on_listed = on_listed
        self.subject = kind.plural + (f" in {namespace}" if namespace else "")
        self.synced = asyncio.Event()
        self.is_served = kind.absent_on is None
        self.error = ""  # why the store is out of date

    async def run(self) -> None:
        current = False
        delay = 0.0
        while True:
            began = time.monotonic()
            try:
                if not current:
                    await self._list()
                    current = True
                await self._follow()
                delay = 0.0
            except ClusterError as error:
                # After a lost connection or a 429 the watch resumes. Other errors may mean it has expired.
                current = current and error.status in (0, 429)
                if time.monotonic() - began > MAX_RETRY_SECONDS:
                    delay = 0.0  # it had recovered, or has waited long enough
                delay = min(delay * 2 or 0.25, MAX_RETRY_SECONDS)
                level = logging.DEBUG if error.status == 410 else logging.WARNING
                if error.status == self._kind.absent_on:  # not installed or granted, though it may be later
                    level = logging.DEBUG
                    self._mark_synced(is_served=False)
                self.error = str(error) if level == logging.WARNING else ""
                log.log(level, "watching %s: %s; next try in %g s", self.subject, error, delay)
            await asyncio.sleep((delay or 0.1) * random.uniform(0.5, 1))

    async def _list(self) -> None:
        objects: list[Packed] = []
        resource_version = 0
        # The items of a list have no apiVersion or kind.
        identity = {"apiVersion": self._kind.api_version, "kind": self._kind.name}
        async for page in self._cluster.pages(self._path, self._selector):
            objects += [self._store.pack(self._trim(identity | item)) for item in page["items"]]
            resource_version = version(page)
        self._store.listed(objects, resource_version)
        self._on_listed()
        self._mark_synced(is_served=True)

    def _mark_synced(self, *, is_served: bool) -> None:
        self.synced.set()
        if is_served != self.is_served:
            self.is_served = is_served
            self._on_served_change()

    async def _follow(self) -> None:
        query = {**self._selector, "resourceVersion": str(self._store.resource_version)}
        async with self._cluster.watch(self._path, query, random.randint(*WATCH_SECONDS)) as events:
            self.error = ""
            yielded = time.monotonic()
            async for event in events:
                obj = event["object"]
                self._store.observed(event["type"], obj if event["type"] == "BOOKMARK" else self._trim(obj))
                # Reading a backlog never yields to the event loop, which would delay the Lease's renewal.
                if time.monotonic() - yielded > MAX_BUSY_SECONDS:
                    await asyncio.sleep(0)
                    yielded = time.monotonic()
