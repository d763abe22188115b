"""From a service to Kubernetes objects. Pure: the same input gives the same objects."""
