"""A light tenant beside a flood, on one real engine: its first token, and the cost in throughput."""

import asyncio
import itertools
import random
import statistics
import time
from dataclasses import dataclass
from pathlib import Path

import aiohttp
import uvloop

from bench import chats
from bench.contenders import API_KEY, Engines, start_contender
from bench.cost import Figures
from bench.rig import HOST, Rig
from bench.upstream import MODEL
from sandbox.engines import run_vllm
from sandbox.process import SandboxError

_CLIENTS = 100
_SLOTS = 4
_TOKENS = 12
_PHASES = (False, True, True, False, False, True)  # fair or not, in an order that evens out a drift
_PHASE_SECONDS = 25.0
_LIGHT_KEY = f"light-{API_KEY}"


@dataclass(frozen=True)
class Fairness:
    engine: str
    spread: int = 0  # of the lengths of the flood's answers. With none, a whole batch ends at once

    def __call__(self, rig: Rig, contender: str, share: float) -> Figures:
        if self.engine == "llamacpp":
            return self._measure(rig, contender, chats.llamacpp(rig, 1, _SLOTS).decode[0], share)
        with run_vllm("--served-model-name", MODEL, "--max-num-seqs", str(_SLOTS)) as server:
            return self._measure(rig, contender, server.wait_healthy().port, share)

    def _measure(self, rig: Rig, contender: str, port: int, share: float) -> Figures:
        engines = Engines([port], kind=self.engine, slots=_SLOTS, sidecars=True)
        front, keys = start_contender(contender, rig, engines), rig.directory / "api-keys"
        return uvloop.run(_Run(front.ports[0], keys, _PHASE_SECONDS * share, self.spread).figures())


class _Run:
    def __init__(self, port: int, keys: Path, seconds: float, spread: int) -> None:
        self._url, self._keys, self._seconds = f"http://{HOST}:{port}/v1/completions", keys, seconds
        self._serials, self._tokens, self._lost = itertools.count(), 0, 0
        self._spread, self._chance = spread, random.Random(1)

    async def figures(self) -> Figures:
        rates: dict[bool, list[float]] = {False: [], True: []}
        waits: list[float] = []
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as self._session:
            await self._name_keys(is_fair=True)
            idle = [await self._ask(_LIGHT_KEY) for _ in range(21)][1:]
            # What a request takes in a full batch is what a light one may have to wait for.
            batches = [await asyncio.gather(*(self._ask(API_KEY) for _ in range(_SLOTS))) for _ in range(3)]
            for is_fair in _PHASES:
                rates[is_fair].append(await self._flood(waits, is_fair=is_fair))
        if len(waits) < 2:
            raise SandboxError("the light tenant got no answers")
        usual, request = (
            max(first for first, _ in idle),
            statistics.mean(whole for each in batches for _, whole in each),
        )
        worst = statistics.quantiles(waits, n=100, method="inclusive")[-1]
        return {
            "idle_ms": usual * 1000,
            "request_ms": request * 1000,
            "light_p99_ms": worst * 1000,
            "light_requests": len(waits),
            "light_of_bound": worst / (2 * usual + request),
            "throughput_percent": 100 * sum(rates[True]) / sum(rates[False]),
            "lost": self._lost,
        }

    async def _flood(self, waits: list[float], *, is_fair: bool) -> float:
        """Returns the tokens a second. With one name for both keys, there is no fair queue."""
        await self._name_keys(is_fair=is_fair)

        async def flood() -> None:
            while True:
                await self._ask(API_KEY, _TOKENS + self._chance.randint(-self._spread, self._spread))

        async def light() -> None:
            while is_fair:
                await asyncio.sleep(0.3)
                waits.append((await self._ask(_LIGHT_KEY))[0])

        tasks = [asyncio.create_task(flood()) for _ in range(_CLIENTS)]
        await asyncio.sleep(self._seconds / 5)
        tasks.append(asyncio.create_task(light()))
        began, before = time.monotonic(), self._tokens
        await asyncio.sleep(self._seconds)
        rate = (self._tokens - before) / (time.monotonic() - began)
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        return rate

    async def _name_keys(self, *, is_fair: bool) -> None:
        new = self._keys.with_suffix(".new")
        new.write_text(f"flood: {API_KEY}\n{'light' if is_fair else 'flood'}: {_LIGHT_KEY}\n")
        new.replace(self._keys)
        await asyncio.sleep(2)  # for the file to be read, and the engine to drop what was cancelled

    async def _ask(self, key: str, tokens: int = _TOKENS) -> tuple[float, float]:
        """The time to the first token, and to the last."""
        body = {"model": MODEL, "prompt": f"{next(self._serials)} is a number, and", "max_tokens": tokens}
        body |= {"stream": True, "ignore_eos": True}
        began, first = time.monotonic(), 0.0
        async with self._session.post(self._url, json=body, headers={"x-api-key": key}) as response:
            self._lost += response.status != 200
            async for line in response.content:
                if line.startswith(b"data: {"):
                    first = first or time.monotonic() - began
                    self._tokens += 1
        return first, time.monotonic() - began
