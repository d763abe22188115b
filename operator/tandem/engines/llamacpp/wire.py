"""llama.cpp's server, as the data plane sees it."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import msgspec

from tandem.engines import routes
from tandem.engines.fields import Fields, raw, start_of
from tandem.engines.llamacpp.restream import Restream
from tandem.engines.llamacpp.resume import ResumeByText
from tandem.engines.llamacpp.slots import LlamaSlotFiles
from tandem.engines.route import Route
from tandem.engines.wire import Probe, Sample, Series, Wire, WireOptions

_WANTED = Series.pattern("llamacpp:", "n_decode_total requests_processing requests_deferred")

_ROUTES = {
    **routes.OPENAI_ROUTES,
    b"/completion": Route("native_completion"),
    b"/infill": Route("infill"),
    **dict.fromkeys((b"/embedding", b"/embeddings"), routes.EMBEDDINGS),
    **dict.fromkeys((b"/rerank", b"/reranking", b"/v1/rerank", b"/v1/reranking"), routes.RERANK),
    b"/v1/audio/transcriptions": routes.TRANSCRIPTIONS,
    b"/apply-template": Route("apply_template", computes=False, prompted=False),
    b"/props": Route("props", b"GET", computes=False, prompted=False),
}
_SPELLINGS = {
    b"/completions": b"/completion",
    b"/chat/completions": b"/v1/chat/completions",
    b"/responses": b"/v1/responses",
}
_ROUTES |= {path: replace(_ROUTES[usual], engine_path=usual) for path, usual in _SPELLINGS.items()}
# /predict passes a request on to any other route.
_ADMIN_ROUTES = (
    "/slots(/.*)? /lora-adapters POST/props /models/(un)?load /cors-proxy /tools /metrics /predict"
)


class Options(WireOptions):
    slot_dir: str = ""  # its --slot-save-path, in a service that has a prefill pool
    adapters: str = ""  # their names, in the server's order, with commas between


def read_metrics(text: bytes) -> Sample:
    series = Series(text, _WANTED)
    return Sample(
        # Its token counters stand still until a request ends.
        progress=series.total("n_decode_total"),
        running=int(series.total("requests_processing")),
        waiting=int(series.total("requests_deferred")),
    )


def _choose_adapter(names: list[str], fields: Fields) -> Fields:
    """The server knows adapters by number. Only if one is named does it see that a slot's KV is another's."""
    given = fields.get("model")
    model = msgspec.json.decode(given) if given and start_of(given).startswith(b'"') else None
    choice = {"id": names.index(model), "scale": 1} if model in names else {"id": 0, "scale": 0}
    return fields | {"lora": raw([choice])}


def build(options: Options) -> Wire:
    wire = Wire(
        routes=_ROUTES,
        admin_routes=_ADMIN_ROUTES,
        probes={
            # Always the same slot, or probes would overwrite every slot's cached prompt in turn.
            "generate": Probe(
                b"/v1/completions", b'{"prompt":"1","max_tokens":1,"temperature":0,"id_slot":0}'
            ),
            "embed": Probe(b"/v1/embeddings", b'{"input":"1"}'),
            "score": Probe(b"/v1/rerank", b'{"query":"1","documents":["1"]}'),
        },
        read_metrics=read_metrics,
        default_slots=4,
        # Each waiting request holds one of its threads, and with enough of them its probes go unanswered.
        has_own_queue=False,
        handoff=LlamaSlotFiles(Path(options.slot_dir)) if options.slot_dir else None,
        restream=Restream(),
        resume=ResumeByText(),
    )
    if not options.adapters:
        return wire
    # This route drops `lora`, and would continue whichever adapter's KV it found.
    kept = {path: route for path, route in wire.routes.items() if path != b"/v1/messages"}
    return replace(wire, routes=kept, sanitize=partial(_choose_adapter, options.adapters.split(",")))
