"""The decisions for an InferenceEndpoint: which model leads where, and its status."""
