import json
from dataclasses import replace

import pytest
from transformers import AutoConfig, GPT2Config, LlamaConfig

from megazero.config.data import TokenizerConfig
from megazero.config.hub import locate
from megazero.config.huggingface import hf_from_model, model_from_hf
from megazero.config.model import RopeScaling
from megazero.errors import UsageError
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


@pytest.mark.parametrize("kind", [GPT2Config, LlamaConfig])
def test_absent_keys_have_transformers_defaults(kind):
    assert model_from_hf({"model_type": kind.model_type}) == model_from_hf(kind().to_dict())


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
        ({"model_type": "mistral"}, "model_type 'mistral'"),
        (GPT2 | {"activation_function": "relu"}, "activation_function = 'relu'"),
        (GPT2 | {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        (GPT2 | {"n_layer": "many"}, "n_layer must be a whole number"),
        (LLAMA | {"hidden_act": "gelu"}, "hidden_act = 'gelu'"),
        (LLAMA | {"rope_scaling": {"type": "linear", "factor": 2}}, "rope_type = 'linear'"),
        (LLAMA | {"attention_bias": True}, "attention_bias and mlp_bias"),
        (LLAMA | {"quantization_config": {"bits": 4}}, "quantization_config"),
    ],
)
def test_model_that_computes_something_else_is_refused_by_name(source, named):
    with pytest.raises(UsageError, match=named):
        model_from_hf(source)


@pytest.mark.parametrize(
    ("source", "change", "named"),
    [
        (LLAMA, {"qk_norm": True}, "--qk-layernorm"),
        (LLAMA, {"rotary_percent": 0.4}, "--rotary-percent"),
        (LLAMA, {"norm": "layernorm"}, "LayerNorm with rotary positions"),
        (GPT2, {"num_kv_heads": 2}, "--group-query-attention"),
        (GPT2, {"linear_bias": False}, "--disable-bias-linear"),
    ],
)
def test_export_names_the_feature_that_no_class_holds(source, change, named):
    with pytest.raises(UsageError, match=named):
        hf_from_model(replace(model_from_hf(source), **change))


def test_import_takes_the_architecture_and_leaves_dropout_to_the_flags(llama):
    run = parse(
        f"--init-from-hf {llama} --hidden-dropout 0.3 --attention-dropout 0 --num-layers 3 "
        "--swiglu --use-rotary-position-embeddings --num-key-value-heads 2"
    )
    assert run.config.model == replace(model_from_hf(LLAMA), hidden_dropout=0.3)
    assert run.notices == ()
    assert reloaded(run, llama).config == run.config


def test_default_dropout_on_a_model_without_any_gets_a_notice(llama):
    assert "--hidden-dropout is 0.1 by default" in parse(f"--init-from-hf {llama}").notices[1]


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
