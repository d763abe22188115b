"""Checks an InferenceEndpoint. What it shares with an InferenceService is checked by that one's rules."""

import dataclasses
from collections.abc import Iterator
from typing import Any, Final

from tandem.api import names
from tandem.api.endpoint import Endpoint, EndpointSpec
from tandem.api.faults import Fault, warning
from tandem.api.parse import label_faults, parse_part
from tandem.validate.check import check

_SHARED: Final = ("spec.router", "spec.expose")
_ANY_MODEL: Final = {"model": {"uri": "pvc://none/none"}}


def check_endpoint(raw: dict[str, Any]) -> tuple[Endpoint | None, list[Fault]]:
    """The endpoint is None exactly when a fault is an error."""
    spec, faults = parse_part(EndpointSpec, {} if raw.get("spec") is None else raw["spec"])
    shared = spec.model_dump(by_alias=True, exclude_unset=True, include={"router", "expose"}) if spec else {}
    checked = check(raw | {"kind": names.KIND, "spec": _ANY_MODEL | shared, "status": None})
    others = (*checked.errors, *checked.warnings)
    faults += [each for each in others if each.path.startswith(_SHARED) or not each.path.startswith("spec.")]
    faults += _own_faults(spec) if spec else []
    if spec is None or checked.draft is None or any(each.severity == "error" for each in faults):
        return None, faults
    return Endpoint(spec, dataclasses.replace(checked.draft, kind=names.ENDPOINT_KIND)), faults


def _own_faults(spec: EndpointSpec) -> Iterator[Fault]:
    for fault in label_faults({"labels": spec.selector.match_labels}, "spec.selector"):
        yield dataclasses.replace(fault, path=fault.path.replace(".labels.", ".matchLabels.", 1))
    for index, each in enumerate(spec.selector.match_expressions):
        if bool(each.values) != each.operator.endswith("In"):
            fix = "remove them" if each.values else "list at least one"
            yield Fault(
                f"spec.selector.matchExpressions[{index}].values", f"do not suit {each.operator}", fix
            )
    if "network_policy" in spec.expose.model_fields_set:
        yield warning(
            "spec.expose.networkPolicy", "has no effect, since an endpoint has no engines", "remove it"
        )
