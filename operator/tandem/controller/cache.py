"""What the cluster holds of one kind, kept by list and watch and grouped by service."""

import asyncio
import logging
import random
from collections.abc import Callable, Mapping
from typing import Final

from tandem.controller.cluster import Cluster, ClusterError
from tandem.controller.kinds import Kind
from tandem.plan.objects import Key, Object

log = logging.getLogger(__name__)

# A frozen connection is noticed only when its watch should have ended.
WATCH_SECONDS: Final = (45, 75)
LONGEST_RETRY: Final = 15.0


def version(obj: Object) -> int:
    return int(obj["metadata"]["resourceVersion"])


class Store:
    """Objects by group. Our own writes enter at once, so no reconcile acts on what preceded them."""

    def __init__(self, group_of: Callable[[Object], Key | None], changed: Callable[[Key], None]) -> None:
        self._group_of = group_of
        self._changed = changed
        self._groups: dict[Key, dict[str, Object]] = {}
        self._homes: dict[str, Key] = {}  # by UID
        self.position = 0  # the resource version up to which the watch has reported

    def of(self, group: Key) -> list[Object]:
        return list(self._groups.get(group, {}).values())

    def home(self, uid: str) -> Key | None:
        return self._homes.get(uid)

    def observed(self, event: str, obj: Object) -> None:
        self.position = version(obj)
        if event == "BOOKMARK" or self._holds_newer(obj["metadata"]["uid"], version(obj)):
            return
        groups = {self.forget(obj["metadata"]["uid"]), None if event == "DELETED" else self._keep(obj)}
        for group in groups:
            if group:
                self._changed(group)

    def listed(self, objects: list[Object], position: int) -> None:
        """Take a whole list. What is missing from it was deleted while no watch ran."""
        present = {obj["metadata"]["uid"] for obj in objects}
        for uid in self._homes.keys() - present:
            if not self._holds_newer(uid, position) and (group := self.forget(uid)):
                self._changed(group)
        for obj in objects:
            if not self._holds_newer(obj["metadata"]["uid"], version(obj) - 1):
                self.observed("MODIFIED", obj)
        self.position = position

    def wrote(self, obj: Object) -> None:
        # If the watch is already past this write, it may have seen the object's deletion too.
        if version(obj) > self.position:
            self.forget(obj["metadata"]["uid"])
            self._keep(obj)

    def forget(self, uid: str) -> Key | None:
        group = self._homes.pop(uid, None)
        if group:
            del self._groups[group][uid]
            if not self._groups[group]:
                del self._groups[group]
        return group

    def _keep(self, obj: Object) -> Key | None:
        group = self._group_of(obj)
        if group:
            self._homes[obj["metadata"]["uid"]] = group
            self._groups.setdefault(group, {})[obj["metadata"]["uid"]] = obj
        return group

    def _holds_newer(self, uid: str, than: int) -> bool:
        return uid in self._homes and version(self._groups[self._homes[uid]][uid]) > than


class Watch:
    """Feeds a store for ever. `trim` drops what is never read, since a cache's size is its objects'."""

    def __init__(
        self,
        cluster: Cluster,
        kind: Kind,
        namespace: str | None,
        selector: Mapping[str, str],
        store: Store,
        trim: Callable[[Object], Object] = lambda obj: obj,
    ) -> None:
        self._cluster = cluster
        self._kind = kind
        self._path = kind.path(namespace)
        self._selector = selector
        self._store = store
        self._trim = trim
        self.synced = asyncio.Event()

    async def run(self) -> None:
        current = False
        delay = 0.0
        while True:
            try:
                if not current:
                    await self._list()
                    current = True
                await self._follow()
                delay = 0.0
            except ClusterError as error:
                # After a lost connection the watch resumes. Any refusal may mean that its position is gone.
                current = current and error.status in (0, 429)
                delay = min(delay * 2 or 0.25, LONGEST_RETRY)
                level = logging.DEBUG if error.status == 410 else logging.WARNING
                if error.status == 404 and self._kind.optional:  # not installed, though it may be later
                    level = logging.DEBUG
                    self.synced.set()
                log.log(level, "watching %s: %s; next try in %g s", self._kind.plural, error, delay)
            await asyncio.sleep((delay or 0.1) * random.uniform(0.5, 1))

    async def _list(self) -> None:
        objects: list[Object] = []
        position = 0
        # The items of a list do not say what they are.
        identity = {"apiVersion": self._kind.api_version, "kind": self._kind.name}
        async for page in self._cluster.pages(self._path, self._selector):
            objects += [self._trim(identity | item) for item in page.get("items") or ()]
            position = version(page)
        self._store.listed(objects, position)
        self.synced.set()

    async def _follow(self) -> None:
        query = {**self._selector, "resourceVersion": str(self._store.position)}
        async for event in self._cluster.watch(self._path, query, random.randint(*WATCH_SECONDS)):
            obj = event["object"]
            self._store.observed(event["type"], obj if event["type"] == "BOOKMARK" else self._trim(obj))
