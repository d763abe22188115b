import pytest

from tandem.plan.observe.crashes import error_line

UNREADABLE_GGUF = """\
0.00.011.718 E {}
0.00.011.726 E llama_model_load: error loading model: llama_model_loader: failed to load model from /m.gguf
0.00.011.736 E srv    load_model: failed to load model, '/m.gguf'
0.00.012.416 E srv          main: exiting due to model loading error
"""
GGUF_CAUSES = (
    "gguf_init_from_file: failed to open GGUF file '/m.gguf' (No such file or directory)",
    "gguf_init_from_file_ptr: invalid magic characters: 'junk', expected 'GGUF'",
)
VLLM = """\
\x1b[1;36m(EngineCore pid=71)\x1b[0;0m ERROR 01-02 03:04:05 [core.py:1108]     raise ValueError(
(EngineCore pid=71) ERROR 01-02 03:04:05 [core.py:1108] ValueError: No available memory for the cache blocks.
(APIServer pid=1) Traceback (most recent call last):
(APIServer pid=1)     raise RuntimeError("an error")
(APIServer pid=1) RuntimeError: Engine core initialization failed. See root cause above.
"""
LLAMACPP = """\
llama_model_load: error loading model: failed to load model from /m.gguf
srv    operator(): cleaning up before exit...
main: exiting due to model loading error
"""


@pytest.mark.parametrize(
    ("log", "line"),
    [
        (VLLM, "ValueError: No available memory for the cache blocks."),
        (VLLM.splitlines()[-1], "RuntimeError: Engine core initialization failed. See root cause above."),
        (LLAMACPP, "llama_model_load: error loading model: failed to load model from /m.gguf"),
        *((UNREADABLE_GGUF.format(cause), cause) for cause in GGUF_CAUSES),
        ("usage: vllm\nvllm: error: unrecognized arguments: -x\n", "vllm: error: unrecognized arguments: -x"),
        ("loading\nSegmentation fault\n\n", "Segmentation fault"),
        ("", ""),
    ],
)
def test_the_root_cause_is_picked_from_a_log(log, line):
    assert error_line(log) == line
