"""What a sidecar does for tenants, besides its queue: their priority, their responses, and their use."""

import re
from typing import Final

import msgspec

from tandem.engines import routes
from tandem.engines.fields import Fields, raw, start_of, without
from tandem.engines.wire import Priorities
from tandem.proxy import header_names, response_owner
from tandem.proxy.prompt.tokens import answer_limit, estimate_tokens
from tandem.proxy.sidecar.request import SidecarRequest
from tandem.proxy.spending import Spending, guess_tokens
from tandem.state import DEFAULT_TENANT, Tenant, TenantUse

_INTEGER: Final = re.compile(rb"-?[0-9]{1,9}")
_MAX_ROWS: Final = 10_000
_LIMITS: Final = ("max_completion_tokens", "max_tokens", "max_output_tokens")


def with_priority(request: SidecarRequest, tenant: Tenant, priorities: Priorities) -> Fields:
    """A client may ask for less than its tenant's, and gets no more."""
    fields, sign = request.fields, -1 if priorities.is_lowest_first else 1
    asked = request.headers.get(priorities.header) or (
        start_of(fields["priority"]) if "priority" in fields else b""
    )
    urgency = min(sign * int(asked), tenant.priority) if _INTEGER.fullmatch(asked) else tenant.priority
    return fields | {"priority": raw(sign * urgency)}


def guard_responses(request: SidecarRequest) -> None:
    """Refuses another tenant's stored response, and names a new one as this tenant's."""
    if request.route.name != routes.RESPONSES.name:
        response_owner.check(request.path.split(b"/")[3].decode(), request.tenant)
        return
    if previous := _text_of(request.fields, "previous_response_id"):
        response_owner.check(previous, request.tenant)
    # vLLM and SGLang make `request_id` the response's id.
    if request.tenant != DEFAULT_TENANT:
        request.fields = request.fields | {"request_id": raw(response_owner.new_id(request.tenant))}
    elif response_owner.is_tagged(_text_of(request.fields, "request_id")):
        request.fields = without(request.fields, ["request_id"])


def _text_of(fields: Fields, name: str) -> str:
    is_text = name in fields and start_of(fields[name]).startswith(b'"')
    return str(msgspec.json.decode(fields[name])) if is_text else ""


class TenantLedger:
    """The use of tenants that have a limit, by the router that sent it, for the other routers to read."""

    def __init__(self) -> None:
        self._rows: dict[tuple[str, bytes], Spending] = {}

    def begin(self, request: SidecarRequest) -> None:
        router = request.headers.get(header_names.ROUTER, b"")[:16]
        key = request.tenant, router if router.isalnum() and len(self._rows) < _MAX_ROWS else b""
        request.spending = spending = self._rows.get(key) or self._rows.setdefault(key, Spending())
        request.prompt_tokens = estimate_tokens(request.body, len(request.body))
        fields = request.fields
        limit = answer_limit([fields[name] for name in _LIMITS if name in fields])
        request.expected_tokens = guess_tokens(request.prompt_tokens, limit)
        spending.begin(request.expected_tokens)

    def report(self, now: float) -> dict[str, list[TenantUse]]:
        rows: dict[str, list[TenantUse]] = {}
        for key, spending in list(self._rows.items()):
            tokens = spending.tokens(now)
            if tokens or spending.requests:
                relief = round(spending.seconds_to_relief(now), 1)
                rows.setdefault(key[0], []).append(
                    TenantUse(key[1].decode(), spending.requests, tokens, relief)
                )
            else:
                del self._rows[key]
        return rows
