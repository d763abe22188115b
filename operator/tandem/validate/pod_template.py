"""Checks each `podTemplate` by merging it into the pod that it would patch."""

import difflib
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Final

from tandem.api import names, pod_schema
from tandem.api.faults import MAX_FAULTS_PER_LIST, NOT_A_LIST, NOT_A_MAPPING, NOT_A_STRING, Fault, warning
from tandem.api.parse import suggest
from tandem.api.service import GPU_RESOURCES, Service
from tandem.engines.catalog import ENGINES
from tandem.kube.objects import Object
from tandem.render import engine_pod, resources
from tandem.render.image import TandemImage
from tandem.render.merge import MergeError
from tandem.render.overlay import by_name, overlay
from tandem.render.shared import ROUTER_PATCH, bare_router_pod

_GROUPS: Final = ("initContainers", "containers")
# What the engine's container is called in other operators' manifests.
_ENGINE_NAMES: Final = (*ENGINES, "kserve-container", "main")
_FIELDS_FOR: Final = {
    "command": "use spec.engine.command",
    "args": "use spec.engine.args",
    "image": "use spec.engine.image",
}
_REPLACE_THE_PARENT: Final = "remove it; to delete a key, restate its mapping with $patch: replace"
_INSTEAD_OF_NULL: Final = {
    **dict.fromkeys(("runAsUser", "runAsGroup"), "remove it: Tandem sets no user or group"),
    **dict.fromkeys(GPU_RESOURCES.values(), "remove it, and use gpu.claimTemplate to get GPUs by a claim"),
}
_ANY_IMAGE: Final = TandemImage("tandem")


def faults(service: Service) -> Iterator[Fault]:
    engine = ENGINES[service.spec.engine.type]
    for role in service.roles:
        if any((patches := engine_pod.patches(service, role)).values()):
            bare = engine_pod.bare_pod(service, role, engine.launch(service, role), _ANY_IMAGE)
            yield from _layer_faults(service, bare, patches, engine.flags.owned_variables)
    if patch := service.spec.router.pod_template:
        yield from _layer_faults(service, bare_router_pod(service, _ANY_IMAGE), {ROUTER_PATCH: patch}, {})


def _layer_faults(
    service: Service, bare: Object, patches: Mapping[str, Object], owned: Mapping[str, str]
) -> list[Fault]:
    pod, found = bare, []
    for path, patch in patches.items():
        faults = _patch_faults(pod, patch, path, owned)
        found += faults
        if not faults:
            pod = overlay(pod, patch, path)
    if found:
        return found
    for path, patch in patches.items():
        found += islice(_nulls(patch, path), MAX_FAULTS_PER_LIST)
    return [*found, *_merged_pod_faults(bare, pod, patches), *_memory_faults(service, pod, patches)]


def _nulls(value: object, path: str) -> Iterator[Fault]:
    if isinstance(value, list):
        for index, item in enumerate(value):
            yield from _nulls(item, f"{path}[{index}]")
    for key, item in value.items() if isinstance(value, dict) else ():
        if item is None:
            reason = "is null, which kubectl apply and Argo CD drop before the operator sees it"
            yield warning(f"{path}.{key}", reason, _INSTEAD_OF_NULL.get(key, _REPLACE_THE_PARENT))
        yield from _nulls(item, f"{path}.{key}")


def _memory_faults(service: Service, merged: Object, patches: Mapping[str, Object]) -> Iterator[Fault]:
    final = by_name(merged["spec"], "initContainers") | by_name(merged["spec"], "containers")
    stated = {
        container["name"]: path
        for path, container in _containers(patches)
        if "memory" in ((container.get("resources") or {}).get("limits") or {})
    }
    name = names.ROUTER if ROUTER_PATCH in patches else names.SIDECAR
    if name in stated and (limit := resources.insufficient_memory_limit(service, final[name])):
        reason = f"{limit} is below what the {name} may hold of requests, so load could get it killed"
        fix = f"remove it, or raise it to {resources.proxy(service)['memory'].limit}"
        yield warning(f"{stated[name]}.resources.limits.memory", reason, fix)


def _patch_faults(pod: Object, patch: Object, path: str, owned: Mapping[str, str]) -> list[Fault]:
    faults = list(_merge_faults(pod, patch, path, owned))
    paths = {fault.path for fault in faults}
    return faults + [
        fault for fault in islice(pod_schema.faults(patch, path), 200) if fault.path not in paths
    ]


def _merge_faults(
    pod: Object, patch: Object, path: str, owned_variables: Mapping[str, str]
) -> Iterator[Fault]:
    """What is wrong with a patch's shape. The API server checks its values."""
    for holder, here, known in (
        (patch, path, ("metadata", "spec")),
        (patch.get("metadata"), f"{path}.metadata", ("labels", "annotations")),
    ):
        for key in holder if isinstance(holder, dict) else ():
            if key not in known:
                yield Fault(f"{here}.{key}", "is not a field of a pod template", suggest(key, known))
    try:
        merged = overlay(pod, patch, path)
    except MergeError as error:
        yield Fault(error.path, error.reason, error.fix)
        return
    yield from _metadata_faults(pod["metadata"], merged.get("metadata", {}), f"{path}.metadata")
    yield from _container_faults(pod["spec"], merged.get("spec", {}), f"{path}.spec", owned_variables)


def _metadata_faults(before: Object, after: Object, path: str) -> Iterator[Fault]:
    for group in ("labels", "annotations"):
        values = after.get(group, {})
        if not isinstance(values, dict):
            yield Fault(f"{path}.{group}", *NOT_A_MAPPING)
            return
        for key, value in values.items():
            if not isinstance(value, str):
                yield Fault(f"{path}.{group}.{key}", *NOT_A_STRING)
    old, new = before["labels"], after.get("labels", {})
    for key in sorted({*old, *new}):
        if names.is_own_label(key) and old.get(key) != new.get(key):
            yield Fault(f"{path}.labels.{key}", "Tandem finds its pods by this label", "leave it as it is")


def _container_faults(before: Object, after: Object, path: str, owned: Mapping[str, str]) -> Iterator[Fault]:
    known = [name for group in _GROUPS for name in by_name(before, group)]
    for group in _GROUPS:
        old, new = by_name(before, group), by_name(after, group)
        for name in (names.ENGINE, names.SIDECAR, names.ROUTER):
            if name in old and name not in new:
                yield Fault(f"{path}.{group}", f"removes the container {name}", "keep it")
        for name, container in new.items():
            here = f"{path}.{group}[name={name}]"
            if name not in old and name in known:
                yield Fault(here, "the pod has a container of this name in its other list", "move it there")
            elif not container.get("image"):
                fix = f"name one of {', '.join(known)}, or give a new container an image"
                yield Fault(here, "is no container of the pod", fix)
            elif name == names.ENGINE and name in old:
                yield from _engine_faults(old[name], container, here, owned)
    if not isinstance(after.get("tolerations", []), list):
        yield Fault(f"{path}.tolerations", *NOT_A_LIST)
    if after.get("restartPolicy", "Always") != "Always":
        yield Fault(f"{path}.restartPolicy", "a serving pod is always restarted", "remove it")


def _engine_faults(before: Object, after: Object, path: str, owned: Mapping[str, str]) -> Iterator[Fault]:
    """These would bypass the engine's rules and the KV key."""
    for key, fix in _FIELDS_FOR.items():
        if after.get(key) != before.get(key):
            yield Fault(f"{path}.{key}", "may not be set in a podTemplate", fix)
    for name in by_name(after, "env").keys() & owned.keys() - by_name(before, "env").keys():
        yield Fault(f"{path}.env[name={name}]", f"{name} may not be set in env", owned[name])


def _merged_pod_faults(bare: Object, merged: Object, patches: Mapping[str, Object]) -> Iterator[Fault]:
    """Mistakes that show only in `merged`, which is `bare` with all of `patches` (by path) applied."""
    own = [each["name"] for group in _GROUPS for each in bare["spec"].get(group, ())]
    final = {each["name"]: each for group in _GROUPS for each in merged["spec"].get(group, ())}
    volumes = [each["name"] for each in merged["spec"].get("volumes", ())]
    for path, container in _containers(patches):
        name = container["name"]
        mounted = {each.get("name") for each in final.get(name, {}).get("volumeMounts", ())}
        for index, mount in enumerate(container.get("volumeMounts") or ()):
            if (volume := mount.get("name")) and volume in mounted and volume not in volumes:
                close = difflib.get_close_matches(volume[:100], volumes, n=1)
                fix = suggest(volume, close) if close else "add it to the podTemplate's spec.volumes"
                yield Fault(f"{path}.volumeMounts[{index}].name", f"the pod has no volume {volume}", fix)
        if name in final and name not in own and (meant := _meant(name, own)):
            reason = f"adds a container beside {meant}, and does not change that one"
            yield warning(f"{path}.name", reason, f"write {meant} to change it")


def _containers(patches: Mapping[str, Object]) -> Iterator[tuple[str, Object]]:
    for path, patch in patches.items():
        for group in _GROUPS:
            for index, container in enumerate((patch.get("spec") or {}).get(group) or ()):
                if container.get("name"):
                    yield f"{path}.spec.{group}[{index}]", container


def _meant(name: str, own: list[str]) -> str | None:
    if name in _ENGINE_NAMES and names.ENGINE in own:
        return names.ENGINE
    return next(iter(difflib.get_close_matches(name[:100], own, n=1, cutoff=0.8)), None)
