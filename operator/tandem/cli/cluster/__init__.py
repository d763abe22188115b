"""For the commands that talk to a cluster, such as `status`, `verify` and `restart`."""
