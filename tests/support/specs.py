"""InferenceServices that run in the sandbox. Keywords are fields of `spec`, merged in; None removes one."""

from typing import Any

from sandbox import images
from sandbox.install import model, programs, vllm

MODEL = model.NAME  # what clients send as "model", for every builder here

_PREFILL_DECODE = {"model": {"uri": f"hf://{MODEL}"}, "prefill": {"replicas": 1}}


def simulated(name: str = "demo", **spec: Any) -> dict[str, Any]:
    """One prefill and one decode pod of the simulator."""
    return _service(
        name, _PREFILL_DECODE, {"engine": {"version": vllm.VERSION, "image": images.SIMULATOR}}, spec
    )


def real_vllm(name: str = "demo", **spec: Any) -> dict[str, Any]:
    """One prefill and one decode pod of vLLM. Needs the `vllm_image` fixture."""
    # The model's own bfloat16 is several times slower on a CPU that has no instructions for it.
    base = {"model": {"dtype": "float32"}, "engine": {"version": vllm.VERSION}}
    return _service(name, _PREFILL_DECODE, base, spec)


def llamacpp(name: str = "demo", **spec: Any) -> dict[str, Any]:
    """One pod of llama.cpp with two slots. Needs the `llamacpp_image` fixture."""
    base = {
        "model": {"uri": f"file://{images.GGUF_PATH}", "name": MODEL, "maxLength": 2048},
        "engine": {"type": "llamacpp", "version": f"b{programs.LLAMACPP_BUILD}"},
        "decode": {"batching": {"maxSequences": 2}},
    }
    return _service(name, base, spec)


def real_triton(name: str = "demo", **spec: Any) -> dict[str, Any]:
    """One pod of Triton. Needs the `triton_image` fixture, and a fake GPU."""
    base = {
        "model": {"uri": f"file://{images.TRITON_REPOSITORY}", "name": "ensemble"},
        "engine": {"type": "triton", "triton": {"repository": "provided"}},
    }
    return _service(name, base, spec)


def endpoint(name: str = "llm", **spec: Any) -> dict[str, Any]:
    return _service(name) | {"kind": "InferenceEndpoint", "spec": spec}


def _service(name: str, *layers: dict[str, Any]) -> dict[str, Any]:
    spec = {"gpu": {"vendor": "none"}, "decode": {"replicas": 1}, "router": {"replicas": 1}}
    for layer in layers:
        spec = _merge(spec, layer)
    return {
        "apiVersion": "serving.tandem.dev/v1alpha1",
        "kind": "InferenceService",
        "metadata": {"name": name},
        "spec": spec,
    }


def _merge(base: dict[str, Any], patch: dict[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in patch.items():
        merged[key] = _merge(base.get(key, {}), value) if isinstance(value, dict) else value
    return {key: value for key, value in merged.items() if value is not None}
