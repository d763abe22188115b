"""The InferenceEndpoint: one address for the models of many InferenceServices."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Final, Literal

from pydantic import Field

from tandem.api import names
from tandem.api.base import Count, Duration, Model, Namespace, Opaque, Quantity
from tandem.api.service import Service
from tandem.api.spec import Expose, Router
from tandem.api.status import Condition, StatusModel

_DEFAULTS: Final = Router()


class Requirement(Model):
    key: Annotated[str, Field(max_length=317)]
    """A label's key."""
    operator: Literal["In", "NotIn", "Exists", "DoesNotExist"]
    """How it is compared."""
    values: list[str] = Field(default_factory=list)
    """For In and NotIn."""

    def holds(self, labels: Mapping[str, str]) -> bool:
        is_met = labels.get(self.key) in self.values if self.operator.endswith("In") else self.key in labels
        return is_met == (self.operator in ("In", "Exists"))


class Selector(Model):
    match_labels: dict[str, str] = Field(default_factory=dict)
    """Labels that a service must have."""
    match_expressions: list[Requirement] = Field(default_factory=list)
    """Further conditions on its labels."""

    def matches(self, labels: Mapping[str, str]) -> bool:
        has_all = self.match_labels.items() <= labels.items()
        return has_all and all(each.holds(labels) for each in self.match_expressions)


class EndpointRouter(Model):
    replicas: Count = _DEFAULTS.replicas
    """The endpoint's pods."""
    request_timeout: Duration = _DEFAULTS.request_timeout
    """The longest that one request may take. A stopping pod waits that long for its requests."""
    max_request_size: Quantity = _DEFAULTS.max_request_size
    """The largest request body."""
    pod_template: Opaque = Field(default_factory=dict)
    """A PodTemplateSpec, merged as `kubectl patch` would. The container is `router`."""


class EndpointSpec(Model):
    selector: Selector = Field(default_factory=Selector)
    """The InferenceServices that it serves, by their labels. Default: all."""
    namespaces: Annotated[list[Namespace], Field(max_length=256)] = Field(default_factory=list)
    """Where it looks for them. Default: its own namespace."""
    router: EndpointRouter = Field(default_factory=EndpointRouter)
    """The pods that pass requests on."""
    expose: Expose = Field(default_factory=Expose)
    """As in an InferenceService. apiKeySecret is a first gate here, and each service checks the key again."""


class ServedModel(StatusModel):
    name: str
    """What clients send as "model"."""
    service: str
    """The InferenceService that it leads to, as namespace/name."""


class Conflict(StatusModel):
    model: str
    """A name that several services claim."""
    kept_by: str
    """The oldest of them."""
    refused: str
    """Another."""


class EndpointStatus(StatusModel):
    observed_generation: int = -1
    """The generation that this status describes; -1 until the operator has seen the endpoint."""
    url: str | None = None
    """The endpoint's address inside the cluster."""
    services: int = 0
    """How many InferenceServices it serves."""
    models: list[ServedModel] = Field(default_factory=list)
    """Every name that it serves: models, aliases and adapters."""
    conflicts: list[Conflict] = Field(default_factory=list)
    """Names that a service offers, but that an older service already has."""
    warnings: list[str] = Field(default_factory=list)
    """Findings that block nothing."""
    conditions: list[Condition] = Field(
        default_factory=list,
        json_schema_extra={"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["type"]},
    )
    """Ready, Reconciling and Stalled, as kstatus reads them. They say nothing of the services' own health."""


@dataclass(frozen=True)
class Endpoint:
    spec: EndpointSpec
    # A service with the same name, `router` and `expose`, so that the two kinds share rules and templates.
    front: Service

    def __post_init__(self) -> None:
        assert self.front.kind == names.ENDPOINT_KIND

    @property
    def namespaces(self) -> list[str]:
        return list(dict.fromkeys(self.spec.namespaces)) or [self.front.namespace]
