"""Each field of a run's configuration, changed alone, changes what the run computes or writes.

tests/config shows that each flag changes a field.
"""

import contextlib
import dataclasses
import gc
import io
import re
import typing
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from megazero.config.data import Blend
from megazero.config.optimization import BatchSchedule
from megazero.config.run import RunConfig
from megazero.optim.loss_scaler import LossScaler
from megazero.training.health import Unhealthy
from megazero.training.job import prepare_job
from megazero.training.loop import train
from tests.config.runs import config as parse
from tests.data.helpers import random_documents, write_dataset
from tests.metrics.runs import metrics
from tests.ranks import run_ranks

BASE = (
    "--num-layers 1 --hidden-size 16 --num-attention-heads 2 --seq-length 8 --micro-batch-size 2 "
    "--train-iters 4 --lr 0.01 --tokenizer-type NullTokenizer --vocab-size 101 --eval-iters 0 "
    "--init-method-std 0.2 --log-interval 1 --metrics-file metrics.jsonl --data-path ../a"
)
ROPE = "--position-embedding-type rope --use-rope-scaling --rotary-base 1e6 --kv-channels 32"
YARN = "--position-embedding-type yarn --rotary-scaling-factor 8 --kv-channels 32"
WARM = "--lr-warmup-iters 2"
WSD = "--lr-decay-style WSD --lr-wsd-decay-iters 4"
DECOUPLED = "--decoupled-lr 0.02"
FP16 = "--fp16 --initial-loss-scale 1024"
OVERFLOWING = "--fp16 --initial-loss-scale 1e12"
EVALUATING = "--eval-iters 1 --split 1,1,1"
APART = "--eval-iters 1 --train-data-path ../a --valid-data-path ../a --test-data-path ../a"
BLENDED = "--data-path 1 ../a 1 ../b"
MOE = "--num-experts 8"
SHARED = f"{MOE} --moe-shared-expert-intermediate-size 8"
GROUPS = f"{MOE} --moe-router-num-groups 2 --moe-router-group-topk 1"
SIGMOID = f"{MOE} --moe-router-score-function sigmoid"
BIAS = f"{SIGMOID} --moe-router-enable-expert-bias --moe-router-bias-update-rate 0.1"
MLA = "--multi-latent-attention --qk-layernorm --rotary-scaling-factor 4"
MUON = "--optimizer muon"
FP8 = "--fp8-format e4m3 --hidden-size 128 --micro-batch-size 16"
OTHER = Blend(("../b",))

# Field -> the flags under which it matters, and another value for it.
CHANGES = {
    "model.num_layers": ("", 2),
    "model.hidden_size": ("", 24),
    "model.ffn_hidden_size": ("", 32),
    "model.num_heads": ("", 4),
    "model.num_kv_heads": ("", 1),
    "model.head_size": ("", 4),
    "model.max_positions": ("", 16),
    "model.vocab_size": ("", 120),
    "model.positions": ("", "none"),
    "model.rotary_base": (ROPE, 100.0),
    "model.rotary_percent": (ROPE, 0.5),
    "model.rotary_interleaved": (ROPE, True),
    "model.rope_scaling.factor": (ROPE, 1.0),
    "model.rope_scaling.low_frequency_factor": (ROPE, 3.0),
    "model.rope_scaling.high_frequency_factor": (ROPE, 100.0),
    "model.rope_scaling.original_length": (ROPE, 16),
    "model.rope_scaling.kind": (ROPE, "linear"),
    "model.rope_scaling.magnitude": (ROPE, 2.0),
    "model.rope_scaling.truncate": (YARN, False),
    "model.window": ("", 2),
    "model.window_pattern": ("--window-size 1,0", (False,)),
    "model.window_rotary_base": (f"{ROPE} --window-size 3,0", 10.0),
    "model.attention_scale": ("", 2.0),
    "model.attention_softcap": ("", 0.1),
    "model.logit_softcap": ("", 0.5),
    "model.post_norms": ("", True),
    "model.scale_embeddings": ("", True),
    "model.padding_token": ("--micro-batch-size 32", 5),
    "model.norm": ("", "rmsnorm"),
    "model.norm_epsilon": ("", 0.1),
    "model.qk_norm": ("", True),
    "model.activation": ("", "gelu"),
    "model.zero_centered_gain": ("--save saved", True),  # The same function, stored otherwise.
    "model.linear_bias": ("", False),
    "model.qkv_bias": ("", False),
    "model.tied_embeddings": ("", False),
    "model.attention_dropout": ("", 0.5),
    "model.hidden_dropout": ("", 0.5),
    "model.init_std": ("", 0.1),
    "model.num_experts": (MOE, 4),
    "model.expert_ffn_size": (MOE, 8),
    "model.expert_pattern": (f"{MOE} --num-layers 2", (True, False)),
    "model.shared_expert_size": (MOE, 8),
    "model.shared_expert_gate": (SHARED, True),
    "model.router_topk": (MOE, 3),
    "model.router_score": (MOE, "sqrtsoftplus"),
    "model.router_normalizes": (MOE, False),
    "model.router_scale": (MOE, 2.0),
    "model.router_groups": (GROUPS, 4),
    "model.router_kept_groups": (GROUPS, 2),
    "model.router_group_best": (GROUPS, 1),
    "model.expert_bias": (BIAS, False),
    "model.expert_bias_rate": (BIAS, 0.0),
    "model.aux_loss_coefficient": (MOE, 1.0),
    "model.seq_aux_loss_coefficient": (MOE, 1.0),
    "model.global_aux_loss_coefficient": (MOE, 1.0),
    "model.z_loss_coefficient": (MOE, 1.0),
    "model.latent_attention": (MLA, False),
    "model.q_lora_rank": (MLA, 8),
    "model.kv_lora_rank": (MLA, 8),
    "model.qk_pos_emb_head_dim": (MLA, 8),
    "model.v_head_dim": (MLA, 8),
    "model.attention_latent_norm_epsilon": (MLA, 0.1),
    "model.rope_scaling.mscale_all_dim": (MLA, 2.0),
    "data.seq_length": ("", 6),
    "data.mock": ("", True),
    "data.blend.prefixes": ("", OTHER.prefixes),
    "data.blend.weights": (BLENDED, (1.0, 3.0)),
    "data.split": ("", (1.0, 1.0, 0.0)),
    "data.train_blend": (APART, OTHER),
    "data.valid_blend": (APART, OTHER),
    "data.test_blend": (APART, OTHER),
    "data.cache_path": ("", "indices"),
    "data.eod_mask_loss": ("", True),
    "data.reset_position_ids": ("", True),
    "data.reset_attention_mask": ("", True),
    "training.batch": ("", BatchSchedule(((0, 2), (4, 4)))),
    "training.iterations": ("", 3),
    "training.samples": ("", 5000),
    "training.seed": ("", 1),
    "training.eval_interval": (EVALUATING, 2),
    "training.eval_iterations": (EVALUATING, 2),
    "training.max_skipped_steps": ("--fp16 --loss-scale 1e12", 2),
    "training.skipped_iterations": ("", ((2, 3),)),
    "training.multiple_validation_sets": (f"{APART} --valid-data-path ../a ../b", True),
    "training.full_validation": (EVALUATING, True),
    "training.skip_train": (EVALUATING, True),
    "learning_rate.peak": ("", 0.02),
    "learning_rate.decay_samples": ("", 4),
    "learning_rate.floor": ("", 0.005),
    "learning_rate.style": ("", "cosine"),
    "learning_rate.warmup_samples": (WARM, 2),
    "learning_rate.warmup_start": (WARM, 0.005),
    "learning_rate.wsd_samples": (WSD, 4),
    "learning_rate.wsd_style": (WSD, "cosine"),
    "learning_rate.embedding_peak": (DECOUPLED, 0.05),
    "learning_rate.embedding_floor": (DECOUPLED, 0.01),
    "optimizer.kind": ("", "sgd"),
    "optimizer.weight_decay": ("", 1.0),
    "optimizer.beta1": ("", 0.5),
    "optimizer.beta2": ("", 0.5),
    "optimizer.epsilon": ("", 0.01),
    "optimizer.momentum": ("--optimizer sgd", 0.0),
    "optimizer.clip_norm": ("--optimizer sgd", 0.0),
    "optimizer.muon_momentum": (MUON, 0.5),
    "optimizer.muon_nesterov": (MUON, True),
    "optimizer.muon_steps": (MUON, 2),
    "optimizer.muon_coefficients": (MUON, "simple"),
    "optimizer.muon_scale": (MUON, "unit_rms_norm"),
    "optimizer.muon_extra_scale": (MUON, 0.2),
    "optimizer.muon_whole_qkv": (MUON, True),
    "optimizer.muon_by_head": (MUON, True),
    "optimizer.muon_skips_router": (f"{MUON} {MOE}", True),
    "optimizer.muon_fp32": (MUON, True),
    "precision.dtype": ("", "bfloat16"),
    "precision.bit_exact": ("--bit-exact", False),
    "precision.bit_exact_slices": ("--bit-exact", 2),
    "precision.fp8.recipe": (FP8, "mxfp8"),
    "precision.fp8.wgrad": (FP8, False),
    "precision.fp8.spared_first": (FP8, 1),
    "precision.fp8.spared_last": (FP8, 1),
    "precision.loss_scale.initial": (FP16, 512.0),
    "precision.loss_scale.dynamic": (OVERFLOWING, False),
    "precision.loss_scale.minimum": (OVERFLOWING, 4e11),
    "precision.loss_scale.window": (FP16, 2),
    "precision.loss_scale.hysteresis": (OVERFLOWING, 1),
    "logging.interval": ("", 2),
    "logging.throughput": ("", True),
    "logging.layer_grad_norms": ("", True),
    "logging.metrics_file": ("", "other.jsonl"),
    "logging.tensorboard_dir": ("", "board"),
    "logging.profile_steps": ("", (1, 2)),
    "runtime.deterministic": ("", True),
}
# These have tests of their own: they need ranks, a resume, files, a client or overflows.
ELSEWHERE = (
    "layout.",
    "checkpoint.",
    "tokenizer.",
    "logging.wandb_",
    "logging.losses_by_layer",
    "training.budget.",
    "training.batch_by_tokens",
    "learning_rate.unit",
    "learning_rate.stated",
    "training.init_from_hf",
    "training.hf_config",
    "plugins.",
    "model.model_type",
    "model.options",
    "model.lora_",
    "data.custom",
    "data.chats.",
    "training.replica_check_interval",
    "precision.loss_scale.consecutive_hysteresis",
    "runtime.kernel_backend",
    "runtime.compile",
    "runtime.dry_run_rank",
    "runtime.timeout_minutes",
    "runtime.distributed_backend",
)


def fields_of(kind, prefix=""):
    for name, hint in typing.get_type_hints(kind).items():
        inner = next(filter(dataclasses.is_dataclass, (hint, *typing.get_args(hint))), None)
        if inner is None or prefix + name in CHANGES:
            yield prefix + name
        else:
            yield from fields_of(inner, f"{prefix}{name}.")


def changed(config, field, value):
    name, _, rest = field.partition(".")
    inner = changed(getattr(config, name), rest, value) if rest else value
    return dataclasses.replace(config, **{name: inner})


def observe(folder, job, stops=False):
    """What was computed and written, less clocks and memory. An echo of a setting is left out.

    Only a run that `stops` may fail, and it must: a crash is no effect of a field.
    """
    folder.mkdir()
    gc.freeze()  # Spares each of these many runs a walk over the whole heap.
    with contextlib.chdir(folder), contextlib.redirect_stdout(io.StringIO()) as output:
        stop = pytest.raises(Unhealthy, match="after 2 skipped steps")
        with stop if stops else contextlib.nullcontext():
            train(job)
        lines = metrics(Path()) if Path("metrics.jsonl").exists() else []
    deterministic = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(False)
    computed = ("loss", "grad_norm", "validation_loss", "validation_losses", "layer_grad_norms")
    return (
        [[line.get(key) for key in computed] for line in lines],
        re.findall(r"parameters: \S+|loss (?:scale|value): \S+|throughput", output.getvalue()),
        sorted(path.name for path in folder.iterdir()),
        [
            x.sum().item()
            for path in folder.rglob("*.safetensors")
            for x in load_file(path).values()
        ],
        deterministic,
    )


def observe_all(folder):
    for seed, name in enumerate("ab"):
        write_dataset(folder / name, random_documents(200, seed, longest=8))

    def job_of(flags):
        base = BASE.removesuffix(" --data-path ../a") if "--train-data-path" in flags else BASE
        with contextlib.chdir(folder / "control"):
            return prepare_job(f"{base} {flags}".split())

    (folder / "control").mkdir()
    jobs = {flags: job_of(flags) for flags, _ in CHANGES.values()}
    plain = {flags: observe(folder / str(n), job) for n, (flags, job) in enumerate(jobs.items())}
    seen = {"nothing": (plain[""], observe(folder / "nothing", jobs[""]))}
    for field, (flags, value) in CHANGES.items():
        job = dataclasses.replace(jobs[flags], config=changed(jobs[flags].config, field, value))
        seen[field] = (
            plain[flags],
            observe(folder / field, job, stops=field == "training.max_skipped_steps"),
        )
    return seen


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    return run_ranks(1, observe_all, tmp_path_factory.mktemp("effects"), timeout=280)[0]


def test_no_field_is_left_out():
    assert {f for f in fields_of(RunConfig) if not f.startswith(ELSEWHERE)} == CHANGES.keys()


def test_the_same_run_twice_looks_the_same(seen):
    before, after = seen["nothing"]
    assert len(before[0]) == 4
    assert after == before


@pytest.mark.parametrize("field", CHANGES)
def test_a_field_changes_the_run(seen, field):
    before, after = seen[field]
    assert after != before


@pytest.mark.parametrize(("flag", "scale"), [("", 2**31), ("--consecutive-hysteresis", 2**32)])
def test_consecutive_hysteresis_forgives_overflows_that_are_apart(flag, scale):
    scaler = LossScaler(parse(f"--fp16 {flag}").precision.loss_scale)
    for overflowed in (True, False, True):
        scaler.update(overflowed)
    assert scaler.scale == scale
