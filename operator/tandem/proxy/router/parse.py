"""The router's first stage: what it needs to know of a request's body."""

from tandem.engines import routes
from tandem.engines.fields import TRUE
from tandem.proxy import form, header_names, model_names, response_owner
from tandem.proxy.prompt.fields import read_fields
from tandem.proxy.prompt.hashes import prompt_of
from tandem.proxy.prompt.hints import without_hints
from tandem.proxy.prompt.tokens import answer_limit, estimate_tokens
from tandem.proxy.relay.headers import crossing
from tandem.proxy.request import read_json
from tandem.proxy.router import adapters, aliases, stored_responses, summaries
from tandem.proxy.router.request import RouterRequest
from tandem.proxy.runtime import Runtime


def parse(request: RouterRequest, runtime: Runtime, known_adapters: frozenset[str]) -> None:
    route, passed = request.route, crossing(request.headers, header_names.NOT_FORWARDED)
    request.forwarded = b"%bx-request-id: %b\r\n" % (passed, request.id)
    if runtime.settings.aliases:
        aliases.resolve(request, runtime.settings)
    if route.prompted:
        _parse_prompt(request, runtime, known_adapters)
    elif request.is_form:
        stream = form.short_fields(request.headers, request.body).get(b"stream")
        request.asks_for_stream = stream is not None and request.body[stream].lower() == b"true"
    elif route is routes.RETRIEVE_RESPONSE or route is routes.CANCEL_RESPONSE:
        request.response_id = request.path.split(b"/")[3]
    if known_adapters and not route.prompted:
        request.adapter = adapters.named_by(model_names.model_of(request), known_adapters)
    if route.computes and not request.prompt_tokens and not request.is_form:
        request.prompt_tokens = estimate_tokens(request.body, len(request.body))
    # Sidecars check this too, but one of an earlier release does not.
    if request.response_id and response_owner.is_tagged(response_id := request.response_id.decode()):
        response_owner.check(response_id, request.tenant)


def _parse_prompt(request: RouterRequest, runtime: Runtime, known_adapters: frozenset[str]) -> None:
    body = without_hints(request.body) if request.route.has_hints else request.body
    fields = read_json(read_fields, body)
    request.asks_for_stream = fields.stream == TRUE
    request.may_lack_usage = request.asks_for_stream and request.route.has_stream_options
    request.has_stream_options, settings = bool(fields.stream_options), runtime.settings
    if settings.tenants:
        limits = [fields.max_completion_tokens, fields.max_tokens, fields.max_output_tokens]
        request.answer_limit = answer_limit(limits)
    if known_adapters:
        request.adapter = adapters.named_by(model_names.name_in(fields.model), known_adapters)
    previous = fields.previous_response_id
    if previous and (found := stored_responses.IN_REQUEST.fullmatch(memoryview(previous))):
        request.response_id = bytes(found[1])
        return  # what it sends is the end of a prompt, and no prefix
    request.prompt = prompt = read_json(prompt_of, fields, body)
    request.prompt_tokens = prompt.tokens
    if prompt.hashes:
        summary = summaries.seal(prompt.summary(), runtime.keys.secret)
        request.forwarded += b"%b: %b\r\n" % (header_names.PREFIX, summary)
