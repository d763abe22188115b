"""Streams requests through a service whose pods get random faults. Exits with 1 if a target is missed."""

import argparse
import contextlib
import itertools
import json
import random
import shutil
import signal
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait

from bench.soak import clients, faults, node_faults, record, rollouts
from bench.soak.faults import NAME, FaultInjector
from bench.soak.node_faults import NodeFaultInjector
from bench.soak.router_logs import RouterLogs
from sandbox import images
from sandbox.cluster import choice
from sandbox.cluster.kubectl import Object
from sandbox.cluster.namespace import Namespace
from sandbox.cluster.operator import Operator
from sandbox.install import vllm
from sandbox.process import CHECKOUT, SandboxError, say

_CLIENTS = 56
_STREAMS_PER_MINUTE = 2000  # at least. On a slower machine the faults go on for longer
_MAX_OVERTIME = 3  # times the length that was asked for
_ROUND_SECONDS = 120  # of faults in pods, between two rollouts
_ROUND_SECONDS_WITH_NODES = 40  # between two faults of a node
_SHORT_DRAINS = 2  # the first one's pods may not have read the new drainTimeout yet
# The two lanes run side by side, each with one fault at a time.
_LANES = (
    [(kind, "decode") for kind in (*faults.ENGINE_FAULTS, faults.DELETE, faults.DELETE)],
    [(kind, "prefill") for kind in (*faults.ENGINE_FAULTS, faults.KILL_SIDECAR, faults.DELETE, faults.DELETE)]
    + [(faults.DELETE_ROUTER, "router")] * 2,
)


def _service() -> Object:
    pace = {"token_seconds": 0.05, "prefill_seconds": 0.0001}
    variables = {"SIMULATOR_FAULTS": json.dumps(pace), "SIMULATOR_CONTROL_PORT": str(faults.CONTROL_PORT)}
    spec = {
        "model": {"uri": "hf://simulated/soak", "name": clients.MODEL},
        "engine": {
            "version": vllm.VERSION,
            "image": images.SIMULATOR,
            "env": [{"name": name, "value": value} for name, value in variables.items()],
        },
        "gpu": {"vendor": "none"},
        "prefill": {"replicas": 2},
        "decode": {"replicas": 3},
        "router": {"replicas": 2},
        "health": {"stallTimeout": "5s", "restartAfter": "12s"},
    }
    kind = {"apiVersion": "serving.tandem.dev/v1alpha1", "kind": "InferenceService"}
    return {**kind, "metadata": {"name": NAME}, "spec": spec}


class _Lane:
    def __init__(
        self, namespace: Namespace, injector: FaultInjector, deck: Sequence[tuple[str, str]], seed: int
    ) -> None:
        self._namespace, self._injector = namespace, injector
        self._chance = chance = random.Random(f"{seed} {deck}")
        self._draws = (draw for _ in itertools.count() for draw in chance.sample(deck, len(deck)))

    def run(self, until: float, stop: threading.Event) -> Iterator[record.Fault]:
        for kind, role in self._draws:
            if stop.wait(self._chance.uniform(1, 6)) or time.monotonic() > until:
                return
            pods = self._namespace.pods(NAME, role)
            self._chance.shuffle(pods)
            # Renewing the most restarted pod keeps the kubelet's back-off short, and so the faults many.
            pick = max if kind == faults.DELETE else min
            pod = pick(pods, key=lambda each: self._injector.restarts.get(each, 0))
            say(f"{kind}: {pod}")
            yield self._injector.inject(kind, role, pod)


def _soak(
    namespace: Namespace, logs: RouterLogs, minutes: float, seed: int
) -> tuple[record.Summary, list[record.Fault]]:
    load = clients.Clients(namespace.deploy(_service()), seed)
    injector = FaultInjector(namespace, load)
    lanes = [_Lane(namespace, injector, deck, seed) for deck in _LANES]
    if len(namespace.cluster.nodes()) > 1:
        round_seconds, nodes = _ROUND_SECONDS_WITH_NODES, NodeFaultInjector(namespace, injector, seed)
        between_rounds = (nodes.inject(kind) for kind in itertools.cycle(node_faults.KINDS))
    else:
        round_seconds = min(_ROUND_SECONDS, int(minutes * 60))
        between_rounds = (rollouts.inject(namespace, rollouts.NEW_WEIGHTS) for _ in itertools.count())
    began, least = time.monotonic(), int(minutes * _STREAMS_PER_MINUTE)
    pool = ThreadPoolExecutor(_CLIENTS + len(_LANES))
    inflicted: list[record.Fault] = []

    def goes_on() -> bool:
        share = (time.monotonic() - began) / (minutes * 60)
        return share < 1 or (len(load.ended) < least and share < _MAX_OVERTIME)

    def finish(*work: Iterator[record.Fault]) -> None:
        running = [pool.submit(inflicted.extend, each) for each in work]
        while wait(running, timeout=1).not_done:
            injector.count_restarts()
            logs.follow_new_pods()
        for each in running:
            each.result()

    try:
        users = [pool.submit(load.run_one, f"c{number}") for number in range(_CLIENTS)]
        while goes_on():
            until = time.monotonic() + round_seconds
            finish(*(lane.run(until, load.stop) for lane in lanes))
            finish(itertools.islice(between_rounds, 1))  # alone, so that each failure has one possible cause
        rollouts.shorten_drain(namespace)
        finish(rollouts.inject(namespace, rollouts.SHORT_DRAIN) for _ in range(_SHORT_DRAINS))
    finally:
        load.stop.set()
        pool.shutdown(wait=False)
    for user in users:
        user.result()
    injector.count_restarts()
    rollbacks = [event["message"] for event in namespace.events(NAME) if event["reason"] == "RolledBack"]
    summary = record.summarise(load.ended, inflicted, injector.restarts, logs.lines(), rollbacks, least)
    return summary, inflicted


def main() -> int:
    cli = argparse.ArgumentParser(prog="python -m bench.soak", description=__doc__)
    cli.add_argument("--minutes", type=float, default=10, help="of faults (default: 10)")
    cli.add_argument("--seed", type=int, default=1, help="of the prompts and the faults (default: 1)")
    cli.add_argument("--nodes", type=int, default=1, help="with 3, nodes are lost and drained too")
    args = cli.parse_args()
    if not args.minutes >= 0.1:
        cli.error("--minutes must be at least 0.1")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    out = CHECKOUT / "build/soak"
    shutil.rmtree(out, ignore_errors=True)
    out.mkdir(parents=True)
    with (
        choice.temporary("soak", args.nodes) as cluster,
        contextlib.closing(Namespace(cluster, "default")) as namespace,
        contextlib.closing(RouterLogs(namespace, out)) as logs,
    ):
        cluster.load("simulator")
        Operator(cluster).install()
        summary, inflicted = _soak(namespace, logs, args.minutes, args.seed)
        (out / "cluster.log").write_text(namespace.diagnostics())
    (out / "results.md").write_text(table := record.markdown(summary, inflicted))
    print(table)
    say(f"Every target is met. See {out}" if summary.met else f"A target is missed. See {out}")
    return int(not summary.met)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except SandboxError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)
