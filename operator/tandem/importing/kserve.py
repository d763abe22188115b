"""KServe's LLMInferenceService and InferenceService."""

from collections.abc import Mapping
from typing import Final

from tandem.importing import command_line, pod, shell, values
from tandem.importing.draft import CannotImport, Draft
from tandem.importing.engines import vllm
from tandem.importing.shell import Command
from tandem.importing.values import Flag, Rule, text, to
from tandem.kube.objects import Object

_MORE_ARGS: Final = "VLLM_ADDITIONAL_ARGS"
_MODEL_FOLDER: Final = "file:///mnt/models"  # where KServe puts what the URI names
_LORA_FLAGS: Final = {
    "maxRank": "--max-lora-rank",
    "maxAdapters": "--max-loras",
    "maxCpuAdapters": "--max-cpu-loras",
}


def from_llm_service(source: Object) -> Draft:
    draft, spec = pod.named_after(source), source["spec"]
    if spec.pop("baseRefs", None):
        draft.drop("spec.baseRefs", "what those configs add is missing; merge them in, and import again")
    model = spec.pop("model", None) or {}
    draft.put("model.uri", model.pop("uri", None))
    draft.put("model.name", model.pop("name", None) or draft.name)
    lora = model.pop("lora", None) or {}
    adapters = lora.pop("adapters", None) or ()
    draft.put("model.adapters", [{"name": each.get("name"), "uri": each.get("uri")} for each in adapters])
    words = [word for key, flag in _LORA_FLAGS.items() if key in lora for word in (flag, str(lora.pop(key)))]
    draft.drop_rest(lora, "spec.model.lora")
    draft.drop_rest(model, "spec.model")
    if spec.pop("router", None) is not None:
        draft.drop("spec.router", "Tandem has routers of its own; for an HTTPRoute, set spec.expose.gateway")
    prefill = spec.pop("prefill", None)
    _carry_workload(draft, "decode", spec, "spec", words)
    if prefill is not None:
        _carry_workload(draft, "prefill", prefill, "spec.prefill", words)
    return draft


def from_service(source: Object) -> Draft:
    draft, spec = pod.named_after(source), source["spec"]
    predictor = spec.pop("predictor", None) or {}
    least, most = predictor.pop("minReplicas", None), predictor.pop("maxReplicas", None)
    if least == 0 or (most or 0) > (least or 1):
        draft.put("decode.autoscale", {"min": 1 if least is None else least, "max": most or 1})
    else:
        draft.put("decode.replicas", least)
    for group in ("labels", "annotations"):
        draft.put(f"decode.podTemplate.metadata.{group}", predictor.pop(group, None))
    if "model" in predictor:
        _carry_runtime(draft, predictor.pop("model"), predictor)
    elif "containers" in predictor:
        stored = [uri for each in predictor["containers"] if (uri := _take_variable(each, "STORAGE_URI"))]
        pod.carry_own_pod(draft, predictor, "spec.predictor")
        if stored and (path := draft.get("model.uri") or "").startswith(_MODEL_FOLDER):
            draft.spec["model"]["uri"] = stored[0].rstrip("/") + path.removeprefix(_MODEL_FOLDER)
    else:
        raise CannotImport("its predictor is no language model's; leave it with KServe")
    draft.drop_rest(spec, "spec")
    return draft


def _carry_runtime(draft: Draft, model: Object, predictor: Object) -> None:
    runtime = f"{(model.pop('modelFormat', None) or {}).get('name')} {model.pop('runtime', '')}".lower()
    if "huggingface" not in runtime and "vllm" not in runtime:
        raise CannotImport("its model's format is neither huggingface nor vLLM; leave it with KServe")
    draft.put("model.uri", model.pop("storageUri", None))
    words = [str(word) for word in model.get("args") or ()]
    command_line.carry(draft, "decode", Command("vllm", words, image=model.get("image", "")), _RUNTIME_FLAGS)
    draft.put("model.name", draft.get("model.name") or draft.name)
    pod.carry(draft, "decode", predictor, model, "spec.predictor")


def _carry_workload(draft: Draft, role: str, workload: Object, path: str, more_words: list[str]) -> None:
    draft.put(f"{role}.replicas", workload.pop("replicas", None))
    if scaling := workload.pop("scaling", None):
        bounds = {"min": scaling.pop("minReplicas", 1), "max": scaling.pop("maxReplicas", None)}
        draft.put(f"{role}.autoscale", bounds)
        draft.drop_rest(scaling, f"{path}.scaling")
    draft.put(f"{role}.rollout", workload.pop("rolloutStrategy", None))
    draft.put(f"{role}.podTemplate.metadata.annotations", workload.pop("annotations", None))
    if offload := workload.pop("kvCacheOffloading", None):
        draft.put(f"{role}.offload.cpu", offload.pop("cpu", None))
        draft.drop_rest(offload, f"{path}.kvCacheOffloading")
    words = _parallelism_flags(draft, workload.pop("parallelism", None) or {}, path)
    template = workload.pop("template", None) or {}
    main: Object = next((each for each in template.get("containers") or () if each.get("name") == "main"), {})
    if main.get("command"):
        draft.drop(f"{path}.template's command", "Tandem starts the engine; import that command line apart")
    else:
        words += map(str, main.get("args") or ())
    words += [*more_words, *shell.split(_take_variable(main, _MORE_ARGS) or "", pod.literal_env(main))]
    command_line.carry(draft, role, Command("vllm", words, image=main.get("image", "")))
    pod.carry(draft, role, template, main, f"{path}.template")
    if workload.pop("worker", None):
        draft.drop(f"{path}.worker", "all pods of a replica get what the template states")
    draft.drop_rest(workload, path)


def _parallelism_flags(draft: Draft, stated: Object, path: str) -> list[str]:
    flags = {key: f"--{key}-parallel-size" for key in ("tensor", "pipeline", "data")}
    flags["dataLocal"] = "--data-parallel-size-local"
    if (stages := stated.get("pipeline") or 1) > 1:  # KServe gives each stage a pod
        stated, flags["nodes"] = stated | {"nodes": stages}, "--nnodes"
    words = [f"{flag}={stated.pop(key)}" for key, flag in flags.items() if key in stated]
    words += ["--enable-expert-parallel"] if stated.pop("expert", None) else []
    draft.drop_rest(stated, f"{path}.parallelism")
    return words


def _take_variable(container: Object, name: str) -> str | None:
    if (value := pod.literal_env(container).get(name)) is not None:
        container["env"] = [each for each in container["env"] if each["name"] != name]
    return value


def _drop_wrapper_flag(draft: Draft, _: str, flag: Flag) -> None:
    draft.drop(flag.name, "it is a flag of KServe's own server")


# Those of KServe's Hugging Face server, which wraps vLLM.
_RUNTIME_FLAGS: Final[Mapping[str, Rule]] = {
    "--model-id": values.model,
    "--model-name": values.served_names,
    "--model-revision": to("model.revision", text),
    "--max-length": vllm.READER.rules["--max-model-len"],
    **dict.fromkeys(("--model-dir", "--backend", "--task", "--disable-log-requests"), _drop_wrapper_flag),
}
