"""TensorRT-LLM's hand-off: a context server holds a prompt's KV until a generation server asks for it."""

import asyncio
import base64
import itertools
import json
from collections.abc import Awaitable, Callable

from sandbox.simulator import channel, text
from sandbox.simulator.core import Job, PullError
from sandbox.simulator.dialects import Json
from sandbox.simulator.errors import ApiError
from sandbox.simulator.faults import Faults


class Transceiver:
    def __init__(self, faults: Faults, timeout: float | None) -> None:
        self._faults, self._timeout = faults, timeout
        self._address: tuple[str, int] = ("", 0)
        self._ids = itertools.count((1 << 63) + 1)  # beyond what a float or a signed number keeps
        self.held: dict[int, str] = {}
        self.pulls = 0

    async def listen(self, host: str, port: int) -> None:
        server = await channel.listen(self._faults, host, port, self._send)
        self._address = host, server.sockets[0].getsockname()[1]

    def hold(self, job: Job) -> Json:
        request = next(self._ids)
        self.held[request] = job.kv
        if self._timeout:
            asyncio.get_running_loop().call_later(self._timeout, self.held.pop, request, None)
        return {
            "first_gen_tokens": text.tokenize(job.answer[0]),
            "ctx_request_id": request,
            "encoded_opaque_state": base64.b64encode(json.dumps(self._address).encode()).decode(),
        }

    async def _send(self, message: channel.Message) -> channel.Message:
        if (kv := self.held.pop(message["request"], None)) is None:
            return {"error": "no such context request"}
        self.pulls += 1
        return {"kv": kv}

    def receiver(self, parameters: Json) -> Callable[[Job], Awaitable[str]]:
        try:
            host, port = json.loads(base64.b64decode(parameters["encoded_opaque_state"]))
            message = {"request": parameters["ctx_request_id"]}
            (_,) = parameters["first_gen_tokens"]
        except (KeyError, TypeError, ValueError):
            raise ApiError(400, "A generation_only request needs the context phase's parameters.") from None

        async def receive(job: Job) -> str:
            try:
                reply = await asyncio.wait_for(channel.call(self._faults, host, port, message), self._timeout)
            except TimeoutError:
                raise PullError("the KV cache transfer timed out") from None
            return str(reply["kv"])

        return receive
