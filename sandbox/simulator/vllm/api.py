"""vLLM's HTTP routes, on the core."""

import asyncio
import base64
import os
import struct
import time
import uuid
from collections.abc import Sequence
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler

from sandbox.simulator import text
from sandbox.simulator.core import Job
from sandbox.simulator.dialects import (
    ROUTES,
    Completions,
    Dialect,
    Json,
    Responses,
    Result,
    chat_tokens,
    prompts_of,
)
from sandbox.simulator.errors import ApiError, malformed
from sandbox.simulator.front import (
    Front,
    Outputs,
    body_of,
    number,
    raise_for,
    result_for,
    stop_strings,
    token_list,
)
from sandbox.simulator.ranks import RANK_HEADER, Ranks
from sandbox.simulator.stops import Stops
from sandbox.simulator.vllm.connector import Connector
from sandbox.simulator.vllm.metrics import Page
from sandbox.simulator.vllm.options import Options
from sandbox.simulator.vllm.response_store import ResponseStore


def _prompts(dialect: Dialect, params: Json) -> list[list[int]]:
    """Ids among the hand-off's parameters replace the template's, with or without a connector."""
    rendered, ids = dialect.prompts(), params.get("prompt_token_ids")
    if ids is None or type(dialect) is Completions or dialect.body.get("echo"):
        return rendered
    name = "kv_transfer_params.prompt_token_ids"
    if not (isinstance(ids, list) and ids and all(type(each) is int and each >= 0 for each in ids)):
        message = (
            "`kv_transfer_params['prompt_token_ids']` must be a non-empty list of non-negative integers."
        )
        raise ApiError(400, message, name)
    return prompts_of(ids, name)


class Api(Front):
    def __init__(
        self, options: Options, ranks: Ranks, metrics: Page, connectors: Sequence[Connector]
    ) -> None:
        super().__init__(ranks, options.max_length)
        self._options = options
        self._metrics = metrics
        self._connectors = connectors  # one for each rank, or none
        self._adapters = list(options.adapters)
        self._store = ResponseStore(options.stores_responses)

    def routes(self) -> list[web.RouteDef]:
        generation = [web.post(path, self._generate) for path in ROUTES] + self._store.routes()
        return [
            *([web.post("/v1/embeddings", self._embed)] if self._options.pooling else generation),
            web.post("/tokenize", self._tokenize),
            web.post("/detokenize", self._detokenize),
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
            web.post("/v1/unload_lora_adapter", self._unload_adapter),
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
        body = await body_of(request)
        params = body.get("kv_transfer_params") or {}
        if not isinstance(params, dict):
            raise malformed("kv_transfer_params must be an object", "kv_transfer_params")
        if body.get("stream_options") and not body.get("stream"):
            raise malformed("Stream options can only be defined when `stream=True`.", "stream_options")
        named = request.headers.get(RANK_HEADER, "")
        rank = self.ranks.check(int(named)) if named.isdigit() else self.ranks.least_loaded()
        try:
            request_id = request.headers.get("X-Request-Id")
            fingerprint = f"vllm-{self._options.version}-simulated"
            dialect = ROUTES[request.path](body, self._model(body), request_id, fingerprint)
            if isinstance(dialect, Responses):
                self._store.begin(dialect)
            prompts = _prompts(dialect, params)
            jobs = [self._job(dialect, prompt) for prompt in prompts for _ in range(number(body, "n") or 1)]
        except ApiError as error:
            if self._connectors and params.get("do_remote_prefill") and error.kind != "Bad Request":
                self._connectors[rank].release(params)
            raise
        for job in jobs:
            job.rank = rank
        result = result_for(jobs)
        result.extra["kv_transfer_params"] = None
        self._connect(jobs, params, dialect.id, result)
        outputs = self._noting_cache(jobs, params, result)
        if body.get("stream"):
            with self.running(jobs):
                return await self.stream(request, dialect, outputs, result)
        work = self._whole(dialect, jobs, outputs, result)
        if isinstance(dialect, Responses) and body.get("background"):
            return web.json_response(self._store.in_background(dialect, work))
        return web.json_response(await work)

    async def _whole(self, dialect: Dialect, jobs: list[Job], outputs: Outputs, result: Result) -> Json:
        with self.running(jobs):
            async for _, _, end in outputs:
                raise_for(end)
        return dialect.whole(result)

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
        stated = [(name, value) for name in dialect.limit_fields if (value := number(dialect.body, name))]
        name, limit = stated[0] if stated else ("", dialect.default_limit)
        if limit and limit > (most := self._options.max_length):
            message = f"{name}={limit} cannot be greater than max_model_len={most}."
            raise ApiError(400, f"{message} Please request fewer output tokens.", name)
        tokens_left = self._tokens_left(prompt, 1)
        if (least := number(dialect.body, "min_tokens", 0) or 0) > (limit or tokens_left):
            raise ApiError(400, f"min_tokens must be less than or equal to max_tokens={limit}, got {least}.")
        stops_itself = not (limit or dialect.body.get("ignore_eos"))
        included = bool(dialect.body.get("include_stop_str_in_output"))
        return Job(
            prompt,
            min(limit or tokens_left, tokens_left),
            words=max(least, text.words_left(prompt, self.faults.answer_tokens)) if stops_itself else None,
            stops=Stops(stop_strings(dialect), included, least),
            adapter=dialect.model if dialect.model in self._adapters else "",
            salt=str(dialect.body.get("cache_salt") or ""),
        )

    def _tokens_left(self, prompt: list[int], least: int) -> int:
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
        if not self._connectors:
            return
        connector = self._connectors[jobs[0].rank]

        def hold(job: Job) -> None:
            if job.end in ("length", "stop"):
                held = connector.hold(job, request_id, params)
                if job is jobs[0]:
                    result.extra["kv_transfer_params"] = held

        for job in jobs:
            if params.get("do_remote_prefill"):
                connector.receive(job, params)
            elif params.get("do_remote_decode"):
                job.on_end = hold

    async def _noting_cache(self, jobs: list[Job], params: Json, result: Result) -> Outputs:
        async for output in self.outputs(jobs, result):
            if self._options.token_details:
                result.cached = params.get("remote_prefill_cached_tokens", jobs[0].cached)
            yield output

    async def _embed(self, request: web.Request) -> web.Response:
        body = await body_of(request)
        model, prompts = self._model(body), prompts_of(body.get("input"), "input")
        for prompt in prompts:
            self._tokens_left(prompt, 0)
        await self.compute([Job(prompt, 1, "stop", rank=self.ranks.least_loaded()) for prompt in prompts])
        vectors: list[Any] = [text.embedding(prompt) for prompt in prompts]
        if body.get("encoding_format") == "base64":
            vectors = [base64.b64encode(struct.pack(f"<{len(v)}f", *v)).decode() for v in vectors]
        data = [{"index": i, "object": "embedding", "embedding": vector} for i, vector in enumerate(vectors)]
        count = sum(map(len, prompts))
        head = {"id": f"embd-{uuid.uuid4().hex[:16]}", "object": "list", "created": int(time.time())}
        usage = {"prompt_tokens": count, "total_tokens": count, "completion_tokens": 0}
        return web.json_response(head | {"model": model, "data": data, "usage": usage})

    async def _tokenize(self, request: web.Request) -> web.Response:
        body = await body_of(request)
        self._model(body)
        prompt = body.get("prompt")
        tokens = text.tokenize(prompt) if isinstance(prompt, str) else chat_tokens(body.get("messages"))
        most = self._options.max_length
        return web.json_response({"count": len(tokens), "max_model_len": most, "tokens": tokens})

    async def _detokenize(self, request: web.Request) -> web.Response:
        body = await body_of(request)
        self._model(body)
        return web.json_response({"prompt": text.detokenize(token_list(body))})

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
        return web.Response(status=503 if self.faults.crash else 200)

    async def _version(self, request: web.Request) -> web.Response:
        return web.json_response({"version": self._options.version})

    async def _scrape(self, request: web.Request) -> web.Response:
        await asyncio.sleep(self.faults.metrics_seconds)
        headers = {"Content-Type": "text/plain; version=1.0.0; charset=utf-8"}
        return web.Response(body=self._metrics.exposition(), headers=headers)

    async def _load(self, request: web.Request) -> web.Response:
        return web.json_response({"server_load": self.open_requests})

    async def _reset_cache(self, request: web.Request) -> web.Response:
        for core in self.ranks.cores:
            core.pool.forget()
        return web.Response()

    async def _sleep(self, request: web.Request) -> web.Response:
        self.faults.update({"wedged": request.path == "/sleep"})
        return web.Response()

    async def _load_adapter(self, request: web.Request) -> web.Response:
        """Any repository can be had, and a path if it exists."""
        body = await body_of(request)
        name, path = str(body.get("lora_name")), str(body.get("lora_path"))
        if name in self._adapters:
            raise ApiError(400, f"The lora adapter '{name}' has already been loaded.")
        if path.startswith("/") and not await asyncio.to_thread(os.path.exists, path):
            raise ApiError(404, f"Loading lora {name} failed: No adapter found for {path}")
        self._adapters.append(name)
        return web.Response(text=f"Success: LoRA adapter '{name}' added successfully.")

    async def _unload_adapter(self, request: web.Request) -> web.Response:
        name = str((await body_of(request)).get("lora_name"))
        if name not in self._adapters:
            raise ApiError(404, f"The lora adapter '{name}' cannot be found.")
        self._adapters.remove(name)
        return web.Response(text=f"Success: LoRA adapter '{name}' removed successfully.")
