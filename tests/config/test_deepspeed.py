import json
import math
from dataclasses import replace

import pytest

from megazero.config.deepspeed.parse import EngineOptimizer, EngineScheduler, read_deepspeed
from megazero.config.layout import ZeroConfig
from megazero.config.optimization import LossScaleConfig, PrecisionConfig
from megazero.errors import UsageError
from tests.config.runs import parse, refusal, reloaded

TOTAL, MICRO = "train_batch_size", "train_micro_batch_size_per_gpu"
STEPS, ZERO = "gradient_accumulation_steps", "zero_optimization"


def read(**keys):
    return read_deepspeed({MICRO: 2} | keys, data_size=2)


def typed(kind, **params):
    return {"type": kind, "params": params}


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({TOTAL: 24, MICRO: 3, STEPS: 4}, (3, 4)),
        ({TOTAL: 24, MICRO: 3}, (3, 4)),
        ({TOTAL: 24, STEPS: 4, MICRO: "auto"}, (3, 4)),
        ({MICRO: 3, STEPS: 4, TOTAL: "auto"}, (3, 4)),
        ({TOTAL: 24}, (12, 1)),
        ({MICRO: 3}, (3, 1)),
    ],
)
def test_batch_triangle_is_completed(keys, expected):
    engine = read_deepspeed(keys, data_size=2)
    assert (engine.micro_batch_size, engine.accumulation_steps) == expected


def test_defaults_are_deepspeeds():
    engine = read(fp16={"enabled": True}, optimizer={"type": "Adam"})
    assert (engine.clip_norm, engine.zero, engine.bucket_size) == (1.0, ZeroConfig(), 5 * 10**8)
    assert engine.precision == PrecisionConfig("float16", LossScaleConfig(initial=2**16))
    adam = {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0}
    assert engine.optimizer == EngineOptimizer("AdamW", adam)
    assert read(optimizer=typed("adam", adam_w_mode=False)).optimizer.kind == "Adam"


def test_file_as_people_write_it(tmp_path):
    file = tmp_path / "ds_config"
    file.write_text(
        """{
          "train_batch_size": 8, "gradient_clipping": 0.5, "steps_per_print": 1e3, // often
          "bfloat16": {"enabled": true}, "fp16": {"enabled": "auto", "loss_scale": 0},
          "curriculum_learning": {"enabled": false, "min_difficulty": 8},
          "zero_optimization": {
            "stage": 3, "overlap_comm": false, "reduce_bucket_size": 2e8, "sub_group_size": 1e9,
            "stage3_param_persistence_threshold": 0, "mics_shard_size": 2, "cpu_offload": true,
            "offload_param": {"device": "cpu", "nvme_path": "/unused"},
          },
        }""",
        encoding="utf-8-sig",
    )
    engine = read_deepspeed(file, data_size=4)
    assert engine.zero == ZeroConfig(3, 2, True, True, overlap=False)
    assert (engine.clip_norm, engine.precision.dtype) == (0.5, "bfloat16")
    assert (engine.bucket_size, engine.persistence_threshold) == (200_000_000, 0)
    assert type(engine.bucket_size) is type(engine.steps_per_print) is int
    hint, automatic = engine.notices
    assert "sub_group_size has no effect" in hint
    assert automatic.endswith("the default: fp16.enabled = false (the precision is bfloat16)")


def test_the_notice_for_auto_gives_the_values_that_were_taken():
    optimizer = typed("AdamW", lr="auto", weight_decay="auto")
    (notice,) = read(optimizer=optimizer, bf16={"enabled": "auto"}).notices
    assert "optimizer.params.lr = 0.001" in notice and "weight_decay = 0.0" in notice
    assert "bf16.enabled = false (the precision is float32)" in notice


@pytest.mark.parametrize(
    ("keys", "effect", "notice"),
    [
        ({ZERO: {"max_live_parameters": 1e9}}, {}, "max_live_parameters has no effect"),
        ({ZERO: {"gather_16bit_weights_on_model_save": True}}, {"gather_on_save": True}, None),
        ({"compile": {"deepcompile": False}}, {}, None),
        ({"compile": {"deepcompile": True}}, {}, "compile has no effect"),
        ({"tensor_parallel": {"autotp_size": 1}}, {}, None),
        ({"_comment": "for two nodes", ZERO: {"_comment": ["a", "b"]}}, {}, None),
        ({"sampling_temperature": 0.7}, {}, "sampling_temperature has no effect"),
        ({"eval_batch_size": 4}, {}, "eval_batch_size has no effect"),
        ({"checkpoint_dir": "out"}, {}, "checkpoint_dir has no effect"),
        ({"dtype": "bf16"}, {}, "dtype has no effect"),
        ({"tensor_parallel": {"enabled": False}, "torch_autocast": False}, {}, None),
        ({"dataloader_drop_last": True}, {"drop_last": True}, None),
        ({ZERO: {"leaf_module": {"classes": ["Experts"]}}}, {}, "leaf_module has no effect"),
        (
            {"torch_autocast": {"enabled": True, "dtype": "bfloat16"}},
            {"torch_autocast": "bfloat16"},
            None,
        ),
        ({"data_types": {"grad_accum_dtype": "float32"}}, {}, "grad_accum_dtype has no effect"),
        (
            {"scheduler": typed("WarmupLR", warmup_type="cosine")},
            {"scheduler": EngineScheduler("WarmupLR", warmup_type="log")},
            "the warm-up is log",
        ),
        (
            {"scheduler": typed("WarmupLR", warmup_max_lr=[1e-3, 1e-4])},
            {"scheduler": EngineScheduler("WarmupLR", warmup_max_lr=(1e-3, 1e-4))},
            None,
        ),
    ],
)
def test_keys_from_well_known_projects_work_or_get_a_notice(keys, effect, notice):
    engine = read(**keys)
    assert replace(engine, notices=()) == replace(read(), **effect)
    assert [notice in text for text in engine.notices] == ([True] if notice else [])


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"gradient_cliping": 1}, "gradient_clipping"),
        ({"BF16": {"enabled": True}}, "did you mean bf16"),
        ({"fp61": {"enabled": True}}, "did you mean fp16"),
        ({"zero": {"stage": 3}}, "did you mean zero_"),
        ({"offload_param": {"device": "cpu"}}, f"{ZERO}.offload_param"),
        ({"zero_optimisation": {"stage": 3}}, ZERO),
        ({ZERO: {"max_life_parameters": 1}}, "max_live_parameters"),
        ({"stage": 3}, f"{ZERO}.stage"),
        ({"scheduler": typed("WarmupLR", warmup_type="liner")}, "linear"),
        ({"tensor_parallel": {"autotp_size": 2}}, "tensor_parallel is not supported"),
    ],
)
def test_a_near_miss_of_a_real_key_is_refused(keys, message):
    with pytest.raises(UsageError, match=message):
        read(**keys)


def test_infinite_print_interval_means_never():
    assert read(steps_per_print=math.inf).steps_per_print is None


def test_offload_below_its_stage_is_dropped_aloud():
    engine = read(zero_optimization={"stage": 2, "offload_param": {"device": "cpu"}})
    assert engine.zero == ZeroConfig(stage=2)
    assert engine.notices == ("DeepSpeed config: offload_param has no effect at stage 2",)


def test_schedulers_have_deepspeeds_defaults():
    assert read(scheduler={"type": "WarmupLR"}).scheduler == EngineScheduler(
        "WarmupLR", 1000, "log"
    )
    decay = typed("WarmupDecayLR", total_num_steps=9, warmup_num_steps=0)
    scheduler = read(scheduler=decay).scheduler
    assert (scheduler.warmup_max_lr, scheduler.warmup_num_steps) == (1e-3, 2)
    decay["params"]["warmup_max_lr"] = "auto"
    assert read(scheduler=decay).scheduler.warmup_max_lr is None


@pytest.mark.parametrize(
    ("keys", "problem"),
    [
        ({MICRO: "auto", STEPS: 2}, 'needs a number, and nothing can fill in "auto"'),
        ({TOTAL: 10}, "train_batch_size 10 is not divisible by"),
        ({TOTAL: 8, STEPS: 3}, "x data-parallel size 2 = 12; use 12"),
        ({MICRO: 1.5}, "must be a whole number"),
        ({"fp16": {"enabled": [False]}}, "fp16.enabled must be true or false, not [False]"),
        ({ZERO: {"contiguous_gradients": [False]}}, "contiguous_gradients must be true or false"),
        ({"fp16": True}, "fp16 must be a section"),
        ({"fp16": {"enabled": True}, "bf16": {"enabled": True}}, "both enabled"),
        ({"gradient_cliping": 1}, "did you mean gradient_clipping?"),
        ({"activation_checkpointing": {"partition_activation": 1}}, "mean partition_activations?"),
        ({"stage": 3}, "did you mean zero_optimization.stage?"),
        ({ZERO: {"stage": 4}}, "stage must be a whole number from 0 to 3"),
        ({ZERO: {"offload_optimizer": {"device": "nvme"}}}, "NVMe is not supported"),
        ({ZERO: {"zero_quantized_weights": True}}, "zero_quantized_weights = true is not"),
        ({ZERO: {"stage": 3, "mics_shard_size": 3}}, "does not divide the data-parallel size 2"),
        ({"curriculum_learning": {"enabled": True}}, "curriculum_learning is not supported"),
        ({"optimizer": typed("Lamb")}, "not 'Lamb'"),
        ({"optimizer": typed("Adam", momentum=0.9)}, "Adam has no momentum"),
        ({"optimizer": typed("Adam", betas=[0.9])}, "betas must be two numbers"),
        ({"optimizer": typed("SGD", nesterov=True)}, "nesterov needs a momentum"),
        ({"optimizer": {"params": {"lr": 1}}}, "optimizer.type must be"),
        ({"scheduler": typed("OneCycle")}, "not 'OneCycle'"),
        ({"scheduler": typed("WarmupCosineLR", total_num_steps="auto")}, "total_num_steps, and"),
    ],
)
def test_wrong_key_is_refused_by_name(keys, problem):
    with pytest.raises(UsageError) as caught:
        read(**keys)
    assert problem in str(caught.value)


@pytest.fixture
def flag_for(tmp_path):
    def flag_for(keys):
        (tmp_path / "ds.json").write_text(json.dumps(keys))
        return f"--deepspeed_config {tmp_path}/ds.json"

    return flag_for


def test_file_fills_in_pretraining_flags(flag_for, tmp_path):
    keys = {
        MICRO: 3,
        STEPS: 4,
        ZERO: {"stage": 2, "offload_optimizer": {"device": "cpu"}},
        "fp16": {"enabled": True, "consecutive_hysteresis": True},
        "optimizer": typed("AdamW", lr=0.5, betas=[0.8, 0.9]),
    }
    run = parse(f"--tp 2 {flag_for(keys)}", world_size=4)
    engine, config = read_deepspeed(keys, data_size=2), run.config
    assert (config.layout.zero, config.precision) == (engine.zero, engine.precision)
    assert (config.layout.micro_batch_size, config.training.batch.final_size) == (3, 24)
    assert (config.learning_rate.peak, config.optimizer.beta1) == (0.5, 0.8)
    (tmp_path / "ds.json").unlink()
    assert reloaded(run, tmp_path).config == config


def test_flags_win_over_the_file_aloud(flag_for):
    keys = {TOTAL: "auto", ZERO: {"stage": 2}, "fp16": {"enabled": True}}
    run = parse(f"--zero-stage 3 --bf16 {flag_for(keys)}")
    assert (run.config.layout.zero.stage, run.config.precision.dtype) == (3, "bfloat16")
    assert [notice.partition(" overrides")[0] for notice in run.notices] == [
        "--zero-stage 3",
        "--bf16",
    ]


@pytest.mark.parametrize(
    ("keys", "problem"),
    [
        ({"scheduler": typed("WarmupLR")}, "use --lr-decay-style"),
        ({"optimizer": typed("Adagrad")}, "not this Adagrad"),
        ({"zero_optimisation": {}}, "did you mean zero_optimization?"),
    ],
)
def test_pretraining_refuses_what_its_flags_cannot_say(keys, problem, flag_for):
    assert problem in refusal(flag_for(keys))
