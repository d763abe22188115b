"""`expose.gateway`. Its limits lie within those of Gateway API, so a valid spec makes a valid route."""

from typing import Annotated

from pydantic import Field

from tandem.api.base import SUBDOMAIN, Model, Namespace, ObjectName

Hostname = Annotated[str, Field(max_length=253, pattern=rf"^(\*\.)?{SUBDOMAIN}$")]
# No step begins with a dot, which keeps out . and ..
Path = Annotated[str, Field(max_length=1024, pattern=r"^(/|(/[-A-Za-z0-9_~][-A-Za-z0-9_~.]*)+/?)$")]


class Gateway(Model):
    name: ObjectName
    """The Gateway to attach to."""
    namespace: Namespace | None = None
    """Its namespace. Default: the service's."""
    section_name: ObjectName | None = None
    """One of its listeners. Default: all."""
    hostnames: Annotated[list[Hostname], Field(max_length=16)] = Field(default_factory=list)
    """The host names to answer for. Default: the listener's."""
    path: Path = "/"
    """The prefix to serve under, such as /qwen. The gateway removes it."""
    timeouts: bool = True
    """Give the route a time-out that covers router.requestTimeout. GKE's gateway refuses such a route."""
