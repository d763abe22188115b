{{- define "tandem.base" -}}
{{- $base := ternary .Release.Name (printf "%s-tandem" .Release.Name) (contains "tandem" .Release.Name) -}}
{{ $base | trunc 54 | trimSuffix "-" }}
{{- end }}

{{- define "tandem.name" -}}
{{ include "tandem.base" . }}-operator
{{- end }}

{{- define "tandem.selector" -}}
app.kubernetes.io/name: tandem
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/component: operator
{{- end }}

{{- define "tandem.labels" -}}
{{ include "tandem.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service | quote }}
{{- end }}

{{- define "tandem.image" -}}
{{- $repository := required "set image.repository to where you pushed Tandem's image (see docs/guides/install.md)" .Values.image.repository -}}
{{- $tag := .Values.image.tag | default .Chart.AppVersion -}}
{{- /* A tag of digits in a values file is read as a float. */ -}}
{{ $repository }}:{{ kindIs "float64" $tag | ternary (int64 $tag) $tag }}
{{- end }}
