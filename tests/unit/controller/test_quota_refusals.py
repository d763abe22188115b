"""A quota's refusal lets a rollout give up an old replica, so no other refusal may pass for one."""

import pytest

from tandem.plan.observe.diagnosis import is_over_quota
from tandem.plan.status.blockers import refused


@pytest.mark.parametrize(
    ("message", "is_quota"),
    [
        ('pods "a" is forbidden: exceeded quota: gpus, requested: pods=1, used: pods=2', True),
        ('pods "a" is forbidden: failed quota: gpus: must specify limits.cpu for: engine', True),
        ('pods "a" is forbidden: insufficient quota to match these scopes: [{PriorityClass In [a]}]', True),
        ('error looking up service account quota/sa: serviceaccount "sa" not found', False),
        ('cannot patch resource "services" in the namespace "quota"', False),
        ("create Pod quota-decode-0-0 in StatefulSet quota-decode-0 failed error: denied", False),
    ],
)
def test_a_name_with_quota_in_it_is_no_quota(message, is_quota):
    failure = {"type": "ReplicaFailure", "status": "True", "message": message}
    workload = {"kind": "Deployment", "metadata": {"name": "a"}, "status": {"conditions": [failure]}}

    assert is_over_quota(workload) == is_quota
    assert refused(workload, 403, message).reason == ("QuotaExceeded" if is_quota else "Forbidden")
