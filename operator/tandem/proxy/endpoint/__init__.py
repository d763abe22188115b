"""The router program as an InferenceEndpoint: one address that passes each request to its model's service."""
