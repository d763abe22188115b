"""Real llama.cpp on loopback, started as a service's pod would be."""

from itertools import pairwise

from sandbox.engines import run_llamacpp
from sandbox.install import model
from tandem.engines.llamacpp.launch import SLOT_FOLDER
from tests.support.dataplane import http
from tests.support.rendering import container, pod
from tests.support.run import or_skip


def add_pod(rig, role="decode", *more_flags, **spec):
    """Adds the engine and the sidecar that `spec` renders. Only addresses and the slots' folder differ."""
    with or_skip():
        weights = {"uri": f"file://{model.gguf()}", "maxLength": 512} | spec.pop("model", {})
    engine = {"type": "llamacpp"} | spec.pop("engine", {})
    rendered = pod(role, model=weights, engine=engine, gpu={"vendor": "none"}, **spec)
    folder = rig.folder / f"slots-{len(rig.sidecars)}"
    folder.mkdir()

    def words(name):
        return [word.replace(SLOT_FOLDER, str(folder)) for word in container(rendered, name)["args"]]

    server = rig.enter_context(run_llamacpp(*words("engine"), *more_flags))
    told = [pair for pair in pairwise(words("sidecar")) if pair[0] in ("--engine-option", "--max-sequences")]
    sidecar = rig.sidecar(f"127.0.0.1:{server.port}", *sum(told, ()), role=role, engine="llamacpp")
    sidecar.server, sidecar.slot_folder = server, folder
    return sidecar


def slots_of(pod):
    return http.get(f"{pod.server.url}/slots").json()


def busy_slots(pod):
    return sum(slot["is_processing"] for slot in slots_of(pod))
