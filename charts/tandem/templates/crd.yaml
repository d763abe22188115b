{{- /*
A template, because Helm never upgrades what is in a chart's crds/. files/crd.yaml is a link to the generated
CRD, and `helm package` copies it in. Deleting a CRD deletes every service, so Helm, Argo CD and Flux must keep it.
*/ -}}
{{- if .Values.crd.install }}
{{- $crd := .Files.Get "files/crd.yaml" | fromYaml }}
{{- if not $crd.spec }}
{{- fail "files/crd.yaml is not the CRD: check out with symbolic links (git config core.symlinks true)" }}
{{- end }}
{{- $keep := dict "helm.sh/resource-policy" "keep" "argocd.argoproj.io/sync-options" "Delete=false,Prune=false" "kustomize.toolkit.fluxcd.io/prune" "disabled" }}
{{- $_ := set $crd.metadata "annotations" (merge $keep ($crd.metadata.annotations | default dict)) }}
{{ toYaml $crd }}
{{- end }}
