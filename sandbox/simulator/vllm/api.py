"""vLLM's HTTP routes, on the core."""

import asyncio
import base64
import struct
import time
import uuid
from collections.abc import AsyncIterator
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler

from sandbox.simulator import text
from sandbox.simulator.core import Core, End, Job
from sandbox.simulator.vllm.dialects import ROUTES, Dialect, Json, Result, chat_tokens, prompts_of
from sandbox.simulator.vllm.errors import ENGINE_DEAD, ApiError, malformed
from sandbox.simulator.vllm.metrics import Metrics
from sandbox.simulator.vllm.nixl import Connector
from sandbox.simulator.vllm.options import Options


class Api:
    def __init__(self, options: Options, core: Core, metrics: Metrics, connector: Connector | None) -> None:
        self.accepting = True
        self.open_requests = 0
        self._options = options
        self._core = core
        self._faults = core.faults
        self._metrics = metrics
        self._connector = connector
        self._adapters = list(options.adapters)

    def routes(self) -> list[web.RouteDef]:
        generation = [web.post(path, self._generate) for path in ROUTES]
        return [
            *([web.post("/v1/embeddings", self._embed)] if self._options.pooling else generation),
            web.post("/tokenize", self._tokenize),
            web.get("/v1/models", self._models),
            web.get("/health", self._health),
            web.get("/version", self._version),
            web.get("/metrics", self._scrape),
            # Admin routes, which no client should reach. A real server has all but the first only on request.
            web.get("/load", self._load),
            web.post("/reset_prefix_cache", self._reset_cache),
            web.post("/sleep", self._sleep),
            web.post("/wake_up", self._sleep),
            web.post("/v1/load_lora_adapter", self._load_adapter),
        ]

    @web.middleware
    async def guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        keys = [f"Bearer {key}" for key in self._options.api_keys]
        if keys and request.path.startswith("/v1") and request.headers.get("Authorization") not in keys:
            return web.json_response({"error": "Unauthorized"}, status=401)
        try:
            return await handler(request)
        except ApiError as error:
            return web.json_response(ROUTES.get(request.path, Dialect).error_body(error), status=error.status)
        except web.HTTPClientError as error:
            return web.json_response({"detail": error.reason}, status=error.status)

    async def _generate(self, request: web.Request) -> web.StreamResponse:
        body = await _body(request)
        params = body.get("kv_transfer_params") or {}
        if not isinstance(params, dict):
            raise malformed("kv_transfer_params must be an object", "kv_transfer_params")
        if body.get("stream_options") and not body.get("stream"):
            raise malformed("Stream options can only be defined when `stream=True`.", "stream_options")
        try:
            request_id = request.headers.get("X-Request-Id")
            dialect = ROUTES[request.path](body, self._model(body), request_id, self._options.version)
            prompts = dialect.prompts()
            jobs = [self._job(dialect, prompt) for prompt in prompts for _ in range(_number(body, "n") or 1)]
        except ApiError as error:
            if self._connector and params.get("do_remote_prefill") and error.kind != "Bad Request":
                self._connector.release(params)
            raise
        result = Result([""] * len(jobs), [None] * len(jobs), sum(map(len, prompts)))
        self._connect(jobs, params, dialect.id, result)
        self._submit(jobs)
        try:
            outputs = self._outputs(jobs, params, result)
            if body.get("stream"):
                return await _stream(request, dialect, outputs, result)
            async for _, _, end in outputs:
                _raise_for(end)
            return web.json_response(dialect.whole(result))
        finally:
            self._leave(jobs)

    def _model(self, body: Json) -> str:
        name, names = body.get("model"), self._options.names
        if name in self._adapters:
            return str(name)
        if name and name not in names:
            raise ApiError(
                404, f"The model `{name}` does not exist. Valid aliases: {', '.join(names)}.", "model"
            )
        return names[0]

    def _job(self, dialect: Dialect, prompt: list[int]) -> Job:
        stated = [(name, value) for name in dialect.limit_fields if (value := _number(dialect.body, name))]
        name, limit = stated[0] if stated else ("", dialect.default_limit)
        if limit and limit > (most := self._options.max_length):
            message = f"{name}={limit} cannot be greater than max_model_len={most}."
            raise ApiError(400, f"{message} Please request fewer output tokens.", name)
        room = self._room(prompt, 1)
        if (least := _number(dialect.body, "min_tokens", 0) or 0) > (limit or room):
            raise ApiError(400, f"min_tokens must be less than or equal to max_tokens={limit}, got {least}.")
        natural = room if dialect.body.get("ignore_eos") else max(least, self._faults.answer_tokens)
        return Job(
            prompt,
            min(limit or natural, room),
            natural_end="length" if limit or natural >= room else "stop",
            adapter=dialect.model if dialect.model in self._adapters else "",
            salt=str(dialect.body.get("cache_salt") or ""),
        )

    def _room(self, prompt: list[int], least: int) -> int:
        most = self._options.max_length
        if len(prompt) + least > most:
            message = (
                f"This model's maximum context length is {most} tokens. However, your prompt contains "
                f"{len(prompt)} input tokens, which exceeds this limit even without any output tokens. "
                f"Please reduce the length of the input prompt. (parameter=input_tokens, value={len(prompt)})"
            )
            raise ApiError(400, message, "input_tokens")
        return most - len(prompt)

    def _connect(self, jobs: list[Job], params: Json, request_id: str, result: Result) -> None:
        if not (connector := self._connector):
            return

        def hold(job: Job) -> None:
            if job.end in ("length", "stop"):
                held = connector.hold(job, request_id)
                if job is jobs[0]:
                    result.transfer = held

        for job in jobs:
            if params.get("do_remote_prefill"):
                connector.receive(job, params)
            elif params.get("do_remote_decode"):
                job.on_end = hold

    def _submit(self, jobs: list[Job]) -> None:
        if self._faults.crash_on_request:
            self._faults.update({"crash": True})
        if self._faults.crash or not self.accepting:
            raise ApiError(500, ENGINE_DEAD)
        self.open_requests += 1
        for job in jobs:
            self._core.submit(job)

    def _leave(self, jobs: list[Job]) -> None:
        self.open_requests -= 1
        for job in jobs:
            if not job.end:
                self._core.abort(job)

    async def _outputs(
        self, jobs: list[Job], params: Json, result: Result
    ) -> AsyncIterator[tuple[int, str, End | None]]:
        for job in jobs[1:]:
            job.output = jobs[0].output
        while None in result.ends:
            job, token, end = await jobs[0].output.get()
            index = jobs.index(job)
            if self._options.token_details:
                result.cached = params.get("remote_prefill_cached_tokens", jobs[0].cached)
            yield index, token, end
            result.texts[index] += token
            result.ends[index] = end
            result.generated += 1

    async def _embed(self, request: web.Request) -> web.Response:
        body = await _body(request)
        model, prompts = self._model(body), prompts_of(body.get("input"), "input")
        for prompt in prompts:
            self._room(prompt, 0)
        jobs = [Job(prompt, 1, "stop") for prompt in prompts]
        self._submit(jobs)
        try:
            for job in jobs:
                _raise_for((await job.output.get())[2])
        finally:
            self._leave(jobs)
        vectors: list[Any] = [text.embedding(prompt) for prompt in prompts]
        if body.get("encoding_format") == "base64":
            vectors = [base64.b64encode(struct.pack(f"<{len(v)}f", *v)).decode() for v in vectors]
        data = [{"index": i, "object": "embedding", "embedding": vector} for i, vector in enumerate(vectors)]
        count = sum(map(len, prompts))
        head = {"id": f"embd-{uuid.uuid4().hex[:16]}", "object": "list", "created": int(time.time())}
        usage = {"prompt_tokens": count, "total_tokens": count, "completion_tokens": 0}
        return web.json_response(head | {"model": model, "data": data, "usage": usage})

    async def _tokenize(self, request: web.Request) -> web.Response:
        body = await _body(request)
        self._model(body)
        prompt = body.get("prompt")
        tokens = text.tokenize(prompt) if isinstance(prompt, str) else chat_tokens(body.get("messages"))
        most = self._options.max_length
        return web.json_response({"count": len(tokens), "max_model_len": most, "tokens": tokens})

    async def _models(self, request: web.Request) -> web.Response:
        options = self._options
        card = {"object": "model", "created": int(time.time()), "owned_by": "vllm", "root": options.model}
        cards = [
            {"id": n, **card, "parent": None, "max_model_len": options.max_length} for n in options.names
        ]
        cards += [
            {"id": n, **card, "parent": options.names[0], "max_model_len": None} for n in self._adapters
        ]
        return web.json_response({"object": "list", "data": cards})

    async def _health(self, request: web.Request) -> web.Response:
        return web.Response(status=503 if self._faults.crash else 200)

    async def _version(self, request: web.Request) -> web.Response:
        return web.json_response({"version": self._options.version})

    async def _scrape(self, request: web.Request) -> web.Response:
        await asyncio.sleep(self._faults.metrics_seconds)
        headers = {"Content-Type": "text/plain; version=1.0.0; charset=utf-8"}
        return web.Response(body=self._metrics.exposition(), headers=headers)

    async def _load(self, request: web.Request) -> web.Response:
        return web.json_response({"server_load": self.open_requests})

    async def _reset_cache(self, request: web.Request) -> web.Response:
        self._core.pool.forget()
        return web.Response()

    async def _sleep(self, request: web.Request) -> web.Response:
        self._faults.update({"wedged": request.path == "/sleep"})
        return web.Response()

    async def _load_adapter(self, request: web.Request) -> web.Response:
        name = str((await _body(request)).get("lora_name"))
        self._adapters.append(name)
        return web.Response(text=f"Success: LoRA adapter '{name}' added successfully.")


async def _body(request: web.Request) -> Json:
    if request.content_type != "application/json":
        raise malformed("Unsupported Media Type: Only 'application/json' is allowed")
    try:
        body = await request.json()
    except (ValueError, RecursionError):
        raise malformed("JSON decode error") from None
    if not isinstance(body, dict):
        raise malformed("Input should be a valid dictionary")
    return body


def _number(body: Json, name: str, least: int = 1) -> int | None:
    value = body.get(name)
    if value is None:
        return None
    if not isinstance(value, int):
        raise malformed(f"{name}: Input should be a valid integer", name)
    if value < least:
        raise ApiError(400, f"{name} must be at least {least}, got {value}.", name)
    return value


def _raise_for(end: End | None) -> None:
    if end in ("dead", "error"):
        raise ApiError(500, ENGINE_DEAD if end == "dead" else "Internal server error")


async def _stream(
    request: web.Request,
    dialect: Dialect,
    outputs: AsyncIterator[tuple[int, str, End | None]],
    result: Result,
) -> web.StreamResponse:
    # The head leaves before the engine has done anything, so a failure can only be an event.
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream; charset=utf-8"})

    async def send(events: str) -> None:
        if events:
            await response.write(events.encode())

    try:
        await response.prepare(request)
        await send(dialect.opening(result))
        try:
            async for index, token, end in outputs:
                if not result.generated and end != "dead":
                    await send(dialect.first_output(result))
                _raise_for(end)
                await send(dialect.token(index, token, end))
            await send(dialect.closing(result))
        except ApiError as error:
            if events := dialect.failure(error):
                await send(events)
            elif request.transport:
                request.transport.close()
    except ConnectionError:
        pass  # the client left
    return response
