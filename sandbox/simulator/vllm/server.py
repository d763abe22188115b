"""The life of a vLLM process: load, serve, and end by a crash or by SIGTERM."""

import asyncio
import contextlib
import signal
from collections.abc import Callable
from typing import Any

from aiohttp import web

from sandbox.simulator.blocks import BlockPool
from sandbox.simulator.control import Control
from sandbox.simulator.core import Core
from sandbox.simulator.faults import Faults
from sandbox.simulator.vllm.api import Api
from sandbox.simulator.vllm.metrics import Metrics
from sandbox.simulator.vllm.nixl import Connector
from sandbox.simulator.vllm.options import Options

CRASH_CAUSE = "RuntimeError: CUDA error: an illegal memory access was encountered"
_REPORTED = ("pulls", "released", "expired_leases", "expired_pulls", "failed_pulls")


async def serve(options: Options, faults: Faults) -> int:
    """Returns the exit code."""
    pool = BlockPool(options.blocks, options.block_size, caching=options.prefix_caching)
    core = Core(pool, faults, options.max_sequences, options.step_tokens)
    metrics = Metrics(options, core)
    connector = Connector(options, options.nixl, core, metrics) if options.nixl else None
    api = Api(options, core, metrics, connector)
    leases = connector.leases if connector else {}

    def report() -> dict[str, Any]:
        held = {
            "held_requests": len(leases),
            "held_blocks": sum(len(each.blocks) for each in leases.values()),
        }
        return held | {name: core.counts[name] for name in _REPORTED}

    control = Control(core, report)
    terminated = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, terminated.set)
    sigterm = asyncio.create_task(terminated.wait())
    crash = asyncio.create_task(faults.until(lambda: faults.crash))

    if options.control_port:
        app = web.Application()
        app.add_routes(control.routes())
        await _listen(app, options.control_host, options.control_port, 75)
    print(f"(APIServer) INFO vLLM {options.version} (simulated), loading {options.model}", flush=True)
    loading = None if options.headless else faults.load_seconds
    if (await asyncio.wait([sigterm, crash], timeout=loading, return_when=asyncio.FIRST_COMPLETED))[0]:
        return _report_crash() if crash.done() else 0

    side_channel = await connector.listen() if connector else None
    stepping = asyncio.create_task(core.run())
    app = web.Application(middlewares=[control.record, api.guard], client_max_size=1 << 30)
    app.add_routes([*api.routes(), *control.routes()])
    site = await _listen(app, options.host, options.port, options.keep_alive)
    print("(APIServer) INFO:     Application startup complete.", flush=True)

    await asyncio.wait([sigterm, crash, stepping], return_when=asyncio.FIRST_COMPLETED)
    if stepping.done():
        stepping.result()
    api.accepting = False
    if not crash.done():
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(options.shutdown_timeout):
                await _until(lambda: not core.jobs and not leases)
    stepping.cancel()
    if side_channel:
        side_channel.close()
    if crash.done():
        core.die()
        await asyncio.sleep(0.1)  # open requests get their errors
        return _report_crash()
    # As in vLLM, unfinished requests get no answer, and the server waits for their clients to leave.
    await site.stop()
    print("INFO:     Waiting for connections to close. (CTRL+C to force quit)", flush=True)
    await _until(lambda: not api.open_requests)
    await asyncio.sleep(0.05)
    return 0


async def _listen(app: web.Application, host: str | None, port: int, keep_alive: float) -> web.TCPSite:
    runner = web.AppRunner(app, handler_cancellation=True, access_log=None, keepalive_timeout=keep_alive)
    await runner.setup()
    site = web.TCPSite(runner, host, port, backlog=2048)
    await site.start()
    return site


async def _until(condition: Callable[[], bool]) -> None:
    while not condition():
        await asyncio.sleep(0.02)


def _report_crash() -> int:
    print("(EngineCore) ERROR EngineCore encountered a fatal error.")
    print(f"(EngineCore) ERROR {CRASH_CAUSE}")
    print("(APIServer) ERROR EngineDeadError: EngineCore encountered an issue.", flush=True)
    return 1
