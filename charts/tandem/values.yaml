# Tandem's one image runs the operator, the routers and the sidecars.
image:
  # Required: where you pushed it, such as registry.example.com/tandem.
  repository: ""
  # Default: the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent

# Such as [{name: regcred}]. Routers and engine pods name them too, so each service's namespace needs a copy.
imagePullSecrets: []

# A mirror for engines' default images: with mirror.example.com/cache, vllm/vllm-openai comes from
# mirror.example.com/cache/docker.io/vllm/vllm-openai. Running engines are not restarted.
registryPrefix: ""

# The namespaces to serve, with rights in those alone. Empty: all.
watchNamespaces: []
# With watchNamespaces: also a ClusterRole to read nodes, so that a last replica gets its successor before a drain.
watchNodes: false

# Let the roles view, edit and admin cover InferenceServices.
aggregateRoles: true

# Let the operator patch pods. It annotates them: which is to go when a pool shrinks, and that routers have new settings.
annotatePods: true

monitoring:
  # For the operator and each service, where Prometheus Operator is installed.
  podMonitors: true
  # files/alerts.yaml as a PrometheusRule.
  alerts: false
  # On both, for a Prometheus that selects by label, such as {release: kube-prometheus-stack}.
  labels: {}
  # files/dashboard.json as a ConfigMap with the label grafana_dashboard.
  dashboard: false

crd:
  # false if you apply crds/ yourself. An uninstall never removes the CRD.
  install: true

# debug, info, warning or error
logLevel: info
# json or text
logFormat: json

# The rest is for the operator's own pods. One leads, and the others stand by.
replicas: 2

resources:
  requests:
    cpu: 50m
    memory: 128Mi
  limits:
    memory: 512Mi

# 65532 is the image's own user and group. It is left out of the pod, so that OpenShift can assign another.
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
