"""Finds the pod that holds a stored response of the Responses API. Each engine has a store of its own.

A router remembers where the responses that it relayed were made. For any other id it asks every decode pod.
So routers share nothing, and the id is whatever the engine chose.
"""

import asyncio
import re
from typing import Final

from tandem.engines import routes
from tandem.proxy.members import Member
from tandem.proxy.relay.errors import HttpError
from tandem.proxy.router import lookup
from tandem.proxy.router.backend import Backend
from tandem.proxy.router.request import RouterRequest
from tandem.proxy.runtime import Runtime
from tandem.state import Capability, Phase

_MAX_REMEMBERED: Final = 20_000
_ID_WITHIN: Final = 1024  # bytes from the start of an answer, or of its first event
_IN_ANSWER: Final = re.compile(rb'"id": ?"(%b)"' % routes.RESPONSE_ID)
IN_REQUEST: Final = re.compile(rb'"(%b)"' % routes.RESPONSE_ID)


class StoredResponses:
    def __init__(self, runtime: Runtime, backend: Backend) -> None:
        self._keys, self._backend = runtime.keys, backend
        self._boots: dict[bytes, str] = {}  # by id, the oldest first

    def remember(self, answer: bytes, boot: str) -> None:
        if found := _IN_ANSWER.search(answer, 0, _ID_WITHIN):
            self._note(found[1], boot)

    async def find_holder(self, request: RouterRequest) -> Member | None:
        """With None any pod will do: it gives the engine's own error."""
        members = [member for member in self._backend.decode_members() if member.reachable]
        boot = self._boots.get(request.response_id)
        holder = next((member for member in members if member.state.boot == boot), None)
        if holder or len(members) < 2:
            return holder
        asked = [each for each in members if Capability.STORED_RESPONSES in each.state.capabilities]
        if holder := await self._ask([each for each in asked if each.state.phase == Phase.READY], request):
            self._note(request.response_id, holder.state.boot)
        return holder

    async def _ask(self, members: list[Member], request: RouterRequest) -> Member | None:
        target = b"/v1/responses/" + request.response_id

        async def status_at(member: Member) -> tuple[Member, int]:
            return member, (await lookup.get(member, target, request, self._keys))[0]

        tasks, is_certain = [asyncio.create_task(status_at(member)) for member in members], True
        try:
            for answered in asyncio.as_completed(tasks):
                member, status = await answered
                if status == 200:
                    return member
                is_certain &= 400 <= status < 500
        finally:
            for task in tasks:
                task.cancel()
        if not is_certain:  # a 404 would make the client give its conversation up
            raise HttpError(503, "not_ready", "A pod that may hold this response did not answer.")
        return None

    def _note(self, response_id: bytes, boot: str) -> None:
        self._boots[response_id] = boot
        if len(self._boots) > _MAX_REMEMBERED:
            self._boots = dict(list(self._boots.items())[_MAX_REMEMBERED // 2 :])
