"""llama.cpp's server, as the data plane sees it."""

from tandem.engines.llamacpp.restream import Restream
from tandem.engines.wire import OPENAI_ROUTES, Sample, Series, Wire

_WANTED = Series.pattern("llamacpp:", "n_decode_total requests_processing requests_deferred")


def read_metrics(text: bytes) -> Sample:
    series = Series(text, _WANTED)
    return Sample(
        # Its token counters stand still until a request ends.
        progress=series.total("n_decode_total"),
        running=int(series.total("requests_processing")),
        waiting=int(series.total("requests_deferred")),
    )


WIRE = Wire(
    routes=OPENAI_ROUTES,
    probes={
        # Always the same slot, or probes would overwrite every slot's cached prompt in turn.
        "generate": (b"/v1/completions", b'{"prompt":"1","max_tokens":1,"temperature":0,"id_slot":0}'),
        "embed": (b"/v1/embeddings", b'{"input":"1"}'),
    },
    read_metrics=read_metrics,
    default_slots=4,
    # Each waiting request holds one of its threads, and with enough of them its probes go unanswered.
    queues_well=False,
    restream=Restream(),
)
