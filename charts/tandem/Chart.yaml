apiVersion: v2
name: tandem
description: A Kubernetes operator for LLM serving with separate prefill and decode pools
type: application
version: 0.1.0
appVersion: "0.1.0"
# Native sidecars. The -0 admits the versions of managed clusters, such as 1.31.2-eks-1.
kubeVersion: ">=1.29.0-0"
