"""The router's last stage: counts a request's tokens once, and says where its time went."""

from typing import Final

from tandem.proxy import header_names
from tandem.proxy.logs import AccessLine
from tandem.proxy.relay.client import Call
from tandem.proxy.request import STATUS_CLIENT_LEFT
from tandem.proxy.router.request import RouterRequest
from tandem.proxy.runtime import Runtime

_MAX_ACCOUNTS: Final = 5000  # pairs of a tenant and a model. Names in the key file may come and go
_OTHERS: Final = "(others)"  # no tenant can have this name
_PARTS: Final = ("queue", "prefill", "transfer")


class _Account:
    def __init__(self) -> None:
        self.prompt = self.cached = self.completion = 0


class Accounting:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._accounts: dict[str, dict[str, _Account]] = {}  # by model, and then by tenant
        self._count = 0
        self._seconds = [0.0, 0.0, 0.0]
        metrics = runtime.metrics
        metrics.totals("tokens", "Tokens that requests took.", ("tenant", "model", "kind"), self._tokens)
        metrics.totals(
            "first_token_part_seconds",
            "The parts of streams' time to first token.",
            ("part",),
            lambda: [((part,), seconds) for part, seconds in zip(_PARTS, self._seconds, strict=True)],
        )

    def end(self, request: RouterRequest, status: int, line: AccessLine) -> None:
        line.tenant = request.tenant
        if not (request.attempts and request.route.computes):
            return
        line.model = model = (
            request.adapter or self._runtime.settings.model or request.attempts[-1].state.model
        )
        self._time(request, line)
        # An engine has worked on a request that was cancelled or broke off, and on none that was refused.
        if status < 400 or status == STATUS_CLIENT_LEFT or request.first_token:
            prompt, completion = request.tokens_used()
            account, cached = self._account(request.tenant, model), min(request.usage.cached, prompt)
            account.prompt += prompt
            account.cached += cached
            account.completion += completion
            line.prompt_tokens, line.cached_tokens, line.completion_tokens = prompt, cached, completion
            if request.usage.prompt < 0 or request.usage.completion < 0:
                line.estimated = True

    def _time(self, request: RouterRequest, line: AccessLine) -> None:
        queue, prefill, transfer = request.queue_seconds, request.prefill_seconds, request.transfer_seconds
        line.queue_ms = int(queue * 1000)
        if request.first_token:
            line.first_token_ms = int((request.first_token - request.arrived) * 1000)
            if not request.prefill_pod:
                request.prefill_seconds = prefill = max(request.first_token - request.arrived - queue, 0.0)
            self._seconds[0] += queue
            self._seconds[1] += prefill
            self._seconds[2] += transfer
        if request.prefill_pod:
            line.prefill_pod = request.prefill_pod
        if request.first_token or request.prefill_pod:
            line.prefill_ms = int(prefill * 1000)
        if request.first_token and request.prefill_pod:
            line.transfer_ms = int(transfer * 1000)

    def _account(self, tenant: str, model: str) -> _Account:
        by_tenant = self._accounts.get(model)
        if by_tenant is None:
            by_tenant = self._accounts[model] = {}
        account = by_tenant.get(tenant)
        if account is None:
            self._count += 1
            account = by_tenant.setdefault(tenant if self._count <= _MAX_ACCOUNTS else _OTHERS, _Account())
        return account

    def _tokens(self) -> list[tuple[tuple[str, ...], float]]:
        return [
            ((tenant, model, kind), float(count))
            for model, by_tenant in self._accounts.items()
            for tenant, each in by_tenant.items()
            for kind, count in (
                ("prompt", each.prompt),
                ("cached", each.cached),
                ("completion", each.completion),
            )
        ]


def read_timing(request: RouterRequest, call: Call) -> None:
    """Of the attempt that is answered. All before it counts as queued."""
    request.queue_seconds = request.attempts[-1].began - request.arrived
    if header_names.TIMING not in call.headers:
        return
    told = call.headers.pop(header_names.TIMING).split(b" ")
    if len(told) == 4 and b"".join(told[:3]).isdigit() and all(told[:3]):
        request.queue_seconds += int(told[0][:9]) / 1000
        request.prefill_seconds, request.transfer_seconds = int(told[1][:9]) / 1000, int(told[2][:9]) / 1000
        request.prefill_pod = "" if told[3] == b"-" else told[3][:253].decode("ascii", "replace")
