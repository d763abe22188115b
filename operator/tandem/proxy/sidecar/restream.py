"""For an engine that notices a departed client only while it streams: ask for a stream, and answer whole."""

from tandem.engines.wire import Wire
from tandem.proxy import sse
from tandem.proxy.relay.client import Call
from tandem.proxy.relay.errors import HttpError
from tandem.proxy.relay.exchange import Exchange
from tandem.proxy.sidecar.request import SidecarRequest


def ask_for_stream(wire: Wire, request: SidecarRequest) -> None:
    if wire.restream and (streamed := wire.restream.as_stream(request.path, request.fields)):
        request.unstreamed, request.fields = request.fields, streamed


async def deliver_whole(wire: Wire, request: SidecarRequest, call: Call, exchange: Exchange) -> None:
    assert wire.restream and request.unstreamed is not None
    stream, ending = await call.rest(), sse.Follower()
    events = sse.Framer().feed(stream)
    for data in events[-2:]:
        request.usage.read(data)
    ending.feed(stream[-sse.TAIL_BYTES :])
    if ending.ended_with_error():
        error = next(filter(sse.is_error, events), stream[-sse.TAIL_BYTES :])
        exchange.respond(sse.status_of(error), error)
    elif not ending.ended_with(request.route.last_event):
        raise HttpError(502, "engine_failed", "The engine's answer broke off before its last event.")
    else:
        exchange.respond(200, wire.restream.assemble(request.path, request.unstreamed, events))
