"""`tandem history`, `rollback` and `promote`, on a real API server where no pod starts."""

import json

from sandbox.process import wait_until
from tests.support.commands import tandem
from tests.support.rendering import manifest


def entries(op, name, count):
    def found():
        listed = json.loads(tandem(op.kubectl, "history", name, "-o", "json").stdout)["entries"]
        return len(listed) == count and "spec" in listed[-1] and listed

    return wait_until(found, f"{count} entries")


def test_a_rollback_puts_the_spec_back_and_warns_of_the_tool_that_would_undo_it(op, name):
    first = op.create(name, engine={"args": ["--seed=1"]})
    flux = {"name": name, "labels": {"kustomize.toolkit.fluxcd.io/name": "models"}}
    op.kubectl.apply(manifest(flux, router={"policy": "leastLoad"}, decode={"replicas": 2}))
    assert entries(op, name, 2)[1]["changes"] == ["spec.engine.args", "spec.router.policy"]
    assert "no earlier spec that worked" in tandem(op.kubectl, "rollback", name).stderr

    done = tandem(op.kubectl, "rollback", name, "--to", "1")

    assert "changes spec.engine.args, spec.router.policy" in done.stdout and "Flux manages" in done.stderr
    assert op.kubectl.get("tdm", name)["spec"] == first["spec"] | {
        "decode": first["spec"]["decode"] | {"replicas": 2}
    }
    assert [each["outcome"] for each in entries(op, name, 3)] == ["Superseded", "Superseded", "InProgress"]
    assert "already" in tandem(op.kubectl, "rollback", name, "--to", "1").stdout


def test_anothers_config_map_of_that_name_is_left_alone_and_stalls_nothing(op, name):
    op.kubectl("create", "configmap", f"{name}-history", "--from-literal=mine=1")

    op.create(name)

    assert op.kubectl.get("configmap", f"{name}-history")["data"] == {"mine": "1"}
    assert "spec not recorded; it ran vllm/vllm-openai" in tandem(op.kubectl, "history", name).stdout


def test_promote_says_that_there_is_no_canary(op, name):
    op.create(name, rollout={"canary": {"percent": 10}})

    done = tandem(op.kubectl, "promote", name)

    assert (done.returncode, "has no canary" in done.stderr) == (1, True)
