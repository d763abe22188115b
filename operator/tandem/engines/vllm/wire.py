"""vLLM's server, as the data plane sees it."""

import re

import msgspec
from msgspec import Raw

from tandem.engines.wire import OPENAI_ROUTES, TRANSFER_FIELDS, Fields, Sample, Series, Transfers, Wire

_WANTED = Series.pattern(
    "vllm:",
    """prompt_tokens_total generation_tokens_total num_requests_running
    num_requests_waiting num_requests_waiting_by_reason num_requests_kv_fetch_by_stage kv_cache_usage_perc
    gpu_cache_usage_perc cache_config_info nixl_bytes_transferred_count nixl_bytes_transferred_sum
    nixl_xfer_time_seconds_sum prompt_tokens_by_source_total external_prefix_cache_hits_total
    kv_offload_store_bytes_total kv_offload_total_bytes_total""",
)
_STARTED = re.compile(rb"\nprocess_start_time_seconds (\d+(?:\.\d+)?(?:e\+\d+)?)\n")
_BLOCK_SIZE = re.compile(rb'[{,]block_size="(\d+)"')

_PARAMETERS = "kv_transfer_params"
_ONE, _FALSE = Raw(b"1"), Raw(b"false")
_ASK_FOR_BLOCKS = Raw(
    b'{"do_remote_decode":true,"do_remote_prefill":false,"remote_engine_id":null,"remote_block_ids":null,'
    b'"remote_host":null,"remote_port":null}'
)
_TOKEN_LIMIT = {
    b"/v1/completions": "max_tokens",
    b"/v1/chat/completions": "max_tokens",
    b"/v1/messages": "max_tokens",
    b"/v1/responses": "max_output_tokens",
}
_NOT_FOR_ONE_TOKEN = ("stream_options", "min_tokens", "max_completion_tokens")
# Prefill hands over one sequence, and none of the prompt's log probabilities or of a stored conversation.
_CARRIED_ONLY_AS = {
    "n": (b"null", b"1"),
    "best_of": (b"null", b"1"),
    "use_beam_search": (b"null", b"false"),
    "prompt_logprobs": (b"null",),
    "echo": (b"null", b"false"),
    "background": (b"null", b"false"),
    "previous_response_id": (b"null",),
    "prompt_embeds": (b"null",),
}
_LIST_OF_PROMPTS = re.compile(rb'\[\s*["\[]')


def read_metrics(text: bytes) -> Sample:
    series = Series(text, _WANTED)
    usage = series.values("kv_cache_usage_perc") or series.values("gpu_cache_usage_perc") or [0.0]
    block_size = _BLOCK_SIZE.search(series.labels("cache_config_info"))
    started = _STARTED.search(text)
    fetching = series.count("num_requests_kv_fetch_by_stage", b'stage="in_progress"')
    if fetching is None:
        fetching = series.count("num_requests_waiting_by_reason", b'reason="deferred"')
    stored = series.total("kv_offload_total_bytes_total", b'transfer_type="GPU_to_')  # the older name
    return Sample(
        started=float(started[1]) if started else 0.0,
        progress=series.total("prompt_tokens_total") + series.total("generation_tokens_total"),
        running=int(series.total("num_requests_running")),
        waiting=int(series.total("num_requests_waiting")),
        fetching=fetching or 0,
        kv_usage=sum(usage) / len(usage),
        block_size=int(block_size[1]) if block_size else 0,
        offloaded_bytes=int(series.total("kv_offload_store_bytes_total") or stored),
        transfers=_transfers(series),
    )


def _transfers(series: Series) -> Transfers:
    pulled = series.count("prompt_tokens_by_source_total", b'source="external_kv_transfer"')
    return Transfers(
        count=int(series.total("nixl_bytes_transferred_count")),
        bytes=int(series.total("nixl_bytes_transferred_sum")),
        seconds=series.total("nixl_xfer_time_seconds_sum"),
        pulled_tokens=series.count("external_prefix_cache_hits_total") if pulled is None else pulled,
        computed_tokens=series.count("prompt_tokens_by_source_total", b'source="local_compute"'),
    )


class _Carrier(msgspec.Struct):
    kv_transfer_params: Raw = Raw()


class _Wish(msgspec.Struct):
    do_remote_decode: bool = False


_read_carrier = msgspec.json.Decoder(_Carrier).decode
_read_wish = msgspec.json.Decoder(_Wish).decode


class Nixl:
    def carries(self, path: bytes, fields: Fields) -> bool:
        if path not in _TOKEN_LIMIT:
            return False
        for name in _CARRIED_ONLY_AS.keys() & fields.keys():
            if bytes(fields[name]) not in _CARRIED_ONLY_AS[name]:
                return False
        prompt = fields.get("prompt")
        if prompt and _LIST_OF_PROMPTS.match(memoryview(prompt)):
            return len(msgspec.json.decode(prompt, type=list[Raw])) == 1
        return True

    def for_prefill(self, path: bytes, fields: Fields) -> Fields:
        return self.for_release(path, fields, _ASK_FOR_BLOCKS)

    def at_prefill(self, fields: Fields) -> Fields:
        try:
            asks = _PARAMETERS in fields and _read_wish(fields[_PARAMETERS]).do_remote_decode
        except msgspec.ValidationError:
            asks = False
        return {_PARAMETERS: _ASK_FOR_BLOCKS} if asks else {}

    def parameters(self, answer: bytes) -> Raw | None:
        try:
            parameters = _read_carrier(answer).kv_transfer_params
        except (ValueError, msgspec.MsgspecError):
            return None
        return parameters if len(parameters) > len(b"null") else None

    def for_decode(self, fields: Fields, parameters: Raw) -> Fields:
        return {**fields, _PARAMETERS: parameters}

    def for_release(self, path: bytes, fields: Fields, parameters: Raw) -> Fields:
        short = {**fields, "stream": _FALSE, _TOKEN_LIMIT[path]: _ONE, _PARAMETERS: parameters}
        for name in _NOT_FOR_ONE_TOKEN:
            short.pop(name, None)
        return short

    def proof(self, tokens: list[int]) -> tuple[bytes, Fields]:
        prompt = Raw(msgspec.json.encode(tokens))
        return b"/v1/completions", {"prompt": prompt, "max_tokens": _ONE, "ignore_eos": Raw(b"true")}


def screen(fields: Fields) -> Fields | None:
    """vLLM merges `vllm_xargs` into the place where its connectors look for their parameters."""
    if "vllm_xargs" not in fields:
        return None
    try:
        extra = msgspec.json.decode(fields["vllm_xargs"], type=Fields)
    except (ValueError, msgspec.MsgspecError):
        return None
    kept = {name: value for name, value in extra.items() if name not in TRANSFER_FIELDS}
    return {**fields, "vllm_xargs": Raw(msgspec.json.encode(kept))}


WIRE = Wire(
    routes=OPENAI_ROUTES,
    probes={
        "generate": (b"/v1/completions", b'{"prompt":"1","max_tokens":1,"temperature":0}'),
        "embed": (b"/v1/embeddings", b'{"input":"1"}'),
    },
    read_metrics=read_metrics,
    default_slots=1024,
    screen=screen,
    handoff=Nixl(),
)
