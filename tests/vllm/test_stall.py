"""vLLM's EngineCore freezes while its API server goes on saying that all is well."""

from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest

from sandbox.process import wait_until
from tests.support.specs import MODEL
from tests.vllm.service import MARKS, NAME, Pod, Service, prompt

pytestmark = MARKS


def freeze_and_see_it_leave_rotation(service: Service, pod: Pod) -> None:
    with service.namespace.port_forward(pod.name, 8200) as engine:
        pod.freeze()
        wait_until(lambda: pod.name not in service.routed(), "the router to stop using the engine")
        assert httpx.get(f"{engine}/health", timeout=60).status_code == 200, "vLLM itself sees no fault"

    def blamed() -> bool:
        ready = service.namespace.condition(NAME, "Ready")
        assert pod.name in ready["message"] and "no progress" in ready["message"], ready
        return ready["status"] == "False"

    wait_until(blamed, "status to name the pod and the cause")


def restart_counts(service: Service) -> dict[tuple[str, str], int]:
    pods = (service.prefill, service.decode)
    return {(pod.name, name): pod.restarts(name) for pod in pods for name in ("engine", "sidecar")}


def see_it_recover(service: Service, pod: Pod, before: dict[tuple[str, str], int]) -> None:
    restarted = before | {(pod.name, "engine"): before[pod.name, "engine"] + 1}
    wait_until(lambda: pod.restarts() > before[pod.name, "engine"], "the engine's container to restart")
    service.wait_healthy()
    assert restart_counts(service) == restarted

    def reported() -> bool:
        events = service.namespace.events(NAME)
        reasons = {e["reason"] for e in events if pod.name in e["message"] and "no progress" in e["message"]}
        return {"EngineStalled", "EngineRestarted"} <= reasons

    wait_until(reported, "Events that name the pod and the cause")
    service.assert_hands_off(f"after {pod.name} restarted")


def test_idle_frozen_prefill_is_restarted_while_decode_serves(service: Service) -> None:
    before = restart_counts(service)
    freeze_and_see_it_leave_rotation(service, service.prefill)
    assert "left the yard" in service.complete(prompt("no prefill"))
    see_it_recover(service, service.prefill, before)


def test_decode_frozen_under_load_is_restarted_and_its_streams_fail_loudly(service: Service) -> None:
    before = restart_counts(service)
    options = {"model": MODEL, "max_tokens": 2000, "stream": True, "extra_body": {"ignore_eos": True}}
    streams = [service.client.completions.create(prompt=f"Story {n}:", **options) for n in range(3)]
    for stream in streams:
        next(stream)
    with ThreadPoolExecutor(len(streams)) as pool:
        readers = [pool.submit(list, stream) for stream in streams]
        freeze_and_see_it_leave_rotation(service, service.decode)
        for reader in readers:
            # Neither silence, which would be a time-out, nor an end that looks like a whole answer.
            with pytest.raises((openai.APIError, httpx.RemoteProtocolError)) as failure:
                reader.result()
            assert not isinstance(failure.value, openai.APITimeoutError)
    see_it_recover(service, service.decode, before)
