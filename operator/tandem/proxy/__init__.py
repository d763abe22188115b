"""The data plane: an HTTP relay, and on it the router and the sidecar."""
