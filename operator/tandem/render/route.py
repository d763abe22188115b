"""The HTTPRoute that leads from a Gateway to a service's routers."""

import math
from typing import Final

from tandem.api.gateway import Gateway
from tandem.api.service import Service
from tandem.kube.objects import Object
from tandem.render import metadata
from tandem.render.template import fill
from tandem.units import seconds

# The router's time-out must come first: it tells the client which field to raise.
_MARGIN: Final = 30
_MAX_HOURS: Final = 99_999  # five digits are all that Gateway API takes


def http_route(service: Service, gateway: Gateway) -> Object:
    timeout = math.ceil(seconds(service.spec.router.request_timeout)) + _MARGIN
    return fill(
        "http-route",
        metadata=metadata.child(service, service.name),
        parent=gateway.model_dump(
            by_alias=True, exclude_none=True, include={"name", "namespace", "section_name"}
        ),
        hostnames=gateway.hostnames,
        path=gateway.path.rstrip("/") or "/",
        service=service.name,
        port=service.spec.expose.port,
        timeout=_duration(timeout) if gateway.timeouts else None,
    )


def _duration(total: int) -> str:
    parts = {"h": min(total // 3600, _MAX_HOURS), "m": total // 60 % 60, "s": total % 60}
    return "".join(f"{count}{unit}" for unit, count in parts.items() if count)
