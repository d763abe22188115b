"""Kubernetes's strategic merge patch, for pod templates. The Python client has none."""

from typing import Any, Final

from tandem.api.faults import NOT_A_LIST, NOT_A_MAPPING
from tandem.render.template import copied

_CONTAINER_LISTS: Final = {
    "env": "name",
    "ports": "containerPort",
    "volumeDevices": "devicePath",
    "volumeMounts": "mountPath",
}
# The lists that merge item by item, and the key that identifies an item. Any other list is replaced.
_MERGE_KEYS: Final[dict[tuple[str, ...], str]] = {
    ("spec", "containers"): "name",
    ("spec", "initContainers"): "name",
    ("spec", "volumes"): "name",
    ("spec", "imagePullSecrets"): "name",
    ("spec", "resourceClaims"): "name",
    ("spec", "schedulingGates"): "name",
    ("spec", "hostAliases"): "ip",
    ("spec", "topologySpreadConstraints"): "topologyKey",
    **{
        ("spec", group, field): key
        for group in ("containers", "initContainers")
        for field, key in _CONTAINER_LISTS.items()
    },
}


class MergeError(Exception):
    def __init__(self, path: str, reason: str, fix: str) -> None:
        super().__init__(path, reason, fix)
        self.path, self.reason, self.fix = path, reason, fix


def merge(template: dict[str, Any], patch: dict[str, Any], path: str) -> dict[str, Any]:
    """A patched copy of a PodTemplateSpec. `path` is where the patch was stated, for errors."""
    merged = _merge_mapping(copied(template), copied(patch), (), path)
    return dict(sorted(merged.items()))  # metadata before spec, for the reader


def _merge_mapping(
    base: dict[str, Any], patch: dict[str, Any], at: tuple[str, ...], path: str
) -> dict[str, Any]:
    directive = patch.pop("$patch", None)
    if directive == "delete":
        return {}
    if directive == "replace":
        base = {}
    elif directive is not None:
        raise MergeError(f"{path}.$patch", f"{directive!r} is not a directive", "write replace or delete")
    if (retained := patch.pop("$retainKeys", None)) is not None:
        if not isinstance(retained, list):
            raise MergeError(f"{path}.$retainKeys", "must be a list", "list the keys to keep")
        base = {key: value for key, value in base.items() if key in retained}
    for key, value in patch.items():
        here, old = f"{path}.{key}", base.get(key)
        if key.startswith("$"):
            raise MergeError(here, "is not supported", "use $patch or $retainKeys")
        if value is None:
            base.pop(key, None)
        elif (*at, key) in _MERGE_KEYS or isinstance(old, list):
            if not isinstance(value, list):
                raise MergeError(here, *NOT_A_LIST)
            base[key] = _merge_list(old or [], value, (*at, key), here)
        elif isinstance(value, dict):
            base[key] = _merge_mapping(old if isinstance(old, dict) else {}, value, (*at, key), here)
        elif isinstance(old, dict):
            raise MergeError(here, *NOT_A_MAPPING)
        else:
            base[key] = value
    return base


def _merge_list(base: list[Any], patch: list[Any], at: tuple[str, ...], path: str) -> list[Any]:
    key = _MERGE_KEYS.get(at)
    if key is None:
        return patch
    replace = {"$patch": "replace"}
    old = {} if replace in patch else {item[key]: item for item in base}
    patched: dict[str | int, Any] = {}
    for index, item in enumerate(patch):
        if item == replace:
            continue
        if not isinstance(item, dict) or not isinstance(item.get(key), str | int):
            raise MergeError(f"{path}[{index}]", f"has no {key}, by which it is merged", f"add {key}")
        name = item[key]
        if item.get("$patch") == "delete":
            old.pop(name, None)
        else:
            patched[name] = _merge_mapping(patched.get(name, old.get(name, {})), item, at, f"{path}[{index}]")
    # kubectl's order: the patch's, with each untouched item before the first old item that followed it.
    position = {name: index for index, name in enumerate(old)}
    untouched = [name for name in old if name not in patched]
    merged = []
    for name, item in patched.items():
        while untouched and position[untouched[0]] < position.get(name, -1):
            merged.append(old[untouched.pop(0)])
        merged.append(item)
    return merged + [old[name] for name in untouched]
