{{- /* Kubernetes adds what view has to edit, and what edit has to admin. Status is the operator's alone. */ -}}
{{- if .Values.aggregateRoles }}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ printf "%s-view" (include "tandem.base" .) | quote }}
  labels: {{- include "tandem.labels" . | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-view: "true"
rules:
  - apiGroups: [serving.tandem.dev]
    resources: [inferenceservices, inferenceservices/scale, inferenceservices/status, inferenceendpoints, inferenceendpoints/status]
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ printf "%s-edit" (include "tandem.base" .) | quote }}
  labels: {{- include "tandem.labels" . | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
rules:
  - apiGroups: [serving.tandem.dev]
    resources: [inferenceservices, inferenceservices/scale, inferenceendpoints]
    verbs: [get, list, watch, create, update, patch, delete, deletecollection]
{{- end }}
