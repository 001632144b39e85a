import json
import subprocess
import sys
from operator import attrgetter
from pathlib import Path

import pytest

from megazero.config.data import Blend
from megazero.config.flag import dashed
from megazero.config.flags import WORKING
from megazero.config.foreign_flags import HINTS, REFUSED
from megazero.config.reference import flag_reference, pretrain_help
from megazero.config.rope import RopeScaling
from tests.config.runs import config, parse, refusal, reloaded

ROOT = Path(__file__).parents[2]
ROPE = "--position-embedding-type rope"
YARN = "--position-embedding-type yarn --rotary-scaling-factor 4"
WORKSHOP = "tests.models.workshop"
FULL = "--recompute-granularity full"
WSD = "--lr-decay-style WSD --lr-wsd-decay-iters 5"
CHATS = "--init-from-hf model --data a"
LORA = "--init-from-hf model --lora-rank 4"
MOE = "--num-experts 4"
GROUPS = "--num-experts 8 --moe-router-num-groups 2 --moe-router-group-topk 1"
SIGMOID = f"{MOE} --moe-router-score-function sigmoid"
BIAS = f"{SIGMOID} --moe-router-enable-expert-bias"
SHARED = f"{MOE} --moe-shared-expert-intermediate-size 8"
AUX = f"{MOE} --moe-aux-loss-coeff 0.5"
MLA = "--multi-latent-attention"
MUON, BLOCKS = "--optimizer muon", "--hidden-size 384 --seq-length 128"
FP8 = f"{BLOCKS} --fp8-format e4m3"
ENDS = f"{FP8} --num-layers 8 --first-last-layers-bf16"
BPE = "--vocab-file v --merge-file m"

# The flag with a value, the field that it decides, that field's value, and flags that it needs.
EFFECTS = [
    ("--config seed.json", "training.seed", 7),
    ("--topology stage.json", "layout.zero.stage", 2),
    ("--deepspeed_config deepspeed.json", "optimizer.clip_norm", 0.5),
    ("--nproc 3", "layout.data", 3),
    (MOE, "model.num_experts", 4),
    ("--moe-ffn-hidden-size 8", "model.expert_ffn_size", 8, MOE),
    ("--moe-layer-freq 2", "model.expert_pattern", (True, False), MOE),
    ("--moe-shared-expert-intermediate-size 8", "model.shared_expert_size", 8, MOE),
    ("--moe-shared-expert-gate", "model.shared_expert_gate", True, SHARED),
    ("--moe-router-topk 3", "model.router_topk", 3, MOE),
    ("--moe-router-score-function sigmoid", "model.router_score", "sigmoid", MOE),
    ("--moe-router-pre-softmax", "model.router_normalizes", False, MOE),
    ("--moe-router-topk-scaling-factor 2.5", "model.router_scale", 2.5, MOE),
    ("--moe-router-num-groups 4", "model.router_groups", 4, GROUPS),
    (
        "--moe-router-group-topk 2",
        "model.router_group_best",
        1,
        f"{GROUPS} --moe-router-num-groups 4",
    ),
    ("--moe-router-enable-expert-bias", "model.expert_bias", True, SIGMOID),
    ("--moe-router-bias-update-rate 0.5", "model.expert_bias_rate", 0.5, BIAS),
    ("--moe-router-load-balancing-type seq_aux_loss", "model.seq_aux_loss_coefficient", 0.5, AUX),
    ("--moe-aux-loss-coeff 0.5", "model.aux_loss_coefficient", 0.5, MOE),
    ("--moe-z-loss-coeff 0.5", "model.z_loss_coefficient", 0.5, MOE),
    ("--moe-per-layer-logging", "logging.losses_by_layer", True, f"{MOE} --moe-z-loss-coeff 1"),
    ("--expert-model-parallel-size 2", "layout.expert", 2, MOE),
    (
        "--expert-tensor-parallel-size 1",
        "layout.split_experts",
        False,
        f"{MOE} --tp 2 --sequence-parallel",
    ),
    (MLA, "model.latent_attention", True),
    ("--rope-type rope", "model.rope_scaling", None, f"{MLA} --rotary-scaling-factor 4"),
    ("--q-lora-rank 8", "model.q_lora_rank", 8, MLA),
    ("--kv-lora-rank 8", "model.kv_lora_rank", 8, MLA),
    ("--qk-head-dim 8", "model.head_size", 72, MLA),
    ("--qk-pos-emb-head-dim 8", "model.rotary_size", 8, MLA),
    ("--v-head-dim 8", "model.v_head_dim", 8, MLA),
    (
        "--attention-latent-norm-epsilon 0.5",
        "model.attention_latent_norm_epsilon",
        0.5,
        f"{MLA} --qk-layernorm",
    ),
    ("--num-layers 5", "model.num_layers", 5),
    ("--hidden-size 48", "model.ffn_hidden_size", 192),
    ("--num-attention-heads 4", "model.head_size", 24),
    ("--ffn-hidden-size 50", "model.ffn_hidden_size", 50),
    ("--kv-channels 10", "model.head_size", 10),
    ("--group-query-attention", "model.num_kv_heads", 1),
    ("--num-query-groups 3", "model.num_kv_heads", 3, "--group-query-attention"),
    ("--num-key-value-heads 4", "model.num_kv_heads", 4),
    ("--max-position-embeddings 64", "model.max_positions", 64),
    ("--vocab-size 77", "tokenizer.vocab_size", 77),
    ("--position-embedding-type rope", "model.positions", "rope"),
    ("--use-rotary-position-embeddings", "model.positions", "rope"),
    ("--no-position-embedding", "model.positions", "none"),
    ("--rotary-base 500000", "model.rotary_base", 5e5, ROPE),
    ("--rotary-percent 0.5", "model.rotary_size", 4, ROPE),
    ("--rotary-interleaved", "model.rotary_interleaved", True, ROPE),
    ("--use-rope-scaling", "model.rope_scaling", RopeScaling(8, 1, 4, 8192), ROPE),
    ("--rope-scaling-factor 32", "model.rope_scaling.factor", 32, f"{ROPE} --use-rope-scaling"),
    ("--normalization rmsnorm", "model.norm", "rmsnorm"),
    ("--norm-epsilon 1e-6", "model.norm_epsilon", 1e-6),
    ("--apply-layernorm-1p", "model.zero_centered_gain", True),
    ("--qk-layernorm", "model.qk_norm", True),
    ("--swiglu", "model.activation", "swiglu"),
    ("--swiglu", "model.ffn_hidden_size", 10880, "--hidden-size 4096 --num-attention-heads 32"),
    ("--no-bias-gelu-fusion", "model.activation", "gelu"),
    ("--disable-bias-linear", "model.linear_bias", False),
    ("--disable-bias-linear", "model.activation", "gelu"),
    ("--add-qkv-bias", "model.qkv_bias", True, "--disable-bias-linear"),
    ("--untie-embeddings-and-output-weights", "model.tied_embeddings", False),
    ("--quick-geglu", "model.activation", "quick_geglu"),
    ("--squared-relu", "model.activation", "squared_relu"),
    ("--window-size 3,0", "model.window", 4),
    ("--window-attn-skip-freq 3", "model.window_pattern", (True, True, False), "--window-size 3,0"),
    (
        "--window-attn-skip-freq ([0]+[1])*6",
        "model.window_pattern",
        (False, True),
        "--window-size 3,0",
    ),
    ("--attn-logit-softcapping 50", "model.attention_softcap", 50),
    (
        "--rotary-seq-len-interpolation-factor 2",
        "model.rope_scaling",
        RopeScaling(2, kind="linear"),
        ROPE,
    ),
    ("--rotary-scaling-factor 8", "model.rope_scaling.factor", 8, YARN),
    ("--yarn-original-max-position-embeddings 8", "model.rope_scaling.original_length", 8, YARN),
    ("--yarn-beta-fast 16", "model.rope_scaling.high_frequency_factor", 16, YARN),
    ("--yarn-beta-slow 2", "model.rope_scaling.low_frequency_factor", 2, YARN),
    ("--yarn-correction-range-round-to-int off", "model.rope_scaling.truncate", False, YARN),
    ("--mscale 2", "model.rope_scaling.magnitude", pytest.approx(1.27726, abs=1e-5), YARN),
    ("--mscale-all-dim 1", "model.rope_scaling.magnitude", 1, YARN),
    (f"--model {WORKSHOP}:spec", "model.model_type", "workshop"),
    ("--model-options dropout=0.5", "model.options", {"dropout": 0.5}, f"--model {WORKSHOP}:spec"),
    (f"--dataset {WORKSHOP}:dataset", "data.custom", True),
    ("--data a 'b c'", "data.chats.train", ("a", "b c"), CHATS),
    ("--sft", "data.reset_attention_mask", True, "--config real.json --init-from-hf model"),
    ("--epochs 2", "training.budget.epochs", 2, CHATS),
    ("--chat-template '{{ $HOME }} '", "data.chats.template", "{{ $HOME }} ", CHATS),
    ("--skip-bad-lines", "data.chats.skip_bad_lines", True, CHATS),
    ("--lora-rank 4", "model.lora_alpha", 4),
    ("--lora-alpha 16", "model.lora_alpha", 16, LORA),
    ("--lora-dropout 0.1", "model.lora_dropout", 0.1, LORA),
    ("--lora-targets c_proj", "model.lora_matrices", ("attention.out", "mlp.down"), LORA),
    ("--hf-config model", "model.hidden_size", 768),
    ("--init-from-hf model", "model.hidden_size", 768),
    ("--init-method-std 0.1", "model.init_std", 0.1),
    ("--seed 5", "training.seed", 5),
    ("--attention-dropout 0", "model.attention_dropout", 0),
    ("--hidden-dropout 0.3", "model.hidden_dropout", 0.3),
    ("--tensor-model-parallel-size 3", "layout.tensor", 3),
    ("--pipeline-model-parallel-size 5", "layout.pipeline", 5),
    ("--context-parallel-size 3", "layout.context", 3),
    ("--cp-comm-type a2a a2a", "layout.context_kind", "a2a", "--cp 2"),
    ("--data-parallel-size 3", "layout.data", 3),
    ("--order dp-cp-ep-tp-pp", "layout.order", "dp-tp-pp"),
    ("--use-tp-pp-dp-mapping", "layout.order", "tp-pp-dp"),
    ("--micro-batch-size 3", "layout.micro_batch_size", 3),
    ("--sequence-parallel", "layout.sequence_parallel", True, "--tp 2"),
    ("--pipeline-schedule zero-bubble", "layout.schedule", "zero-bubble"),
    ("--pipeline-schedule interleaved", "layout.chunks", 2, "--pp 2"),
    ("--num-virtual-stages-per-pipeline-rank 3", "layout.chunks", 3, "--pp 2"),
    ("--num-layers-per-virtual-pipeline-stage 1", "layout.chunks", 6, "--pp 2"),
    ("--enable-zbh1-pipeline", "layout.schedule", "zero-bubble", "--pp 2"),
    ("--account-for-embedding-in-pipeline-split", "layout.extra_layers", 1),
    ("--account-for-loss-in-pipeline-split", "layout.extra_layers", 1),
    ("--num-distributed-optimizer-instances 2", "layout.zero.shard_size", 3, "--dp 6"),
    ("--zero-stage 3", "layout.zero.stage", 3, "--use-distributed-optimizer"),
    ("--use-distributed-optimizer", "layout.zero.stage", 1),
    ("--zero-shard-size 2", "layout.zero.shard_size", 2, "--zero-stage 1"),
    ("--offload-optimizer", "layout.zero.offload_optimizer", True, "--zero-stage 1"),
    ("--offload-param", "layout.zero.offload_param", True, "--zero-stage 3"),
    ("--tp-comm-overlap", "layout.tp_comm_overlap", True, "--tp 2"),
    ("--no-overlap", "layout.zero.overlap", False),
    ("--overlap", "layout.zero.overlap", True, "--no-overlap"),
    ("--recompute-granularity full", "layout.recompute.granularity", "full"),
    ("--recompute-method block", "layout.recompute.method", "block", FULL),
    ("--recompute-num-layers 2", "layout.recompute.num_layers", 2, FULL),
    ("--recompute-activations", "layout.recompute.granularity", "selective"),
    ("--checkpoint-activations", "layout.recompute.granularity", "full"),
    ("--activations-checkpoint-method block", "layout.recompute.method", "block"),
    ("--make-vocab-size-divisible-by 8", "layout.vocab_multiple", 8),
    ("--seq-length 8", "data.seq_length", 8),
    ("--global-batch-size 6", "training.batch.steps", ((0, 6),)),
    (
        "--rampup-batch-size 2 4 9",
        "training.batch.steps",
        ((0, 2), (9, 6)),
        "--global-batch-size 6",
    ),
    ("--step-batch-size-schedule '0:2, 1.6K:4'", "training.batch.steps", ((0, 2), (100, 4))),
    ("--train-iters 7", "training.samples", 14),
    ("--iterations-to-skip 9 3-5", "training.skipped_iterations", ((3, 5), (9, 9))),
    ("--multiple-validation-sets", "training.multiple_validation_sets", True),
    ("--full-validation", "training.full_validation", True),
    ("--exit-on-missing-checkpoint", "checkpoint.exit_on_missing", True, "--load a"),
    ("--pretrained-checkpoint a", "checkpoint.pretrained", "a"),
    ("--save-retain-interval 6", "checkpoint.retain_interval", 6, "--save a --save-interval 2"),
    ("--train-samples 15", "training.iterations", 7),
    ("--train-tokens 65", "training.iterations", 3),
    ("--eval-interval 4", "training.eval_interval", 4),
    ("--eval-iters 0", "training.eval_iterations", 0),
    ("--optimizer sgd", "optimizer.kind", "sgd"),
    ("--weight-decay 0.1", "optimizer.weight_decay", 0.1),
    ("--adam-beta1 0.8", "optimizer.beta1", 0.8),
    ("--adam-beta2 0.95", "optimizer.beta2", 0.95),
    ("--adam-eps 1e-6", "optimizer.epsilon", 1e-6),
    ("--sgd-momentum 0", "optimizer.momentum", 0, "--optimizer sgd"),
    ("--muon-momentum 0.5", "optimizer.muon_momentum", 0.5, MUON),
    ("--muon-nesterov", "optimizer.muon_nesterov", True, MUON),
    ("--muon-num-ns-steps 3", "optimizer.muon_steps", 3, MUON),
    ("--muon-coefficient-type simple", "optimizer.muon_coefficients", "simple", MUON),
    ("--muon-scale-mode unit_rms_norm", "optimizer.muon_scale", "unit_rms_norm", MUON),
    ("--muon-extra-scale-factor 0.2", "optimizer.muon_extra_scale", 0.2, MUON),
    ("--muon-no-split-qkv", "optimizer.muon_qkv", "whole", MUON),
    ("--muon-split-qkv-per-head", "optimizer.muon_qkv", "heads", MUON),
    ("--moe-router-skip-muon", "optimizer.muon_skips_router", True, f"{MUON} {MOE}"),
    ("--muon-fp32", "optimizer.muon_fp32", True, MUON),
    ("--fp8-format e4m3", "precision.name", "float32 with FP8 (blockwise)", BLOCKS),
    ("--fp8-recipe mxfp8", "precision.fp8.block", 32, FP8),
    ("--no-fp8-wgrad", "precision.fp8.wgrad", False, FP8),
    ("--fp8-wgrad", "precision.fp8.wgrad", True, f"{FP8} --no-fp8-wgrad"),
    ("--first-last-layers-bf16", "precision.fp8.spared_last", 1, f"{FP8} --num-layers 3"),
    ("--num-layers-at-start-in-bf16 2", "precision.fp8.spared_first", 2, ENDS),
    ("--num-layers-at-end-in-bf16 0", "precision.fp8.spared_last", 0, ENDS),
    ("--clip-grad 0", "optimizer.clip_norm", 0),
    ("--lr 0.5", "learning_rate.peak", 0.5),
    ("--min-lr 1e-3", "learning_rate.floor", 1e-3),
    ("--lr-decay-style cosine", "learning_rate.style", "cosine"),
    ("--lr-decay-iters 30", "learning_rate.decay_samples", 60),
    ("--lr-decay-samples 30", "learning_rate.decay_samples", 30),
    ("--lr-decay-tokens 40", "learning_rate.decay_samples", 2.5),
    ("--lr-warmup-iters 3", "learning_rate.warmup_samples", 6),
    ("--lr-warmup-samples 3", "learning_rate.warmup_samples", 3),
    ("--lr-warmup-tokens 48", "learning_rate.warmup_samples", 3),
    ("--lr-warmup-fraction .25", "learning_rate.warmup_samples", 7.5, "--lr-decay-samples 30"),
    ("--lr-warmup-init 1e-4", "learning_rate.warmup_start", 1e-4),
    ("--lr-wsd-decay-iters 9", "learning_rate.wsd_samples", 18, WSD),
    ("--lr-wsd-decay-samples 9", "learning_rate.wsd_samples", 9, "--config wsd.json"),
    ("--lr-wsd-decay-style minus_sqrt", "learning_rate.wsd_style", "minus_sqrt", WSD),
    ("--decoupled-lr 0.2", "learning_rate.embedding_peak", 0.2),
    ("--decoupled-min-lr 0.1", "learning_rate.embedding_floor", 0.1, "--decoupled-lr 0.2"),
    ("--bf16", "precision.dtype", "bfloat16"),
    ("--fp16", "precision.dtype", "float16"),
    ("--loss-scale 128", "precision.loss_scale.dynamic", False, "--fp16"),
    ("--initial-loss-scale 64", "precision.loss_scale.initial", 64, "--fp16"),
    ("--min-loss-scale 2", "precision.loss_scale.minimum", 2, "--fp16"),
    ("--loss-scale-window 9", "precision.loss_scale.window", 9, "--fp16"),
    ("--hysteresis 1", "precision.loss_scale.hysteresis", 1, "--fp16"),
    ("--consecutive-hysteresis", "precision.loss_scale.consecutive_hysteresis", True, "--fp16"),
    ("--data-path .3 a 7e-1 b", "data.blend", Blend(("a", "b"), (0.3, 0.7)), BPE),
    ("--split \"'99,1'\"", "data.split", (99, 1, 0), f"{BPE} --data-path a"),
    ("--data-path 0 a 1 b", "data.blend", Blend(("a", "b"), (0, 1)), BPE),
    ("--train-data-path a b", "data.train_blend", Blend(("a", "b")), BPE),
    ("--valid-data-path c", "data.valid_blend", Blend(("c",)), f"{BPE} --train-data-path a"),
    ("--test-data-path c", "data.test_blend", Blend(("c",)), f"{BPE} --train-data-path a"),
    ("--mock-data", "data.mock", True, f"{BPE} --config real.json"),
    ("--data-cache-path c", "data.cache_path", "c"),
    ("--eod-mask-loss", "data.eod_mask_loss", True),
    ("--reset-position-ids", "data.reset_position_ids", True),
    ("--reset-attention-mask", "data.reset_attention_mask", True),
    ("--tokenizer-type NullTokenizer", "tokenizer.kind", "null", BPE),
    ("--tokenizer-type HFTokenizer", "tokenizer.kind", "huggingface", "--config llama2.json"),
    ("--tokenizer-model u", "tokenizer.model", "u", "--config llama2.json"),
    ("--vocab-file w", "tokenizer.vocab_file", "w", BPE),
    ("--merge-file n", "tokenizer.merge_file", "n", BPE),
    ("--save s", "checkpoint.save", "s"),
    ("--save-interval 3", "checkpoint.save_interval", 3, "--save s"),
    ("--keep-checkpoints 2", "checkpoint.keep", 2, "--save s"),
    ("--async-save", "checkpoint.async_save", True, "--save s"),
    ("--load s", "checkpoint.load", "s"),
    ("--finetune", "checkpoint.finetune", True, "--load s"),
    ("--no-load-optim", "checkpoint.load_optimizer", False, "--load s"),
    ("--override-opt_param-scheduler", "checkpoint.override_schedule", True),
    ("--exit-interval 4", "checkpoint.exit_interval", 4),
    ("--exit-duration-in-mins 0.5", "checkpoint.exit_minutes", 0.5),
    ("--log-interval 1", "logging.interval", 1),
    ("--log-throughput", "logging.throughput", True),
    ("--log-layer-grad-norms", "logging.layer_grad_norms", True),
    ("--metrics-file m", "logging.metrics_file", "m"),
    ("--tensorboard-dir t", "logging.tensorboard_dir", "t"),
    ("--wandb-project p", "logging.wandb_project", "p"),
    ("--wandb-exp-name n", "logging.wandb_name", "n", "--wandb-project p"),
    ("--wandb-entity e", "logging.wandb_entity", "e", "--wandb-project p"),
    ("--wandb-save-dir d", "logging.wandb_dir", "d", "--wandb-project p"),
    ("--profile pt-full", "logging.profile_steps", (10, 12)),
    ("--profile-step-start 3", "logging.profile_steps", (3, 12), "--profile"),
    ("--profile-step-end 20", "logging.profile_steps", (10, 20), "--profile"),
    ("--kernel-backend torch", "runtime.kernel_backend", "torch"),
    ("--compile", "runtime.compile", True),
    ("--no-compile", "runtime.compile", False, "--compile"),
    ("--bit-exact", "precision.bit_exact", True),
    ("--bit-exact-slices 2", "precision.bit_exact_slices", 2, "--bit-exact"),
    ("--deterministic-mode", "runtime.deterministic", True),
    ("--distributed-backend gloo", "runtime.distributed_backend", "gloo"),
    ("--distributed-timeout-minutes 0.25", "runtime.timeout_minutes", 0.25),
    ("--max-skipped-steps 3", "training.max_skipped_steps", 3),
    ("--replica-check-interval 0", "training.replica_check_interval", 0),
    ("--check-weight-hash-across-dp-replicas-interval 5", "training.replica_check_interval", 5),
]
FILES = {
    "seed.json": {"seed": 7},
    "stage.json": {"zero_stage": 2},
    "deepspeed.json": {"gradient_clipping": 0.5},
    "wsd.json": {"lr_decay_style": "WSD", "lr_wsd_decay_iters": 5},
    "real.json": {"data_path": "a"},
    "llama2.json": {"tokenizer_type": "Llama2Tokenizer", "tokenizer_model": "t"},
    "model/config.json": {"model_type": "gpt2"},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("flags")
    (folder / "model").mkdir()
    for name, content in FILES.items():
        (folder / name).write_text(json.dumps(content))
    return folder


@pytest.mark.parametrize("effect", EFFECTS, ids=lambda effect: effect[0])
def test_flag_changes_its_field_and_survives_saving(effect, folder, monkeypatch):
    flag, field, expected, *needed = effect
    monkeypatch.chdir(folder)
    read, without = attrgetter(field), " ".join(needed)
    run = parse(f"{without} {flag}")
    assert read(config(without)) != expected
    assert read(run.config) == expected
    again = reloaded(run, folder)
    assert (again.config, again.notices) == (run.config, ())


def test_every_working_flag_has_its_effect_shown():
    shown = {effect[0].split()[0].replace("_", "-") for effect in EFFECTS}
    not_saved = {"--dry-run", "--dry-run-rank", "--skip-train", "--ckpt-step"}
    assert set(map(dashed, WORKING)) <= shown | not_saved


def test_dry_run_picks_a_rank_and_is_not_saved(tmp_path):
    assert config("--dry-run").runtime.dry_run_rank == 0
    run = parse("--nproc 4 --dry-run --dry-run-rank 3")
    assert run.config.runtime.dry_run_rank == 3
    assert reloaded(run, tmp_path).config == config("--nproc 4")


def test_no_two_flags_share_a_spelling():
    flags = (*WORKING.values(), *HINTS, *REFUSED)
    spellings = [name for f in flags for name in (f.name, f.negation, *f.aliases) if name]
    assert len(spellings) == len(set(spellings))


def test_each_hint_gets_one_notice_and_changes_nothing():
    run = parse(" ".join(f"{dashed(hint.name)} 1" for hint in HINTS))
    assert run.config == config()
    assert [notice.split()[0] for notice in run.notices] == [dashed(hint.name) for hint in HINTS]


def test_refused_flags_are_named():
    names = [dashed(flag.name).replace("*", "x") for flag in REFUSED]
    message = refusal(" ".join(f"{name} 7" for name in names))
    assert [name for name in names if f"{name} is refused" not in message] == []


def test_refused_flag_passes_with_a_value_that_asks_for_nothing():
    assert config("--context-parallel-size 1 --num-experts 1") == config()


@pytest.mark.parametrize(
    ("flags", "notice"),
    [
        (
            "--num-query-groups 2",
            "--num-query-groups has no effect without --group-query-attention",
        ),
        ("--rotary-base 5", "--rotary-base has no effect without --position-embedding-type rope"),
        ("--recompute-num-layers 2", f"--recompute-num-layers has no effect without {FULL}"),
        ("--split 98,2,0", "--split has no effect beside --mock-data"),
        ("--save-interval 5", "--save-interval has no effect without --save"),
        ("--sequence-parallel", "--sequence-parallel has no effect with --tensor-model-parallel"),
        ("--pipeline-schedule interleaved", "needs more than one pipeline stage; using 1f1b"),
        ("--tokenizer-type NullTokenizer --vocab-file v", "--vocab-file has no effect with"),
        ("--zero-stage 0 --use-distributed-optimizer", "has no effect beside --zero-stage 0"),
    ],
)
def test_flag_that_cannot_apply_gets_a_notice(flags, notice):
    run = parse(flags)
    assert run.config == config()
    assert len(run.notices) == 1
    assert notice in run.notices[0]


@pytest.mark.parametrize(
    ("flags", "idle"),
    [
        ("--fp16 --loss-scale 8", "--initial-loss-scale 4"),
        ("--no-position-embedding", "--position-embedding-type learned_absolute"),
        (f"{BPE} --data-path a --split 100,0,0", "--eval-interval 5"),
        (f"{BPE} --train-data-path a", "--eval-interval 5"),
    ],
)
def test_flag_that_another_leaves_idle_gets_a_notice(flags, idle):
    assert parse(flags).notices == ()
    (notice,) = parse(f"{flags} {idle}").notices
    assert notice.startswith(f"{idle.split()[0]} has no effect")


@pytest.mark.parametrize(
    "name", [f.name for f in WORKING.values() if f.implies and not f.kind.metavar]
)
def test_switch_that_is_turned_off_takes_back_what_it_implied(name, tmp_path):
    file = tmp_path / "on.json"
    file.write_text(json.dumps({name: True}))
    assert config(f"--config {file}") != config()
    assert config(f"--config {file} {dashed(name)}=false") == config()


def test_hint_does_not_swallow_a_damaged_flag():
    assert config("--use-flash-attn ' --bf16'").precision.dtype == "bfloat16"
    assert "did you mean --bf16?" in refusal("--use-flash-attn \N{EM DASH}bf16")


def test_empty_wandb_flags_are_off_as_in_megatron():
    assert config("--wandb-project '' --wandb-exp-name '' --wandb-save-dir=") == config()
    assert config("--wandb-project p --wandb-entity ''") == config("--wandb-project p")


@pytest.mark.parametrize(
    ("content", "flags"),
    [
        ("save: ${SCRATCH}/run", "--save /scratch/run"),
        ("load: None\neval_interval: None", ""),
        ("position_embedding_type: None", "--no-position-embedding"),
        ("data_path:\n  - 0.3 a\n  - 0.7 b", "--data-path 0.3 a 0.7 b"),
    ],
)
def test_file_means_what_its_writer_does(content, flags, tmp_path, monkeypatch):
    monkeypatch.setenv("SCRATCH", "/scratch")
    (tmp_path / "run.yaml").write_text(content)
    assert config(f"{BPE} --config {tmp_path}/run.yaml") == config(f"{BPE} {flags}")


def test_last_value_wins_in_any_spelling():
    assert config("--tp 2 --tensor_model_parallel_size=3").layout.tensor == 3


def test_all_problems_come_in_one_error():
    message = refusal(
        "--recompute-granularty full --fp4-format e2m1 --lr fast --seed --bf16 --fp16 --tp 8"
    )
    for problem in (
        "6 problems",
        "unknown flag --recompute-granularty; did you mean --recompute-granularity?",
        "--fp4-format is refused",
        "--lr must be a number of at least 0, not 'fast'",
        "--seed needs a value",
        "--bf16 and --fp16 exclude each other",
        "--num-attention-heads 12 is not divisible by --tensor-model-parallel-size 8",
    ):
        assert problem in message


def test_empty_command_line_names_what_is_required():
    message = refusal("", defaults=None)
    for flag in ("--num-layers", "--seq-length", "--train-tokens", "--lr", "--mock-data"):
        assert message.count(f"{flag} is required") == 1


@pytest.mark.parametrize(
    ("flags", "problem"),
    [
        ("train --seed 1", "'train' follows no flag"),
        ("--hidden 64", "did you mean --hidden-size?"),
        ("--seed 1 2", "--seed takes one value, not '1 2'"),
        ("--swiglu please", "--swiglu must be true or false"),
        ("--num-layers 2.5", "whole number of at least 1, not '2.5'"),
        ("--num-layers -1", "whole number of at least 1, not '-1'"),
        ("--lr nan", "--lr must be a number"),
        ("--hidden-dropout 1", "from 0 to below 1"),
        ("--hidden-size 100", "--hidden-size 100 is not divisible by --num-attention-heads 12"),
        ("--position-embedding-type mrope", "must be learned_absolute, rope, yarn or none, not"),
        ("--window-size 128,128", "must be the earlier tokens seen, then 0"),
        ("--window-size 3,0 --window-attn-skip-freq [1]*9999*9999", "or a list of 0 and 1"),
        ("--window-size 3,0 --window-attn-skip-freq print(1)", "or a list of 0 and 1"),
        ("--swiglu --squared-relu", "exclude each other"),
        (f"{YARN} --use-rope-scaling", "exclude each other"),
        ("--min-lr 1", "--min-lr 1.0 is above --lr 0.01"),
        ("--split 0,1", "--split must be one to three shares"),
        ("--split 9,-1", "--split must be one to three shares"),
        (f"{BPE} --data-path 1 a b", "a weight before every prefix or before none"),
        (f"{BPE} --data-path 0 a 0 b", "one above 0"),
        (f"{BPE} --data-path -1 a 2 b", "weights of at least 0"),
        ("--data-path a --mock-data", "--mock-data and --data-path exclude each other"),
        ("--data-path a", "a tokenizer is required"),
        ("--profile --profile-step-end 3", "must be above --profile-step-start 10"),
    ],
)
def test_wrong_flag_is_explained(flags, problem):
    assert problem in refusal(flags)


def test_prefix_with_a_space_stays_whole_where_it_exists(tmp_path):
    (tmp_path / "my data.idx").touch()
    whole = config(f"{BPE} --data-path '{tmp_path}/my data'").data.blend
    assert whole == Blend((f"{tmp_path}/my data",))
    assert config(f"{BPE} --data-path '1 a 3 b'").data.blend == Blend(("a", "b"), (1, 3))


def test_help_lists_every_flag():
    words = set(pretrain_help().replace(",", " ").split())
    assert set(map(dashed, WORKING)) <= words


def test_help_imports_nothing_slow():
    code = "import sys, megazero.config.reference as r; r.pretrain_help(); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True, timeout=60)
    assert not {"torch", "numpy", "yaml", "rich", "huggingface_hub"} & set(loaded.split())


def test_flag_reference_is_current():
    assert (ROOT / "docs/flags.md").read_text() == flag_reference() + "\n"
