"""Latency targets and shrinking, on real pods."""

import contextlib
import json

import httpx

from sandbox.process import wait_until
from tests.support.commands import tandem
from tests.support.serving import faults, served
from tests.support.specs import MODEL
from tests.support.status import wait_event
from tests.support.traffic import streaming_load, wait_answer


def latency(service):
    return json.loads(tandem(service.namespace, "status", service.name, "-o", "json").stdout)["latency"]


def test_prefill_grows_for_the_first_token_and_a_hopeless_target_only_warns(cluster, operator):
    """A prompt takes about half a second, so ten clients wait too long for one prefill engine."""
    spec = {
        "engine": {"env": faults(prefill_seconds=0.003, token_seconds=0.05)},
        "kv": {"transfer": {"minPromptTokens": 0}},
        "prefill": {"autoscale": {"max": 2}, "batching": {"maxSequences": 1}},
        "decode": {"autoscale": {"max": 2}},
        "targets": {"firstToken": "3s", "perToken": "1ms"},
    }
    with served(cluster, "targets", gpus=4, **spec) as service:
        service.wait_ready()
        url = service.namespace.service_url(service.name)
        wait_answer(url)  # the Service's address works some time after its router is ready
        # Answers are long, since one that a starved router passes on in one piece would meet perToken.
        with streaming_load(url, 1, tokens=40) as calm:
            calm.wait_more(5)
            with streaming_load(url, 15, tokens=40) as busy:
                wait_until(lambda: service.status["prefill"]["desired"] == 2, "a second prefill replica")
                wait_event(service.namespace, service.name, "TargetUnreachable")
                seen = latency(service)

        assert calm.failures == busy.failures == []
        assert service.status["decode"]["desired"] == 1
        assert seen["targets"]["perToken"] == {"seconds": 0.001, "met": 0}
        assert any("no number of replicas meets perToken" in line for line in seen["advice"])
        assert all(seen["meanSeconds"][part] > 0 for part in ("queue", "prefill", "transfer", "decode"))


def test_the_pod_with_a_stream_stays_when_its_pool_shrinks(cluster, operator):
    """It is the newest pod, which Kubernetes by itself would remove."""
    with served(cluster, "shrink", gpus=3) as service:
        service.wait_ready()
        (old,) = service.pods("decode")
        service.edit(decode={"replicas": 2})
        wait_until(lambda: service.status["decode"]["ready"] == 2, "the second replica")
        (new,) = set(service.pods("decode")) - {old}
        url, body = service.namespace.pod_url(new, 8000), {"model": MODEL, "prompt": "a", "max_tokens": 900}
        with contextlib.ExitStack() as stack:
            client = stack.enter_context(httpx.Client(timeout=60, trust_env=False))
            answer = stack.enter_context(
                client.stream("POST", f"{url}/v1/completions", json=body | {"stream": True})
            )
            lines = answer.iter_lines()
            for _ in range(100):  # ten seconds of tokens, over which the operator polls several times
                next(lines)

            service.edit(decode={"replicas": 1})

            wait_until(lambda: len(service.pods("decode")) == 1, "one replica")
            assert service.pods("decode") == [new]
