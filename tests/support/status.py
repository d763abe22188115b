"""Waiting for what the operator says of a service."""

from sandbox.cluster.kubectl import Kubectl
from sandbox.process import wait_until


def wait_reason(kubectl: Kubectl, name: str, kind: str, reason: str) -> str:
    """Returns the condition's message."""

    def reached():
        condition = kubectl.condition(name, kind)
        assert condition.get("reason") == reason, condition
        return condition["message"]

    return wait_until(reached, f"{name} to have {kind} for the reason {reason}", interval=0.2)


def wait_event(kubectl: Kubectl, name: str, reason: str) -> dict:
    def posted():
        return next((event for event in kubectl.events(name) if event["reason"] == reason), None)

    return wait_until(posted, f"the Event {reason} on {name}", interval=0.2)


def event_reasons(kubectl: Kubectl, name: str) -> list[str]:
    """Of the InferenceService's own Events: its Service has the same name."""
    events = kubectl.events(name)
    return [event["reason"] for event in events if event["involvedObject"]["kind"] == "InferenceService"]
