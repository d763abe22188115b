"""Hung engines are found, and slow ones are left alone. The tests play the kubelet."""

import time

import pytest

from tests.support.dataplane import events_of, http, stays_ready_until, until
from tests.support.simulator import tokenize

LONG = "word " * 2000


@pytest.mark.parametrize("fault", ["frozen", "wedged"])
def test_an_idle_engine_that_hangs_leaves_rotation_and_is_restarted_later(rig, fault):
    rig.configure(stallTimeout=1.5, restartAfter=3600)
    pod = rig.pod()
    rig.start()
    pod.engine.set(**{fault: True})
    pod.await_phase("stalled")
    assert http.get(f"{pod.engine.url}/health").status_code == 200
    assert [http.get(f"{pod.admin}/{probe}").status_code for probe in ("readyz", "livez")] == [503, 503]
    assert not pod.marked
    rig.configure(restartAfter=3)
    until(lambda: pod.marked)
    assert pod.state()["restartCause"] == "no progress for 3s"
    assert http.get(f"{pod.admin}/drained").status_code == 200
    pod.engine.restart()
    pod.await_phase("ready")
    assert not pod.marked
    pod.complete("hello")


def test_a_stalled_engine_that_recovers_is_not_restarted(rig):
    rig.configure(stallTimeout=1)
    pod = rig.pod()
    rig.start()
    pod.engine.set(frozen=True)
    pod.await_phase("stalled")
    pod.engine.set(frozen=False)
    pod.await_phase("ready")
    assert pod.state()["restarts"] == 0


@pytest.mark.parametrize("fault", ["frozen", "wedged"])
def test_requests_caught_in_a_hung_engine_are_retried_elsewhere(rig, background, fault):
    rig.configure(policy="leastLoad")
    hung, _, router = rig.pod(), rig.pod(), rig.router()
    rig.start()
    hung.engine.set(**{fault: True})
    answers = [background(router.complete, f"prompt {n}", stream=n % 3 == 0) for n in range(12)]
    until(lambda: hung.state()["inflight"])
    rig.configure(stallTimeout=1.5)  # only now, since a stalled pod gets no request
    for answer in answers:
        answer.result()
    assert router.metric("tandem_router_retries_total", reason="engine_fault") > 0


@pytest.mark.parametrize("restart_after", [3, 0])
def test_requests_with_nowhere_else_to_go_get_an_error_never_silence(rig, background, restart_after):
    rig.configure(resume=False)
    pod, router = rig.pod(token_seconds=0.02), rig.router()
    rig.start()
    with router.stream({"prompt": "a", "max_tokens": 9999}) as stream:
        pieces = stream.iter_text()
        text = next(pieces)
        pod.engine.set(frozen=True)
        waiting = background(router.post, {"prompt": "b"})
        until(lambda: pod.state()["inflight"] == 2)
        rig.configure(stallTimeout=1.5, restartAfter=restart_after)
        text += "".join(pieces)
    assert '"code":"stream_broken"' in events_of(text)[-1]
    assert (waiting.result().status_code, waiting.result().json()["error"]["code"]) == (502, "engine_stalled")
    assert pod.marked == bool(restart_after)


def test_clients_mistakes_do_not_hide_a_hang(rig):
    rig.configure(stallTimeout=1.5)
    pod = rig.pod()
    rig.start()
    pod.engine.set(frozen=True)
    until(lambda: pod.post({"model": "nope", "prompt": "a"}).status_code == 503)


def test_an_engine_that_its_first_request_kills_is_never_ready_and_is_quoted(rig):
    pod = rig.pod(crash_on_request=True)
    rig.start(wait=False)

    def quoted():
        state = pod.state()
        assert state.get("phase", "starting") == "starting"
        return "got 500: The server had an error" in state.get("detail", "") and not pod.engine.alive

    until(quoted)


def test_a_load_that_outlasts_every_timeout_but_its_own_is_left_alone(rig):
    rig.configure(stallTimeout=1, restartAfter=1)
    pod = rig.pod(load_seconds=4)
    rig.start(wait=False)

    def is_ready():
        phase = pod.state().get("phase")
        # The kubelet restarts an engine for the marker, and the operator posts an Event for a stall.
        assert not pod.marked and phase != "stalled"
        return phase == "ready"

    until(is_ready)
    assert pod.state()["restarts"] == 0
    pod.complete("hello")


def test_a_load_that_outlasts_the_startup_timeout_is_restarted_once(rig):
    rig.configure(startupTimeout=1)
    pod = rig.pod(load_seconds=3600)
    rig.start(wait=False)
    until(lambda: pod.marked)
    assert "startupTimeout" in pod.state()["restartCause"]
    rig.configure(startupTimeout=3600)
    until(lambda: "was read again" in pod.log())
    http.get(f"{pod.admin}/drained")
    until(lambda: not pod.marked)
    pod.engine.restart()
    pod.await_phase("ready")
    assert pod.state()["restarts"] == 1


def test_a_very_long_prefill_is_progress(rig, background):
    rig.configure(stallTimeout=3, restartAfter=3)
    pod = rig.pod(engine_flags=["--max-num-seqs", "1"])
    rig.start()
    pod.engine.set(prefill_seconds=8 / len(tokenize(LONG)))
    answer = background(pod.complete, LONG)
    stays_ready_until(pod, answer.done)
    answer.result()


def test_a_saturated_engine_is_progress(rig, background):
    rig.configure(stallTimeout=3, restartAfter=3)
    pod = rig.pod(engine_flags=["--max-num-seqs", "1"], token_seconds=0.05)
    rig.start()
    answers = [background(pod.complete, f"prompt {n}", 80) for n in range(2)]
    stays_ready_until(pod, lambda: all(answer.done() for answer in answers))
    for answer in answers:
        answer.result()


def test_slow_metrics_are_no_stall(rig, background):
    rig.configure(stallTimeout=3, restartAfter=3)
    pod = rig.pod()
    rig.start()
    pod.engine.set(metrics_seconds=7)
    stays_ready_until(pod, background(http.get, f"{pod.engine.url}/metrics").done)


def test_a_sidecar_that_was_frozen_blames_nobody(rig, background):
    rig.configure(stallTimeout=2, restartAfter=2)
    pod = rig.pod()
    rig.start()
    pod.engine.set(frozen=True)
    until(lambda: pod.engine.state()["jobs"])  # a probe is out
    pod.pause()
    pod.engine.set(frozen=False, metrics_seconds=4)
    http.get(f"{pod.engine.url}/metrics")
    pod.engine.set(metrics_seconds=0)
    pod.resume()
    pod.await_phase("ready")
    pod.complete("hello")
    assert pod.state()["restarts"] == 0


def test_a_killed_sidecar_costs_no_restart_and_no_request(rig, background):
    pod, router = rig.pod(), rig.router()
    rig.start()
    pod.kill()
    (pod.run_dir / "restart").touch()
    (pod.run_dir / "drain").touch()
    pod.start()
    pod.await_phase("ready")
    assert not pod.marked
    router.complete("hello")


def test_a_new_sidecar_finds_an_engine_that_hung_before_it(rig):
    rig.configure(stallTimeout=1, restartAfter=2)
    pod = rig.pod()
    rig.start()
    pod.kill()
    pod.engine.set(frozen=True)
    pod.start()
    until(lambda: pod.marked)


def test_requests_to_a_frozen_sidecar_are_moved(rig, background):
    rig.configure(stallTimeout=2, policy="leastLoad")
    frozen, _, router = rig.pod(), rig.pod(), rig.router()
    rig.start()
    frozen.pause()
    for answer in [background(router.complete, f"prompt {n}") for n in range(4)]:
        answer.result()
    assert router.metric("tandem_router_retries_total") > 0


def test_beyond_the_queue_bound_the_answer_is_429_and_leaving_frees_the_place(rig):
    rig.configure(decode={"maxQueue": 2})
    pod = rig.pod(None, "--max-sequences", "1", engine_flags=["--max-num-seqs", "1"], token_seconds=0.05)
    router = rig.router()
    rig.start()
    clients = [router.send_and_stay({"prompt": f"{time.time()}", "max_tokens": 9999}) for _ in range(3)]
    until(lambda: pod.state()["inflight"] == 3)
    refused = router.post({"prompt": "a"})
    assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
    assert refused.json()["error"]["type"] == "rate_limit_error"
    for client in clients:
        client.close()
    until(lambda: pod.engine.state()["aborted"] >= 3)
    router.complete("hello")


def test_an_embedding_engine_is_probed_with_an_embedding(rig):
    pod, router = rig.pod(None, "--task", "embed", engine_flags=["--runner", "pooling"]), rig.router()
    rig.start()
    assert router.post({"input": "a"}, "/v1/embeddings").json()["data"][0]["embedding"]
    assert pod.state()["phase"] == "ready"
