# Each rollout is first tried on a tenth of the traffic, and an edit of the adapters restarts nothing.
apiVersion: serving.tandem.dev/v1alpha1
kind: InferenceService
metadata:
  name: llama-canary
spec:
  model:
    uri: hf://meta-llama/Llama-2-7b-hf
    tokenSecret: {name: hf}
    adapterLoading: live
    adapters:
      - {name: sql, uri: hf://yard1/llama-2-7b-sql-lora-test}
  engine:
    version: "0.33.0"
  decode:
    replicas: 4
  rollout:
    canary: {percent: 10, duration: 10m}  # with no duration, it waits for `tandem promote`
