apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "tandem.name" . | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "tandem.labels" . | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "tandem.name" . | quote }}
  labels: {{- include "tandem.labels" . | nindent 4 }}
rules:
  - apiGroups: [serving.tandem.dev]
    resources: [inferenceservices]
    verbs: [get, list, watch]
  - apiGroups: [serving.tandem.dev]
    resources: [inferenceservices/status]
    verbs: [patch]
  # For blockOwnerDeletion in owner references. Tandem sets no finalizer.
  - apiGroups: [serving.tandem.dev]
    resources: [inferenceservices/finalizers]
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
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
  # Only the kubelet's Events say that a pod waits for a missing Secret volume.
  - apiGroups: [""]
    resources: [events]
    verbs: [list, watch, create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ include "tandem.name" . | quote }}
  labels: {{- include "tandem.labels" . | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: {{ include "tandem.name" . | quote }}
subjects:
  - kind: ServiceAccount
    name: {{ include "tandem.name" . | quote }}
    namespace: {{ .Release.Namespace | quote }}
