# The base with more replicas, behind a Gateway.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: llm
resources: [../base]
patches:
  - patch: |
      apiVersion: serving.tandem.dev/v1alpha1
      kind: InferenceService
      metadata:
        name: qwen
      spec:
        decode:
          replicas: 4
        expose:
          gateway: {name: public, namespace: infra, hostnames: [llm.example.com]}
