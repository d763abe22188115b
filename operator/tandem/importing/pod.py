"""Carries a pod that runs an engine into one pool, and so a Deployment into a service."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Final

from tandem.api import names
from tandem.api.service import GPU_RESOURCES
from tandem.importing import command_line, shell
from tandem.importing.defaults import remove_defaults
from tandem.importing.draft import CannotImport, Draft
from tandem.importing.engines.catalog import DEFAULT, READERS, TITLES
from tandem.importing.shell import Command
from tandem.kube.objects import Object

_CHECKED_BY_TANDEM: Final = ("livenessProbe", "readinessProbe", "startupProbe", "lifecycle")
_KEPT_ON_THE_CONTAINER: Final = ("volumeMounts", "securityContext", "workingDir", "imagePullPolicy")
_SET_BY_TANDEM: Final = ("restartPolicy", "terminationGracePeriodSeconds")


def from_deployment(source: Object) -> Draft:
    remove_defaults(source)
    draft, spec = named_after(source), source["spec"]
    template = spec.pop("template")
    role = carry_own_pod(draft, template["spec"], "spec.template.spec")
    draft.put(f"{role}.replicas", spec.pop("replicas", None))
    metadata = template.get("metadata") or {}
    draft.put(f"{role}.podTemplate.metadata.annotations", metadata.get("annotations"))
    if spec.pop("selector", None) or metadata.get("labels"):
        draft.drop("the pods' labels", "the old Service would select the new pods by them")
    if draft.get("kv.transfer") or role == "prefill":
        draft.mirror_pool(role)
    draft.drop_rest(spec, "spec")
    return draft


def named_after(source: Object) -> Draft:
    metadata = source.get("metadata") or {}
    draft = Draft(metadata.get("name", ""), metadata.get("namespace", ""))
    for group in ("labels", "annotations"):
        for key in metadata.get(group) or ():
            draft.drop(f"metadata.{group}.{key}", "state it again if it still applies")
    return draft


def carry_own_pod(draft: Draft, pod: Object, path: str) -> str:
    """A pod with the engine's whole command line in it. Returns the pool's role."""
    for container in pod["containers"]:
        if command := _command_of(draft, container):
            role = command_line.role_of(command) or "decode"
            command_line.carry(draft, role, command)
            carry(draft, role, pod, container, path)
            return role
    raise CannotImport(f"none of its containers starts {TITLES}; import the command line")


def literal_env(container: Object) -> dict[str, str]:
    return {each["name"]: str(each["value"]) for each in container.get("env") or () if "value" in each}


def carry(draft: Draft, role: str, pod: Object, container: Object, path: str) -> None:
    """All but the engine's command line and image."""
    pod["containers"] = [each for each in pod.get("containers") or () if each is not container]
    for key in ("name", "image", "command", "args"):
        container.pop(key, None)
    command_line.carry_env(draft, role, container.pop("env", None) or ())
    draft.put("engine.envFrom", container.pop("envFrom", None))
    draft.put("imagePullSecrets", pod.pop("imagePullSecrets", None))
    _carry_resources(draft, role, container.pop("resources", None) or {}, has_claims="resourceClaims" in pod)
    _carry_mounts(draft, role, pod, container)
    if [key for key in _CHECKED_BY_TANDEM if container.pop(key, None)]:
        draft.drop("the probes and hooks", "the sidecar checks and drains the engine; see spec.health")
    if container.pop("ports", None):
        draft.drop("the container's ports", "spec.expose.port sets the Service's")
    draft.drop_rest({key: pod.pop(key, None) for key in _SET_BY_TANDEM}, path)
    kept = {key: value for key in _KEPT_ON_THE_CONTAINER if (value := container.pop(key, None))}
    draft.drop_rest(container, f"{path}.containers[]")
    pod["containers"] += [{"name": names.ENGINE, **kept}] if kept else []
    draft.put(f"{role}.podTemplate.spec", {key: value for key, value in pod.items() if value not in ([], {})})


def _command_of(draft: Draft, container: Object) -> Command | None:
    image, env = container.get("image", ""), literal_env(container)
    words = [str(word) for key in ("command", "args") for word in container.get(key) or ()]
    if len(words) > 2 and words[0].endswith("sh") and words[1].endswith("c"):
        found, others = shell.commands(words[2], env)
        for program in others if found else ():
            draft.drop(f"the command {program[:40]}", "no shell runs in the pod; use an init container")
        return replace(found[0], image=image) if found else None
    words = shell.as_the_kubelet_expands(words, env)
    command = shell.command_in(words, "" if container.get("command") else image)
    return command and replace(command, image=image)


def _carry_resources(draft: Draft, role: str, resources: Object, *, has_claims: bool) -> None:
    groups: Mapping[str, Object] = {key: resources.get(key) or {} for key in ("requests", "limits")}
    vendors = {resource: vendor for vendor, resource in GPU_RESOURCES.items()}
    devices = {name: int(n) for each in groups.values() for name, n in each.items() if _is_device(name)}
    for name, number in devices.items():
        if name.startswith("rdma/"):
            draft.put("rdma", {"resource": name, "count": number})
        elif number:
            draft.put(f"{role}.gpu.vendor", vendors[name] if vendors[name] != "nvidia" else None)
            draft.put(f"{role}.gpu.count", number if number != _gpus_needed(draft, role) else None)
    if not (any(devices.get(name) for name in vendors) or has_claims):
        if (
            "cpu" in (draft.get("engine.image") or "")
            or READERS[draft.get("engine.type") or DEFAULT].gpu_flag
        ):
            draft.put(f"{role}.gpu.vendor", "none")
        else:
            draft.note(
                f"the {role} pods asked for no GPU, and now do; for the CPU, set spec.gpu.vendor: none"
            )
    for key, group in groups.items():
        draft.put(f"{role}.resources.{key}", {name: n for name, n in group.items() if name not in devices})
    draft.put(f"{role}.resources.claims", resources.get("claims"))


def _is_device(resource: str) -> bool:
    return resource in GPU_RESOURCES.values() or resource.startswith("rdma/")


def _gpus_needed(draft: Draft, role: str) -> int:
    shape = draft.get(f"{role}.parallelism") or {}
    return int(
        shape.get("tensor", 1) * shape.get("pipeline", 1) * shape.get("data", 1) // shape.get("nodes", 1)
    )


def _carry_mounts(draft: Draft, role: str, pod: Object, container: Object) -> None:
    """Shared memory, and the claim that holds the model, have fields of their own."""
    volumes = {each["name"]: each for each in pod.get("volumes") or ()}
    model = draft.spec.setdefault("model", {})
    for mount in list(container.get("volumeMounts") or ()):
        volume, folder = volumes.get(mount["name"], {}), f"file://{mount['mountPath'].rstrip('/')}/"
        claim = volume.get("persistentVolumeClaim")
        if folder == "file:///dev/shm/":
            draft.put(f"{role}.sharedMemory", (volume.get("emptyDir") or {}).get("sizeLimit"))
        elif claim and f"{model.get('uri')}/".startswith(folder):
            inside = (mount.get("subPath"), model["uri"][len(folder) :])
            model["uri"] = "/".join(filter(None, (f"pvc://{claim['claimName']}", *inside)))
        elif claim and folder.endswith("/.cache/huggingface/"):
            draft.put("model.cache.claimName", claim["claimName"])
        else:
            continue
        container["volumeMounts"].remove(mount)
    everyone = (container, *pod["containers"], *(pod.get("initContainers") or ()))
    used = {mount["name"] for each in everyone for mount in each.get("volumeMounts") or ()}
    pod["volumes"] = [volume for name, volume in volumes.items() if name in used]
