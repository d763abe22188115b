"""The init containers that download a model, or check one that the engine streams or finds in an image."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Final

from tandem.api import names
from tandem.api.service import Service
from tandem.api.sources import DOWNLOADS_MOUNT, Objects, Source
from tandem.engines.interface import CACHE_MOUNT, Folder, Launch, cache_folder
from tandem.kube.objects import Object
from tandem.render import proxy, resources
from tandem.render.image import TandemImage
from tandem.render.overlay import by_name
from tandem.render.resources import Range
from tandem.render.template import copied, fill
from tandem.render.text import literals

_LINKS: Final = Folder("downloads", DOWNLOADS_MOUNT)
_DOWNLOAD_RESOURCES: Final = {"cpu": Range("25m", "2"), "memory": Range("128Mi", "512Mi")}
# These describe the engine's image, and would break Tandem's.
_IMAGE_ENV_PREFIXES: Final = ("PATH", "PYTHON", "LD_")
_KEY_VOLUMES: Final = {"secret", "configMap", "projected"}


def folders(service: Service, launch: Launch) -> list[Folder]:
    return [cache_folder(service), _LINKS] if _downloads(service, launch) else []


def download(service: Service, launch: Launch, mounts: Sequence[Object], image: TandemImage) -> list[Object]:
    """It goes before the sidecar, so that its time does not count as the engine's."""
    if not (downloads := _downloads(service, launch)):
        return []
    command = ["tandem", "download", "--cache", f"{CACHE_MOUNT}/buckets"]
    for each in downloads:
        command += (
            ["--file", each.link, each.uri, each.file] if each.file else ["--folder", each.link, each.uri]
        )
    own = [mount for mount in mounts if mount["mountPath"] in (CACHE_MOUNT, DOWNLOADS_MOUNT)]
    return [_container(names.DOWNLOAD, command, own, image)]


def checks(service: Service, launch: Launch, mounts: Sequence[Object], image: TandemImage) -> list[Object]:
    """They go after the sidecar, which has their image. So a pull that fails for them is a model's."""
    return [*_check_buckets(launch, image), *_check_images(service, mounts, image)]


def _check_buckets(launch: Launch, image: TandemImage) -> list[Object]:
    command = ["tandem", "download", *(word for uri in launch.streamed for word in ("--check", uri))]
    return [_container(names.CHECK_BUCKET, command, [], image)] if launch.streamed else []


def _check_images(service: Service, mounts: Sequence[Object], image: TandemImage) -> list[Object]:
    """An engine takes a path that is not there for the name of a repository."""
    if not (sources := _in_images(service)):
        return []
    paths = [source.location for source in sources]
    if service.source.image and service.spec.model.file:
        paths[0] += f"/{service.spec.model.file}"
    own = [mount for mount in mounts if mount["mountPath"] in {source.mount for source in sources}]
    return [_container(names.CHECK_IMAGE, ["ls", "-d", *paths], own, image)]


def complete(service: Service, launch: Launch, spec: Object) -> None:
    """Adds what depends on the podTemplate, which may have init containers of these names by itself."""
    is_ours = {
        names.DOWNLOAD: bool(_downloads(service, launch)),
        names.CHECK_BUCKET: bool(launch.streamed),
        names.CHECK_IMAGE: bool(_in_images(service)),
    }
    for name, step in by_name(spec, "initContainers").items():
        if is_ours.get(name):
            resources.fill_in(spec, step, _DOWNLOAD_RESOURCES if name == names.DOWNLOAD else resources.STEP)
            proxy.keep_non_root(spec, step)
            if name != names.CHECK_IMAGE:
                _share_credentials(spec, step)


def _share_credentials(spec: Object, step: Object) -> None:
    """The engine's variables, and the Secrets and ConfigMaps that a podTemplate mounts in it."""
    engine, volumes = by_name(spec, "containers")[names.ENGINE], by_name(spec, "volumes")
    stated, taken = by_name(step, "env"), {mount["mountPath"] for mount in step.get("volumeMounts", ())}
    shared = {
        "env": [
            entry
            for entry in engine.get("env", ())
            if entry["name"] not in stated and not entry["name"].startswith(_IMAGE_ENV_PREFIXES)
        ],
        "envFrom": engine.get("envFrom", []),
        "volumeMounts": [
            mount
            for mount in engine.get("volumeMounts", ())
            if volumes.get(mount.get("name", ""), {}).keys() & _KEY_VOLUMES
            and mount["mountPath"] not in taken
        ],
    }
    for key, entries in shared.items():
        if entries:
            step[key] = [*copied(entries), *step.get(key, ())]


def _downloads(service: Service, launch: Launch) -> list[Objects]:
    found = []
    for _, uri in service.uris():
        if uri not in launch.streamed and (objects := service.locate(uri).objects):
            file = service.spec.model.file if uri == service.spec.model.uri else None
            found.append(replace(objects, file=objects.file or file))
    return list(dict.fromkeys(found))


def _in_images(service: Service) -> list[Source]:
    return [source for _, uri in service.uris() if (source := service.locate(uri)).image]


def _container(name: str, command: Sequence[str], mounts: Sequence[Object], image: TandemImage) -> Object:
    return fill(
        "step-container",
        name=name,
        image=image.reference,
        in_engine_image=False,
        pull_policy=image.pull_policy,
        command=literals(command),
        mounts=mounts,
        files_mount=None,
    )
