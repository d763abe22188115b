"""`trtllm-serve`, as the data plane sees it."""

import re
from typing import Any

import msgspec
from msgspec import Raw

from tandem.engines.bounded_json import read_object
from tandem.engines.fields import (
    FALSE,
    NULL,
    NULL_OR_FALSE,
    NULL_OR_ONE,
    ONE,
    TRUE,
    Fields,
    has_one_prompt,
    has_only,
    is_true,
    raw,
    start_of,
    without,
)  # fmt: skip
from tandem.engines.handoffs import TwoStep
from tandem.engines.routes import OPENAI_ROUTES, STORED_RESPONSE_ROUTES
from tandem.engines.wire import (
    Forbidden,
    Probe,
    Sample,
    Series,
    StepCounter,
    Wire,
    WireOptions,
)

_WANTED = Series.pattern(
    "(?:trtllm_)?",
    """request_success_total generation_tokens_total num_requests_running num_requests_waiting
    kv_cache_utilization""",
)
_COMPLETIONS, _CHAT = b"/v1/completions", b"/v1/chat/completions"
_PARAMETERS, _TOKENS = "disaggregated_params", "prompt_token_ids"
_CONTEXT_ONLY = raw({"request_type": "context_only"})
_UNFINISHED = ("length", "not_finished")
# One sequence is handed over, without its first token's log probability or the prompt's text.
_CARRIED_ONLY_AS = {
    "n": NULL_OR_ONE,
    "best_of": NULL_OR_ONE,
    "use_beam_search": NULL_OR_FALSE,
    "echo": NULL_OR_FALSE,
    "logprobs": NULL_OR_FALSE,
}
_LIMITS = ("max_tokens", "max_completion_tokens")
_COUNT_OR_NULL = re.compile(rb"[1-9][0-9]{0,8}|null")
_NOT_FOR_ONE_TOKEN = ("stream_options", "min_tokens", "max_completion_tokens")
_ADMIN_ROUTES = """/.*metrics /kv_cache_events /(release|resume)_memory /update_weights /server_info
    /steady_clock_offset"""

Json = dict[str, Any]


class Options(WireOptions):
    model: str = "default"  # every request must name one


def read_metrics(text: bytes) -> Sample:
    """Release 1.2 has only the count of ended requests."""
    series = Series(text, _WANTED)
    return Sample(
        progress=series.total("request_success_total") + series.total("generation_tokens_total"),
        running=int(series.total("num_requests_running")),
        waiting=int(series.total("num_requests_waiting")),
        kv_usage=max(series.values("kv_cache_utilization"), default=0.0),
    )


class _Step(msgspec.Struct):
    iter: int


def last_step(text: bytes) -> int | None:
    try:
        steps = msgspec.json.decode(text, type=list[_Step])
    except (ValueError, msgspec.MsgspecError):
        return None
    return steps[-1].iter if steps else None


class _Choice(msgspec.Struct):
    finish_reason: str | None = None
    disaggregated_params: Fields | None = None


class _Context(msgspec.Struct):
    choices: tuple[_Choice]
    prompt_token_ids: Raw = Raw()


def _read_context(answer: bytes) -> _Context | None:
    try:
        return msgspec.json.decode(answer, type=_Context)
    except (ValueError, msgspec.MsgspecError):
        return None


class ContextFirst(TwoStep):
    shows_held_blocks = False

    def __init__(self, model: str) -> None:
        self._model = raw(model)

    def carries(self, path: bytes, fields: Fields) -> bool:
        return path in (_COMPLETIONS, _CHAT) and has_only(fields, _CARRIED_ONLY_AS) and has_one_prompt(fields)

    def for_prefill(self, path: bytes, fields: Fields) -> Fields:
        context = without(fields, ["stream_options"]) | {"stream": FALSE, _PARAMETERS: _CONTEXT_ONLY}
        # The engine sets this limit itself. But before 1.3, a gpt-oss chat ignores the parameters and would
        # be answered in full. Doubtful limits stay, so that it is prefill that refuses them.
        limits = [start_of(fields[name]) for name in _LIMITS if name in fields]
        if path == _CHAT and len(limits) < 2 and all(_COUNT_OR_NULL.fullmatch(limit) for limit in limits):
            return without(context, _LIMITS) | {"max_tokens": ONE}
        return context

    def at_prefill(self, fields: Fields, host: str) -> Fields:
        return (
            {_PARAMETERS: _CONTEXT_ONLY} if b'"context_only"' in bytes(fields.get(_PARAMETERS, b"")) else {}
        )

    def parameters(self, answer: bytes) -> Raw | None:
        context = _read_context(answer)
        if context is None or context.choices[0].finish_reason not in _UNFINISHED:
            return None
        given, tokens = context.choices[0].disaggregated_params or {}, context.prompt_token_ids
        if bytes(given.get("ctx_request_id", b"null")) == b"null" or not bytes(tokens).startswith(b"["):
            return None
        return raw({_PARAMETERS: given | {"request_type": raw("generation_only")}, _TOKENS: tokens})

    def final_answer(self, path: bytes, fields: Fields, answer: bytes) -> list[bytes] | None:
        context = _read_context(answer)
        if context is None or context.choices[0].finish_reason in (None, *_UNFINISHED):
            return None
        whole: Json = msgspec.json.decode(answer)
        whole.pop(_TOKENS, None)
        whole["choices"][0].pop(_PARAMETERS, None)
        if not is_true(fields, "stream"):
            return [msgspec.json.encode(whole)]
        chunks = _as_chunks(whole, has_usage=_wants_usage(fields))
        return [*map(msgspec.json.encode, chunks), b"[DONE]"]

    def for_decode(self, path: bytes, fields: Fields, parameters: Raw) -> Fields:
        given = msgspec.json.decode(parameters, type=Fields)
        # Prefill's tokens, so that decode continues the very prompt whose KV it gets.
        return fields | {
            _PARAMETERS: given[_PARAMETERS],
            _TOKENS if path == _CHAT else "prompt": given[_TOKENS],
        }

    def for_release(self, path: bytes, fields: Fields, parameters: Raw) -> Fields:
        short = without(fields, _NOT_FOR_ONE_TOKEN) | {"stream": FALSE, "max_tokens": ONE}
        return self.for_decode(path, short, parameters)

    def proof(self, tokens: list[int]) -> tuple[bytes, Fields]:
        body = {"model": self._model, "prompt": raw(tokens), "max_tokens": raw(2), "ignore_eos": TRUE}
        return _COMPLETIONS, body


def _wants_usage(fields: Fields) -> bool:
    """Its own streams report usage whenever stream_options are given, unless those say no."""
    options = fields.get("stream_options")
    if options is None or not start_of(options).startswith(b"{"):
        return False
    return start_of(read_object(options).get("include_usage", TRUE)) not in NULL_OR_FALSE


def _as_chunks(whole: Json, *, has_usage: bool) -> list[Json]:
    usage, choice = whole.pop("usage", None), whole["choices"][0]
    if "message" in choice:
        whole["object"], choice["delta"] = "chat.completion.chunk", choice.pop("message")
        for index, call in enumerate(choice["delta"].get("tool_calls") or ()):
            call["index"] = index
    return [whole, whole | {"choices": [], "usage": usage}] if has_usage else [whole]


def sanitize(fields: Fields) -> None:
    if not has_only(fields, {"lora_request": NULL}):
        raise Forbidden(
            "lora_request is not relayed: it would let a client name any path in the engine's pod."
        )


def build(options: Options) -> Wire:
    # /health_generate sends a chat, which a model with no chat template refuses.
    probe = {"model": options.model, "prompt": "1", "max_tokens": 1, "temperature": 0}
    return Wire(
        routes=OPENAI_ROUTES,
        patterns=STORED_RESPONSE_ROUTES,
        admin_routes=_ADMIN_ROUTES,
        probes={"generate": Probe(_COMPLETIONS, msgspec.json.encode(probe))},
        read_metrics=read_metrics,
        metrics_path=b"/prometheus/metrics",
        step_counter=StepCounter(b"/metrics", last_step),
        default_slots=2048,
        reports_faults_as_400=True,
        transfer_fields=frozenset({_PARAMETERS}),
        sanitize=sanitize,
        handoff=ContextFirst(options.model),
        tells_usage_if_asked=True,
    )
