"""The stage that holds a tenant to `maxRequests` and `tokensPerMinute`, over all routers.

Routers share no store. Each knows its own part exactly, and reads the others' from the sidecars, which count
by router. That is a poll old, so a router takes only its share of what is left until it has heard again.
"""

import asyncio
import math
from time import monotonic
from typing import Final

from tandem.proxy.members import Members
from tandem.proxy.relay.errors import HttpError
from tandem.proxy.router.request import RouterRequest
from tandem.proxy.runtime import Runtime
from tandem.proxy.spending import WINDOW, Spending, guess_tokens
from tandem.state import Tenant, TenantUse

RATE_LIMITED: Final = "rate_limit_exceeded"
_LOOK_AGAIN: Final = 0.05  # seconds
_POLL_MARGIN: Final = 1.4
_MAX_WAITS: Final = 8  # polls


class _Use:
    def __init__(self, requests: int = 0, tokens: int = 0) -> None:
        self.requests, self.tokens = requests, tokens
        self.relief = WINDOW


class _OwnUse:
    def __init__(self) -> None:
        self.spending = Spending()
        # This router's lowest use in the last two periods: the other routers already know of that much.
        self.earlier, self.later, self.marked = _Use(), _Use(), 0.0

    def known_to_others(self, use: _Use, period: float, now: float) -> _Use:
        if now - self.marked > period:
            self.earlier = self.later if now - self.marked < 2 * period else _Use(use.requests, use.tokens)
            self.later, self.marked = _Use(use.requests, use.tokens), now
        for mark in (self.earlier, self.later):
            mark.requests, mark.tokens = min(mark.requests, use.requests), min(mark.tokens, use.tokens)
        return self.earlier


class Limiter:
    def __init__(self, runtime: Runtime, members: Members, name: str) -> None:
        self._runtime, self._members, self._name = runtime, members, name
        self._own: dict[str, _OwnUse] = {}
        self._reports: dict[str, tuple[float, dict[str, list[TenantUse]]]] = {}  # by address, with their time
        self._others: dict[str, _Use] = {}  # by tenant: sums of those, each made when it is first needed
        self._followed = 0.0

    async def admit(self, request: RouterRequest, tenant: Tenant) -> None:
        own = self._own.get(tenant.name) or self._own.setdefault(tenant.name, _OwnUse())
        period = self._members.poll_seconds * _POLL_MARGIN
        deadline = monotonic() + _MAX_WAITS * period
        while not self._is_within_limits(tenant, own, period) and monotonic() < deadline:
            await asyncio.sleep(_LOOK_AGAIN)
        request.spending = own.spending
        request.expected_tokens = guess_tokens(request.prompt_tokens, request.answer_limit)
        own.spending.begin(request.expected_tokens)

    def tick(self, now: float) -> None:
        if not (self._reports or self._runtime.settings.tenants):
            return
        for member in self._members.by_address.values():
            if member.reachable:
                self._reports[member.address] = now, member.state.tenants
        self._reports = {
            key: each for key, each in self._reports.items() if now - each[0] < WINDOW and each[1]
        }
        self._others, self._followed = {}, now

    def _of_others(self, tenant: str) -> _Use:
        """A pod that has gone leaves its tokens behind, and they fade over the window."""
        use = self._others.get(tenant)
        if use is None:
            use = self._others[tenant] = _Use()
            for heard, report in self._reports.values():
                for row in report.get(tenant, []):
                    if row.router != self._name:
                        use.requests += row.requests if heard == self._followed else 0
                        use.tokens += int(row.tokens * (1 - (self._followed - heard) / WINDOW))
                        use.relief = min(use.relief, row.relief)
        return use

    def _is_within_limits(self, tenant: Tenant, own: _OwnUse, period: float) -> bool:
        """Raises the 429 if the tenant is at a limit. False if that depends on the next poll."""
        now, others = monotonic(), self._of_others(tenant.name)
        use = _Use(own.spending.requests, own.spending.tokens(now))
        heard, peers = own.known_to_others(use, period, now), max(self._runtime.settings.routers - 1, 0)
        requests, tokens = use.requests + others.requests, use.tokens + others.tokens
        if 0 < tenant.tokens_per_minute <= tokens:
            raise _refusal(tenant, requests, tokens, min(others.relief, own.spending.seconds_to_relief(now)))
        if 0 < tenant.max_requests <= requests:
            raise _refusal(tenant, requests, tokens, 0.0)
        requests += peers * (use.requests - heard.requests)
        tokens += peers * (use.tokens - heard.tokens)
        return not (0 < tenant.max_requests <= requests or 0 < tenant.tokens_per_minute <= tokens)


def _refusal(tenant: Tenant, requests: int, tokens: int, relief: float) -> HttpError:
    wait, headers = max(math.ceil(relief), 1), b""
    for kind, limit, used in (
        (b"requests", tenant.max_requests, requests),
        (b"tokens", tenant.tokens_per_minute, tokens),
    ):
        if limit:
            headers += b"x-ratelimit-limit-%b: %d\r\n" % (kind, limit)
            headers += b"x-ratelimit-remaining-%b: %d\r\n" % (kind, max(limit - used, 0))
            headers += b"x-ratelimit-reset-%b: %ds\r\n" % (kind, wait if kind == b"tokens" else 1)
    if 0 < tenant.tokens_per_minute <= tokens:
        reached = f"has used its {tenant.tokens_per_minute} tokens for this minute (tokensPerMinute)"
    else:
        reached = f"has {tenant.max_requests} requests in flight already (maxRequests)"
    return HttpError(429, RATE_LIMITED, f"The tenant {tenant.name} {reached}.", headers, wait)
