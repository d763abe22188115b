{{- /*
A template, because Helm never upgrades what is in a chart's crds/. The files are links to the generated
CRDs, and `helm package` copies them in. Deleting a CRD deletes every service, so Helm, Argo CD and Flux must keep it.
*/ -}}
{{- if .Values.crd.install }}
{{- range list "files/crd.yaml" "files/endpoint-crd.yaml" }}
{{- $crd := $.Files.Get . | fromYaml }}
{{- if not $crd.spec }}
{{- fail (printf "%s is not the CRD: check out with symbolic links (git config core.symlinks true)" .) }}
{{- end }}
{{- $keep := dict "helm.sh/resource-policy" "keep" "argocd.argoproj.io/sync-options" "Delete=false,Prune=false" "kustomize.toolkit.fluxcd.io/prune" "disabled" }}
{{- $_ := set $crd.metadata "annotations" (merge $keep ($crd.metadata.annotations | default dict)) }}
---
{{ toYaml $crd }}
{{- end }}
{{- end }}
