"""How pools change their revision and their size, and the latency that they are sized for."""

from typing import Annotated

from pydantic import ConfigDict, Field

from tandem.api.base import Count, Duration, Model, Positive, cel

SIZED_TWICE = "autoscale sets this pool's replicas; change autoscale.min and max, or remove autoscale"
# The API server fills in decode.replicas, so its default cannot be told from a stated 1.
ONE_SOURCE_OF_REPLICAS = cel(
    "!has(self.autoscale) || !has(self.replicas) || self.replicas == 1", SIZED_TWICE, ".replicas"
)


class Budget(Model):
    max_surge: Count | None = None
    """Replicas that a pool may run beyond its size, draining ones included. Default: 1."""
    max_unavailable: Count | None = None
    """Replicas that a pool may be short of, even its last. Default: none while the cluster has capacity, else
    as many as it takes, but never so that the service goes down."""


class Canary(Model):
    percent: Annotated[int, Field(ge=1, le=99)]
    """The share of new conversations that the new revision gets."""
    duration: Duration | None = None
    """After this long its errors and latency are compared with the old revision's, and the rollout goes on or
    is rolled back. Default: it waits for `tandem promote`."""


class Rollout(Budget):
    deadline: Duration | None = None
    """A rollout fails after this long with no new replica turning healthy. Default: health.startupTimeout
    and 10 minutes."""
    wait_for_capacity: Duration | None = None
    """How long a new pod may stay unschedulable before an old replica is given up for it. Default: no time,
    but 15 minutes while a node autoscaler says that a node is coming."""
    auto_rollback: bool = True
    """After a failure, return both pools to their last good revisions."""
    canary: Canary | None = None
    """Holds each rollout while its first replicas serve a share of the traffic."""


class Targets(Model):
    first_token: Duration | None = None
    """From a request's arrival at a router to its first token."""
    per_token: Duration | None = None
    """The mean time between the tokens of an answer."""


class Autoscale(Model):
    model_config = ConfigDict(
        json_schema_extra=cel("!has(self.min) || self.min <= self.max", "is above max; lower it", ".min")
    )

    min: Count = 1
    """The fewest replicas. With 0 an idle pool stops, and the next request wakes it."""
    max: Annotated[int, Field(ge=1, le=10_000)]
    """The most replicas."""
    target_requests: Positive | None = None
    """Running and waiting requests per replica. Default for decode: three quarters of what a replica runs
    at once. Prefill has none."""
    target_tokens: Positive | None = None
    """Queued prompt tokens per replica (prefill). Default: batching.maxTokens, else 8192."""
    scale_down_delay: Duration = "5m"
    """How long the load must have fitted fewer replicas before the pool shrinks."""
