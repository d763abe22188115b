"""One prefill and one decode pod. Each test leaves the service Ready for the next."""

import json
import re
import subprocess
from signal import SIGKILL, SIGSTOP

import pytest

from sandbox.process import wait_until
from tests.support import specs
from tests.support.cluster import fresh_namespace
from tests.support.commands import tandem, tandem_argv
from tests.support.simulator import SimulatorControl
from tests.support.status import wait_event, wait_reason
from tests.support.traffic import stream, wait_answer

NAME = "pair"


@pytest.fixture(scope="module")
def deployed(cluster, operator):
    with fresh_namespace(cluster, NAME) as namespace:
        engine = {"env": [{"name": "SIMULATOR_CONTROL_PORT", "value": "8300"}]}
        health = {"stallTimeout": "6s", "restartAfter": "15s"}
        namespace.apply(specs.simulated(NAME, engine=engine, health=health))
        yield namespace


@pytest.fixture
def ns(deployed):
    deployed.wait_condition(NAME, "Ready")
    return deployed


def pair_of(ns):
    return ns.pods(NAME, "prefill")[0], ns.pods(NAME, "decode")[0]


def test_ready_means_that_kv_has_moved_and_says_how_fast(ns):
    prefill, decode = pair_of(ns)

    status = ns.get("tdm", NAME)["status"]

    conditions = {each["type"]: each["status"] for each in status["conditions"]}
    assert conditions == {"Available": "True", "Ready": "True", "KVTransfer": "True"}
    pattern = rf"KV moved from {prefill} to {decode}: \d+ tokens, [\d.]+ \w+ at [\d.]+ \w+/s"
    assert re.fullmatch(pattern, ns.condition(NAME, "KVTransfer")["message"])
    for pool in (status["prefill"], status["decode"]):
        assert (pool["replicas"], pool["ready"], pool["updated"]) == (1, 1, 1)
        assert pool["currentRevision"] == pool["targetRevision"]
    wait_answer(ns.service_url(NAME))


def test_status_shows_pools_pods_and_pairs(ns):
    prefill, decode = pair_of(ns)

    text, found = tandem(ns, "status", NAME), json.loads(tandem(ns, "status", NAME, "-o", "json").stdout)

    assert (text.returncode, text.stderr) == (0, "")
    assert re.search(rf"^{prefill} +proven [\d.]+ \w+/s$", text.stdout, re.MULTILINE), text.stdout
    assert re.search(r"^decode +1/1 ", text.stdout, re.MULTILINE)
    assert [(pod["role"], pod["state"]) for pod in found["pods"]] == [
        (role, "ready") for role in ("prefill", "decode", "router")
    ]
    assert [(p["prefill"], p["decode"], p["verdict"]) for p in found["pairs"]] == [
        (prefill, decode, "proven")
    ]
    assert found["problems"] == []


def test_status_falls_back_to_a_port_forward_for_one_who_may_not_proxy(ns, tmp_path):
    ns("create", "serviceaccount", "viewer")
    ns("create", "role", "viewer", "--verb=get,list,create", "--resource=tdm,pods,pods/portforward")
    ns("create", "rolebinding", "viewer", "--role=viewer", f"--serviceaccount={ns.namespace}:viewer")
    config = json.loads(ns("config", "view", "--raw", "--minify", "-o", "json"))
    config["users"][0]["user"] = {"token": ns("create", "token", "viewer").strip()}
    (tmp_path / "config").write_text(json.dumps(config))

    done = tandem(ns, "status", NAME, "-o", "json", "--kubeconfig", str(tmp_path / "config"))

    assert [pair["verdict"] for pair in json.loads(done.stdout)["pairs"]] == ["proven"], done


def test_verify_runs_a_hand_off_now(ns):
    _, decode = pair_of(ns)
    engine = SimulatorControl(ns.pod_url(decode, 8300))

    def handoffs():
        return sum("kv_transfer_params" in each.json for each in engine.requests("/v1/completions"))

    before = handoffs()
    done = tandem(ns, "verify", NAME, "-o", "json")

    assert done.returncode == 0, done
    (pair,) = json.loads(done.stdout)["pairs"]
    assert min(pair["tokens"], pair["bytes"], pair["bytesPerSecond"]) > 0
    assert handoffs() > before
    wrong = tandem(ns, "verify", NAME, "--decode", "nobody")
    assert wrong.returncode == 2
    assert decode in wrong.stderr


def test_a_hand_off_that_moves_nothing_is_reported_and_then_clears(ns):
    prefill, decode = pair_of(ns)
    engine, url = SimulatorControl(ns.pod_url(decode, 8300)), ns.service_url(NAME)
    wait_answer(url)
    engine.set(hollow_handoff=True)
    try:

        def noticed():
            if failure := stream(url):
                pytest.fail(failure)
            return ns.condition(NAME, "KVTransfer")["status"] == "False"

        wait_until(noticed, "traffic to show that no KV moves")
        assert f"{prefill} -> {decode}" in wait_reason(ns, NAME, "KVTransfer", "PairBroken")
        assert "no KV moved" in wait_event(ns, NAME, "PairBroken")["message"]
        assert [ns.condition(NAME, kind)["status"] for kind in ("Available", "Ready")] == ["True", "False"]
        done = tandem(ns, "verify", NAME)
        assert done.returncode == 1
        assert "no KV moved" in done.stdout
        assert "BROKEN" in tandem(ns, "status", NAME).stdout
    finally:
        engine.set(hollow_handoff=False)
    ns.wait_condition(NAME, "KVTransfer")


def test_a_deleted_service_object_comes_back_and_an_invalid_spec_harms_nothing(ns):
    pods = {pod["metadata"]["uid"] for pod in ns.items("pods")}

    ns("delete", "service", NAME)
    wait_until(lambda: ns.find("service", NAME), "the Service")
    ns.patch("tdm", NAME, {"spec": {"decode": {"args": ["--port=1"]}}})

    assert "spec.decode.args[0]" in wait_reason(ns, NAME, "Stalled", "InvalidSpec")
    assert ns.condition(NAME, "Available")["status"] == "True"
    wait_answer(ns.service_url(NAME))
    ns.patch("tdm", NAME, {"spec": {"decode": {"args": None}}})
    ns.wait_condition(NAME, "Ready")
    assert {pod["metadata"]["uid"] for pod in ns.items("pods")} == pods


def test_a_killed_sidecar_does_not_restart_the_engine(ns):
    _, decode = pair_of(ns)
    engine = ns.container(decode)["containerID"]

    ns.signal(decode, SIGKILL, container="sidecar")

    wait_until(lambda: ns.container(decode, "sidecar")["restartCount"], "the sidecar's restart")
    wait_until(
        lambda: f"{decode}: sidecar exited" in str(ns.get("tdm", NAME)["status"].get("warnings")), "it"
    )
    ns.wait_condition(NAME, "Ready")
    wait_answer(ns.service_url(NAME))
    assert ns.container(decode)["containerID"] == engine


def test_a_frozen_engine_is_named_and_restarted(ns, tmp_path):
    _, decode = pair_of(ns)
    before = {name: ns.container(decode, name)["restartCount"] for name in ("engine", "sidecar")}
    seen = tmp_path / "watch.jsonl"
    with seen.open("w") as output:
        watch = subprocess.Popen(tandem_argv(ns, "status", NAME, "--watch", "-o", "json"), stdout=output)
    try:
        wait_until(seen.read_text, "the first report")
        ns.signal(decode, SIGSTOP)

        assert f"{decode}: engine stalled" in wait_reason(ns, NAME, "Ready", "EngineStalled")
        assert ns.condition(NAME, "Available")["status"] == "False"
        assert "no progress" in wait_event(ns, NAME, "EngineStalled")["message"]
        restarted = wait_event(ns, NAME, "EngineRestarted")["message"]
        ns.wait_condition(NAME, "Ready")
    finally:
        watch.kill()
        watch.wait()

    assert restarted.startswith(f"{decode}: engine restarted by its sidecar (restart 1): no progress for 15s")
    assert restarted in ns.get("tdm", NAME)["status"]["warnings"]
    assert ns.container(decode)["restartCount"] == before["engine"] + 1
    assert ns.container(decode, "sidecar")["restartCount"] == before["sidecar"]
    assert any(
        pod["state"] == "stalled"
        for line in seen.read_text().splitlines()
        for pod in json.loads(line)["pods"]
    )
    wait_answer(ns.service_url(NAME))
