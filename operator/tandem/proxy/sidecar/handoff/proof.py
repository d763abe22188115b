"""Proof that KV moves: trial hand-offs of random prompts."""

import asyncio
import logging
import random
from collections.abc import Callable
from time import monotonic
from typing import Any

from msgspec.structs import replace

from tandem.engines.route import Route
from tandem.proxy.clock import TICK
from tandem.proxy.members import Member
from tandem.proxy.relay.errors import UpstreamError
from tandem.proxy.relay.headers import JSON
from tandem.proxy.sidecar.handoff import base
from tandem.proxy.sidecar.handoff.base import HandoffFailed, Handoffs
from tandem.proxy.sidecar.request import SidecarRequest
from tandem.state import Pair, Phase, Verdict

log = logging.getLogger(__name__)

_MIN_TOKENS = 64
_COMMON_TOKENS = range(256, 1000)  # in every vocabulary, and clear of the special tokens at its ends
# Trouble with one engine is a matter for its health, and says nothing of the path.
_INCONCLUSIVE = (base.PREFILL_REFUSED, base.EXPIRED, base.CONNECTION_LOST)


class Prover:
    def __init__(self, handoffs: Handoffs[Any], is_paused: Callable[[], bool]) -> None:
        self._handoffs, self._is_paused = handoffs, is_paused
        self._engine, self._clock, self._pairs = handoffs.engine, handoffs.clock, handoffs.pairs
        self._one_at_a_time = asyncio.Lock()

    async def run(self) -> None:
        while True:
            await asyncio.sleep(2 * TICK)
            if self._engine.phase == Phase.READY and not self._is_paused():
                for member in self._due():
                    await self.prove(member)

    def _due(self) -> list[Member]:
        handoffs = self._handoffs
        prefills = {member.state.boot: member for member in handoffs.prefills() if member.usable}
        decodes = [
            member.state.boot
            for member in handoffs.members.by_address.values()
            if member.usable and member.state.role == "decode" and member.state.kv_key == handoffs.kv_key
        ]
        states = [member.state for member in prefills.values()]
        return [prefills[boot] for boot in self._pairs.due(states, decodes, self._clock.now())]

    async def prove(self, member: Member) -> Pair:
        async with self._one_at_a_time:
            boot, before = self._engine.health.boot, self._pairs.verdict(member.state.boot)
            pair = Pair(member.state.pod or member.address, member.state.boot)
            try:
                pair = await self._try(pair, member)
            except HandoffFailed as failed:
                is_inconclusive = failed.outcome in _INCONCLUSIVE or not member.usable
                verdict = Verdict.TRYING if is_inconclusive else Verdict.BROKEN
                pair = replace(pair, verdict=verdict, detail=str(failed))
            except UpstreamError as error:
                pair = replace(pair, detail=f"decode did not answer: {error}")
            if boot == self._engine.health.boot:
                self._pairs.record(pair, self._clock.now())
            if pair.verdict not in (before, Verdict.TRYING):
                log.info("the KV path from %s is %s. %s", pair.prefill, pair.verdict, pair.detail)
            return pair

    async def _try(self, pair: Pair, member: Member) -> Pair:
        handoffs, sample = self._handoffs, await self._engine.read()
        tokens = await self._prompt_length(sample.block_size if sample else 0)
        path, fields = handoffs.protocol.proof(random.choices(_COMMON_TOKENS, k=tokens))
        request_id = b"tandem-proof-%016x" % random.getrandbits(64)
        credentials = handoffs.runtime.keys.own_credentials()
        request = SidecarRequest(request_id, Route("proof"), path, credentials, monotonic())
        request.forwarded = b"%bx-request-id: %b\r\n" % (JSON, request_id)
        request.fields, request.answers_at_once = fields, True
        return await handoffs.trial(pair, request, member, tokens)

    async def _prompt_length(self, block_size: int) -> int:
        """Two blocks and a little, if the model takes that much."""
        wanted, limit = max(2 * block_size + 8, _MIN_TOKENS), self._engine.wire.max_length
        longest = limit and limit.pattern.search((await self._engine.pool.fetch(limit.path))[1])
        return min(wanted, int(longest[1]) - 2) if longest else wanted
