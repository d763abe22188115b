"""vLLM's server, as the data plane sees it."""

import io
import re
import wave
from dataclasses import replace

import msgspec

from tandem.engines import routes
from tandem.engines.route import Route
from tandem.engines.vllm import guards
from tandem.engines.vllm.handoffs import RANK_HEADER, Mooncake, Nixl
from tandem.engines.vllm.resume import Resuming
from tandem.engines.wire import (
    MAX_MODEL_LEN,
    Port,
    Priorities,
    Probe,
    Rank,
    Sample,
    Series,
    Transfers,
    Wire,
    WireOptions,
)

_WANTED = Series.pattern(
    "vllm:",
    """prompt_tokens_total generation_tokens_total num_requests_running
    num_requests_waiting num_requests_waiting_by_reason num_requests_kv_fetch_by_stage kv_cache_usage_perc
    gpu_cache_usage_perc cache_config_info nixl_bytes_transferred_count nixl_bytes_transferred_sum
    nixl_xfer_time_seconds_sum prompt_tokens_by_source_total external_prefix_cache_hits_total
    prefix_cache_hits_total kv_offload_store_bytes_total kv_offload_total_bytes_total""",
)
_STARTED = re.compile(rb"\nprocess_start_time_seconds (\d+(?:\.\d+)?(?:e\+\d+)?)\n")
_BLOCK_SIZE = re.compile(rb'[{,]block_size="(\d+)"')

_ONE_TOKEN = Probe(b"/v1/completions", b'{"prompt":"1","max_tokens":1,"temperature":0}')

_ROUTES = {
    **routes.OPENAI_ROUTES,
    **dict.fromkeys((b"/rerank", b"/v1/rerank", b"/v2/rerank"), routes.RERANK),
    **dict.fromkeys((b"/score", b"/v1/score", b"/generative_scoring"), routes.SCORE),
    b"/classify": routes.CLASSIFY,
    b"/pooling": Route("pooling", prompted=False),
    b"/v2/embed": routes.EMBEDDINGS,
    b"/v1/audio/transcriptions": routes.TRANSCRIPTIONS,
    b"/v1/audio/translations": routes.TRANSLATIONS,
    b"/v1/chat/completions/batch": Route("chat_batch", prompted=False),
    b"/inference/v1/generate": Route("generate"),
    b"/cohere/v2/chat": Route("cohere_chat"),
    **dict.fromkeys((b"/v1/decisions", b"/v1/systemone"), Route("decisions", prompted=False)),
}
_ADMIN_ROUTES = """/v1/(un)?load_lora_adapter /adapters(/.*)? /(start|stop)_profile /server_info /reset_.*
    /collective_rpc /sleep /wake_up /is_.* /release_.* /load /metrics(/.*)? /kv_event_sources /scale_.*
    /pause /resume /abort_requests /.*weight.* /get_world_size /fault_tolerance/.*"""


class Options(WireOptions):
    mooncake_port: Port | None = None  # of prefill's bootstrap server, in a pair that uses MooncakeConnector
    priority: bool = False  # it runs with --scheduling-policy priority
    live_adapters: bool = False  # it runs with --enable-lora and VLLM_ALLOW_RUNTIME_LORA_UPDATING


class _AdapterApi:
    def load(self, name: str, location: str) -> Probe:
        return Probe(
            b"/v1/load_lora_adapter", msgspec.json.encode({"lora_name": name, "lora_path": location})
        )

    def unload(self, name: str) -> Probe:
        return Probe(b"/v1/unload_lora_adapter", msgspec.json.encode({"lora_name": name}))


def read_metrics(text: bytes) -> Sample:
    series = Series(text, _WANTED)
    usage = series.values("kv_cache_usage_perc") or series.values("gpu_cache_usage_perc") or [0.0]
    block_size = _BLOCK_SIZE.search(series.labels("cache_config_info"))
    started = _STARTED.search(text)
    fetching = series.count("num_requests_kv_fetch_by_stage", b'stage="in_progress"')
    # Older releases have no series by stage, and report only this.
    deferred = int(series.total("num_requests_waiting_by_reason", b'reason="deferred"'))
    stored = series.total("kv_offload_total_bytes_total", b'transfer_type="GPU_to_')  # the older name
    progress = series.total("prompt_tokens_total") + series.total("generation_tokens_total")
    return Sample(
        started=float(started[1]) if started else 0.0,
        progress=progress,
        running=int(series.total("num_requests_running")),
        waiting=int(series.total("num_requests_waiting")),
        fetching=deferred if fetching is None else fetching,
        fetching_includes_arrived=fetching is None,
        kv_usage=sum(usage) / len(usage),
        block_size=int(block_size[1]) if block_size else 0,
        cache_tokens=_cache_tokens(series),
        written_tokens=max(int(progress - series.total("prefix_cache_hits_total")), 0),
        offloaded_bytes=int(series.total("kv_offload_store_bytes_total") or stored),
        transfers=_transfers(series),
        ranks=_ranks(series) if len(usage) > 1 else {},
    )


def _cache_tokens(series: Series) -> int:
    """Of all ranks. For a hybrid model the two figures differ, and too small a one would lose cache hits."""
    total = 0
    for rank in series.by(
        "cache_config_info", "engine", "num_gpu_blocks", "block_size", "kv_cache_size_tokens"
    ):
        blocks, block_size, tokens = (int(value) if value.isdigit() else 0 for value in rank[1:])
        total += max(blocks * block_size, tokens)
    return total


def _ranks(series: Series) -> dict[int, Rank]:
    prompts, answers = (series.by(f"{kind}_tokens_total", "engine") for kind in ("prompt", "generation"))
    usage = series.by("kv_cache_usage_perc", "engine")
    return {
        int(key[0]): Rank(tokens + answers.get(key, 0.0), usage.get(key, 0.0))
        for key, tokens in prompts.items()
        if key[0].isdigit()
    }


def _rank_probe(rank: int) -> Probe:
    return replace(_ONE_TOKEN, headers=b"%b: %d\r\n" % (RANK_HEADER, rank))


def _transfers(series: Series) -> Transfers:
    pulled = series.count("prompt_tokens_by_source_total", b'source="external_kv_transfer"')
    return Transfers(
        count=int(series.total("nixl_bytes_transferred_count")),
        bytes=int(series.total("nixl_bytes_transferred_sum")),
        seconds=series.total("nixl_xfer_time_seconds_sum"),
        pulled_tokens=series.count("external_prefix_cache_hits_total") if pulled is None else pulled,
        computed_tokens=series.count("prompt_tokens_by_source_total", b'source="local_compute"'),
    )


def _transcription_probe() -> Probe:
    """A tenth of a second of silence."""
    sound = io.BytesIO()
    with wave.open(sound, "wb") as file:
        file.setparams((1, 2, 16000, 0, "NONE", ""))
        file.writeframes(bytes(3200))
    part = b"--probe\r\ncontent-disposition: form-data; name=%b\r\n\r\n%b\r\n"
    parts = {b'"max_completion_tokens"': b"1", b'"file"; filename="probe.wav"': sound.getvalue()}
    body = b"".join([part % each for each in parts.items()]) + b"--probe--\r\n"
    return Probe(b"/v1/audio/transcriptions", body, b"multipart/form-data; boundary=probe")


def build(options: Options) -> Wire:
    return Wire(
        routes=_ROUTES,
        patterns=routes.STORED_RESPONSE_ROUTES,
        admin_routes=_ADMIN_ROUTES,
        probes={
            "generate": _ONE_TOKEN,
            "embed": Probe(b"/v1/embeddings", b'{"input":"1"}'),
            "score": Probe(b"/v1/rerank", b'{"query":"1","documents":["1"]}'),
            "classify": Probe(b"/classify", b'{"input":"1"}'),
            "transcribe": _transcription_probe(),
        },
        rank_probes={"generate": _rank_probe},  # the pooling routes ignore the header
        read_metrics=read_metrics,
        default_slots=1024,
        transfer_fields=guards.TRANSFER_FIELDS,
        sanitize=guards.sanitize,
        has_raw_embeddings=guards.has_raw_embeddings,
        max_length=MAX_MODEL_LEN,
        handoff=Mooncake(options.mooncake_port) if options.mooncake_port else Nixl(),
        resume=Resuming(),
        tells_usage_if_asked=True,
        priorities=Priorities(is_lowest_first=True, header=b"x-vllm-priority") if options.priority else None,
        adapters=_AdapterApi() if options.live_adapters else None,
    )
