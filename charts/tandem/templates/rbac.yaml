apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "tandem.name" . | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "tandem.labels" . | nindent 4 }}
{{- $name := include "tandem.name" . }}
{{- range .Values.watchNamespaces | default (list "") }}
{{- include "tandem.grant" (dict "root" $ "name" $name "namespace" . "rules" "tandem.rules") }}
{{- end }}
{{- include "tandem.grant" (dict "root" $ "name" (printf "%s-lease" $name) "namespace" .Release.Namespace "rules" "tandem.leaseRules") }}
