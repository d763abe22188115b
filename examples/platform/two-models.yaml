# Two models and two tenants behind one address. It runs as it is in the sandbox (`make up`), on the CPU.
# Make the keys first:
#   printf 'search: %s\nbatch: %s\n' $(openssl rand -hex 24) $(openssl rand -hex 24) > api-keys
#   kubectl create secret generic keys --from-file=api-keys
apiVersion: serving.tandem.dev/v1alpha1
kind: InferenceEndpoint
metadata:
  name: llm
---
apiVersion: serving.tandem.dev/v1alpha1
kind: InferenceService
metadata:
  name: chat
spec:
  model: {uri: file:///models/smollm2-135m-instruct-q8_0.gguf, aliases: [assistant], maxLength: 1024}
  engine: {type: llamacpp, version: b9222}
  gpu: {vendor: none}
  expose: {apiKeySecret: {name: keys}}
  tenants:
    - {name: search, priority: 10}
    - {name: batch, tokensPerMinute: 100000, maxRequests: 8}
---
apiVersion: serving.tandem.dev/v1alpha1
kind: InferenceService
metadata:
  name: rare
spec:
  model: {uri: file:///models/smollm2-135m-instruct-q8_0.gguf, maxLength: 1024}
  engine: {type: llamacpp, version: b9222}
  gpu: {vendor: none}
  expose: {apiKeySecret: {name: keys}}
  decode:
    autoscale: {min: 0, max: 1, scaleDownDelay: 10s}  # short, so that you can watch it sleep and wake
