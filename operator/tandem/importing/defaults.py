"""Takes out of a Deployment what Kubernetes filled in, so that only its author's choices are imported."""

from typing import Final

from tandem.kube.objects import LAST_APPLIED, Object

_ANNOTATIONS: Final = (
    "deployment.kubernetes.io/revision",
    LAST_APPLIED,
)
_OF_A_DEPLOYMENT: Final = {
    "progressDeadlineSeconds": 600,
    "revisionHistoryLimit": 10,
    "strategy": {"type": "RollingUpdate", "rollingUpdate": {"maxSurge": "25%", "maxUnavailable": "25%"}},
}
_OF_A_POD: Final = {
    "dnsPolicy": "ClusterFirst",
    "restartPolicy": "Always",
    "schedulerName": "default-scheduler",
    "terminationGracePeriodSeconds": 30,
}
_OF_A_CONTAINER: Final = {
    "resources": {},
    "terminationMessagePath": "/dev/termination-log",
    "terminationMessagePolicy": "File",
}


def remove_defaults(deployment: Object) -> None:
    for key in _ANNOTATIONS:
        ((deployment.get("metadata") or {}).get("annotations") or {}).pop(key, None)
    _remove(deployment["spec"], _OF_A_DEPLOYMENT)
    pod = deployment["spec"]["template"]["spec"]
    _remove(pod, _OF_A_POD)
    for container in (*pod["containers"], *(pod.get("initContainers") or ())):
        _remove(container, _OF_A_CONTAINER | {"imagePullPolicy": _pull_policy(container.get("image", ""))})


def _pull_policy(image: str) -> str:
    name = image.rpartition("/")[2]
    return "Always" if ":" not in name or name.endswith(":latest") else "IfNotPresent"


def _remove(fields: Object, defaults: Object) -> None:
    for key, value in defaults.items():
        if fields.get(key) == value:
            del fields[key]
