# `make demo ENGINE=vllm`: vLLM on the CPU, with the KV cache moving from prefill to decode over NIXL.
# On another cluster, add an engine.image that has NIXL: see docs/reference/topologies.md.
apiVersion: serving.tandem.dev/v1alpha1
kind: InferenceService
metadata:
  name: smollm
spec:
  model:
    uri: hf://HuggingFaceTB/SmolLM2-135M-Instruct
    dtype: float32  # most CPUs are several times slower at bfloat16
  engine: {version: "0.33.0"}
  gpu: {vendor: none}
  prefill: {replicas: 1}
  decode: {replicas: 1}
  health: {stallTimeout: 15s, restartAfter: 30s}  # short, so that the demo's frozen engine is soon replaced
