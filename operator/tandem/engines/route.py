"""What the data plane knows of one route. It is apart from wire.py so that it can be compiled."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Route:
    name: str  # its label in metrics
    method: bytes = b"POST"
    computes: bool = True  # it takes a slot
    shows_work: bool = True  # if it computes: its answer shows that the engine works
    prompted: bool = True  # its prompt fills the prefix cache
    has_hints: bool = False  # its clients put hints into the prompt, which the model never sees
    streams: bool | None = None  # None: if the body says `stream`
    last_event: bytes = b""  # a stream that ends without this was cut
    error_event: bytes = b""  # the name that an error event needs, if clients skip those without one
    has_stream_options: bool = False  # a stream tells its usage only if they ask for it
    opaque: bool = False  # its body need not be JSON
    takes_form: bool = False  # its body may be multipart/form-data
    drops_body: bool = False  # it needs none, and the engine is sent none
    keeps_query: bool = False
    port: int | None = None  # the engine's port for it, if not the usual one
    engine_path: bytes = b""  # the usual path, if this is another spelling of it
