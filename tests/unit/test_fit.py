import json
import math

import gguf
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tandem.cli import main
from tandem.engines.sizing import Sizing
from tandem.fit import gpus, memory, rules
from tandem.fit.config import Unusable
from tandem.fit.model import shape
from tandem.fit.survey import Survey
from tests.support import models
from tests.support.models import DEEPSEEK_V3, LLAMA_70B, LLAMA_405B, MIXTRAL, SMOLLM2
from tests.support.rendering import manifest, service

GIB = 1 << 30
URI = {"uri": "hf://org/model"}


@pytest.fixture
def fit(tmp_path):
    """The decode pool's figures, and the faults by path."""

    def fit(figures, gib=80, config=None, model=None, args=(), env=(), pool=None, kv=None, **parallelism):
        subject = service(
            model=URI | (model or {}),
            engine={"version": "0.33.0", "args": list(args), "env": list(env)},
            kv=kv,
            decode={"parallelism": parallelism} | (pool or {}),
        )
        pools, faults = Survey(gib and gib * GIB, models.write(tmp_path, figures, **config or {})).of(subject)
        return pools[0] if pools else None, {fault.path.rpartition(".")[2]: fault for fault in faults}

    return fit


def test_bytes_per_token_match_a_recorded_bfloat16_handoff(fit):
    # vLLM's nixl_bytes_transferred for a prompt of 290 tokens, in blocks of 128.
    assert fit(SMOLLM2)[0].token * math.ceil(290 / 128) * 128 == 8_847_360


def test_requests_are_what_is_left_beside_the_weights(fit):
    pool, faults = fit(LLAMA_70B, model={"maxLength": 8192}, pool={"gpu": {"memoryFraction": 0.9}}, tensor=4)
    assert (pool.weights, pool.token) == (141_100_000_000 // 4, 80 * 2 * 2 * 128 * 2)
    assert pool.cache == 72 * GIB - pool.weights
    assert (pool.requests, faults) == (62, {})


@pytest.mark.parametrize(("tensor", "token"), [(1, 327680), (8, 40960), (16, 40960)])
def test_kv_heads_are_split_until_each_gpu_has_one(fit, tensor, token):
    assert fit(LLAMA_70B, tensor=tensor)[0].token == token


@pytest.mark.parametrize("tensor", [1, 8])
def test_a_latent_cache_is_whole_on_every_gpu(fit, tensor):
    assert fit(DEEPSEEK_V3, tensor=tensor)[0].token == 61 * 576 * 2


def test_the_fullest_stage_of_a_pipeline_counts(fit):
    assert fit(SMOLLM2, pipeline=4)[0].token == 23040 * 8 // 30


def test_data_parallel_ranks_share_experts_and_copy_the_rest(fit):
    # Of Mixtral's 46.7 billion parameters, 45.1 are experts.
    assert fit(MIXTRAL, data=8, expert=True)[0].weights == pytest.approx((1.6e9 + 45.1e9 / 8) * 2, rel=0.01)
    one, four = fit(SMOLLM2)[0], fit(SMOLLM2, data=4)[0]
    assert (four.weights, four.requests) == (one.weights, 4 * one.requests)


@pytest.mark.parametrize(
    ("options", "weights", "token"),
    [
        ({"model": {"quantization": "fp8"}}, 72.65e9, 327680),
        ({"model": {"dtype": "float32"}}, 282.2e9, 655360),
        ({"config": {"torch_dtype": "float32"}}, 70.55e9, 327680),
        ({"config": {"quantization_config": {"bits": 4}}, "model": {"quantization": "awq"}}, 141.1e9, 327680),
        ({"kv": {"dtype": "fp8_e4m3"}}, 141.1e9, 163840),
        ({"args": ["--cpu-offload-gb", "100"]}, 141.1e9 - 100 * GIB, 327680),
        ({"config": {"head_dim": 64}}, 141.1e9, 163840),
    ],
)
def test_types_and_quantization_change_the_sizes(fit, options, weights, token):
    pool, _ = fit(LLAMA_70B, **options)
    assert (pool.weights, pool.token) == (pytest.approx(weights, rel=0.002), token)


def test_a_window_or_a_recurrent_layer_keeps_less(fit):
    kinds = ["sliding_attention"] * 10 + ["full_attention"] * 5 + ["linear_attention"] * 15
    mamba = {"mamba_d_state": 16, "mamba_d_conv": 4, "mamba_expand": 2}
    pool, _ = fit(SMOLLM2, config={"layer_types": kinds, "sliding_window": 128} | mamba)
    assert pool.request == 768 * (10 * 128 + 5 * 8192) + 15 * 2 * 576 * (3 + 16) * 2
    assert (
        fit(SMOLLM2, config={"sliding_window": 128, "use_sliding_window": False})[0].request == 23040 * 8192
    )


def test_a_multimodal_model_is_sized_by_its_text_model(fit):
    assert fit(({"text_config": SMOLLM2[0]}, SMOLLM2[1]))[0].token == 23040


@pytest.mark.parametrize(
    ("model", "length", "advice"),
    [
        (LLAMA_70B, 4096, "tensor: 2"),
        (LLAMA_70B, 131072, "tensor: 4"),
        (LLAMA_405B, 32768, "tensor: 8, pipeline: 2 (or tensor: 16), with nodes: 2 at 8 GPUs per node"),
    ],
)
def test_a_model_that_is_too_large_is_refused_with_the_smallest_parallelism(fit, model, length, advice):
    fault = fit(model, model={"maxLength": length})[1]["parallelism"]
    assert fault.severity == "error"
    assert fault.fix.endswith(advice)


def test_a_pool_that_receives_kv_is_not_advised_a_pipeline(tmp_path):
    subject = service(model=URI | {"maxLength": 8192}, prefill={})
    prefill, decode = Survey(80 * GIB, models.write(tmp_path, LLAMA_405B)).of(subject)[1]
    assert "pipeline: 2" in prefill.fix
    assert decode.fix.endswith("fits, tensor: 16, with nodes: 2 at 8 GPUs per node")


def test_the_fit_is_checked_together_with_other_faults(tmp_path, capsys):
    file = models.write(tmp_path, LLAMA_70B) / "in.json"
    file.write_text(json.dumps(manifest(engine={"version": "0.33.0", "args": ["--swap-space", "4"]})))
    assert main(["validate", "-f", str(file), "--model-dir", str(tmp_path), "--gpu-memory", "80g"]) == 1
    out, err = capsys.readouterr()
    assert ("--swap-space" in err, "does not fit" in err, "80.0 GiB" in out) == (True, True, True)


def test_the_length_that_is_suggested_fits(fit):
    fault = fit(LLAMA_70B, tensor=2)[1]["maxLength"]
    assert fault.severity == "error"
    assert not fit(LLAMA_70B, model={"maxLength": int(fault.fix.split()[3])}, tensor=2)[1]


def test_what_is_close_only_warns(fit):
    def severity(gib, **config):
        return fit(LLAMA_70B, gib, config, {"maxLength": 16}, tensor=2)[1]["parallelism"].severity

    assert [severity(71), severity(71, num_nextn_predict_layers=1), severity(72)] == [
        "error",
        *["warning"] * 2,
    ]


def test_a_fixed_cache_must_hold_one_request(fit):
    pool, faults = fit(SMOLLM2, args=["--kv-cache-memory-bytes=100M"])
    assert (pool.cache, faults["maxLength"].severity) == (100 << 20, "error")


def test_heads_must_divide_and_experts_must_exist(fit):
    assert "9 attention heads" in fit(SMOLLM2, tensor=2)[1]["tensor"].reason
    assert "1, 3, 9" in fit(SMOLLM2, tensor=2)[1]["tensor"].fix
    assert "2 KV heads" in fit(SMOLLM2, config={"num_key_value_heads": 2}, tensor=3)[1]["tensor"].reason
    assert list(fit(SMOLLM2, tensor=3, expert=True)[1]) == ["expert"]


YARN = {"rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8192}}


@pytest.mark.parametrize(
    ("options", "severity"),
    [
        ({}, "error"),
        ({"config": {"rope_scaling": {"rope_type": "llama3", "factor": 8.0}}}, "error"),
        ({"config": {"rope_scaling": {"type": "linear", "factor": 2.0}}}, "error"),
        ({"config": YARN}, None),
        ({"args": ["--hf-overrides", json.dumps(YARN)]}, None),
        ({"args": ["--hf-overrides.max_position_embeddings=32768"]}, "warning"),
        ({"env": [{"name": "VLLM_ALLOW_LONG_MAX_MODEL_LEN", "value": "1"}]}, "warning"),
    ],
)
def test_a_length_beyond_the_models_is_refused_unless_it_is_extended(fit, options, severity):
    fault = fit(SMOLLM2, model={"maxLength": 32768}, **options)[1].get("maxLength")
    assert (fault and fault.severity) == severity


@pytest.mark.parametrize("model", [SMOLLM2, LLAMA_70B, MIXTRAL, DEEPSEEK_V3])
def test_without_weight_files_their_size_is_estimated(fit, model):
    pool, faults = fit((model[0], 0))
    assert pool.weights == pytest.approx(model[1], rel=0.05)
    assert "estimated" in faults["uri"].reason


def test_only_one_copy_of_the_weights_counts(fit, tmp_path):
    pointer = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1000000\n"
    shards = [f"model-0000{n}-of-00002.safetensors" for n in (1, 2)]
    for name in (*shards, "consolidated.safetensors", "pytorch_model.bin"):
        (tmp_path / name).write_text(pointer)
    (tmp_path / "model.safetensors.index.json").write_text(
        json.dumps({"weight_map": dict(enumerate(shards))})
    )
    assert fit((SMOLLM2[0], 0))[0].weights == 2_000_000


@pytest.mark.parametrize(
    ("product", "resource", "gib"),
    [
        ("NVIDIA-H100-80GB-HBM3", None, 80),
        ("NVIDIA-A100-SXM4-40GB", None, 40),
        ("NVIDIA-H100-NVL", None, 94),
        ("NVIDIA-L4", None, 24),
        ("NVIDIA-L40S", None, 48),
        ("AMD_Instinct_MI300X_OAM", None, 192),
        ("NVIDIA-A100-SXM4-80GB-MIG-1g.10gb", None, 10),
        ("NVIDIA-A100-SXM4-80GB", "nvidia.com/mig-3g.40gb", 40),
        ("NVIDIA-GH200-480GB", None, None),
        ("NVIDIA-A100", None, None),
    ],
)
def test_a_gpus_memory_follows_from_its_name(product, resource, gib):
    assert gpus.memory(product, resource) == (gib and gib * GIB)


def test_an_unknown_gpu_still_gets_the_checks_that_need_no_memory(fit):
    pool, faults = fit(SMOLLM2, gib=None, tensor=2)
    assert (pool.requests, set(faults)) == (None, {"tensor", "product"})


def test_a_gguf_file_is_sized_from_its_head(tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "m.gguf", "llama")
    writer.add_block_count(30)
    writer.add_embedding_length(576)
    writer.add_head_count(9)
    writer.add_head_count_kv(3)
    writer.add_token_list(["a word" * 50] * 1000)  # longer than the head that is read
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    subject = service(
        engine={"type": "llamacpp"},
        model={"uri": f"file://{tmp_path}/m.gguf"},
        kv={"dtype": "q8_0"},
        decode={"batching": {"maxSequences": 64}},
    )
    (pool,), (fault,) = Survey(GIB).of(subject)
    assert (pool.weights, pool.token) == ((tmp_path / "m.gguf").stat().st_size, 23040 * 17 // 32)
    assert (fault.severity, "64 requests of 4096 tokens" in fault.reason) == ("warning", True)


def test_the_command_prints_each_pool(tmp_path, capsys):
    models.write(tmp_path, LLAMA_70B)
    spec = {"model": {"uri": f"file://{tmp_path}", "maxLength": 8192}, "gpu": {"product": "NVIDIA-H200"}}
    file = tmp_path / "in.json"
    file.write_text(json.dumps(manifest(**spec, prefill={"parallelism": {"tensor": 2}})))
    assert main(["validate", "--fit", "-f", str(file)]) == 1
    assert "prefill 2 141.0 GiB 65.7 GiB 64.0 GiB 163840 8192 51" in " ".join(capsys.readouterr().out.split())
    assert main(["validate", "--gpu-memory", "192GB", "-o", "json", "-f", str(file)]) == 0
    assert json.loads(capsys.readouterr().out)["services"][0]["fit"]["decode"]["fullLengthRequests"] == 18


def test_a_model_that_cannot_be_read_fails_the_check(tmp_path):
    for uri, advice in (("pvc://claim/m", "--model-dir"), (f"file://{tmp_path}/absent", "path")):
        (fault,) = Survey(GIB).of(service(model={"uri": uri}))[1]
        assert (fault.severity, advice in fault.fix) == ("error", True)


KEYS = st.sampled_from(
    [*DEEPSEEK_V3[0], "layer_types", "rope_scaling", "sliding_window", "text_config", "factor"]
)
JUNK = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=2),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=2),
    max_leaves=3,
)


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.dictionaries(KEYS, JUNK, max_size=3))
def test_any_config_is_sized_or_declined(changes):
    try:
        figures = shape(DEEPSEEK_V3[0] | changes, {})
    except Unusable:
        return
    problem = memory.PoolModel("decode", figures, GIB, Sizing(tensor=2), GIB)
    assert memory.estimate(problem).weights > 0
    assert all(fault.fix for fault in rules.faults(problem))


def test_an_encoder_needs_no_kv_cache(fit):
    small_cache = ["--kv-cache-memory-bytes", "1M"]

    pool, faults = fit(
        SMOLLM2, config={"model_type": "xlm-roberta"}, model={"task": "score"}, args=small_cache
    )

    assert (pool.token, pool.requests, faults) == (0, None, {})


def test_whisper_is_sized_by_its_decoder(fit):
    whisper = {"d_model": 1280, "num_hidden_layers": 32, "decoder_layers": 4, "decoder_attention_heads": 20}

    pool, _ = fit((whisper | {"model_type": "whisper", "is_encoder_decoder": True}, GIB))

    assert (pool.length, pool.request) == (448, 4 * 2 * 1280 * 2 * (448 + 1500))


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"config": {"attention_chunk_size": 8192}}, "attention_chunk_size"),
        ({"config": {"kv_source_layers": [0, 0, 2]}}, "kv_source_layers"),
        ({"config": {"mixing": [1, 2] * 40}}, "mixing"),
        ({"config": {"layer_types": ["wavelet"] * 80}}, "wavelet"),
        ({"config": {"layer_types": ["linear_attention"] * 80}}, "recurrent layers"),
        ({"config": {"model_type": "unheard_of", "sliding_window": 128}}, "in which layers"),
        ({"config": {"model_type": "unheard_of", "kv_lora_rank": 512}}, "kv_lora_rank"),
        ({"config": {"num_hidden_layers": "many"}}, "num_hidden_layers"),
        ({"kv": {"dtype": "unheard_of"}}, "kv.dtype"),
        ({"args": ["--hf-config-path", "org/other"]}, "--hf-config-path"),
    ],
)
def test_what_is_not_understood_is_named_and_gets_no_verdict(fit, options, named):
    pool, faults = fit(LLAMA_70B, **options)

    (fault,) = faults.values()
    assert (pool, fault.severity) == (None, "warning")
    assert "no verdict" in fault.reason
    assert named in fault.reason


def test_the_command_says_when_it_has_no_verdict(tmp_path, capsys):
    file = models.write(tmp_path, LLAMA_70B, kv_source_layers=[0]) / "in.json"
    file.write_text(json.dumps(manifest()))

    assert main(["validate", "-f", str(file), "--model-dir", str(tmp_path)]) == 0

    assert capsys.readouterr().out.endswith("is valid, but whether its model fits is not known\n")


def test_a_length_of_auto_is_the_longest_that_fits(fit):
    pool, faults = fit(LLAMA_70B, model={"maxLength": "auto"}, tensor=2)

    assert (faults, pool.requests) == ({}, 1)
    assert not fit(LLAMA_70B, model={"maxLength": pool.length}, tensor=2)[1]
    assert fit(LLAMA_70B, model={"maxLength": pool.length + 256}, tensor=2)[1]


def test_a_length_of_auto_is_at_most_the_models_and_needs_the_weights_to_fit(fit):
    auto = {"maxLength": "auto"}

    assert fit(LLAMA_70B, model=auto, tensor=8)[0].length == 131072
    assert fit(LLAMA_70B, gib=None, model=auto)[0].length == 131072
    assert fit(LLAMA_70B, model=auto)[1]["parallelism"].severity == "error"


@pytest.mark.parametrize("method", ["fp8", "mxfp4", "bitsandbytes", "modelopt_fp4"])
@pytest.mark.parametrize("config", [{}, {"quantization_config": {"bits": 4}}])
def test_quantized_files_are_not_quantized_again(fit, method, config):
    pool, _ = fit((LLAMA_70B[0], 40 * GIB), config=config, model={"quantization": method})

    assert pool.weights == 40 * GIB


def test_a_method_for_experts_leaves_the_other_weights(fit):
    pool, _ = fit(MIXTRAL, model={"quantization": "experts_int8"})

    assert pool.weights == pytest.approx(45.1e9 + 1.6e9 * 2, rel=0.01)


def test_without_the_hybrid_manager_windowed_layers_keep_every_token(fit):
    config = {"sliding_window": 128, "sliding_window_pattern": 2}

    pool, _ = fit(SMOLLM2, config=config, args=["--disable-hybrid-kv-cache-manager"])

    assert pool.request == 23040 * 8192


@pytest.mark.parametrize("engine", ["sglang", "trtllm"])
def test_weights_beyond_the_whole_gpu_are_refused_on_any_engine(tmp_path, engine):
    subject = service(model=URI, engine={"type": engine})

    (fault,) = Survey(80 * GIB, models.write(tmp_path, LLAMA_70B)).of(subject)[1]

    assert fault.severity == "error"


def test_each_of_sglangs_copies_has_its_own_gpus_weights_and_cache(tmp_path):
    def pool(**parallelism):
        subject = service(model=URI, engine={"type": "sglang"}, decode={"parallelism": parallelism})
        return Survey(80 * GIB, models.write(tmp_path, MIXTRAL)).of(subject)[0][0]

    one, four = pool(tensor=2), pool(tensor=2, data=4)

    assert one.requests > 0
    assert (four.gpus, four.weights, four.requests) == (8, one.weights, 4 * one.requests)


def test_a_pools_own_flag_turns_off_the_second_recurrent_state(fit):
    def peak(**settings):
        return fit(SMOLLM2, config={"model_type": "falcon_h1"}, **settings)[0].peak

    assert peak(pool={"args": ["--no-enable-prefix-caching"]}) == peak(kv={"prefixCaching": False}) < peak()


def test_settings_for_another_runtime_do_not_hide_the_verdict(fit):
    for_browsers = {"transformers.js_config": {"kv_cache_dtype": {"q4f16": "float16"}}}

    assert fit(SMOLLM2, config=for_browsers) == fit(SMOLLM2)


def test_a_model_with_only_mistrals_params_is_sized(tmp_path):
    params = {"dim": 5120, "n_layers": 40, "n_heads": 32, "n_kv_heads": 8, "head_dim": 128}
    (tmp_path / "params.json").write_text(json.dumps(params))

    (pool,), _ = Survey(80 * GIB, tmp_path).of(service(model=URI))

    assert pool.request == 40 * 2 * 8 * 128 * 2 * 128_000
