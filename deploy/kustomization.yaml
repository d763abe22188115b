# A base for your own kustomization, which must say where the image is. See examples/gitops/operator.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [tandem.yaml]
configurations: [image-fields.yaml]
