"""The operator's pure half, pass by pass in virtual time, on pods whose states a test sets."""

from dataclasses import replace
from datetime import UTC, datetime

from tandem.api.status import Status
from tandem.kube.objects import condition, identity, name_of, role_of
from tandem.plan import history
from tandem.plan.decide import decide
from tandem.plan.observe.routers import RouterReports
from tandem.plan.observe.snapshot import Snapshot
from tandem.render.shared import stored_settings
from tandem.state import CanaryTraffic, MemberState, MemberView, Pair, RouterState
from tests.support.rendering import IMAGE, manifest, pods_of

START = 1_900_000_000
EXITED = {"terminated": {"exitCode": 1, "message": "ValueError: bad"}}
TROUBLES = {
    "loading": {"state": {"running": {}}},
    "crashing": {"state": {"waiting": {"reason": "CrashLoopBackOff"}}, "lastState": EXITED},
    "hung": {"state": {"running": {}}, "lastState": {"terminated": {"exitCode": 137}}, "restartCount": 1},
    "unpullable": {"state": {"waiting": {"reason": "ErrImagePull", "message": "503"}}},
}
UNSCHEDULED = {
    "unschedulable": ("Unschedulable", "0/1 nodes are available: 1 Insufficient nvidia.com/gpu."),
    "misfit": ("Unschedulable", "0/1 nodes are available: 1 node(s) didn't match Pod's node selector."),
    "unclaimed": ("Unschedulable", "0/1 nodes are available: 1 cannot allocate all claims."),
    "untried": ("Unschedulable", "pod group is not ready, 2 Pending, 2 minAvailable"),
    "kueued": ("SchedulingGated", "Scheduling is blocked due to non-empty scheduling gates"),
    "gated": ("SchedulingGated", "Scheduling is blocked due to non-empty scheduling gates"),
}
GATES = {"gated": "example.com/quota", "kueued": "kueue.x-k8s.io/admission"}


def node(name, unready_since=None, labels=None, gpus=8, **spec):
    ready = {"type": "Ready", "status": "Unknown" if unready_since else "True"}
    ready["lastTransitionTime"] = stamp(unready_since or START)
    allocatable = {"cpu": "64", "memory": "1Ti", "ephemeral-storage": "1Ti", "nvidia.com/gpu": str(gpus)}
    status = {"conditions": [ready], "allocatable": allocatable}
    return {"metadata": {"name": name, "labels": labels}, "spec": spec, "status": status}


def stamp(seconds):
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


class PlannedService:
    """Pods appear and vanish at once, in the state that `new_pod_state` gives a new one."""

    restart_cause, capabilities = "no progress for 150s", ()

    def __init__(self, **spec):
        self.spec, self.status, self.children, self.now = spec, {}, [], START
        self.new_pod_state, self.states, self.verdict, self.has_reports = "ready", {}, "proven", True
        self.other_routers, self.first, self.routers_are_rolling = [], set(), False
        self.nodes, self.new_pod_node, self.places, self.births = None, "node", {}, {}
        self.changes = {}  # by pod name: a function that alters the pod
        self.lingering, self.events = [], []  # pods that no workload counts, and pods' Events
        self.router, self.unready_routers, self.ejected = {}, {}, {}
        self.annotations, self.traffic, self.adapters, self.routers_read_settings = {}, None, {}, True
        self.history, self.posted = [], []
        self.wait(0)
        self.first = {name_of(pod) for pod in self.pods()}

    def edit(self, new_pod_state, **spec):
        self.new_pod_state, self.spec = new_pod_state, self.spec | spec
        return self.wait(1)

    def wait(self, seconds):
        self.now += seconds
        for _ in range(12):
            before = self.status, self.children
            self._pass()
            if before == (self.status, self.children):
                return self
        raise AssertionError("it does not come to rest")

    def reason(self, kind="Stalled"):
        return condition({"status": self.status}, kind).get("reason")

    def message(self, kind="Ready"):
        return condition({"status": self.status}, kind).get("message", "")

    @property
    def warnings(self):
        return "\n".join(self.status.get("warnings", ()))

    @property
    def new_engines(self):
        return self.engines - self.first

    @property
    def failure(self):
        return self.status.get("rollout", {}).get("failure", {}).get("reason")

    @property
    def engines(self):
        return {name_of(pod) for pod in self.pods() if role_of(pod) != "router"}

    @property
    def old_engines(self):
        return self.engines & self.first

    @property
    def settings(self):
        return stored_settings(self.children)

    @property
    def resource(self):
        metadata = {"namespace": "ns", "uid": "u", "generation": 1, "annotations": self.annotations}
        return manifest(metadata, **self.spec) | {"status": self.status}

    def budget(self, role):
        (found,) = (c for c in self.children if c["kind"] == "PodDisruptionBudget" and role_of(c) == role)
        return found["spec"]["maxUnavailable"]

    def pods(self):
        made = []
        for child in self.children:
            for pod in pods_of([child]):
                copies = range(child["spec"]["replicas"]) if child["kind"] == "Deployment" else [""]
                made += [self._pod(pod, f"{name_of(pod)}{'' if n == '' else f'-{n}'}") for n in copies]
        self.states = {name_of(pod): self.states[name_of(pod)] for pod in made}
        self.places, self.births = (
            {name: kept[name] for name in self.states} for kept in (self.places, self.births)
        )
        for pod in made:
            self.changes.get(name_of(pod), lambda _: None)(pod)
        return [pod for pod in made if self.states[name_of(pod)][0] != "refused"]

    def _workloads(self):
        """Those with something to report."""
        refused = {name.rpartition("-")[0] for name, (state, _) in self.states.items() if state == "refused"}
        status = {"conditions": [{"type": "ReplicaFailure", "status": "True", "message": "exceeded quota"}]}
        workloads = [child for child in self.children if child["kind"] == "Deployment"]
        routers = [child for child in workloads if role_of(child) == "router" and self.routers_are_rolling]
        return [
            *(child | {"status": status} for child in workloads if name_of(child) in refused),
            *(child | {"metadata": child["metadata"] | {"generation": 2}} for child in routers),
        ]

    def _pod(self, template, name):
        state, since = self.states.setdefault(
            name, ("ready" if role_of(template) == "router" else self.new_pod_state, self.now)
        )
        place, born = self.places.setdefault(name, self.new_pod_node), self.births.setdefault(name, self.now)
        own = {"name": name, "namespace": "ns", "uid": name, "creationTimestamp": stamp(born)}
        pod = {"metadata": template["metadata"] | own}
        if state in UNSCHEDULED:
            reason, message = UNSCHEDULED[state]
            unscheduled = {"type": "PodScheduled", "status": "False", "reason": reason, "message": message}
            return pod | {
                "spec": template["spec"]
                | ({"schedulingGates": [{"name": GATES[state]}]} if state in GATES else {}),
                "status": {"conditions": [unscheduled | {"lastTransitionTime": stamp(since)}]},
            }
        ready = {"type": "Ready", "status": str(state == "ready"), "lastTransitionTime": stamp(since)}
        engine = {"name": "engine", "ready": state == "ready"} | TROUBLES.get(state, TROUBLES["loading"])
        started = stamp(START if state in ("recently_ready", "lost") else born)
        # The node controller clears Ready, and leaves the rest.
        inner = {"type": "ContainersReady", "status": str(state in ("ready", "lost"))}
        status = {"conditions": [ready, inner], "containerStatuses": [engine], "startTime": started}
        return pod | {"spec": template["spec"] | {"nodeName": place}, "status": status}

    def reports(self):
        ready = [pod for pod in self.pods() if self.states[name_of(pod)][0] == "ready"]

        def member(pod):
            key = pod["metadata"]["labels"].get("tandem.dev/kv-key")
            peers = [p for p in ready if role_of(p) == "prefill" and key in p["metadata"]["labels"].values()]
            verdict = "proven" if name_of(pod) in self.first else self.verdict
            pairs = tuple(Pair(name_of(p), "boot", verdict, "no KV moved") for p in peers)
            state = MemberState(
                pod=name_of(pod),
                boot="boot",
                phase="ready",
                pairs=pairs,
                capabilities=self.capabilities,
                adapters=self.adapters.get(name_of(pod)),
            )
            return MemberView("", True, state, self.ejected.get(name_of(pod), ""))

        hung = (name for name, (state, _) in self.states.items() if state == "hung")
        restarted = [
            MemberView("", True, MemberState(pod=name, restarts=1, restart_cause=self.restart_cause))
            for name in hung
        ]
        canary = self.routers_read_settings and self.settings.canary
        own = {"canary": CanaryTraffic(canary.attempt) if canary else None} | self.router
        routers = [RouterState(members=(*map(member, ready), *restarted), **own), *self.other_routers]
        return RouterReports(routers if self.has_reports else [], unready=self.unready_routers)

    def _pass(self):
        pods = self.pods()
        snapshot = replace(
            Snapshot.of(self.resource, IMAGE),
            now=self.now,
            children=self.children,
            workloads=self._workloads(),
            pods=[*pods, *self.lingering],
            pod_events=self.events,
            nodes=None if self.nodes is None else {name_of(each): each for each in self.nodes},
            reports=self.reports(),
            canary_traffic=self.traffic,
        )
        decision = decide(snapshot)
        self.requeue_after = decision.requeue_after
        assert not decision.attempt.blockers
        plan = decision.attempt.plan
        revisions = plan.rollout.spec_revisions
        entries = history.with_current(self.history, snapshot, decision.status, revisions, self.children)
        self.history = history.read({"data": {history.FILE: history.written(entries)}})
        self.posted += [event.reason for event in decision.events]
        kept = {identity(child): child for child in self.children if child not in plan.prune}
        self.children = list(
            (kept | {identity(write.wanted): write.wanted for write in plan.writes}).values()
        )
        self.status = decision.status.to_json()
        Status.model_validate(self.status)

    def lose_revisions(self):
        self.children = [child for child in self.children if child["kind"] != "ControllerRevision"]

    def turn(self, state, names):
        self.states |= dict.fromkeys(names, (state, self.now))
        return self.wait(0)
