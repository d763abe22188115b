{{- /* What the operator needs wherever it serves. */ -}}
{{- define "tandem.rules" }}
  - apiGroups: [serving.tandem.dev]
    resources: [inferenceservices, inferenceendpoints]
    verbs: [get, list, watch]
  - apiGroups: [serving.tandem.dev]
    resources: [inferenceservices/status, inferenceendpoints/status]
    verbs: [patch]
  # For blockOwnerDeletion in owner references. Tandem sets no finalizer.
  - apiGroups: [serving.tandem.dev]
    resources: [inferenceservices/finalizers, inferenceendpoints/finalizers]
    verbs: [update]
  - apiGroups: [""]
    resources: [configmaps, services]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [apps]
    resources: [controllerrevisions, deployments, statefulsets]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [scheduling.volcano.sh]
    resources: [podgroups]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [gateway.networking.k8s.io]
    resources: [httproutes]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [monitoring.coreos.com]
    resources: [podmonitors]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [policy]
    resources: [poddisruptionbudgets]
    verbs: [get, list, watch, create, patch, delete]
  # The patches are annotations: which pod goes first when a pool shrinks, and that routers have new settings.
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch{{ if .Values.annotatePods }}, patch{{ end }}]
  # Only the kubelet's Events say that a pod waits for a missing Secret volume.
  - apiGroups: [""]
    resources: [events]
    verbs: [list, watch, create]
{{- end }}

{{- /* To see a cordon before the eviction, and whether an old pod's node would take a new one. */ -}}
{{- define "tandem.nodeRules" }}
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list, watch]
{{- end }}

{{- define "tandem.clusterRules" }}
{{- include "tandem.rules" . }}
{{- include "tandem.nodeRules" . }}
{{- end }}

{{- /* A role and its binding to the operator: in .namespace, or without one in the whole cluster. */ -}}
{{- define "tandem.grant" }}
{{- $kind := empty .namespace | ternary "ClusterRole" "Role" }}
{{- range $binds := list false true }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}{{ if $binds }}Binding{{ end }}
metadata:
  name: {{ $.name | quote }}
  {{- with $.namespace }}
  namespace: {{ . | quote }}
  {{- end }}
  labels: {{- include "tandem.labels" $.root | nindent 4 }}
{{- if $binds }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: {{ $kind }}
  name: {{ $.name | quote }}
subjects:
  - kind: ServiceAccount
    name: {{ include "tandem.name" $.root | quote }}
    namespace: {{ $.root.Release.Namespace | quote }}
{{- else }}
rules: {{- include $.rules $.root }}
{{- end }}
{{- end }}
{{- end }}

{{- define "tandem.leaseRules" }}
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [{{ include "tandem.name" . | quote }}]
    verbs: [get, update]
{{- end }}
