"""Who shares a service, and where its traces go."""

from typing import Annotated

from pydantic import Field

from tandem.api.base import HttpUrl, Model, Positive


class Tenant(Model):
    name: Annotated[str, Field(max_length=63, pattern=r"^[A-Za-z0-9_.-]+$")]
    """A name in the key file. Keys with no name are those of the tenant default."""
    priority: Annotated[int, Field(ge=-1000, le=1000)] = 0
    """While engines are full, a higher one is served first."""
    weight: Annotated[int, Field(ge=1, le=1000)] = 1
    """Its share of the tokens among waiting tenants of the same priority."""
    tokens_per_minute: Positive | None = None
    """Prompt and answer tokens in any minute, over the whole service, beyond which the answer is 429."""
    max_requests: Positive | None = None
    """Requests in flight, over the whole service, beyond which the answer is 429."""


class Tracing(Model):
    endpoint: HttpUrl
    """An OTLP collector's HTTP address, such as http://collector.monitoring:4318."""
    sample_ratio: Annotated[float, Field(ge=0, le=1)] = 1.0
    """The share of requests that are traced, of those whose client has not decided."""
