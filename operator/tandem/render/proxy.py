"""What the sidecar's and the router's pods have in common."""

import math
from collections.abc import Sequence
from typing import Final

from tandem.api import names
from tandem.api.service import Service
from tandem.kube.objects import Object
from tandem.render import resources
from tandem.render.image import TandemImage
from tandem.render.template import fill
from tandem.render.text import literals
from tandem.state import INFERENCE_PORT

SETTINGS_DIR: Final = "/etc/tandem/settings"
SETTINGS_FILE: Final = "settings.json"
KEYS_DIR: Final = "/etc/tandem/keys"
KEYS_FILE: Final = "api-keys"
_TIME_TO_STOP: Final = 30
_IMAGE_USER: Final = 65532


def container(service: Service, image: TandemImage, program: str, args: Sequence[str]) -> Object:
    """A container that runs `tandem PROGRAM`, less its probes."""
    has_engines = service.kind == names.KIND
    common = {
        "--listen": f":{INFERENCE_PORT}",
        "--members": has_engines and names.host(names.members(service.name), service.namespace),
        "--service-uid": service.uid,
        "--settings": f"{SETTINGS_DIR}/{SETTINGS_FILE}",
        "--api-keys": service.spec.expose.api_key_secret and f"{KEYS_DIR}/{KEYS_FILE}",
    }
    words = [
        *(args if has_engines else ["--endpoint"]),
        *(word for flag, value in common.items() if value for word in (flag, value)),
    ]
    return fill(
        "proxy-container",
        program=program,
        image=image,
        args=[*literals(words), "--pod", "$(POD_NAME)"],
        settings_dir=SETTINGS_DIR,
        keys_dir=KEYS_DIR if service.spec.expose.api_key_secret else None,
    )


def complete(service: Service, spec: Object, patched: Object) -> None:
    """Gives a router or a sidecar what depends on the podTemplate, once that has been applied."""
    resources.fill_in(spec, patched, resources.proxy(service))
    keep_non_root(spec, patched)


def keep_non_root(spec: Object, patched: Object) -> None:
    """The kubelet would not start a runAsNonRoot container in a pod that runs as root for its engine."""
    if spec.get("securityContext", {}).get("runAsUser") == 0:
        patched.setdefault("securityContext", {}).setdefault("runAsUser", _IMAGE_USER)


def pod_spec(service: Service, image: TandemImage, drain_seconds: float) -> Object:
    """A pod's spec, less its containers."""
    secrets = [*(secret.name for secret in service.spec.image_pull_secrets), *image.pull_secrets]
    return fill(
        "proxy-pod",
        grace=math.ceil(drain_seconds) + _TIME_TO_STOP,
        pull_secrets=list(dict.fromkeys(secrets)),
        settings=names.settings(service.name),
        keys=service.spec.expose.api_key_secret,
        keys_file=KEYS_FILE,
    )


def prefill_service(service: Service) -> list[str]:
    """The flag that names the prefill pool, if there is one."""
    host = names.host(names.pool_service(service.name, "prefill"), service.namespace)
    return ["--prefill-service", host] if service.spec.prefill else []
