"""SGLang's server, as the data plane sees it."""

from functools import partial
from random import SystemRandom
from typing import Literal

from tandem.engines import routes
from tandem.engines.fields import FALSE, NULL_OR_FALSE, NULL_OR_ONE, TRUE, Fields, has_only, raw, without
from tandem.engines.handoffs import Concurrent
from tandem.engines.route import Route
from tandem.engines.sglang.resume import FinalMessage
from tandem.engines.wire import (
    MAX_MODEL_LEN,
    Port,
    Priorities,
    Probe,
    Rank,
    Sample,
    Series,
    Wire,
    WireOptions,
)

_WANTED = Series.pattern(
    "sglang:",
    """realtime_tokens_total num_running_reqs num_queue_reqs num_prefill_bootstrap_queue_reqs
    num_decode_prealloc_queue_reqs num_decode_transfer_queue_reqs token_usage page_size
    hicache_backup_bytes_total""",
)
_QUEUES = ["num_queue_reqs", "num_prefill_bootstrap_queue_reqs", "num_decode_prealloc_queue_reqs"]
_CARRIED = (b"/v1/completions", b"/v1/chat/completions", b"/v1/responses", b"/v1/messages", b"/generate")
_CARRIED_ONLY_AS = {"n": NULL_OR_ONE, "background": NULL_OR_FALSE}  # several choices would share one room
_RANKS = ("routed_dp_rank", "disagg_prefill_dp_rank")  # with a wrong one, the two sides never meet
# Headers that SGLang can be set to let win over the body.
_OVERRIDES = ("bootstrap-host", "bootstrap-port", "bootstrap-room", *(r.replace("_", "-") for r in _RANKS))
_NO_PARTNER = "2.2.2.2"  # SGLang takes this host to mean that no KV is to move, and never dials it
_ROUTES = {
    **routes.OPENAI_ROUTES,
    b"/generate": Route("generate"),
    b"/encode": routes.EMBEDDINGS,
    b"/v1/rerank": routes.RERANK,
    b"/v1/score": routes.SCORE,
    **dict.fromkeys((b"/classify", b"/v1/classify"), routes.CLASSIFY),
    b"/v1/audio/transcriptions": routes.TRANSCRIPTIONS,
}
_ADMIN_ROUTES = """/(get_)?server_info /set_.* /flush_cache /.*hicache.* /.*_external_corp.* /dumper/.*
    /.*weights.* /.*_memory_occupation /(start|stop)_profile /.*_expert_distribution_record /freeze_gc
    /(un)?load_lora_adapter.* /configure_logging /abort_request /slow_down /(pause|continue)_generation"""


class Options(WireOptions):
    bootstrap_port: Port | None = None  # set in a service that has a prefill pool
    priority: Literal["highest", "lowest"] | None = None  # which goes first, if it schedules by priority


def read_metrics(text: bytes) -> Sample:
    series = Series(text, _WANTED)

    def total(name: str) -> float:
        return sum(_by_rank(series, name).values())

    progress = _by_rank(series, "realtime_tokens_total")  # the other token counters wait for a request's end
    usage, fetching = _by_rank(series, "token_usage"), total("num_decode_transfer_queue_reqs")
    ranks = {int(key): Rank(tokens, usage.get(key, 0.0)) for key, tokens in progress.items() if key.isdigit()}
    return Sample(
        progress=sum(progress.values()),
        running=int(total("num_running_reqs")),
        waiting=int(sum(map(total, _QUEUES)) + fetching),
        fetching=int(fetching),
        kv_usage=sum(usage.values()) / (len(usage) or 1),
        block_size=int(max(series.values("page_size"), default=0)),
        offloaded_bytes=int(series.total("hicache_backup_bytes_total")),
        ranks=ranks if len(ranks) > 1 else {},
    )


def _by_rank(series: Series, name: str) -> dict[bytes, float]:
    """Each GPU of a rank may report the same requests, and each priority repeats a part of their total."""
    largest: dict[bytes, float] = {}
    for (rank, *_), value in series.by(name, "dp_rank", "tp_rank", "pp_rank", "priority").items():
        largest[rank] = max(largest.get(rank, 0.0), value)
    return largest


def _rank_probe(rank: int, *, is_paired: bool) -> Probe:
    """As SGLang's own warm-up of a rank. `/health_generate` is content with output from any."""
    body = {
        "input_ids": [0],
        "sampling_params": {"max_new_tokens": 1, "temperature": 0},
        "routed_dp_rank": rank,
    }
    partner = {"bootstrap_host": _NO_PARTNER, "bootstrap_room": rank} if is_paired else {}
    return Probe(b"/generate", bytes(raw(body | partner)))


class BootstrapRooms(Concurrent):
    def __init__(self, port: int) -> None:
        self.port = port

    def carries(self, path: bytes, fields: Fields) -> bool:
        return path in _CARRIED and has_only(fields, _CARRIED_ONLY_AS)

    def for_both(self, fields: Fields, host: str, port: int) -> tuple[Fields, Fields]:
        # The prompts of a batch take the rooms that follow, which must stay below 2^63.
        room = raw(SystemRandom().getrandbits(62) + 1)
        decode = without(fields, _RANKS) | _bootstrap_address(host, port) | {"bootstrap_room": room}
        return without(decode, ["stream_options"]) | {"stream": FALSE}, decode

    def at_prefill(self, fields: Fields, host: str) -> Fields:
        room = fields.get("bootstrap_room")
        if room is None or not bytes(room).isdigit() or int(bytes(room)[:20]) > 1 << 62:
            return {}
        return _bootstrap_address(host, self.port) | {"bootstrap_room": room}

    def proof(self, tokens: list[int]) -> tuple[bytes, Fields]:
        return b"/v1/completions", {"prompt": raw(tokens), "max_tokens": raw(2), "ignore_eos": TRUE}


def _bootstrap_address(host: str, port: int) -> Fields:
    return {"bootstrap_host": raw(host), "bootstrap_port": raw(port)}


def build(options: Options) -> Wire:
    # It generates a token, with a fake peer where one is needed, and fails during the warm-up.
    probe = Probe(b"/health_generate")
    is_paired = options.bootstrap_port is not None
    private = {f"x-override-{name}" for name in _OVERRIDES} | (
        {"x-data-parallel-rank"} if is_paired else set()
    )
    return Wire(
        routes=_ROUTES,
        patterns=routes.STORED_RESPONSE_ROUTES,
        admin_routes=_ADMIN_ROUTES,
        probes=dict.fromkeys(("generate", "embed", "score", "classify"), probe),
        rank_probes={"generate": partial(_rank_probe, is_paired=is_paired)},
        read_metrics=read_metrics,
        default_slots=2048,
        warms_up=True,
        reports_one_node=True,
        private_headers=frozenset(name.encode() for name in private),
        transfer_fields=frozenset(f"bootstrap_{name}" for name in ("host", "port", "room", "pair_key")),
        max_length=MAX_MODEL_LEN,
        handoff=BootstrapRooms(options.bootstrap_port) if options.bootstrap_port else None,
        resume=FinalMessage(),
        tells_usage_if_asked=True,
        priorities=Priorities(options.priority == "lowest", b"x-override-priority")
        if options.priority
        else None,
    )
