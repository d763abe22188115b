"""For pods that a ResourceQuota or a LimitRange refuses: which container, and which field sets its resources.

Kubernetes says why only in a message, which for a LimitRange names no container.
"""

import re
from typing import Final

from tandem.api import names
from tandem.kube.objects import Object, role_of
from tandem.units import amount

_UNSTATED: Final = re.compile(r"((?:requests\.|limits\.)?[-\w]+) for: ([-\w,]+)")
_OUT_OF_RANGE: Final = re.compile(
    r"(?:maximum|minimum) (\S+) usage per Container is \S+ but (limit|request) is (\d[\d.]*[a-zA-Z]{0,2})\b"
)
_RATIO: Final = re.compile(r"(\S+) max limit to request ratio per Container is ([\d.]*\d)")
_ABOVE_DEFAULT: Final = re.compile(
    r"spec\.(containers|initContainers)\[(\d+)\]\.resources\.requests: .*? less than or equal to (\S+) limit"
)
_OF_THE_POD: Final = re.compile(r"requested: \S*(?:cpu|memory|ephemeral-storage)=| per Pod ")


def quota_advice(workload: Object, message: str) -> str:
    fields = _fields(workload, message)
    if fields and "must specify" in message:
        return f"the namespace's ResourceQuota requires it, so set {fields}"
    fix = f"raise the namespace's ResourceQuota, or lower spec.{role_of(workload)}.replicas"
    return f"{fix}, or {fields}" if fields else fix


def limit_range_advice(workload: Object, message: str) -> str:
    """Empty if the refusal is not a LimitRange's."""
    fields = _fields(workload, message)
    return fields and f"change the namespace's LimitRange, or set {fields}"


def _fields(workload: Object, message: str) -> str:
    role, spec = role_of(workload), workload["spec"].get("template", {}).get("spec", {})
    found: dict[str, list[str]] = {}
    for container, key in _containers_at_fault(spec, message):
        found.setdefault(container, []).append(key)
    parts = [
        f"{' and '.join(dict.fromkeys(keys))} of the container {name} in {_field(role, name)}"
        for name, keys in found.items()
    ]
    return ", and ".join(parts)


def _field(role: str, container: str) -> str:
    return f"spec.{role}.resources" if container == names.ENGINE else f"spec.{role}.podTemplate"


def _containers_at_fault(spec: Object, message: str) -> list[tuple[str, str]]:
    """Each container at fault, with a key such as limits.memory."""
    containers = [*spec.get("containers", ()), *spec.get("initContainers", ())]
    found = [
        (name, key if "." in key else f"requests.{key}")
        for key, listed in _UNSTATED.findall(message.partition("must specify ")[2])
        for name in listed.split(",")
    ]
    for resource, side, value in _OUT_OF_RANGE.findall(message):
        at_fault = (
            each for each in containers if _stated(each, f"{side}s", resource) == float(amount(value))
        )
        found += [(each["name"], f"{side}s.{resource}") for each in at_fault]
    for resource, ratio in _RATIO.findall(message):
        found += [
            (each["name"], f"requests.{resource}")
            for each in containers
            if _stated(each, "limits", resource) > float(ratio) * _stated(each, "requests", resource) > 0
        ]
    for group, index, resource in _ABOVE_DEFAULT.findall(message):
        found += [(each["name"], f"limits.{resource}") for each in spec.get(group, [])[int(index) :][:1]]
    if _OF_THE_POD.search(message):
        found += [(each["name"], "the resources") for each in containers]
    return found


def _stated(container: Object, side: str, resource: str) -> float:
    return float(amount(container.get("resources", {}).get(side, {}).get(resource, 0)))
