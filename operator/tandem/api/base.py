"""The base of every model, and the kinds of value that several fields share."""

import re
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, PlainValidator, WithJsonSchema, model_validator
from pydantic.alias_generators import to_camel

from tandem import units

MAX_INT32 = 2**31 - 1
MIN_SIZE = 1 << 20  # a size below 1Mi has most likely lost its unit


class Model(BaseModel):
    """As strict as the API server: no value is converted, and null means absent."""

    model_config = ConfigDict(
        alias_generator=to_camel,
        extra="forbid",
        frozen=True,
        strict=True,
        use_attribute_docstrings=True,
        protected_namespaces=(),
    )

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        return {k: v for k, v in data.items() if v is not None} if isinstance(data, dict) else data


def cel(rule: str, message: str, field_path: str | None = None) -> dict[str, Any]:
    """A rule for the API server, as `json_schema_extra`. `api/rules/` repeats each, for use offline."""
    entry = {"rule": rule, "message": message} | ({"fieldPath": field_path} if field_path else {})
    return {"x-kubernetes-validations": [entry]}


def _int_or_string(title: str, pattern: str, advice: str) -> tuple[PlainValidator, WithJsonSchema]:
    def validate(value: object) -> object:
        if type(value) is int and 0 <= value < 2**63:
            return value
        if isinstance(value, str) and re.fullmatch(pattern, value):
            return value
        raise ValueError(advice)

    schema = {"x-kubernetes-int-or-string": True, "pattern": pattern, "minimum": 0, "x-kind": title}
    return PlainValidator(validate), WithJsonSchema(schema)


def _positive_or_auto(value: object) -> object:
    if value == "auto" or (type(value) is int and 1 <= value <= MAX_INT32):
        return value
    raise ValueError(f"write a whole number from 1 to {MAX_INT32}, without quotes or a unit, or auto")


_duration = _int_or_string("duration", units.DURATION, "write a duration such as 30s, 5m or 1h30m")
_quantity = _int_or_string(
    "quantity", units.QUANTITY, 'write a quantity such as 2, 500m or 16Gi, with a fraction in quotes ("0.5")'
)
Duration = Annotated[int | str, _duration[0], _duration[1]]
Quantity = Annotated[int | str, _quantity[0], _quantity[1]]

SUBDOMAIN = r"[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*"
DNS_LABEL = r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?"
KEY_NAME = r"[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?"
QUALIFIED_NAME = f"({SUBDOMAIN}/)?{KEY_NAME}"  # of a label, an annotation or a resource

ObjectName = Annotated[str, Field(max_length=253, pattern=f"^{SUBDOMAIN}$")]
Namespace = Annotated[str, Field(max_length=63, pattern=r"^[a-z0-9]([-a-z0-9]*[a-z0-9])?$")]
HttpUrl = Annotated[str, Field(max_length=1024, pattern=r"^https?://[^\s/@?#]+(/[^\s?#]*)?$")]
DataKey = Annotated[str, Field(max_length=253, pattern=r"^[-._a-zA-Z0-9]+$")]
Word = Annotated[str, Field(max_length=128, pattern=r"^[A-Za-z0-9][-A-Za-z0-9_.]*$")]
Count = Annotated[int, Field(ge=0, le=MAX_INT32)]
Positive = Annotated[int, Field(ge=1, le=MAX_INT32)]
PositiveOrAuto = Annotated[
    int | Literal["auto"],
    PlainValidator(_positive_or_auto),
    WithJsonSchema(
        {
            "x-kubernetes-int-or-string": True,
            "pattern": "^auto$",
            "minimum": 1,
            "maximum": MAX_INT32,
            "x-kind": "auto",
        }
    ),
]
Opaque = dict[str, Any]
