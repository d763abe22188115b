"""`python3 -m sglang.launch_server`: its command line, routes and metrics."""

import argparse
import asyncio
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from aiohttp import web

from sandbox.simulator import channel, life
from sandbox.simulator.blocks import BlockPool
from sandbox.simulator.core import Core, Job
from sandbox.simulator.dialects import ROUTES, Dialect
from sandbox.simulator.errors import ApiError
from sandbox.simulator.faults import Faults
from sandbox.simulator.front import Front, body_of, model_list, number
from sandbox.simulator.sglang.rooms import Rooms

_BOOTSTRAP_PORT = 8998
_HEALTH_SECONDS = 20
_WARM_UP_TOKENS = 6
_UNDERSTOOD: dict[str, dict[str, Any]] = {
    "--model-path": {"required": True},
    "--served-model-name": {},
    "--host": {"default": "127.0.0.1"},
    "--port": {"type": int, "default": 30000},
    "--context-length": {"type": int, "default": 65536},
    "--max-running-requests": {"type": int, "default": 256},
    "--page-size": {"type": int, "default": 1},
    "--kv-cache-dtype": {"default": "auto"},
    "--enable-metrics": {"action": "store_true"},
    "--disaggregation-mode": {"choices": ["null", "prefill", "decode"], "default": "null"},
    "--disaggregation-bootstrap-port": {"type": int, "default": _BOOTSTRAP_PORT},
}


def parse(argv: Sequence[str]) -> argparse.Namespace:
    """`flags.txt` holds what the release's own parser lists."""
    parser = argparse.ArgumentParser(prog="sglang serve", usage="sglang serve [options]", add_help=False)
    for flag in sorted({*Path(__file__).with_name("flags.txt").read_text().split(), *_UNDERSTOOD}):
        parser.add_argument(flag, **_UNDERSTOOD.get(flag, {"nargs": "*"}))
    return parser.parse_args(argv)


class Api(Front):
    def __init__(self, options: argparse.Namespace, core: Core, rooms: Rooms) -> None:
        super().__init__(core, options.context_length)
        self._options, self._rooms, self._mode = options, rooms, options.disaggregation_mode
        self._name = options.served_model_name or options.model_path

    def report(self) -> dict[str, Any]:
        return super().report() | {"in_rooms": self._rooms.awaiting_decode, "pulls": self._rooms.transfers}

    def routes(self) -> list[web.RouteDef]:
        return [
            *(web.post(path, self._generate) for path in ROUTES),
            web.get("/v1/models", self._models),
            web.get("/health", self._check_health),
            web.get("/health_generate", self._check_health),
            *([web.get("/metrics", self._scrape)] if self._options.enable_metrics else []),
            web.post("/flush_cache", self._flush),  # one of many admin routes, all open
        ]

    async def _generate(self, request: web.Request) -> web.StreamResponse:
        body = await body_of(request)
        dialect = ROUTES[request.path](body, self._name)
        jobs = self.jobs(dialect, dialect.default_limit)
        host, room = body.get("bootstrap_host"), number(body, "bootstrap_room", 0)
        alone = self._mode == "prefill" and host is None and all(job.limit == 1 for job in jobs)
        if self._mode == "null" or alone:
            return await self.respond(request, dialect, jobs)
        if (number(body, "n") or 1) > 1:
            raise ApiError(400, "Parallel sampling (n > 1) is not supported under PD disaggregation.")
        if room is None or not isinstance(host, str):
            raise ApiError(400, "Invalid request: Disaggregated request received without bootstrap room id.")
        if room + len(jobs) > 1 << 63:
            raise ApiError(500, "The bootstrap room does not fit into 64 bits.")
        by_room = dict(enumerate(jobs, room))  # the prompts of a batch take the rooms that follow
        if self._mode == "prefill":
            return await self._prefill(request, dialect, by_room)
        for each, job in by_room.items():
            job.pull = self._rooms.receiver(host, number(body, "bootstrap_port") or _BOOTSTRAP_PORT, each)
        return await self.respond(request, dialect, jobs)

    async def _prefill(
        self, request: web.Request, dialect: Dialect, by_room: dict[int, Job]
    ) -> web.StreamResponse:
        rooms = {job: room for room, job in by_room.items()}

        def send(job: Job) -> None:
            if job.end == "length":
                self._rooms.fill(rooms[job], job.kv)

        for job, room in rooms.items():
            job.limit, job.natural_end, job.on_end = 1, "length", send
            await self._rooms.meet(room)
        return await self.respond(request, dialect, list(rooms))

    async def _check_health(self, request: web.Request) -> web.Response:
        """Any output of the scheduler will do, and the first look for it is after a second."""
        if not self.accepting or self.faults.warming_up:
            return web.Response(status=503)
        steps = self.core.counts["steps"]
        with self.running([] if self.core.load().running else [self.job([0], 1)]):
            for _ in range(_HEALTH_SECONDS):
                await asyncio.sleep(1)
                if self.core.counts["steps"] > steps:
                    return web.Response()
        return web.Response(status=503)

    async def _models(self, request: web.Request) -> web.Response:
        return model_list(self._name)

    async def _flush(self, request: web.Request) -> web.Response:
        self.core.pool.forget()
        return web.Response(text="Cache flushed.\n")

    async def _scrape(self, request: web.Request) -> web.Response:
        load, counts = self.core.load(), self.core.counts
        rank = f'engine_type="{self._mode}",model_name="simulated",tp_rank="0"'
        values = {
            "num_running_reqs": load.running,
            "num_queue_reqs": load.queued,
            "num_prefill_bootstrap_queue_reqs": self._rooms.awaiting_decode,
            "num_decode_transfer_queue_reqs": load.pulling,
            "token_usage": load.kv_usage,
            "page_size": self._options.page_size,
        }
        lines = {f"sglang:{name}{{{rank}}}": value for name, value in values.items()}
        for mode, count in (
            ("prefill_compute", counts["prefilled"] + _WARM_UP_TOKENS),
            ("decode", counts["generated"]),
        ):
            lines[f'sglang:realtime_tokens_total{{mode="{mode}",{rank}}}'] = count
        return await self.exposition(lines)


async def serve(argv: Sequence[str], environ: Mapping[str, str], faults: Faults) -> int:
    options = parse(argv)
    waits = (environ.get(f"SGLANG_DISAGGREGATION_{name}_TIMEOUT", 300) for name in ("BOOTSTRAP", "WAITING"))
    rooms = Rooms(faults, f"{options.page_size} {options.kv_cache_dtype}", *map(float, waits))
    api = Api(options, Core(BlockPool(1 << 16, 16), faults, options.max_running_requests, None), rooms)
    if options.disaggregation_mode == "prefill":  # on --host, so loopback keeps other pods out
        await channel.listen(faults, options.host, options.disaggregation_bootstrap_port, rooms.admit)
    return await life.serve(api, {(options.host, options.port): api.routes()}, environ)
