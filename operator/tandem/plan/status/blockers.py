"""Why a service's children cannot be made as its spec asks."""

from collections.abc import Iterator
from typing import Final

from tandem.api import names
from tandem.api.faults import Fault
from tandem.api.service import Service
from tandem.kube.objects import Object, controller_of, is_deleting, name_of, role_of, title
from tandem.plan.observe import reasons
from tandem.plan.observe.diagnosis import is_quota_refusal
from tandem.plan.observe.finding import Finding, Level
from tandem.plan.observe.replicas import WORKLOADS
from tandem.plan.rollout.children import Plan
from tandem.render import gangs

# For a blocker whose end no watch tells of, such as an unlabelled object going away.
RETRY_AFTER: Final = 10.0

_NO_IMAGE_VOLUMES: Final = Finding(
    Level.STUCK,
    reasons.MISSING_INTEGRATION,
    "an oci:// uri needs image volumes, and this cluster has none",
    fix="use Kubernetes 1.35, or from 1.31 turn on the feature gate ImageVolume; or use a bucket or pvc://",
)


def invalid(fault: Fault) -> Finding:
    return Finding(Level.STUCK, reasons.INVALID_SPEC, str(fault))


def unreadable(cause: str) -> Finding:
    fix = f"upgrade the operator, or give the annotation {names.RESTART_ANNOTATION} a new value"
    return Finding(Level.STUCK, reasons.UNKNOWN_REVISION, "a later release froze this revision", cause, fix)


def integrations(service: Service) -> Iterator[tuple[str, Finding]]:
    """Each API of another project that the spec needs, and what to say if the cluster lacks it."""

    def needs(api: str, project: str, path: str, setting: str) -> tuple[str, Finding]:
        headline = f"{path}: {project} is not installed: the cluster has no API {api}"
        return api, Finding(
            Level.STUCK, reasons.MISSING_INTEGRATION, headline, fix=f"install it, or remove {setting}"
        )

    if (gang := service.spec.scheduling.gang) in gangs.APIS:
        yield needs(gangs.APIS[gang], gang.capitalize(), "spec.scheduling.gang", "spec.scheduling")
    if service.spec.expose.gateway:
        yield needs("gateway.networking.k8s.io/v1", "Gateway API", "spec.expose.gateway", "the field")


def paused(plan: Plan) -> Finding:
    waiting = sorted({title(obj) for obj in (*(write.wanted for write in plan.writes), *plan.prune)})
    fix = "set spec.paused to false to go on"
    return Finding(Level.PROGRESS, reasons.PAUSED, "paused, with changes waiting", ", ".join(waiting), fix)


def name_taken(service: Object, holder: Object) -> Finding:
    owner = controller_of(holder)
    # The children of a deleted service of the same name are on their way out.
    if is_deleting(holder) or (owner.get("kind"), owner.get("name")) == (
        service.get("kind", names.KIND),
        name_of(service),
    ):
        return Finding(
            Level.PROGRESS, reasons.AWAITING_DELETION, f"{title(holder)}: waiting for the old one to go"
        )
    whose = f"belongs to {owner['kind']} {owner['name']}" if owner else "does not belong to this service"
    fix = "it is left alone: delete it, or give this service another name"
    return Finding(Level.STUCK, reasons.NAME_CONFLICT, f"{title(holder)} exists and {whose}", fix=fix)


def dropped_image_volume(child: Object, stored: Object) -> Finding | None:
    """With the feature gate off, the API server takes the workload and leaves out the volume."""
    return _NO_IMAGE_VOLUMES if _image_volumes(child) - _image_volumes(stored) else None


def _image_volumes(child: Object) -> set[str]:
    """Those that Tandem renders for oci://."""
    volumes = child["spec"]["template"]["spec"].get("volumes", ()) if child["kind"] in WORKLOADS else ()
    return {each["name"] for each in volumes if "image" in each and each["name"].startswith("tandem-")}


def refused(child: Object, status: int, message: str) -> Finding | None:
    """None for a failure that a retry may cure."""
    # An unknown or mistyped field of an applied object is answered with 500.
    if status in (400, 422) or "failed to create typed patch object" in message:
        if "uid mismatch" in message or "metadata.uid" in message:  # deleted since it was read
            return None
        if any(f'[name="{name}"].image: field not declared' in message for name in _image_volumes(child)):
            return _NO_IMAGE_VOLUMES
        path = "spec"
        if child["kind"] in WORKLOADS:
            role = role_of(child)
            path = f"spec.{role}.podTemplate"
            path += "" if role == names.ROUTER else f" (or spec.podTemplate, or spec.{role})"
        elif child["kind"] == "Service":
            path = "spec.expose"
        elif child["kind"] == "HTTPRoute":
            path = "spec.expose.gateway"
        return Finding(
            Level.STUCK, reasons.INVALID_SPEC, f"{path}: the API server refuses {title(child)}", message
        )
    if status == 403:
        reason = reasons.QUOTA_EXCEEDED if is_quota_refusal(message) else reasons.FORBIDDEN
        return Finding(Level.STUCK, reason, f"{title(child)} cannot be written", message)
    return None


def may_clear_unseen(blocker: Finding) -> bool:
    """Whether it can end with no change to the service or its children, so that no watch would tell."""
    return blocker.reason not in (reasons.INVALID_SPEC, reasons.UNKNOWN_REVISION, reasons.PAUSED)
