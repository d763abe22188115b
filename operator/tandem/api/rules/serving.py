"""Rules for `batching`, `health` and `router`."""

from collections.abc import Iterator
from typing import Final

from tandem.api.faults import Fault
from tandem.api.service import Service
from tandem.units import amount, seconds

_LONGEST_DRAIN: Final = 7 * 24 * 3600


def max_tokens_cover_max_sequences(service: Service) -> Iterator[Fault]:
    for role in service.roles:
        batching = service.pool(role).batching
        if batching.max_tokens and batching.max_sequences and batching.max_tokens < batching.max_sequences:
            reason = (
                f"{batching.max_tokens} is below maxSequences, and each sequence needs one token per step"
            )
            yield Fault(f"spec.{role}.batching.maxTokens", reason, f"raise it to {batching.max_sequences}")


def time_outs_are_in_order(service: Service) -> Iterator[Fault]:
    health = service.spec.health
    for path, value in (
        ("spec.health.startupTimeout", health.startup_timeout),
        ("spec.health.stallTimeout", health.stall_timeout),
        ("spec.router.requestTimeout", service.spec.router.request_timeout),
    ):
        if not seconds(value):
            yield Fault(path, "must be above zero", "write a duration such as 30s")
    if 0 < seconds(health.restart_after) < seconds(health.stall_timeout):
        reason = f"{health.restart_after} is below stallTimeout ({health.stall_timeout})"
        yield Fault("spec.health.restartAfter", reason, "raise it, or write 0 for never")
    if seconds(health.drain_timeout) > _LONGEST_DRAIN:
        yield Fault("spec.health.drainTimeout", "is longer than a week", "lower it")


def max_request_size_is_in_range(service: Service) -> Iterator[Fault]:
    size = service.spec.router.max_request_size
    if not 1 << 10 <= amount(size) <= 1 << 40:
        yield Fault("spec.router.maxRequestSize", f"{size} is not between 1Ki and 1Ti", "write, say, 32Mi")


RULES: Final = (max_tokens_cover_max_sequences, time_outs_are_in_order, max_request_size_is_in_range)
