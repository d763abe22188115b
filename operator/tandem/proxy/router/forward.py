"""The call that takes a request to the decode pod that was chosen for it."""

from time import monotonic
from typing import Final

from tandem.engines import wire
from tandem.proxy import header_names
from tandem.proxy.members import Member
from tandem.proxy.relay.client import Body, Call
from tandem.proxy.request import Attempt, read_json
from tandem.proxy.router import adapters, aliases, usage_stream
from tandem.proxy.router.request import RouterRequest
from tandem.proxy.router.scheduler import Decision
from tandem.proxy.runtime import Runtime
from tandem.state import Capability

_RECORD: Final = header_names.RECORD + b": 1\r\n"
_TELL_IF_ASKED: Final = frozenset(name for name in wire.names() if wire.load(name).tells_usage_if_asked)


def call_for(runtime: Runtime, request: RouterRequest, decision: Decision) -> Call:
    member = decision.decode
    assert isinstance(member, Member)
    request.attempts.append(Attempt(member, monotonic()))
    if request.adapter:
        adapters.ask_for_version(request, member)
    elif request.model:
        aliases.rename(request, member.state.model or runtime.settings.model)
    if request.may_lack_usage and member.state.engine in _TELL_IF_ASKED:
        _ask_for_usage(request, runtime.settings.max_request_size)
    credentials = runtime.keys.credentials_for(member.state.revision, request.headers)
    headers, journal = request.forwarded + credentials + member.header, request.journal
    body: Body = request.body
    if decision.prefill:
        headers += b"%b: %b\r\n" % (header_names.PREFILLER, decision.prefill.address.encode())
    if decision.uncached_tokens:
        headers += b"%b: %d\r\n" % (header_names.UNCACHED, decision.uncached_tokens)
    if request.spending:
        headers += b"%b: %b\r\n" % (header_names.ROUTER, runtime.name)
    if journal:
        headers += b"%b%b: %d %d\r\n" % (
            _RECORD,
            header_names.RESUME,
            len(journal.notes),
            request.failed_continuations,
        )
        body = request.body + journal.notes
    elif (
        request.asks_for_stream and runtime.settings.resume and Capability.RESUME in member.state.capabilities
    ):
        headers += _RECORD
    return member.pool.call(request.route.method, request.target, headers, body)


def _ask_for_usage(request: RouterRequest, largest: int) -> None:
    request.may_lack_usage = False
    if len(request.body) + usage_stream.GROWTH <= largest:  # or the sidecar would refuse it
        edited = read_json(usage_stream.ask_for_usage, request.body, request.has_stream_options)
        if edited is not None:
            request.body, request.hides_usage = edited, True
