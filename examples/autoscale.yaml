# Each pool follows its own load, and an idle service gives all its GPUs back. docs/reference/scaling.md has the rules.
apiVersion: serving.tandem.dev/v1alpha1
kind: InferenceService
metadata:
  name: qwen
spec:
  model:
    uri: hf://Qwen/Qwen2-0.5B
  prefill:
    autoscale: {min: 0, max: 2}
  decode:
    autoscale: {min: 0, max: 8, targetRequests: 16}
