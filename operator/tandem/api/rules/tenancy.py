"""Rules for `tenants` and `tracing`."""

from collections.abc import Iterator
from typing import Final

from tandem.api.faults import Fault, warning
from tandem.api.service import Service
from tandem.state import DEFAULT_TENANT


def tenants_can_be_told_apart(service: Service) -> Iterator[Fault]:
    spec, seen = service.spec, set()
    for index, tenant in enumerate(spec.tenants):
        if tenant.name in seen:
            yield Fault(
                f"spec.tenants[{index}].name", f"{tenant.name} is listed twice", "join the two entries"
            )
        seen.add(tenant.name)
    if seen - {DEFAULT_TENANT} and not spec.expose.api_key_secret:
        reason = "are known by their keys, and with no key every client is the tenant default"
        yield Fault("spec.tenants", reason, "set spec.expose.apiKeySecret, with lines such as `search: KEY`")
    if any(each.max_requests or each.tokens_per_minute for each in spec.tenants) and not spec.router.replicas:
        yield Fault("spec.tenants", "routers enforce the limits, and router.replicas is 0", "run a router")


def traces_go_over_http(service: Service) -> Iterator[Fault]:
    tracing = service.spec.tracing
    if tracing and tracing.endpoint.rstrip("/").endswith(":4317"):
        reason = "4317 is OTLP's port for gRPC, and routers send over HTTP"
        yield warning("spec.tracing.endpoint", reason, "use the collector's HTTP port, usually 4318")


RULES: Final = (tenants_can_be_told_apart, traces_go_over_http)
