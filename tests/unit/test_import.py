"""`tandem import`: what it carries over, and that it names everything else."""

import pytest
import yaml

from tandem.cli import main
from tandem.validate.check import check

SERVE = "vllm serve Qwen/Qwen3-32B --tensor-parallel-size 2 --seed 1"
SERVED = {
    "model": {"uri": "hf://Qwen/Qwen3-32B"},
    "engine": {"args": ["--seed", "1"]},
    "decode": {"parallelism": {"tensor": 2}},
}
NIXL = """--kv-transfer-config '{"kv_connector": "NixlConnector", "kv_role": "kv_%s"}'"""


@pytest.fixture
def run(tmp_path, capsys):
    def imported(source):
        text = yaml.safe_dump(source) if isinstance(source, dict) else source
        (tmp_path / "source").write_bytes(text if isinstance(text, bytes) else text.encode())
        code = main(["import", "-f", str(tmp_path / "source")])
        out, err = capsys.readouterr()
        services = list(yaml.safe_load_all(out))
        assert [check(each).errors for each in services] == [()] * len(services)
        assert code == ("error: " in err)
        return (services[0]["spec"] if services else None), err.replace(str(tmp_path), "")

    return imported


def deployment(container, **pod):
    template = {"metadata": {"labels": {"app": "a"}}, "spec": {"containers": [container], **pod}}
    spec = {"replicas": 3, "selector": {"matchLabels": {"app": "a"}}, "template": template}
    return {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "a"}, "spec": spec}


def kserve(kind, **spec):
    return {"apiVersion": "serving.kserve.io/v1", "kind": kind, "metadata": {"name": "a"}, "spec": spec}


@pytest.mark.parametrize(
    "text",
    [
        SERVE,
        f"\ufeff# mine\r\n\r\n$ {SERVE}\r\n".replace(" --", " \\\r\n  --"),
        SERVE.encode("utf-16"),
        SERVE.replace(" --", " \\  \n  --"),
        SERVE.replace(" --", " \\ # why\n  # --old 1 \\\n  --"),
        SERVE.replace(" --", "\n  --"),
        f"```bash\n{SERVE} \\\n```\n",
        f"nohup /opt/bin/{SERVE} > 'my log' 2>&1 &",
        'M=Qwen/Qwen3-32B; N="2"\nvllm serve "$M" -tp ${N} --seed ${SEED:-1}',
        "python3 -m vllm.entrypoints.openai.api_server --model=Qwen/Qwen3-32B "
        "--tensor_parallel_size=2 --seed 1",
        "vllm serve Qwen/Qwen3-32B -tp 8 --tensor-parallel 2 --seed 1",
    ],
)
def test_a_command_line_gives_the_same_however_it_was_pasted(run, text):
    assert run(text) == (SERVED, "")


def test_docker_run_gives_its_image_and_variables_and_no_credential(run):
    spec, notes = run(
        "docker run --gpus all -e HF_TOKEN=hf_secret -e A='b c' --shm-size=1g --ulimit memlock=-1 "
        "vllm/vllm-openai:v0.33.0 --model a/b --api-key sk-secret --max-model-len 32K"
    )

    assert spec == {
        "model": {"uri": "hf://a/b", "maxLength": 32768},
        "engine": {"image": "vllm/vllm-openai:v0.33.0", "env": [{"name": "A", "value": "b c"}]},
    }
    assert all(word in notes for word in ("HF_TOKEN", "--api-key", "--gpus, --shm-size, --ulimit"))
    assert "secret" not in notes.replace("Secret", "")


def test_nothing_is_run_and_what_a_shell_would_fill_in_is_listed(run, tmp_path):
    made = tmp_path / "made"

    spec, notes = run(
        f"touch {made}; vllm serve a/b --seed $(touch {made}) -tp `touch {made}` --dtype $D "
        """--hf-overrides '{"$ref": 1}'"""
    )

    assert not made.exists()
    assert spec == {"model": {"uri": "hf://a/b"}, "engine": {"args": ["--hf-overrides", '{"$ref": 1}']}}
    assert all(f"dropped {what}" in notes for what in ("the command touch", "--seed", "--tensor", "--dtype"))


def test_two_command_lines_make_one_pair(run):
    spec, notes = run(f"{SERVE} {NIXL % 'producer'} &\n{SERVE} -tp 4 {NIXL % 'consumer'} --max-num-seqs 64")

    assert (notes, spec["kv"], spec["engine"]) == ("", {"transfer": {"connector": "nixl"}}, SERVED["engine"])
    assert spec["prefill"] == {"parallelism": {"tensor": 2}}
    assert spec["decode"] == {"parallelism": {"tensor": 4}, "batching": {"maxSequences": 64}}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            "python -m sglang.launch_server --model a/b --tp 8 --enable-dp-attention --dp 4",
            {"decode": {"parallelism": {"tensor": 8, "attentionData": 4}}, "engine": {"type": "sglang"}},
        ),
        (
            "./llama-server -hf a/b -hff q.gguf -c 8192 -np 2",
            {"model": {"uri": "hf://a/b", "file": "q.gguf", "maxLength": 4096}, "gpu": {"vendor": "none"}},
        ),
        ("llama-server -m /m/q.gguf -ngl 99", {"model": {"uri": "file:///m/q.gguf"}, "gpu": None}),
        (
            "vllm serve a/b --served-model-name x y --enable-lora --lora-modules s=a/s",
            {
                "model": {
                    "uri": "hf://a/b",
                    "name": "x",
                    "aliases": ["y"],
                    "adapters": [{"name": "s", "uri": "hf://a/s"}],
                }
            },
        ),
        (
            "vllm serve a/b -dp 16 -dpl 8 -ep --no-enable-prefix-caching",
            {
                "decode": {"parallelism": {"data": 16, "expert": True, "nodes": 2}},
                "kv": {"prefixCaching": False},
            },
        ),
        (
            "vllm serve a/b --speculative-config.method ngram --speculative-config.num_speculative_tokens 5",
            {"engine": {"speculative": {"method": "ngram", "tokens": 5}}},
        ),
    ],
)
def test_flags_become_fields(run, text, expected):
    spec, _ = run(text)

    assert {key: spec.get(key) for key in expected} == expected


@pytest.mark.parametrize(
    ("words", "named"),
    [
        ("--max-model-len long", "--max-model-len"),
        ("--gpu-memory-utilization 90", "memoryFraction"),
        ("--kv-transfer-config '[]'", "--kv-transfer-config"),
        ("--swap-space 4", "--swap-space"),
    ],
)
def test_what_would_not_be_valid_is_dropped_by_name(run, words, named):
    spec, notes = run(f"{SERVE} {words}")

    assert (spec, named in notes) == (SERVED, True)


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("", "found no manifest"),
        ("vllm serve $MODEL", "names no model"),
        ("vllm serve 'a/b", "never closed"),
        ("vllm serve a/b -tp 3 --nnodes 2", "would not be valid"),
        pytest.param("x" * 70_000, "longer than 64 KiB", id="long"),
        pytest.param("A=aaaaaaaa\n" + "A=$A$A$A$A\n" * 40, "too long", id="growing"),
        pytest.param(f"A={'a' * 30_000}\n{SERVE}{' $A' * 10_000}", "too long", id="repeated"),
        (deployment({"env": [{"name": "A", "value": "a" * 9999}], "args": ["$(A)"] * 99}), "too long"),
        (b"\0\1", "not text"),
        ({"apiVersion": "v1", "kind": "Service"}, "nothing to import"),
        ({"apiVersion": "apps/v1", "kind": "Deployment", "spec": {}}, "it lacks 'template'"),
        (deployment({"image": "nginx"}), "none of its containers"),
        (kserve("InferenceService", predictor={"model": {"modelFormat": {"name": "sklearn"}}}), "leave it"),
    ],
)
def test_what_cannot_be_imported_is_an_error_with_the_cause(run, source, words):
    spec, notes = run(source)

    assert (spec, words in notes) == (None, True)


@pytest.mark.parametrize(
    "command",
    [
        {"args": ["--model", "/data/$(NAME)", "-tp", 2]},
        {"command": ["vllm", "serve"], "args": ["/data/q", "-tp", "2"]},
        {"command": ["/bin/sh", "-c"], "args": ["exec vllm serve /data/$NAME \\\n -tp 2"]},
    ],
)
def test_a_deployment_keeps_its_model_gpus_and_placement(run, command):
    token = {"name": "HF_TOKEN", "valueFrom": {"secretKeyRef": {"name": "hub", "key": "token"}}}
    container = {
        "image": "vllm/vllm-openai:latest",
        "env": [{"name": "NAME", "value": "q"}, token],
        "resources": {"limits": {"amd.com/gpu": "2", "memory": "64Gi"}},
        "volumeMounts": [{"name": "m", "mountPath": "/data"}, {"name": "s", "mountPath": "/dev/shm"}],
        "livenessProbe": {"httpGet": {"port": 8000}},
        "stdin": True,
    }
    volumes = [
        {"name": "m", "persistentVolumeClaim": {"claimName": "models"}},
        {"name": "s", "emptyDir": {"medium": "Memory", "sizeLimit": "2Gi"}},
    ]

    spec, notes = run(deployment(container | command, volumes=volumes, nodeSelector={"zone": "a"}))

    assert spec == {
        "model": {"uri": "pvc://models/q", "tokenSecret": {"name": "hub", "key": "token"}},
        "engine": {"env": [{"name": "NAME", "value": "q"}]},
        "gpu": {"vendor": "amd"},
        "podTemplate": {"spec": {"nodeSelector": {"zone": "a"}}},
        "decode": {
            "replicas": 3,
            "parallelism": {"tensor": 2},
            "resources": {"limits": {"memory": "64Gi"}},
            "sharedMemory": "2Gi",
        },
    }
    assert all(word in notes for word in ("openai:latest", "probes", "labels", "stdin"))


def test_an_llm_inference_service_keeps_both_pools_and_the_name_that_clients_send(run):
    def workload(gpus, args):
        env = [{"name": "VLLM_ADDITIONAL_ARGS", "value": args}]
        main = {"name": "main", "env": env, "resources": {"limits": {"nvidia.com/gpu": gpus}}}
        return {"template": {"containers": [main]}, "parallelism": {"tensor": gpus}}

    source = kserve(
        "LLMInferenceService",
        model={"uri": "s3://weights/q"},
        router={"scheduler": {}},
        unheard={"of": 1},
        scaling={"maxReplicas": 4},
        prefill=workload(2, "--max-model-len 4096 --enforce-eager") | {"replicas": 2},
        **workload(4, "--max-model-len 8192"),
    )

    spec, notes = run(source)

    assert spec == {
        "model": {"uri": "s3://weights/q", "name": "a", "maxLength": 8192},
        "prefill": {"replicas": 2, "args": ["--enforce-eager"], "parallelism": {"tensor": 2}},
        "decode": {"autoscale": {"min": 1, "max": 4}, "parallelism": {"tensor": 4}},
    }
    assert all(
        word in notes for word in ("spec.router", "spec.unheard", "second value for spec.model.maxLength")
    )


@pytest.mark.parametrize(
    "predictor",
    [
        {
            "model": {
                "modelFormat": {"name": "huggingface"},
                "storageUri": "hf://a/b",
                "args": ["--model_name=q", "--max_length=99"],
            }
        },
        {
            "containers": [
                {
                    "image": "vllm/vllm-openai",
                    "env": [{"name": "STORAGE_URI", "value": "hf://a/b"}],
                    "args": ["--model", "/mnt/models", "--served-model-name=q", "--max-model-len=99"],
                }
            ]
        },
    ],
)
def test_an_inference_service_of_kserve_keeps_its_scaling_and_service_account(run, predictor):
    more = {"minReplicas": 0, "maxReplicas": 2, "serviceAccountName": "hub"}

    spec, _ = run(kserve("InferenceService", predictor=predictor | more))

    assert spec == {
        "model": {"uri": "hf://a/b", "name": "q", "maxLength": 99},
        "podTemplate": {"spec": {"serviceAccountName": "hub"}},
        "decode": {"autoscale": {"min": 0, "max": 2}},
    }
