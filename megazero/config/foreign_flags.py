"""Megatron's flags that do nothing here (hints) or ask for what megazero lacks (refused)."""

import re

from megazero.config.flag import Flag, key_of
from megazero.config.values import ANYTHING


def _hints(reason: str, names: str) -> list[Flag]:
    return [Flag(key_of(name), ANYTHING, reason, status="hint") for name in names.split()]


def _refused(reason: str, names: str) -> list[Flag]:
    """`name=a,b` lets those values through. A name that ends in * stands for a family."""
    entries = (re.split("[=,]", entry) for entry in names.split())
    return [
        Flag(key_of(name), ANYTHING, reason, status="refused", harmless=tuple(values))
        for name, *values in entries
    ]


HINTS = (
    *_hints(
        "there is one implementation of the model and of ZeRO",
        """use-mcore-models use-legacy-models transformer-impl deepspeed no-pipeline-parallel
        DDP-impl no-contiguous-buffers-in-local-ddp use-contiguous-buffers-in-ddp
        use-cpu-initialization init-model-with-meta-device lazy-mpu-init""",
    ),
    *_hints(
        "--kernel-backend chooses the kernels",
        """attention-backend use-flash-attn use-flash-attn-v1 use-flash-attn-v2
        use-flash-attn-triton use-flash-attn-builder no-masked-softmax-fusion
        no-bias-dropout-fusion no-bias-swiglu-fusion no-rope-fusion no-persist-layer-norm
        no-gradient-accumulation-fusion cross-entropy-loss-fusion cross-entropy-fusion-impl
        disable-mem-efficient-ln disable-jit-fuser""",
    ),
    *_hints(
        "communication overlaps compute unless --no-overlap is given",
        """overlap-grad-reduce overlap-param-gather overlap-param-gather-with-optimizer-step
        no-async-tensor-model-parallel-allreduce tp-comm-overlap-cfg
        overlap-p2p-communication no-overlap-p2p-communication no-align-grad-reduce
        no-align-param-gather no-scatter-gather-tensors-in-pipeline
        scatter-gather-tensors-in-pipeline defer-embedding-wgrad-compute wgrad-deferral-limit""",
    ),
    *_hints(
        "megazero sizes and schedules its own collectives",
        """ddp-bucket-size ddp-num-buckets ddp-pad-buckets-for-high-nccl-busbw
        ddp-average-in-collective zero-reduce-scatter zero-contigious-gradients
        zero-reduce-bucket-size zero-allgather-bucket-size use-ring-exchange-p2p
        microbatch-group-size-per-virtual-pipeline-stage disable-gloo-process-groups
        nccl-communicator-config-path use-nccl-ub use-sharp""",
    ),
    *_hints(
        "gradients are always accumulated and reduced in fp32",
        "grad-reduce-in-bf16 accumulate-allreduce-grads-in-fp32",
    ),
    *_hints(
        "the softmax and the loss are always computed in fp32",
        """attention-softmax-in-fp32 apply-query-key-layer-scaling no-query-key-layer-scaling
        fp16-lm-cross-entropy""",
    ),
    *_hints(
        "the loss is always the mean over the global batch's unmasked tokens",
        "calculate-per-token-loss",
    ),
    *_hints(
        "pipeline stages are balanced by cost",
        """decoder-first-pipeline-num-layers decoder-last-pipeline-num-layers
        account-for-embedding-in-pipeline-split account-for-loss-in-pipeline-split
        standalone-embedding-stage""",
    ),
    *_hints(
        "--recompute-granularity alone decides what is kept for backward",
        """deepspeed-activation-checkpointing partition-activations contigious-checkpointing
        checkpoint-in-cpu synchronize-each-layer profile-backward distribute-saved-activations
        distribute-checkpointed-activations recompute-modules""",
    ),
    *_hints(
        "--offload-optimizer alone moves the optimizer to the host",
        """cpu-optimizer cpu-torch-adam use-pin-memory optimizer-offload-fraction
        overlap-cpu-optimizer-d2h-h2d use-torch-optimizer-for-cpu-offload""",
    ),
    *_hints(
        "full garbage collections always run on all ranks together, every 100 iterations",
        "manual-gc manual-gc-interval no-manual-gc-eval",
    ),
    *_hints("PyTorch keeps the GPU memory that it has cached", "empty-unused-memory-level"),
    *_hints(
        "there is one data loader, which maps the files and reads ahead",
        """num-workers data-impl mmap-warmup no-mmap-bin-files num-dataset-builder-threads
        no-create-attention-mask-in-dataloader dataloader-fast-cache-load""",
    ),
    *_hints("only tiktoken tokenizers read it", "tiktoken-pattern tiktoken-num-special-tokens"),
    *_hints(
        "checkpoints have one format, which any layout loads",
        """ckpt-format use-dist-ckpt auto-detect-ckpt-format ckpt-fully-parallel-load
        ckpt-fully-parallel-save no-ckpt-fully-parallel-save ckpt-assume-constant-structure
        dist-ckpt-strictness universal-checkpoint use-persistent-ckpt-worker""",
    ),
    *_hints(
        "randomness follows from the seed and the step, so no generator state exists",
        "no-load-rng no-save-rng",
    ),
    *_hints(
        "the flags set the learning rate, and a resume names any change from the checkpoint's",
        "use-checkpoint-opt-param-scheduler use-checkpoint-lr-scheduler",
    ),
    *_hints("checkpoints always hold the optimizer's state", "no-save-optim"),
    *_hints("SIGTERM always saves and exits", "exit-signal-handler"),
    *_hints(
        "a non-finite step is always caught, and never run again",
        "no-check-for-nan-in-loss-and-grad rerun-mode",
    ),
    *_hints(
        "the log line and the trackers have a fixed set of metrics",
        """log-timers-to-tensorboard log-validation-ppl-to-tensorboard
        log-batch-size-to-tensorboard log-optimizer-states-to-tensorboard
        log-memory-to-tensorboard log-world-size-to-tensorboard no-log-loss-scale-to-tensorboard
        no-log-learnig-rate-to-tensorboard log-params-norm log-num-zeros-in-grad log-progress
        log-straggler log-energy tensorboard-queue-size tensorboard-log-interval timing-log-level
        timing-log-option no-barrier-with-level-1-timing logging-level no-one-logger""",
    ),
    *_hints(
        "--profile always uses PyTorch's profiler, on one rank of each pipeline stage",
        "use-pytorch-profiler profile-ranks",
    ),
    *_hints("a rank learns its place from the launcher's environment", "local-rank"),
)

REFUSED = (
    *_refused(
        "FP8 and FP4 are not supported; use --bf16", "fp8* no-fp8* fp4* first-last-layers-bf16"
    ),
    *_refused(
        "mixtures of experts are not supported",
        """num-experts=1 expert-model-parallel-size=1 expert-tensor-parallel-size=1
        moe-expert-parallel-size=1 moe-* expert-interval topk=1 mlp-type=standard use-tutel
        disable-moe-token-dropping enable-expert-tensor-parallelism create-moe-param-group""",
    ),
    *_refused(
        "context parallelism is not supported; use --tensor-model-parallel-size with "
        "--sequence-parallel",
        """context-parallel-size=1 cp=1 ds-sequence-parallel-size=1 cp-comm-type
        hierarchical-context-parallel-sizes force-ds-sequence-parallel""",
    ),
    *_refused(
        "only dense GPT and Llama decoders are supported",
        """multi-latent-attention q-lora-rank kv-lora-rank qk-head-dim v-head-dim qk-l2-norm
        mtp-* mamba-* hybrid-* retro-* spec window-size squared-relu openai-gelu quick-geglu
        apply-residual-connection-post-layernorm fp32-residual-connection decoder-num-layers
        decoder-seq-length no-rope-freq rotary-seq-len-interpolation-factor rope-type=rope
        softmax-type=vanilla embedding-weights-in-fp32 bert-no-binary-head""",
    ),
    *_refused(
        "weights start from one normal distribution, the same on every replica",
        """init-method-xavier-uniform embedding-init-method-std data-parallel-random-init
        no-initialization""",
    ),
    *_refused(
        "sharding has one implementation; use --zero-stage",
        """use-torch-fsdp2 use-megatron-fsdp use-custom-fsdp data-parallel-sharding-strategy
        num-distributed-optimizer-instances=1 pipeline-model-parallel-layout""",
    ),
    *_refused(
        "optimizer state is always fp32",
        """use-precision-aware-optimizer main-grads-dtype=fp32 main-params-dtype=fp32
        exp-avg-dtype=fp32 exp-avg-sq-dtype=fp32""",
    ),
    *_refused(
        "weight decay is constant; use --weight-decay",
        "start-weight-decay end-weight-decay weight-decay-incr-style=constant",
    ),
    *_refused(
        "samples always come in Megatron's default order, at full length",
        """dataloader-type=single no-data-sharding curriculum-learning-legacy random-ltd
        data-efficiency-curriculum-learning train-data-exact-num-epochs
        decrease-batch-size-if-needed variable-seq-lengths sft fim-*""",
    ),
    *_refused(
        "list the datasets under data_path in a --config file",
        "data-args-path per-split-data-args-path",
    ),
    *_refused("tokenizers are used as they are", "vocab-extra-ids=0 trust-remote-code"),
    *_refused(
        "a run resumes from --load and --ckpt-step, with the flags that it is given",
        "load-tag use-checkpoint-args reset-iteration no-load-lr-state non-persistent-*",
    ),
    *_refused("use --config", "yaml-cfg"),
    *_refused("use --compile", "enable-cuda-graph external-cuda-graph cuda-graph-*"),
    *_refused("NVMe offload is not supported", "remote-device=none,cpu"),
    *_refused(
        "there is no distillation or compression",
        "inference kd kd-* mos load-teacher compression-training",
    ),
)
