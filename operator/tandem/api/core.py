"""The few Kubernetes core types that the resource embeds."""

from typing import Annotated

from pydantic import Field

from tandem.api.base import DataKey, Model, ObjectName, Quantity


class Reference(Model):
    name: ObjectName
    """The object's name, in the service's namespace."""


class OptionalReference(Reference):
    optional: bool = False
    """Start the pod even if it is missing."""


class KeySelector(OptionalReference):
    key: DataKey
    """The key to read."""


class FieldSelector(Model):
    field_path: str
    """A field of the pod, such as metadata.name."""
    api_version: str | None = None
    """The version that the path is written for."""


class ResourceSelector(Model):
    resource: str
    """A resource, such as limits.cpu."""
    container_name: str | None = None
    """The container to read it from."""
    divisor: Quantity | None = None
    """The unit of the value."""


class EnvSource(Model):
    secret_key_ref: KeySelector | None = None
    """A key of a Secret."""
    config_map_key_ref: KeySelector | None = None
    """A key of a ConfigMap."""
    field_ref: FieldSelector | None = None
    """A field of the pod."""
    resource_field_ref: ResourceSelector | None = None
    """A container's request or limit."""


class EnvVar(Model):
    name: Annotated[str, Field(pattern=r"^[-._a-zA-Z][-._a-zA-Z0-9]*$")]
    """The variable's name."""
    value: str = ""
    """Its value. $(NAME) is replaced only where NAME is an earlier entry of env."""
    value_from: EnvSource | None = None
    """Where to read the value instead."""


class EnvFrom(Model):
    prefix: str = ""
    """Put before each name."""
    config_map_ref: OptionalReference | None = None
    """A ConfigMap whose keys become variables."""
    secret_ref: OptionalReference | None = None
    """A Secret whose keys become variables."""


class ResourceClaim(Model):
    name: str
    """An entry of the pod's resourceClaims."""
    request: str | None = None
    """One request of that claim."""


class Resources(Model):
    requests: dict[str, Quantity] = Field(default_factory=dict)
    """What the scheduler sets aside."""
    limits: dict[str, Quantity] = Field(default_factory=dict)
    """The most that the container may use."""
    claims: list[ResourceClaim] = Field(default_factory=list)
    """The pod's resource claims that the container uses."""
