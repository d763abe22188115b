"""Pods, prompts and snapshots for the scheduler, with no server."""

import json

from msgspec.structs import replace

from tandem.proxy.pod import Pod
from tandem.proxy.prompt.hashes import read_prompt
from tandem.proxy.router.scheduler import History, Snapshot, record_load, record_prompt, schedule
from tandem.proxy.router.table import Table
from tandem.state import MemberState, Pair, PromptWork, Settings

TEXT = "lorem ipsum " * 400
SPEED = 1000


def member(number, **state):
    made = Pod(f"192.0.2.{number}:8000")
    made.state, made.reachable = MemberState(**{"boot": f"b{number}", "phase": "ready"} | state), True
    return made


def prompt(**body):
    return read_prompt(bytearray(json.dumps(body).encode()))


def chat(*texts, system=TEXT):
    turns = [{"content": text, "role": ("user", "assistant")[n % 2]} for n, text in enumerate(texts)]
    return [{"role": "system", "content": system}, *turns]


def snapshot_of(members, decode=None, **settings):
    return Snapshot(Table(members), decode or History(), History(), Settings(**settings))


def record(snapshot, placed, decision):
    record_load(snapshot, decision)
    if placed:
        record_prompt(snapshot, placed, decision)


def place(history, members, placed):
    """A request that has ended by the time this returns."""
    snapshot = snapshot_of(members, history)
    decision = schedule(snapshot, placed)
    record(snapshot, placed, decision)
    decision.decode.load -= 1
    return decision.decode


def paired(prefills=1, decodes=1, **state):
    pairs = tuple(Pair(boot=f"b{n}", verdict="proven") for n in range(prefills))
    return [member(n, role="prefill") for n in range(prefills)], [
        member(10 + n, pairs=pairs, **state) for n in range(decodes)
    ]


def text(tokens, name="a"):
    return prompt(prompt=f"{name:>3} " * tokens)


def report(pod, queued=0, speed=SPEED, now=0.0, **state):
    pod.take_report(replace(pod.state, prompts=PromptWork(queued, 100.0 * speed, 100.0), **state), 0, now)


def timed(pods, **settings):
    for pod in pods:
        if not pod.state.prompts:
            report(pod)
    snapshot = snapshot_of(pods, **settings)
    snapshot.decode.follow(snapshot.table.decode.pods, snapshot.settings)
    snapshot.prefill.follow(snapshot.table.prefill, snapshot.settings)
    return snapshot
