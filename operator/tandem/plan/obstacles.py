"""Why a service's children cannot be made as its spec asks."""

from tandem.api import names
from tandem.api.faults import Fault
from tandem.plan.children import Plan, Write
from tandem.plan.finding import Finding, Level
from tandem.plan.objects import Object, controller_of, is_deleting, name_of, role_of, title
from tandem.plan.replicas import WORKLOADS
from tandem.plan.status import Event


def invalid(fault: Fault) -> Finding:
    return Finding(Level.STUCK, "InvalidSpec", str(fault))


def unreadable(cause: str) -> Finding:
    fix = f"upgrade the operator, or give the annotation {names.RESTART_ANNOTATION} a new value"
    return Finding(Level.STUCK, "UnknownRevision", "a later release froze this revision", cause, fix)


def missing_integration(gang: str, api: str) -> Finding:
    headline = f"spec.scheduling.gang: {gang.capitalize()} is not installed: the cluster has no API {api}"
    return Finding(Level.STUCK, "MissingIntegration", headline, fix="install it, or remove spec.scheduling")


def paused(plan: Plan) -> Finding:
    waiting = sorted({title(obj) for obj in (*(write.wanted for write in plan.writes), *plan.prune)})
    fix = "set spec.paused to false to go on"
    return Finding(Level.PROGRESS, "Paused", "paused, with changes waiting", ", ".join(waiting), fix)


def name_taken(service: Object, holder: Object) -> Finding:
    owner = controller_of(holder)
    # The children of a deleted service of the same name are on their way out.
    if is_deleting(holder) or (owner.get("kind"), owner.get("name")) == (names.KIND, name_of(service)):
        return Finding(Level.PROGRESS, "AwaitingDeletion", f"{title(holder)}: waiting for the old one to go")
    whose = f"belongs to {owner['kind']} {owner['name']}" if owner else "does not belong to this service"
    fix = "it is left alone: delete it, or give this service another name"
    return Finding(Level.STUCK, "NameConflict", f"{title(holder)} exists and {whose}", fix=fix)


def refused(write: Write, status: int, message: str) -> Finding | None:
    """None for a failure that a retry may cure."""
    child = title(write.wanted)
    # An unknown or mistyped field of an applied object is answered with 500.
    if status in (400, 422) or "failed to create typed patch object" in message:
        if "uid mismatch" in message or "metadata.uid" in message:  # deleted since it was read
            return None
        path = "spec"
        if write.wanted["kind"] in WORKLOADS:
            role = role_of(write.wanted)
            path = f"spec.{role}.podTemplate"
            path += "" if role == names.ROUTER else f" (or spec.podTemplate, or spec.{role})"
        elif write.wanted["kind"] == "Service":
            path = "spec.expose"
        return Finding(Level.STUCK, "InvalidSpec", f"{path}: the API server refuses {child}", message)
    if status == 403:
        reason = "QuotaExceeded" if "quota" in message else "Forbidden"
        return Finding(Level.STUCK, reason, f"{child} cannot be written", message)
    return None


def repaired(write: Write) -> Event:
    return Event("Normal", "Repaired", f"{title(write.wanted)} had been edited, and was put back")
