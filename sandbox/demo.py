"""`make demo` and `make up`: an example manifest, served by a real engine."""

import contextlib
import itertools
import json
import shlex
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from signal import SIGKILL, SIGSTOP

import httpx
import yaml

from sandbox import process
from sandbox.cluster import choice
from sandbox.cluster.base import PUBLISHED_NODE_PORT
from sandbox.cluster.kubectl import Object
from sandbox.cluster.namespace import Namespace
from sandbox.cluster.operator import Operator
from sandbox.install import model, programs
from sandbox.metrics import total
from sandbox.process import CHECKOUT, SandboxError, say, wait_until

MANIFESTS = {"llamacpp": "examples/demo-llamacpp.yaml", "vllm": "examples/demo-vllm.yaml"}
QUESTION = "In one sentence, what is a tandem bicycle?"
# Its answer must last longer than it takes to kill the engine.
LONG_QUESTION = "In one paragraph, why is cycling good for you?"
_PAUSE_SECONDS = 1.5  # a longer wait for a token is shown

# What to freeze. vLLM's API server outlives a frozen EngineCore, and goes on saying that it is healthy.
_ENGINE_PROCESS = {"llamacpp": "", "vllm": "EngineCore"}


def run(engine: str, nodes: int) -> None:
    started = time.monotonic()
    with (
        choice.temporary("demo", nodes) as cluster,
        contextlib.closing(Namespace(cluster, "default")) as namespace,
    ):
        name = _deploy(namespace, engine)
        url = namespace.service_url(name)
        if engine == "vllm":
            _ask_and_show_transfer(namespace, name, url)
        else:
            _ask_and_show_slot(namespace, name, url)
        _show(namespace, "get", "tdm")
        _kill_in_mid_sentence(namespace, name, url)
        _freeze_and_recover(namespace, name)
        _ask(url)
    say(f"Done in {time.monotonic() - started:.0f} s. `make up` keeps such a cluster for you to try")


def up(cluster_name: str, engine: str, nodes: int) -> None:
    cluster = choice.choose(cluster_name)
    was_up = cluster.is_up()
    try:
        cluster.up(nodes=nodes)
        with contextlib.closing(Namespace(cluster, "default")) as namespace:
            _publish(namespace, _deploy(namespace, engine))
    except BaseException:
        if not was_up:
            cluster.down()
        raise
    tools = f"{programs.clients()}:{Path(sys.executable).parent}"
    (cluster.state / "env").write_text(
        f"export KUBECONFIG={shlex.quote(str(cluster.kubeconfig))} TANDEM_URL={cluster.published_url}\n"
        f'export PATH={shlex.quote(tools)}:"$PATH"\n'
    )
    body = {"model": model.NAME, "prompt": "A tandem is", "max_tokens": 20}
    print(f"""
The cluster is up until `make down`. Try:

    . {shlex.quote(str(cluster.state / "env"))}
    kubectl get tdm
    curl $TANDEM_URL/v1/completions -H 'Content-Type: application/json' \\
      -d '{json.dumps(body)}'
""")


def _deploy(namespace: Namespace, engine: str) -> str:
    namespace.cluster.load(engine)
    say("helm install tandem charts/tandem")
    Operator(namespace.cluster).install()
    manifest = CHECKOUT / MANIFESTS[engine]
    name = str(yaml.safe_load(manifest.read_text())["metadata"]["name"])
    say(f"kubectl apply -f {MANIFESTS[engine]}")
    print(manifest.read_text(), namespace("apply", "-f", manifest), sep="\n", end="", flush=True)
    _follow(namespace, name, until_ready=True)
    return name


def _follow(namespace: Namespace, name: str, *, until_ready: bool) -> None:
    """Print what the Ready condition says each time that it changes."""
    started, shown = time.monotonic(), set()

    def reached() -> bool:
        ready = namespace.condition(name, "Ready")
        finding = ready.get("message", "").partition("\n")[0]
        line = f"Ready={ready.get('status')} {ready.get('reason')}: {finding}"
        if ready and line not in shown:
            shown.add(line)
            print(f"  {time.monotonic() - started:4.0f} s  {line}", flush=True)
        return ready.get("status") == str(until_ready)

    try:
        wait_until(reached, f"{name} to have Ready={until_ready}", timeout=600)
    except SandboxError as error:
        raise SandboxError(f"{error}\n{namespace.diagnostics()}") from None


def _publish(namespace: Namespace, name: str) -> None:
    spec = namespace.get("service", name)["spec"]
    port = {"port": 8000, "targetPort": spec["ports"][0]["targetPort"], "nodePort": PUBLISHED_NODE_PORT}
    published: Object = {"apiVersion": "v1", "kind": "Service", "metadata": {"name": "sandbox-published"}}
    namespace.apply(published | {"spec": {"type": "NodePort", "selector": spec["selector"], "ports": [port]}})
    _wait_routed(namespace.cluster.published_url)


def _wait_routed(url: str) -> None:
    """kube-proxy learns of a Service's endpoints a moment after they are ready."""

    def answers() -> bool:
        with contextlib.suppress(httpx.TransportError):
            return httpx.get(f"{url}/v1/models", trust_env=False).is_success
        return False

    wait_until(answers, "the Service to answer")


def _events(url: str, question: str, most_tokens: int) -> Iterator[Object]:
    _wait_routed(url)
    say(f"POST /v1/chat/completions: {question}")
    body = {"model": model.NAME, "messages": [{"role": "user", "content": question}]}
    options = {"max_tokens": most_tokens, "temperature": 0, "stream": True}
    with httpx.stream(
        "POST", f"{url}/v1/chat/completions", json=body | options, timeout=120, trust_env=False
    ) as response:
        if not response.is_success:
            raise SandboxError(f"the Service answered {response.status_code}: {response.read().decode()}")
        for line in response.iter_lines():
            if line.startswith("data: {"):
                event: Object = json.loads(line.removeprefix("data: "))
                if "error" in event:
                    raise SandboxError(f"the stream ended in an error: {event['error']}")
                yield event


def _text(event: Object) -> str:
    return "".join(part["delta"].get("content") or "" for part in event["choices"])


def _ask(url: str) -> Object:
    """Prints the answer, and returns its last event."""
    for event in _events(url, QUESTION, 48):
        print(_text(event), end="", flush=True)
    print(flush=True)
    return event


def _ask_and_show_slot(namespace: Namespace, name: str, url: str) -> None:
    say(f"KVTransfer: {namespace.condition(name, 'KVTransfer')['message']}")
    timings = _ask(url)["timings"]
    cached, own = timings["cache_n"], timings["prompt_n"]
    if own != 1:
        raise SandboxError(f"decode computed {own} tokens of the prompt itself\n{namespace.diagnostics()}")
    say(
        f"Decode skipped the prompt. By llama.cpp's own count, it found {cached} of the {cached + own} "
        f"tokens in the slot from prefill (cache_n={cached}), and computed only the last (prompt_n={own})"
    )


def _ask_and_show_transfer(namespace: Namespace, name: str, url: str) -> None:
    (decode,) = namespace.pods(name, "decode")
    admin = namespace.pod_url(decode, 8001)

    def moved() -> tuple[float, float]:
        text = _metrics(admin)
        tokens = total(text, "vllm:prompt_tokens_by_source_total", source="external_kv_transfer")
        return tokens, total(text, "vllm:nixl_bytes_transferred_sum")

    before = moved()  # Tandem's own proof of the KV path is in these counters already
    _ask(url)
    wait_until(lambda: all(map(float.__gt__, moved(), before)), "decode to count a transfer", timeout=60)
    tokens, size = map(float.__sub__, moved(), before)
    say(f"NIXL moved the KV cache of {tokens:,.0f} prompt tokens, {size:,.0f} bytes, from prefill to decode")


def _kill_in_mid_sentence(namespace: Namespace, name: str, url: str) -> None:
    (pod,) = namespace.pods(name, "decode")
    say(f"A few words into the next answer, the engine in {pod} gets SIGKILL")
    pieces = filter(None, map(_text, _events(url, LONG_QUESTION, 400)))
    print(*itertools.islice(pieces, 5), sep="", end="", flush=True)
    with ThreadPoolExecutor(1) as killer:
        killed, last = killer.submit(namespace.signal, pod, SIGKILL), time.monotonic()
        for piece in pieces:
            pause, last = time.monotonic() - last, time.monotonic()
            print(
                f" [{pause:.0f} s pass]" if pause > _PAUSE_SECONDS else "", piece, sep="", end="", flush=True
            )
        killed.result()
    print(flush=True)

    routers = (namespace.pod_url(router, 8001) for router in namespace.pods(name, "router"))
    if not any(total(_metrics(admin), "tandem_router_streams_resumed_total") for admin in routers):
        raise SandboxError(f"no router has resumed a stream\n{namespace.diagnostics()}")
    say("The router kept the stream open, and the restarted engine went on where the dead one had stopped")

    def is_back() -> bool:
        engine = namespace.container(pod)
        return bool(engine["restartCount"] and engine["ready"])

    wait_until(is_back, "the kubelet to report the restart")
    namespace.wait_condition(name, "Ready")


def _metrics(admin: str) -> str:
    return httpx.get(f"{admin}/metrics", timeout=30, trust_env=False).text


def freeze(namespace: Namespace, name: str) -> None:
    pods = namespace.pods(name, "decode")
    if not pods:
        raise SandboxError(f"the service {name!r} has no decode pod in the namespace {namespace.namespace}")
    engine = namespace.get("tdm", name)["status"]["engineType"]
    say(f"Freezing the engine in {pods[0]} with SIGSTOP")
    namespace.signal(pods[0], SIGSTOP, process=_ENGINE_PROCESS.get(engine, ""))


def _freeze_and_recover(namespace: Namespace, name: str) -> None:
    freeze(namespace, name)
    _follow(namespace, name, until_ready=False)
    say("Tandem has found it, and taken it out of rotation. Next it restarts the engine's container")
    _follow(namespace, name, until_ready=True)
    _show(namespace, "get", "pods")
    _show(namespace, "events", "--for", f"tdm/{name}")
    say(f"tandem status {name}")
    print(process.run(sys.executable, "-m", "tandem", "status", name, env=namespace.env), end="", flush=True)


def _show(namespace: Namespace, *arguments: str) -> None:
    say(shlex.join(("kubectl", *arguments)))
    print(namespace(*arguments), end="", flush=True)
