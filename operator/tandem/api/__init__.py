"""The InferenceService resource. The CRD and its reference page are generated from these models."""
