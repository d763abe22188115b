"""Routers and sidecars as real processes on loopback, in front of simulated or real engines."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path

import httpx

from tests.support.simulator import Simulator, expected_text, metric

TIMEOUT = 60
# Building a client's TLS context takes longer than most of these requests.
http = httpx.Client(timeout=TIMEOUT, trust_env=False, limits=httpx.Limits(max_keepalive_connections=0))


def until(condition, what="the condition"):
    deadline = time.monotonic() + TIMEOUT
    while not (result := condition()):
        assert time.monotonic() < deadline, f"{what} did not come about"
        time.sleep(0.03)
    return result


def stays_ready_until(sidecar, done):
    boot = sidecar.state()["boot"]

    def check():
        state = sidecar.state()
        assert (state["phase"], state["boot"], state["restarts"]) == ("ready", boot, 0)
        return done()

    until(check)


def reserve_two_ports(host, stack):
    """A port and the next. Bound but not listening, they are kept from other tests."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    while True:
        first, second = (stack.enter_context(socket.socket(family)) for _ in range(2))
        try:
            first.bind((host, 0))
            port = first.getsockname()[1]
            second.bind((host, port + 1))
        except (OSError, OverflowError):
            continue
        for holder in (first, second):
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            if sys.platform != "linux":  # elsewhere the server could not bind beside it
                holder.close()
        return port


class Process:
    """A `tandem router` or `tandem sidecar`."""

    def __init__(self, stack, folder, name, host="127.0.0.1"):
        self.name, self.host = name, host
        self.port = reserve_two_ports(host, stack)
        written = f"[{host}]" if ":" in host else host
        self.address = f"{written}:{self.port}"
        self.url, self.admin = f"http://{self.address}", f"http://{written}:{self.port + 1}"
        self.run_dir = folder / name
        self.run_dir.mkdir()
        self.argv = []
        self.process = None
        self.engine = None
        stack.callback(self.kill)

    def start(self):
        with (self.run_dir / "log").open("ab") as log:
            argv = [sys.executable, "-m", "tandem", *map(str, self.argv), "--listen", self.address]
            self.process = subprocess.Popen([*argv, "--pod", self.name], stdout=log, stderr=log)

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    def pause(self):
        os.kill(self.process.pid, signal.SIGSTOP)

    def resume(self):
        os.kill(self.process.pid, signal.SIGCONT)

    def log(self):
        return (self.run_dir / "log").read_text()

    def state(self):
        try:
            return http.get(f"{self.admin}/state").json()
        except httpx.TransportError:
            assert self.process.poll() is None, self.log()
            return {}

    def metric(self, name, **labels):
        try:
            return metric(http.get(f"{self.admin}/metrics").text, name, **labels)
        except KeyError:
            return 0

    def handoffs(self, outcome):
        return self.metric("tandem_sidecar_handoffs_total", outcome=outcome)

    def verdicts(self):
        return {pair["prefill"]: pair["verdict"] for pair in self.state().get("pairs", [])}

    def await_phase(self, phase):
        until(lambda: self.state().get("phase") == phase, f"{self.name} being {phase}")

    def sees(self, member, phase):
        """As a router."""
        views = self.state().get("members", [])
        return any(
            v["address"] == member.address and v["reachable"] and v["state"]["phase"] == phase for v in views
        )

    def await_speeds(self):
        """As a router. It learns speeds on a tick, which has surely come by a pod's third timed report."""
        reports = defaultdict(set)  # they differ, since timings fade

        def has_three():
            for view in self.state()["members"]:
                if tokens := view["state"]["prompts"]["timedTokens"]:
                    reports[view["address"]].add(tokens)
            return any(len(seen) >= 3 for seen in reports.values())

        until(has_three, f"{self.name} knowing a pod's speed")

    @property
    def marked(self):
        return (self.run_dir / "restart").exists()

    def drain(self):
        subprocess.run([sys.executable, "-m", "tandem", "drain", "--run-dir", self.run_dir], check=True)

    def post(self, body, path="/v1/completions", headers=None):
        return http.post(self.url + path, json=body, headers=headers)

    def stream(self, body, path="/v1/completions", headers=None):
        return http.stream("POST", self.url + path, json=body | {"stream": True}, headers=headers)

    def complete(self, prompt, tokens=4, *, stream=False, headers=None):
        """Asks a simulated engine, and checks that the text is right."""
        answer = self.post({"prompt": prompt, "max_tokens": tokens, "stream": stream}, headers=headers)
        assert answer.status_code == 200, answer.text
        assert text_of(answer) == expected_text(prompt, tokens)
        return answer

    def send_and_stay(self, body, path="/v1/completions", headers=""):
        """A client that says nothing more, until the socket that this returns is closed."""
        data = json.dumps(body)
        client = socket.create_connection((self.host, self.port), TIMEOUT)
        head = f"POST {path} HTTP/1.1\r\nhost: x\r\ncontent-type: application/json\r\n{headers}"
        client.sendall(f"{head}content-length: {len(data)}\r\n\r\n{data}".encode())
        return client


def events_of(text):
    return [line[6:] for line in text.splitlines() if line.startswith("data: ")]


def text_of(answer):
    if not answer.headers["content-type"].startswith("text/event-stream"):
        return answer.json()["choices"][0]["text"]
    *events, last = events_of(answer.text)
    assert last == "[DONE]", last
    return "".join(choice["text"] for event in events for choice in json.loads(event)["choices"])


class Rig(ExitStack):
    """One service. Add its parts, then `start()`."""

    def __init__(self, folder: Path):
        super().__init__()
        self.folder = folder
        self.sidecars, self.routers = [], []
        self.settings_file = folder / "settings.json"
        self.settings = {"alwaysHandOff": True}  # or a busy machine would decide which requests do
        self.configure()

    def configure(self, **settings):
        self.settings |= settings
        self.replace(self.settings_file, json.dumps(self.settings))

    @staticmethod
    def replace(path, text):
        path.with_suffix(".new").write_text(text)
        path.with_suffix(".new").replace(path)

    def sidecar(self, upstream, *flags, role="decode", engine="vllm", host="127.0.0.1"):
        sidecar = Process(self, self.folder, f"{role}-{len(self.sidecars)}", host)
        sidecar.role = role
        sidecar.argv = ["sidecar", "--engine", engine, "--role", role, "--upstream", upstream]
        sidecar.argv += ["--run-dir", sidecar.run_dir, "--service-uid", "uid", *flags]
        self.sidecars.append(sidecar)
        return sidecar

    def pod(self, role=None, *flags, engine_flags=(), lease=30, host="127.0.0.1", env=None, **faults):
        """A simulated engine and its sidecar. With no role, it has no KV connector."""
        engine = Simulator(*engine_flags, role=role, lease=lease, host=host, env=env, **faults)
        self.callback(engine.close)
        sidecar = self.sidecar(
            engine.address, "--lease", f"{lease}s", *flags, role=role or "decode", host=host
        )
        sidecar.engine = engine
        return sidecar

    def router(self, *flags, host="127.0.0.1"):
        router = Process(self, self.folder, f"router-{len(self.routers)}", host)
        router.argv = ["router", "--service-uid", "uid", *flags]
        self.routers.append(router)
        return router

    def start(self, *, wait=True):
        members = ",".join(sidecar.address for sidecar in self.sidecars)
        for part in (*self.sidecars, *self.routers):
            if part.engine:
                part.engine.start(wait=False)
            part.argv[1:1] = ["--members", members, "--settings", self.settings_file]
            part.argv += ["--prefill-service", "qwen-prefill.ns.svc"]
            part.start()
        if wait:
            self.settle()

    def settle(self):
        """Until every engine is ready and proven, and every router knows it."""
        for sidecar in self.sidecars:
            sidecar.await_phase("ready")
        until(lambda: self._proven([sidecar.state() for sidecar in self.sidecars]), "the proofs")
        for router in self.routers:
            until(lambda r=router: all(r.sees(sidecar, "ready") for sidecar in self.sidecars), "discovery")
            until(lambda r=router: self._proven([view["state"] for view in r.state()["members"]]))

    @staticmethod
    def _proven(states):
        both = {s["kvKey"] for s in states if s["role"] == "prefill"}
        both &= {s["kvKey"] for s in states if s["role"] == "decode"}
        proven = set()
        for state in states:
            for pair in state["pairs"]:
                if pair["verdict"] == "proven":
                    proven |= {state["boot"], pair["boot"]}
        return all(state["boot"] in proven for state in states if state["kvKey"] in both)
