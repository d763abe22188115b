# The operator, without Helm.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../../../deploy]
images:
  - name: registry.invalid/tandem
    newName: registry.example.com/tandem
