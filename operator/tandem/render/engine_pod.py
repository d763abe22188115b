"""The pod of one pool: the engine, and the sidecar in front of it."""

from typing import Final

from tandem.api import names
from tandem.api.core import EnvVar
from tandem.api.names import Role
from tandem.api.service import MODEL_MOUNT, Service
from tandem.api.units import seconds
from tandem.engines.catalog import ENGINES
from tandem.engines.interface import FILES_MOUNT, Launch
from tandem.plan.revision import kv_key, revision
from tandem.render import metadata, proxy
from tandem.render.image import TandemImage
from tandem.render.merge import merge
from tandem.render.overlay import overlay
from tandem.render.template import Object, fill
from tandem.render.text import literal, literals

RUN_DIR: Final = "/run/tandem"


def labels(service: Service, role: Role) -> dict[str, str]:
    hashes = {names.REVISION_LABEL: revision(service, role), names.KV_KEY_LABEL: kv_key(service)}
    return metadata.labels(service, role) | hashes


def patches(service: Service, role: Role) -> dict[str, Object]:
    """The user's pod templates by path, in the order in which they apply."""
    own = service.pool(role).pod_template
    return {"spec.podTemplate": service.spec.pod_template, f"spec.{role}.podTemplate": own}


def pod(service: Service, role: Role, image: TandemImage) -> Object:
    template = bare_pod(service, role, image)
    for path, patch in patches(service, role).items():
        template = overlay(template, patch, path)
    # A patch replaces the whole list of tolerations, so this one is added last.
    for resource in service.gpus(role):
        tolerations = template["spec"].setdefault("tolerations", [])
        toleration = {"key": resource, "operator": "Exists", "effect": "NoSchedule"}
        if toleration not in tolerations:
            tolerations.append(toleration)
    return template


def bare_pod(service: Service, role: Role, image: TandemImage) -> Object:
    """The pod before any podTemplate."""
    spec, pool, engine = service.spec.engine, service.pool(role), ENGINES[service.spec.engine.type]
    launch = engine.launch(service, role)
    resources = pool.resources.model_dump(by_alias=True, exclude_defaults=True)
    if gpus := service.gpus(role):
        resources["limits"] = resources.get("limits", {}) | gpus
    for side in resources.keys() & {"requests", "limits"}:
        resources[side] = {name: str(value) for name, value in resources[side].items()}
    sidecar = proxy.container(service, image, names.SIDECAR, _sidecar_args(service, role, launch))
    own = fill(
        "engine-pod",
        labels=labels(service, role) | {names.MEMBER_LABEL: "true", "llm-d.ai/role": role},
        image=spec.image or engine.image(service.engine_version, service.vendor(role)),
        command=literals(spec.command or launch.command),
        args=literals(launch.args),
        env=_env(launch, service.env(role)),
        env_from=[source.model_dump(by_alias=True, exclude_defaults=True) for source in spec.env_from],
        resources=resources,
        shared_memory=pool.shared_memory or launch.shared_memory,
        claim=service.source.claim,
        model_mount=MODEL_MOUNT,
        files=launch.files,
        files_mount=FILES_MOUNT,
        run_dir=RUN_DIR,
    )
    return merge({"spec": proxy.pod_spec(service, image) | {"initContainers": [sidecar]}}, own, "engine-pod")


def _sidecar_args(service: Service, role: Role, launch: Launch) -> list[str]:
    args = [
        *("--engine", service.spec.engine.type, "--role", role),
        *("--upstream", f"{launch.host}:{launch.port}", "--run-dir", RUN_DIR),
        *("--kv-key", kv_key(service), "--revision", revision(service, role)),
    ]
    if role == "decode":
        args += proxy.prefill_service(service)
    if service.transfer:
        args += ["--lease", f"{int(seconds(service.transfer.lease))}s"]
    if launch.max_sequences:
        args += ["--max-sequences", str(launch.max_sequences)]
    return args


def _env(launch: Launch, stated: list[EnvVar]) -> list[Object]:
    stated_names = [entry.name for entry in stated]
    entries = [_variable(entry, []) for entry in launch.env if entry.name not in stated_names]
    return entries + [_variable(entry, stated_names[:index]) for index, entry in enumerate(stated)]


def _variable(entry: EnvVar, earlier: list[str]) -> Object:
    value = {"value": literal(entry.value, earlier)} if entry.value else {}
    return entry.model_dump(by_alias=True, exclude_defaults=True) | value
