"""Triton's two init containers under a real kubelet. The engine is the simulator, and the templates ours."""

import httpx

from sandbox import images
from tandem.engines.triton import templates
from tests.support import specs
from tests.support.gpus import fake_gpus
from tests.support.status import wait_reason

TEMPLATE = """\
name: "unnamed"
max_batch_size: ${triton_max_batch_size}
input [
  { name: "text_input" },
  { name: "max_tokens" }
]
"""
FOLDERS = (
    templates.PREPROCESSING,
    templates.EXECUTOR,
    templates.POSTPROCESSING,
    templates.ENSEMBLE,
    templates.BLS,
)


def with_templates(gpus, **parameters):
    items = [{"key": "template", "path": f"{folder}/config.pbtxt"} for folder in FOLDERS]
    pod = {
        "volumes": [{"name": "app", "configMap": {"name": "templates", "items": items}}],
        "initContainers": [
            {"name": "copy", "volumeMounts": [{"name": "app", "mountPath": "/app/all_models"}]}
        ],
    }
    engine = {
        "type": "triton",
        "version": "26.07",
        "image": images.SIMULATOR,
        "command": ["python", "-m", "sandbox.simulator", "triton", "mpirun"],
        "triton": {
            "repository": "templates",
            "tokenizer": "file:///t",
            "parameters": {"tensorrt_llm": parameters},
        },
    }
    model = {"uri": "file:///engines/m"}
    return specs.simulated(
        "built", prefill=None, model=model, engine=engine, gpu=gpus.spec, podTemplate={"spec": pod}
    )


def test_a_key_that_the_image_lacks_is_named_in_status_and_without_it_the_service_answers(namespace):
    data = {"template": TEMPLATE}
    namespace.apply(
        {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "templates"}, "data": data}
    )
    with fake_gpus(namespace, 2) as gpus:
        namespace.apply(with_templates(gpus, max_beam_width=2))
        message = wait_reason(namespace, "built", "Stalled", "CrashLoop")
        assert "prepare keeps exiting" in message
        assert "parameters.tensorrt_llm.max_beam_width: the template in this image has no such key" in message

        url = namespace.deploy(with_templates(gpus))

        body = {"text_input": "Hello", "max_tokens": 3}
        answer = httpx.post(f"{url}/v2/models/built/generate", json=body, timeout=60, trust_env=False)
        assert answer.status_code == 200 and answer.json()["text_output"]
