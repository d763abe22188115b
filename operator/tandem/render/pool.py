"""A pool, frozen for its ControllerRevision, and the workloads that a frozen pool runs as.

Workloads come from the frozen value alone, so a new release of the operator restarts no engine.
Every release must go on reading every earlier format.
"""

import copy
from typing import Final

from tandem.api import names
from tandem.api.names import Role
from tandem.api.service import Service
from tandem.api.units import seconds
from tandem.render import engine_pod, metadata
from tandem.render.image import TandemImage
from tandem.render.template import Object, fill

FORMAT: Final = 1


class UnknownFormat(Exception):
    """The pool was frozen by a later release, or its ControllerRevision holds something else."""


def freeze(service: Service, role: Role, image: TandemImage) -> Object:
    labels = engine_pod.labels(service, role)
    revision = labels[names.REVISION_LABEL]
    deployment = fill(
        "pool-deployment",
        metadata=metadata.child(service, names.workload(service.name, role, revision), labels),
        selector=metadata.selector(service, role) | {names.REVISION_LABEL: revision},
    )
    deployment["spec"]["template"] = engine_pod.pod(service, role, image)
    return {
        "format": FORMAT,
        "role": role,
        "revision": revision,
        "kvKey": labels[names.KV_KEY_LABEL],
        "engineVersion": service.engine_version,
        "sidecarImage": image.reference,
        "drainTimeout": seconds(service.spec.health.drain_timeout),
        "deployment": deployment,
    }


def controller_revision(frozen: Object, number: int = 1) -> Object:
    return {
        "apiVersion": "apps/v1",
        "kind": "ControllerRevision",
        "metadata": _deployment(frozen)["metadata"],
        "revision": number,
        "data": copy.deepcopy(frozen),
    }


def workloads(frozen: Object, replicas: int) -> list[Object]:
    deployment = _deployment(frozen)
    deployment["spec"] = {"replicas": replicas} | deployment["spec"]
    return [deployment]


def _deployment(frozen: Object) -> Object:
    if frozen.get("format") != FORMAT:
        raise UnknownFormat(f"this release cannot read a pool frozen in format {frozen.get('format')!r}")
    deployment: Object = copy.deepcopy(frozen["deployment"])
    return deployment
