"""Real Kubernetes on one machine: a bare API server, a node in private namespaces, or kind."""
