"""Why a container ended, from what the kubelet and the sidecar say."""

import re
from typing import Final

from tandem.api import names
from tandem.kube.objects import Object, condition, instant, name_of, node_of, role_of, status_of
from tandem.plan.observe import reasons
from tandem.plan.observe.finding import Finding, Level
from tandem.plan.observe.replicas import is_worker
from tandem.state import MemberState

_COLOUR: Final = re.compile(r"\x1b\[[0-9;]*m")
# Such as "(EngineCore pid=7) ERROR 01-02 03:04:05 [core.py:9] ".
_LOG_PREFIX: Final = re.compile(r"^(\(\w+( pid=\d+)?\) ?)?([A-Z]+ [\d-]+ [\d:.]+ \[[^\]]*\]\s?)?")
_ERROR: Final = re.compile(r"\w(Error|Exception):|\b(error|fatal|panic)\b", re.IGNORECASE)
# A server's last error often only points to its worker's, which came before.
_POINTER: Final = re.compile(
    r"see (the )?(root cause|stack trace)|encountered (an issue|a fatal error)|exiting due to", re.IGNORECASE
)
_GGUF_READER: Final = re.compile(r"gguf_init_from_\w+: .*")
_ON_SIGNAL: Final = (0, 137, 143)
# Frozen sidecars tell only in these words that a restart was for the sake of another pod.
_FOR_ITS_GROUP: Final = re.compile(r"(a pod|the leader) of its group |the engine of \S+ ended")
RESTARTED_WITHIN: Final = 360.0  # the kubelet backs off for five minutes at most


def last_exit(container: Object) -> Object:
    """How the container last ended, or an empty dict."""
    now, before = container.get("state") or {}, container.get("lastState") or {}
    return now.get("terminated") or before.get("terminated") or {}


def restart_due(container: Object) -> float | None:
    """By when the kubelet must have restarted an engine that has exited."""
    ended = (container.get("state") or {}).get("terminated") or {}
    is_engine = container["name"] == names.ENGINE
    return instant(ended["finishedAt"]) + RESTARTED_WITHIN if is_engine and ended.get("finishedAt") else None


def not_restarted(pod: Object, container: Object) -> Finding:
    code = last_exit(container).get("exitCode")
    headline = f"{name_of(pod)}: engine exited with code {code}, and node {node_of(pod)} does not restart it"
    fix = "delete the pod; if that kubelet is 1.35.0 to 1.35.3, which have this bug, upgrade it"
    return Finding(Level.STUCK, reasons.NOT_RESTARTED, headline, fix=fix)


def error_line(log: str) -> str:
    """The line that best says what went wrong, from the end of a log."""
    lines = [_LOG_PREFIX.sub("", line) for line in _COLOUR.sub("", log).splitlines()]
    lines = [line for line in lines if line.strip()]
    # Indented lines are a traceback's source code.
    errors = [line for line in lines if _ERROR.search(line) and not line[0].isspace()]
    specific = [line for line in errors if not _POINTER.search(line)]
    line = (specific or errors or lines or [""])[-1]
    # llama.cpp says why it cannot read a file before it says that it failed, and without the word "error".
    causes = _GGUF_READER.findall("\n".join(lines)) if "failed to load model" in line else []
    return str(causes[-1] if causes else line).strip()


def exit_finding(pod: Object, container: Object, member: MemberState | None) -> Finding:
    """For a container that has ended and is not ready again."""
    ended = last_exit(container)
    name, subject = container["name"], f"{name_of(pod)}: {container['name']}"
    member = member if name == names.ENGINE else None
    looping = _never_came_up(pod, container)
    if name == names.ENGINE and _ended_with_its_group(pod, ended, member):
        cause = member.restart_cause if member else ""
        return Finding(Level.TROUBLE, reasons.GROUP_RESTARTED, f"{subject} restarts with its group", cause)
    if member and _was_asked_for(ended, member):
        if looping:
            headline = f"{subject} keeps being restarted by its sidecar"
            fix = "if the model only loads slowly, raise spec.health.startupTimeout"
            return Finding(
                Level.STUCK, reasons.CRASH_LOOP, headline, member.restart_cause, fix, volatile=True
            )
        return _restart(pod, member)

    looping |= (container["state"].get("waiting") or {}).get("reason") == "CrashLoopBackOff"
    level = Level.STUCK if looping else Level.TROUBLE
    if ended.get("reason") == "OOMKilled":
        return _out_of_memory(pod, name, level)
    detail = error_line(ended.get("message", ""))
    if member and not _ERROR.search(detail):
        detail = member.detail or detail
    fix = f"see kubectl logs -n {pod['metadata']['namespace']} {name_of(pod)} -c {name} --previous"
    if name == names.ENGINE and _POINTER.search(detail) and _streams_its_model(pod):
        fix = f"its stream from the bucket may have been cut (with spec.model.cache it is downloaded); {fix}"
    headline = f"{subject} {'keeps exiting' if looping else 'exited'} with code {ended.get('exitCode')}"
    reason = reasons.ENGINE_EXITED if name == names.ENGINE else reasons.CONTAINER_EXITED
    reason = reasons.CRASH_LOOP if looping else reason
    return Finding(level, reason, headline, detail, fix, volatile=True, fix_needs_pod=True)


def past_exits(pod: Object, containers: list[Object], member: MemberState | None) -> list[Finding]:
    """What happened to a pod that is healthy again. It may have happened while no operator ran."""
    found = [_restart(pod, member)] if member and member.restarts else []
    for container in containers:
        # Not the state of now, which for an init container is its good end.
        ended, name = (container.get("lastState") or {}).get("terminated"), container["name"]
        if not ended or not container.get("restartCount"):
            continue
        if ended.get("reason") == "OOMKilled":
            found.append(_out_of_memory(pod, name, Level.TROUBLE))
        elif not (member and name == names.ENGINE and _was_asked_for(ended, member)):
            headline = (
                f"{name_of(pod)}: {name} exited with code {ended.get('exitCode')} "
                f"and was restarted (restart {container['restartCount']})"
            )
            detail = error_line(ended.get("message", ""))
            found.append(Finding(Level.TROUBLE, reasons.CONTAINER_RESTARTED, headline, detail))
    return found


def _restart(pod: Object, member: MemberState) -> Finding:
    headline = f"{name_of(pod)}: engine restarted by its sidecar (restart {member.restarts})"
    return Finding(Level.TROUBLE, reasons.ENGINE_RESTARTED, headline, member.restart_cause)


def _streams_its_model(pod: Object) -> bool:
    return any(each["name"] == names.CHECK_BUCKET for each in status_of(pod).get("initContainerStatuses", ()))


def _was_told_to_stop(ended: Object) -> bool:
    return ended.get("exitCode") in _ON_SIGNAL and ended.get("reason") != "OOMKilled"


def _was_asked_for(ended: Object, member: MemberState) -> bool:
    return member.restarts > 0 and _was_told_to_stop(ended)


def _ended_with_its_group(pod: Object, ended: Object, member: MemberState | None) -> bool:
    """No router reports on a worker, whose sidecar restarts its engine for no other cause."""
    if member:
        return _was_asked_for(ended, member) and bool(_FOR_ITS_GROUP.match(member.restart_cause))
    return is_worker(pod) and _was_told_to_stop(ended)


def _never_came_up(pod: Object, container: Object) -> bool:
    """Two exits, and no readiness in the last run. The kubelet's back-off misses a loop of long loads."""
    exits = container.get("restartCount", 0) + ("running" not in container["state"])
    unready_since = condition(pod, "Ready").get("lastTransitionTime") or ""
    return bool(exits >= 2 and unready_since <= (last_exit(container).get("startedAt") or ""))


def _out_of_memory(pod: Object, container: str, level: Level) -> Finding:
    specs = [*pod["spec"].get("initContainers", ()), *pod["spec"]["containers"]]
    resources = next((spec.get("resources") or {} for spec in specs if spec["name"] == container), {})
    limit = (resources.get("limits") or {}).get("memory")
    cause = f"its limit is {limit}" if limit else "it has no limit, so its node ran out"
    headline = f"{name_of(pod)}: {container} ran out of memory (OOMKilled, {cause})"
    return Finding(level, reasons.OOM_KILLED, headline, fix=f"raise {_memory_field(pod, container)}")


def _memory_field(pod: Object, container: str) -> str:
    if container == names.ENGINE:
        return f"the memory in spec.{role_of(pod)}.resources"
    return f"its memory in spec.{role_of(pod)}.podTemplate"
