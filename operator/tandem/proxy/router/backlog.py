"""Requests that have waited for a first pod. They go on in order, and only as fast as the pods take them.

Sent all at once, most would meet a full queue. Pods that become ready later get their share too.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from typing import Final

from tandem.proxy.pod import Pod
from tandem.proxy.router.table import MANY_SLOTS

_UNLIMITED: Final = 1 << 30


class Backlog:
    def __init__(self, pods: Callable[[], Sequence[Pod]], max_queue: Callable[[], int]) -> None:
        self._pods, self._max_queue = pods, max_queue
        self._turns: deque[asyncio.Future[None]] = deque()
        self.length = 0
        self._released = 0  # of `length`: those that have their turn, and have not run yet
        self._full_at = _UNLIMITED  # the total load at which a pod last turned one of these away
        self._is_paused = False

    @property
    def is_full(self) -> bool:
        """For a request that has only just come. It may wait here as it would in the pods' own queues."""
        return self.length >= self._max_queue() * len(self._pods())

    async def wait_for_turn(self, *, is_retry: bool) -> None:
        """Also returns if the last pod has gone."""
        turn: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        if is_retry:
            self._turns.appendleft(turn)
        else:
            self._turns.append(turn)
        self.length += 1
        self.release()
        try:
            await turn
        finally:
            self.length -= 1
            self._released -= not turn.cancelled()

    def saw_full_pod(self) -> None:
        """An engine may run fewer requests at once than its sidecar knows."""
        self._full_at, self._is_paused = sum([pod.load for pod in self._pods()]), True

    def pods_changed(self) -> None:
        self._full_at = _UNLIMITED

    def tick(self) -> None:
        self._is_paused = False
        self._full_at = self._full_at + 1 if self.length else _UNLIMITED
        self.release()

    def release(self) -> None:
        free = self._free_capacity() - self._released if self._turns and not self._is_paused else 0
        while self._turns and free > 0:
            turn = self._turns.popleft()
            if not turn.cancelled():
                turn.set_result(None)
                self._released += 1
                free -= 1

    def _free_capacity(self) -> int:
        pods, max_queue, free, load = self._pods(), self._max_queue(), 0, 0
        for pod in pods:
            slots = pod.state.slots or MANY_SLOTS
            free += max(slots + min(slots, max_queue) - pod.load, 0)  # so that a freed slot is never idle
            load += pod.load
        return min(free, self._full_at - load) if pods else _UNLIMITED
