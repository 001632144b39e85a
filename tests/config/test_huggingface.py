import json
import math
from dataclasses import replace

import pytest
import transformers
from transformers import AutoConfig

from megazero.config.data import TokenizerConfig
from megazero.config.hub import locate
from megazero.config.rope import RopeScaling
from megazero.errors import UsageError
from megazero.models.registry import hf_from_model, model_from_hf
from tests.config.runs import config, parse, refusal, reloaded

SCALING = {
    "rope_type": "llama3",
    "factor": 32.0,
    "low_freq_factor": 2.0,
    "high_freq_factor": 8.0,
    "original_max_position_embeddings": 64,
}
LLAMA = {
    "model_type": "llama",
    "num_hidden_layers": 3,
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 10,
    "vocab_size": 99,
    "max_position_embeddings": 128,
    "rope_theta": 500000.0,
    "rope_scaling": SCALING,
}
GPT2 = {"model_type": "gpt2", "n_inner": 100, "activation_function": "gelu", "attn_pdrop": 0.2}


def through_transformers(config_json):
    loaded = AutoConfig.for_model(**json.loads(json.dumps(config_json)))
    return json.loads(loaded.to_json_string())


@pytest.fixture
def llama(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA))
    return tmp_path


def test_llama_reads_alike_in_both_spellings_of_its_rotary_parameters():
    model = model_from_hf(LLAMA)
    assert (model.rotary_base, model.rope_scaling) == (5e5, RopeScaling(32, 2, 8, 64))
    assert (model.num_kv_heads, model.head_size, model.tied_embeddings) == (2, 10, False)
    newer = {key: value for key, value in LLAMA.items() if not key.startswith("rope")}
    assert model_from_hf(newer | {"rope_parameters": SCALING | {"rope_theta": 5e5}}) == model


@pytest.mark.parametrize("source", [GPT2, LLAMA, LLAMA | {"rope_scaling": None}])
def test_exported_model_comes_back_through_transformers(source):
    model = model_from_hf(source)
    assert model_from_hf(through_transformers(hf_from_model(model))) == model


@pytest.mark.parametrize(
    ("source", "named"),
    [
        ({"model_type": "mamba"}, "model_type 'mamba'; only gpt2, llama, mistral"),
        ({"model_type": "gemma3", "text_config": {"model_type": "gemma3_text"}}, "language model"),
        ({"model_type": "qwen3", "attention_bias": True}, "attention_bias = True"),
        ({"model_type": "gemma2", "use_bidirectional_attention": True}, "use_bidirectional"),
        ({"model_type": "gemma2", "layer_types": ["chunked_attention"] * 26}, "chunked_attention"),
        ({"model_type": "mistral", "layer_types": ["full_attention"]}, "must list 32 layers"),
        (GPT2 | {"activation_function": "relu"}, "activation_function = 'relu'"),
        (GPT2 | {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        (GPT2 | {"n_layer": "many"}, "n_layer must be a whole number"),
        (LLAMA | {"hidden_act": "relu"}, "hidden_act = 'relu'"),
        (LLAMA | {"rope_scaling": {"type": "dynamic", "factor": 2}}, "rope_type = 'dynamic'"),
        (LLAMA | {"attention_bias": True}, "attention_bias and mlp_bias"),
        (LLAMA | {"quantization_config": {"bits": 4}}, "quantization_config"),
        (LLAMA | {"is_causal": False}, "is_causal = False"),
    ],
)
def test_model_that_computes_something_else_is_refused_by_name(source, named):
    with pytest.raises(UsageError, match=named):
        model_from_hf(source)


@pytest.mark.parametrize(
    ("source", "change", "named"),
    [
        (LLAMA, {"attention_softcap": 30.0}, "llama, differs in --attn-logit-softcapping"),
        (GPT2, {"qk_norm": True}, "gpt2, differs in --qk-layernorm"),
        (LLAMA, {"rotary_percent": 0.4}, "--rotary-percent"),
        (LLAMA, {"norm": "layernorm"}, "--normalization"),
        (GPT2, {"num_kv_heads": 2}, "--num-query-groups"),
        (GPT2, {"linear_bias": False}, "--disable-bias-linear"),
    ],
)
def test_export_names_the_feature_that_no_class_holds(source, change, named):
    with pytest.raises(UsageError, match=named):
        hf_from_model(replace(model_from_hf(source), **change))


def test_import_takes_the_architecture_and_a_flag_changes_its_dropout(llama):
    run = parse(
        f"--init-from-hf {llama} --hidden-dropout 0.3 --attention-dropout 0 --num-layers 3 "
        "--swiglu --use-rotary-position-embeddings --num-key-value-heads 2"
    )
    assert run.config.model == replace(model_from_hf(LLAMA), hidden_dropout=0.3)
    assert run.notices == ()
    assert reloaded(run, llama).config == run.config


def test_dropout_is_the_models_own(llama):
    model = config(f"--init-from-hf {llama}").model
    assert (model.attention_dropout, model.hidden_dropout) == (0, 0)


YARN = "--position-embedding-type yarn --rotary-scaling-factor 4"


@pytest.mark.parametrize(
    ("flags", "change"),
    [
        (
            "--rotary-base 1e6 --max-position-embeddings 512",
            {"rotary_base": 1e6, "max_positions": 512},
        ),
        ("--rope-scaling-factor 16", {"rope_scaling": RopeScaling(16, 2, 8, 64)}),
        (
            "--rotary-seq-len-interpolation-factor 2",
            {"rope_scaling": RopeScaling(2, kind="linear")},
        ),
        (YARN, {"rope_scaling": RopeScaling(4, 1, 32, 128, "yarn", 1 + 0.1 * math.log(4))}),
        ("--untie-embeddings-and-output-weights", {}),
    ],
)
def test_the_rotary_base_its_scaling_and_the_length_may_change(flags, change, llama):
    run = parse(f"--init-from-hf {llama} {flags}")
    assert (run.config.model, run.notices) == (replace(model_from_hf(LLAMA), **change), ())
    assert reloaded(run, llama).config == run.config
    exported = hf_from_model(run.config.model, source=through_transformers(LLAMA))
    assert model_from_hf(through_transformers(exported)) == run.config.model


def test_turning_the_scaling_off_gets_a_notice(llama):
    run = parse(f"--init-from-hf {llama} --use-rope-scaling=false")
    assert run.config.model.rope_scaling is None
    assert run.notices == (f"the flags turn off the rotary scaling of --init-from-hf {llama}",)


def test_learned_positions_cannot_grow(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(GPT2))
    assert "contradicts" in refusal(f"--init-from-hf {tmp_path} --max-position-embeddings 2048")


def test_any_flag_changes_an_architecture_without_weights(tmp_path):
    gemma = {"model_type": "gemma3_text", "attn_logit_softcapping": 50}
    (tmp_path / "config.json").write_text(json.dumps(gemma))
    run = parse(f"--hf-config {tmp_path} --num-layers 36 --squared-relu")
    model = run.config.model
    assert model == replace(model_from_hf(gemma), num_layers=36, activation="squared_relu")
    assert [n for n in range(36) if not model.window_of(n)] == [5, 11, 17, 23, 29, 35]
    assert run.config.training.init_from_hf is None
    assert run.notices == (
        "config.json: attn_logit_softcapping has no effect, as in transformers' Gemma 3",
    )
    assert reloaded(run, tmp_path).config == run.config


def test_imported_model_brings_its_tokenizer(llama):
    real = config(f"--init-from-hf {llama} --data-path a").tokenizer
    assert real == TokenizerConfig("huggingface", model=str(llama))
    assert config(f"--init-from-hf {llama}").tokenizer == TokenizerConfig("null", vocab_size=99)


@pytest.mark.parametrize(
    "flag", ["--num-layers 4", "--qk-layernorm", "--num-key-value-heads 3", "--vocab-size 100"]
)
def test_flag_that_contradicts_the_imported_model_is_refused(flag, llama):
    assert f"{flag} contradicts --init-from-hf" in refusal(f"--init-from-hf {llama} {flag}")


def test_locate_says_what_is_missing(llama):
    assert locate(llama, "config.json") == llama / "config.json"
    with pytest.raises(UsageError, match=r"has no tokenizer\.json"):
        locate(llama, "tokenizer.json")
    with pytest.raises(UsageError, match="is a file"):
        locate(llama / "config.json", "config.json")
    with pytest.raises(UsageError, match="neither a folder nor a name"):
        locate(llama / "absent", "config.json")


def test_keys_that_transformers_prefers_win():
    source = GPT2 | {"num_attention_heads": 1, "num_hidden_layers": 5}
    ours, theirs = model_from_hf(source), transformers.GPT2Config.from_dict(dict(source))
    assert (ours.num_heads, ours.num_layers) == (theirs.n_head, theirs.n_layer) == (1, 5)
    yarn = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 8}
    source = LLAMA | {"rope_scaling": yarn, "original_max_position_embeddings": 16}
    assert model_from_hf(source).rope_scaling.original_length == 16
