# Tandem's one image runs the operator, the routers and the sidecars.
image:
  # Required: where you pushed it, such as registry.example.com/tandem.
  repository: ""
  # Default: the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent

# Such as [{name: regcred}]. Routers and engine pods name them too, so each service's namespace needs a copy.
imagePullSecrets: []

crd:
  # false if you apply crds/ yourself. An uninstall never removes the CRD.
  install: true

# debug, info, warning or error
logLevel: info

# The rest is for the operator's own pod.
resources:
  requests:
    cpu: 50m
    memory: 128Mi
  limits:
    memory: 512Mi

podSecurityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  seccompProfile:
    type: RuntimeDefault

podAnnotations: {}
podLabels: {}
nodeSelector: {}
tolerations: []
affinity: {}
priorityClassName: ""
