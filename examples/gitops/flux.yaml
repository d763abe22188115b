# Flux installs the operator, then the services, from your copy of this repository.
apiVersion: source.toolkit.fluxcd.io/v1
kind: GitRepository
metadata:
  name: tandem
  namespace: flux-system
spec:
  url: https://git.example.com/platform/tandem
  ref: {branch: main}
  interval: 1m
---
apiVersion: kustomize.toolkit.fluxcd.io/v1
kind: Kustomization
metadata:
  name: tandem
  namespace: flux-system
spec:
  sourceRef: {kind: GitRepository, name: tandem}
  path: ./examples/gitops/operator
  interval: 10m
  prune: true
  wait: true
---
apiVersion: kustomize.toolkit.fluxcd.io/v1
kind: Kustomization
metadata:
  name: models
  namespace: flux-system
spec:
  dependsOn: [{name: tandem}]
  sourceRef: {kind: GitRepository, name: tandem}
  path: ./examples/gitops/production
  interval: 10m
  prune: true
  wait: true
  # A model loads for minutes, and a rollout loads it more than once.
  timeout: 1h
