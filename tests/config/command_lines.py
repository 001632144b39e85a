"""The flags of Megatron's example scripts, quirks included, at sizes that train on a CPU."""

import json
from dataclasses import dataclass
from pathlib import Path

MOCK_DATA = ("--mock-data", "--tokenizer-type", "NullTokenizer", "--vocab-size", "101")


@dataclass(frozen=True)
class Example:
    flags: str  # {folder} stands for a scratch folder.
    ranks: int
    iterations: int
    deepspeed: dict | None = None

    def argv(self, folder: Path, data=MOCK_DATA) -> list[str]:
        """`data` is the data and tokenizer flags. Writes the DeepSpeed file into `folder`."""
        if self.deepspeed:
            (folder / "deepspeed.json").write_text(json.dumps(self.deepspeed))
        return [word.format(folder=folder) for word in self.flags.split()] + list(data)


_SMALL = """
    --num-layers 4 --hidden-size 32 --num-attention-heads 4 --seq-length 16
    --max-position-embeddings 16 --log-interval 1 --eval-interval 4 --eval-iters 1
    --save {folder}/checkpoints --load {folder}/checkpoints --save-interval 4
"""
_ADAM = "--weight-decay 0.1 --adam-beta1 0.9 --adam-beta2 0.95 --clip-grad 1.0"
_DEEPSPEED_FP16 = {
    "enabled": True,
    "loss_scale": 0,
    "loss_scale_window": 500,
    "hysteresis": 2,
    "min_loss_scale": 1,
    "initial_scale_power": 11,
}

EXAMPLES = {
    # fp16 starts at a loss scale of 2^32, so the first 15 to 20 iterations are skipped.
    "megatron-lm-gpt3": Example(
        f"""{_SMALL} {_ADAM} --eval-interval 16 --save-interval 16 --attention-backend auto
        --micro-batch-size 1 --global-batch-size 4 --step-batch-size-schedule 0:1 0.4K:2 512:4
        --train-iters 32 --init-method-std 0.006 --fp16 --lr 6.0e-3 --min-lr 6.0e-4
        --lr-decay-style cosine --lr-warmup-fraction .001 --lr-decay-iters 28
        --tensor-model-parallel-size 2 --pipeline-model-parallel-size 2 --split 949,50,1
        --tensorboard-dir {{folder}}/tensorboard""",
        ranks=4,
        iterations=32,
    ),
    "megatron-lm-llama3": Example(
        f"""{_SMALL} {_ADAM} --use-mcore-models --ffn-hidden-size 112 --group-query-attention
        --num-query-groups 2 --kv-channels 8 --position-embedding-type rope --rotary-base 1000000
        --rotary-percent 1.0 --attention-dropout 0.0 --hidden-dropout 0.0 --swiglu
        --normalization RMSNorm --init-method-std 0.0134 --attention-backend fused
        --apply-layernorm-1p --untie-embeddings-and-output-weights --disable-bias-linear
        --micro-batch-size 1 --global-batch-size 4 --train-samples 34 --lr-decay-samples 30
        --lr-warmup-samples 4 --lr 0.0015 --min-lr 0.0001 --decoupled-lr 5.0e-3
        --decoupled-min-lr 4.5e-4 --lr-decay-style cosine --bf16 --grad-reduce-in-bf16
        --cross-entropy-loss-fusion --calculate-per-token-loss --manual-gc
        --empty-unused-memory-level 1 --exit-duration-in-mins 235 --use-distributed-optimizer
        --overlap-grad-reduce --overlap-param-gather --tensor-model-parallel-size 1
        --context-parallel-size 1 --sequence-parallel --data-cache-path {{folder}}/cache
        --tiktoken-pattern v2 --split '99,1,0' --no-create-attention-mask-in-dataloader
        --no-mmap-bin-files --num-workers 1 --log-throughput --profile --profile-step-start 4
        --profile-step-end 6 --ckpt-format torch_dist --distributed-timeout-minutes 60
        --tensorboard-dir {{folder}}/tensorboard""",
        ranks=2,
        iterations=8,
    ),
    "megatron-deepspeed-gpt": Example(
        f"""{_SMALL} {_ADAM} --override-opt_param-scheduler --tensor-model-parallel-size 1
        --init-method-std 0.02 --lr-decay-tokens 512 --lr-warmup-tokens 64 --micro-batch-size 1
        --global-batch-size 4 --exit-duration-in-mins 30000000 --train-tokens 512
        --train-samples 64 --lr 6.0e-3 --min-lr 1.0e-6 --lr-decay-style cosine --split 949,50,1
        --hysteresis 2 --num-workers 0 --fp16 --seed 1234 --data-impl mmap
        --no-async-tensor-model-parallel-allreduce --tensorboard-queue-size 1
        --log-timers-to-tensorboard --log-batch-size-to-tensorboard
        --log-validation-ppl-to-tensorboard --log-optimizer-states-to-tensorboard
        --tensorboard-dir {{folder}}/tensorboard --checkpoint-activations --deepspeed
        --deepspeed_config {{folder}}/deepspeed.json --zero-stage 1
        --pipeline-model-parallel-size 2 --deepspeed-activation-checkpointing""",
        ranks=4,
        iterations=8,
        deepspeed={
            "train_batch_size": 4,
            "train_micro_batch_size_per_gpu": 1,
            "steps_per_print": 10,
            "zero_optimization": {"stage": 1},
            "gradient_clipping": 1.0,
            "prescale_gradients": False,
            "fp16": _DEEPSPEED_FP16,
            "wall_clock_breakdown": False,
        },
    ),
    "megatron-deepspeed-gpt3-ramp": Example(
        f"""{_SMALL} {_ADAM} --eval-interval 16 --save-interval 16
        --tensor-model-parallel-size 2 --pipeline-model-parallel-size 2
        --micro-batch-size 1 --global-batch-size 3 --rampup-batch-size 1 1 40 --train-samples 50
        --lr-decay-samples 44 --lr-warmup-samples 2 --lr 6.0e-3 --min-lr 6.0e-4
        --lr-decay-style cosine --split 98,2,0 --init-method-std 0.006 --fp16
        --activations-checkpoint-method uniform --tensorboard-dir {{folder}}/tensorboard""",
        ranks=4,
        iterations=33,
    ),
    "megatron-deepspeed-llama2": Example(
        f"""{_SMALL} {_ADAM} --tensor-model-parallel-size 2 --ffn-hidden-size 88
        --micro-batch-size 2 --global-batch-size 4 --train-iters 8 --data-impl mmap
        --split 949,50,1 --distributed-backend gloo --lr 3e-3 --min-lr 3e-4
        --lr-decay-style cosine --lr-warmup-iters 2 --optimizer adam --bf16
        --no-query-key-layer-scaling --attention-dropout 0 --hidden-dropout 0
        --use-rotary-position-embeddings --untie-embeddings-and-output-weights --swiglu
        --normalization rmsnorm --disable-bias-linear --num-key-value-heads 2 --deepspeed
        --deepspeed_config={{folder}}/deepspeed.json --zero-stage=3 --no-pipeline-parallel""",
        ranks=4,
        iterations=8,
        deepspeed={
            "train_batch_size": 4,
            "train_micro_batch_size_per_gpu": 2,
            "steps_per_print": 1,
            "zero_optimization": {"stage": 3},
            "bf16": {"enabled": True},
        },
    ),
}
