"""Megatron's flags that do nothing here (hints) or ask for what megazero lacks (refused).

A flag that would change a run's results beyond rounding is refused, with what to do instead. A name
that ends in * stands for a family, with its --no- forms. Each --no-X is also known as --disable-X.
"""

import re

from megazero.config.flag import Flag, key_of
from megazero.config.values import ANYTHING


def _hints(reason: str, names: str) -> list[Flag]:
    return [Flag(key_of(name), ANYTHING, reason, status="hint") for name in names.split()]


def _refused(reason: str, names: str) -> list[Flag]:
    """`name=a,b` lets those values through."""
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
        use-cpu-initialization init-model-with-meta-device lazy-mpu-init enable-experimental
        onnx-safe split-transformers scattered-embeddings memory-centric-tiled-linear tile-factor
        mlp-chunks-for-training no-clone-scatter-output-in-embedding""",
    ),
    *_hints(
        "--kernel-backend chooses the kernels",
        """attention-backend use-flash-attn use-flash-attn-v1 use-flash-attn-v2
        use-flash-attn-triton use-flash-attn-builder no-masked-softmax-fusion
        no-bias-dropout-fusion no-bias-swiglu-fusion no-rope-fusion no-persist-layer-norm
        no-gradient-accumulation-fusion cross-entropy-loss-fusion cross-entropy-fusion-impl
        disable-mem-efficient-ln disable-jit-fuser flash-attention-version use-te-activation-func
        fused-single-qkv-rope fused-residual-rmsnorm use-transformer-engine-op-fuser rmsnorm-impl
        use-fused-weighted-squared-relu use-grouped-gemm-for-dense-mlp ds-fused-adam
        disable-bf16-reduced-precision-matmul triton-autotune-*""",
    ),
    *_hints(
        "communication overlaps compute unless --no-overlap is given",
        """overlap-grad-reduce overlap-param-gather overlap-param-gather-with-optimizer-step
        no-async-tensor-model-parallel-allreduce tp-comm-overlap-cfg
        overlap-p2p-communication no-overlap-p2p-communication no-align-grad-reduce
        no-align-param-gather no-scatter-gather-tensors-in-pipeline
        scatter-gather-tensors-in-pipeline defer-embedding-wgrad-compute wgrad-deferral-limit
        overlap-p2p-communication-warmup-flush overlap-outer-communication
        hfsdp-param-gather-overlap""",
    ),
    *_hints(
        "experts always run as grouped matmuls, and tokens reach them by all-to-all beside compute",
        """moe-grouped-gemm moe-use-legacy-grouped-gemm use-grouped-gemm-for-shared-expert
        moe-token-dispatcher-type moe-enable-deepep moe-flex-dispatcher-backend moe-deepep-num-sms
        moe-hybridep-num-sms moe-permute-fusion moe-router-fusion moe-shared-expert-overlap
        overlap-moe-expert-parallel-comm overlap-dispatch-backward-with-experts-wgrad
        ep-overlap-early-attn-memory-release high-priority-a2a-comm-stream use-tutel
        create-moe-param-group""",
    ),
    *_hints(
        "an FP8 scale is always that of its own block's present values",
        "fp8-margin fp8-interval fp8-amax-history-len fp8-amax-compute-algo",
    ),
    *_hints(
        "weights are gathered in 16 bits, and cast to FP8 once while they stay gathered",
        "fp8-param-gather keep-fp8-transpose-cache",
    ),
    *_hints("Muon always takes whole matrices, in every layout", "muon-tp-mode"),
    *_hints(
        "--zero-stage decides how Muon's state is sharded", "use-layer-wise-distributed-optimizer"
    ),
    *_hints(
        "the routed experts are not in FP8",
        "moe-router-padding-for-fp8 moe-router-padding-for-quantization",
    ),
    *_hints("Muon iterates in bf16, or in fp32 with --muon-fp32", "muon-fp32-matmul-prec"),
    *_hints("the router always computes in fp32", "moe-router-dtype"),
    *_hints("no token is ever dropped", "moe-token-drop-policy disable-moe-token-dropping"),
    *_hints("--recompute-granularity full recomputes whole blocks", "moe-layer-recompute"),
    *_hints(
        "--tp-comm-overlap alone decides how tensor-parallel collectives overlap",
        """no-tp-comm-bulk-wgrad no-tp-comm-bulk-dgrad no-tp-comm-overlap-ag no-tp-comm-overlap-rs
        no-tp-comm-split-ag no-tp-comm-split-rs tp-comm-overlap-rs-dgrad
        tp-comm-bootstrap-backend""",
    ),
    *_hints(
        "--pipeline-schedule zero-bubble defers weight gradients, with the same results",
        "delay-wgrad-compute enable-zbh1-exact-semantics",
    ),
    *_hints(
        "megazero sizes and schedules its own collectives",
        """ddp-bucket-size ddp-num-buckets ddp-pad-buckets-for-high-nccl-busbw
        ddp-average-in-collective zero-reduce-scatter zero-contigious-gradients
        zero-reduce-bucket-size zero-allgather-bucket-size use-ring-exchange-p2p
        microbatch-group-size-per-virtual-pipeline-stage disable-gloo-process-groups
        nccl-communicator-config-path use-nccl-ub use-sharp sharp-enabled-group
        pipeline-model-parallel-comm-backend symmetric-ar-type disable-symmetric-registration
        high-priority-stream-groups create-separate-param-all-gather-groups create-all-gather-group
        no-gradient-reduce-div-fusion suggested-communication-unit-size max-seq-length-per-sample
        no-check-optimizer-step-success skip-sync-grad-norm-across-mp train-sync-interval
        layer-wise-param-layout no-use-layer-wise-param-layout""",
    ),
    *_hints(
        "gradients are always accumulated and reduced in fp32",
        """grad-reduce-in-bf16 accumulate-allreduce-grads-in-fp32
        ddp-reduce-scatter-with-fp32-accumulation
        ddp-param-name-patterns-for-fp32-local-accumulation""",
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
        overlap-cpu-optimizer-d2h-h2d use-torch-optimizer-for-cpu-offload no-pin-cpu-grads
        no-pin-cpu-params""",
    ),
    *_hints(
        "full garbage collections always run on all ranks together, every 100 iterations",
        "manual-gc manual-gc-interval no-manual-gc-eval",
    ),
    *_hints(
        "PyTorch keeps the GPU memory that it has cached",
        "empty-unused-memory-level eval-empty-cuda-cache",
    ),
    *_hints(
        "there is one data loader, which maps the files and reads ahead",
        """num-workers data-impl mmap-warmup no-mmap-bin-files num-dataset-builder-threads
        no-create-attention-mask-in-dataloader dataloader-fast-cache-load no-pin-memory
        no-persistent-workers dataloader-defer-npy-index-mmap per-dataset-sequences-path
        no-data-sharding repeated-dataloader return-data-index""",
    ),
    *_hints(
        "only tiktoken tokenizers read it",
        "tiktoken-pattern tiktoken-num-special-tokens tiktoken-special-tokens",
    ),
    *_hints(
        "a tokenizer runs as its files describe it",
        "tokenizer-hf-* no-tokenizer-sentencepiece-ignore-extra-whitespaces use-gigatoken",
    ),
    *_hints(
        "chats are written by the tokenizer's template or --chat-template, and only answers have "
        "a loss",
        "sft-tokenizer-prompt-format",
    ),
    *_hints("a2a+p2p runs as one all-gather", "hierarchical-context-parallel-sizes"),
    *_hints("no token is taken for padding", "allow-ambiguous-pad-tokens"),
    *_hints(
        "the vocabulary's padding stays out of the softmax; --make-vocab-size-divisible-by sets it",
        "no-pad-vocab-size",
    ),
    *_hints(
        "evaluation uses the training run's micro-batch, which does not change its result",
        "eval-micro-batch-size",
    ),
    *_hints(
        "checkpoints have one format, which any layout loads",
        """ckpt-format use-dist-ckpt auto-detect-ckpt-format ckpt-fully-parallel-load
        ckpt-fully-parallel-save no-ckpt-fully-parallel-save ckpt-assume-constant-structure
        dist-ckpt-strictness universal-checkpoint use-persistent-ckpt-worker
        dist-ckpt-* distrib-optim-fully-reshardable-mem-efficient ckpt-fully-parallel-*
        ckpt-pg-tensors-cache-* no-ckpt-load-validate-sharding-integrity
        ckpt-drop-redundant-extra-state no-strict-fsdp-dtensor-load""",
    ),
    *_hints(
        "--async-save has one implementation, a thread in each rank",
        "async-strategy async-ckpt-* async-write-results-mp-mode",
    ),
    *_hints("checksums are always written, and checked on loading", "verify-integrity"),
    *_hints("weights are always loaded from their fp32 master copy", "load-main-params-from-ckpt"),
    *_hints(
        "a checkpoint always holds its tokenizer, and a run uses the one that its flags name",
        "no-save-tokenizer-assets no-use-tokenizer-model-from-checkpoint-args",
    ),
    *_hints(
        "randomness follows from the seed and the step, so no generator state exists",
        "no-load-rng no-save-rng te-rng-tracker",
    ),
    *_hints(
        "the flags set the learning rate, and a resume names any change from the checkpoint's",
        "use-checkpoint-opt-param-scheduler use-checkpoint-lr-scheduler",
    ),
    *_hints("checkpoints always hold the optimizer's state", "no-save-optim"),
    *_hints(
        "SIGTERM, SIGINT, SIGHUP and SIGUSR1 always save and exit",
        "exit-signal-handler exit-signal-handler-for-dataloader exit-signal-handler-for-training",
    ),
    *_hints(
        "a non-finite step is always caught, and never run again",
        """no-check-for-nan-in-loss-and-grad rerun-mode check-for-large-grads check-for-spiky-loss
        spiky-loss-factor result-rejected-tracker-filename""",
    ),
    *_hints(
        "the built-in watchdog ends a stalled job after --distributed-timeout-minutes, and "
        "restarting it is the launcher's job",
        """enable-ft-package calc-ft-timeouts ft-num-warmup-iters inprocess-* adlr-autoresume*
        flight-recorder-* distributed-timeout-seconds-after-init""",
    ),
    *_hints("--replica-check-interval compares the replicas' weights", "test-mode"),
    *_hints("`megazero doctor` looks for slow ranks", "straggler-* gpu-sniff-test-interval"),
    *_hints(
        "the log line and the trackers have a fixed set of metrics",
        """log-timers-to-tensorboard log-validation-ppl-to-tensorboard
        log-batch-size-to-tensorboard log-optimizer-states-to-tensorboard
        log-memory-to-tensorboard log-world-size-to-tensorboard no-log-loss-scale-to-tensorboard
        no-log-learnig-rate-to-tensorboard log-params-norm log-num-zeros-in-grad log-progress
        log-straggler log-energy tensorboard-queue-size tensorboard-log-interval timing-log-level
        timing-log-option no-barrier-with-level-1-timing logging-level no-one-logger
        log-memory-interval log-device-memory-used log-max-attention-logit tensor-metrics
        one-logger-* app-tag-* otel-*""",
    ),
    *_hints(
        "a run's settings are saved with each checkpoint, as settings.json",
        "config-logger-dir dump-param-to-param-group-map",
    ),
    *_hints("validation sets are named after their datasets", "validation-set-names"),
    *_hints(
        "--profile always uses PyTorch's profiler, on one rank of each pipeline stage",
        """use-pytorch-profiler profile-ranks pytorch-profiler-* record-shapes nvtx-ranges
        record-memory-history memory-snapshot-path run-workload-inspector-server""",
    ),
    *_hints(
        "a rank learns its place from the launcher's environment",
        "local-rank external-gpu-device-mapping",
    ),
    *_hints("Megatron-LM ignores it too", "disable-msc reuse-grad-buf-for-mxfp8-param-ag"),
)

REFUSED = (
    *_refused(
        "there is no FP4, and FP8 has only the flags that --help lists; use --bf16 or --fp8-format",
        """fp8* fp4* cross-entropy-mxfp8-grad te-precision-config-file kitchen-*
        use-kitchen* stream-ckpt-dequant*""",
    ),
    *_refused(
        "no token is ever dropped, as a capacity would make the result depend on the micro-batch "
        "and the layout; leave it out, and balance with --moe-aux-loss-coeff",
        """moe-expert-capacity-factor moe-pad-expert-input-to-capacity moe-train-capacity-factor
        moe-eval-capacity-factor moe-min-capacity moe-token-dropping""",
    ),
    *_refused(
        "routing has no randomness, which would follow the layout; leave it out",
        "moe-router-force-* moe-input-jitter-eps",
    ),
    *_refused(
        "experts have only the flags that --help lists, with Megatron-LM's names",
        """moe-* expert-* mlp-type=standard enable-expert-tensor-parallelism num-experts-switch
        save-tokens-per-expert-interval""",
    ),
    *_refused(
        "sequences are split by one fixed --context-parallel-size; Ulysses is --cp-comm-type a2a",
        """ds-sequence-parallel-size=1 force-ds-sequence-parallel ds-sequence-parallel-fpdt*
        dynamic-context-parallel min-dynamic-context-parallel-size=1 hybrid-context-parallel
        max-seqlen-per-dp-cp-rank attention-cp-layout linear-cp-*""",
    ),
    *_refused(
        "attention is causal and has a plain softmax; leave it out, or write it with --model",
        """qk-l2-norm output-projection-* cache-mla-latents mla-* softmax-type=vanilla
        attention-output-gate experimental-attention-variant dsa-* csa-* qk-clip*""",
    ),
    *_refused(
        "every layer is the same transformer block; leave it out, or write others with --model",
        """spec mamba-* hybrid-* is-hybrid-model gdn-* gdp-* linear-attention-freq linear-conv-*
        linear-key-* linear-value-* linear-num-* heterogeneous-layers-*""",
    ),
    *_refused(
        "the MLP's activation has no offset, clamp or FP8 input; leave it out",
        "glu-linear-offset=0,0.0 activation-func-*",
    ),
    *_refused(
        "GELU has its tanh form already, unless --disable-bias-linear or --no-bias-gelu-fusion "
        "is given; leave it out",
        "openai-gelu",
    ),
    *_refused(
        "blocks are pre-norm, with one residual stream in the run's precision; leave it out",
        """apply-residual-connection-post-layernorm fp32-residual-connection wide-residual*
        enable-mhc-connections use-fused-mhc mhc-* residual-stream-recompute-num-layers""",
    ),
    *_refused(
        "embeddings and logits have the run's precision, and the loss is fp32; leave it out",
        "embedding-weights-in-fp32 output-logit-dtype",
    ),
    *_refused(
        "positions are learned, rotary in every layer, or absent; for longer contexts use "
        "--rotary-base, --use-rope-scaling or --position-embedding-type yarn",
        "no-rope-freq yarn-* mrope-section relative-attention-*",
    ),
    *_refused(
        "a model predicts only the next token; leave it out",
        "mtp-* freeze-base-model-for-mtp keep-mtp-in-bf16",
    ),
    *_refused(
        "it belongs to BERT, T5, retrieval or vision models, and only decoders are built in; "
        "leave it out, or wrap such a model with megazero.initialize",
        """decoder-num-layers decoder-seq-length pipeline-model-parallel-split-rank bert-*
        output-bert-embeddings mask-prob short-seq-prob sample-rate retro-* retriever-* ict-*
        biencoder-* indexer-* titles-data-path evidence-data-path block-data-path embedding-path
        query-in-block-prob use-one-sent-docs vision-* dino-* swin-backbone-type img-h img-w
        num-classes num-channels patch-dim classes-fraction data-per-class-fraction head-lr-mult
        mask-type mask-factor iter-per-epoch""",
    ),
    *_refused(
        "weights start from one normal distribution, the same on every replica; "
        "use --init-method-std",
        """init-method-xavier-uniform embedding-init-method-std data-parallel-random-init use-mup
        mup-*""",
    ),
    *_refused("weights that are loaded are never initialised; leave it out", "no-initialization"),
    *_refused(
        "sharding has one implementation; use --zero-stage and --zero-shard-size",
        """use-torch-fsdp2 use-megatron-fsdp use-custom-fsdp data-parallel-sharding-strategy
        megatron-fsdp-* fsdp-* torch-fsdp2-* outer-dp-sharding-strategy=no_shard
        enable-full-sharding-in-hsdp tensor-parallel-num-* gtp-*""",
    ),
    *_refused(
        "pipeline stages are balanced by cost; give only their number, with "
        "--pipeline-model-parallel-size and --num-virtual-stages-per-pipeline-rank",
        "pipeline-model-parallel-layout",
    ),
    *_refused(
        "activations are not offloaded; save their memory with --recompute-granularity",
        """cpu-offloading-num-layers=0 cpu-offloading-* fine-grained-* offload-modules
        min-offloaded-tensor-size activation-offload-fraction delay-offload-until-cuda-graph
        delta-offload-bytes-across-pp-ranks""",
    ),
    *_refused("NVMe offload is not supported; use --offload-param", "remote-device=none,cpu"),
    *_refused(
        "optimizer state is always fp32; save memory with --zero-stage or --offload-optimizer",
        """use-precision-aware-optimizer main-grads-dtype=fp32 main-params-dtype=fp32
        exp-avg-dtype=fp32 exp-avg-sq-dtype=fp32""",
    ),
    *_refused(
        "the optimizers are --optimizer adam, sgd and muon, with the flags that --help lists",
        "muon-scalar-optimizer=adam muon-* lion-*",
    ),
    *_refused(
        "weight decay is constant, and for matrices only; use --weight-decay",
        """start-weight-decay end-weight-decay weight-decay-incr-style=constant
        rmsnorm-weight-decay-mult=0,0.0 apply-wd-to-qk-layernorm no-weight-decay-cond-type""",
    ),
    *_refused("only the optimizer changes the weights; leave it out", "embedding-min-norm"),
    *_refused(
        "the learning rate follows one curve; shape it with --lr-decay-style and --lr-decay-iters",
        "max-steps step-lr-rescale-*",
    ),
    *_refused(
        "samples always come in Megatron's default order, at full length; leave it out",
        """dataloader-type=single curriculum-learning-legacy random-ltd variable-seq-lengths fim-*
        data-efficiency-curriculum-learning mid-level-dataset-surplus=0.005 train-idx-path
        train-desc-path train-doc-idx-path train-sample-idx-path train-shuffle-idx-path""",
    ),
    *_refused(
        "chats are packed by `megazero finetune --data`, or one line to a sample by --sft",
        "sft-* use-varlen-dataset varlen-* sequence-packing-scheduler pad-packed-seq-alignment",
    ),
    *_refused("use --reset-attention-mask", "dataloader-inter-document-masking"),
    *_refused(
        "use --epochs for chats, and --train-tokens for other data",
        "train-data-exact-num-epochs train-full-dataset",
    ),
    *_refused(
        "a run has one blend; stop it with --exit-interval, and resume with other weights",
        "phase-transition-iterations",
    ),
    *_refused(
        "the batch never changes with the number of ranks; choose a --global-batch-size that "
        "they divide",
        "decrease-batch-size-if-needed",
    ),
    *_refused(
        "evaluation starts at once and uses --global-batch-size; size it with --eval-interval and "
        "--eval-iters",
        "eval-global-batch-size start-eval-at-iter=0",
    ),
    *_refused(
        "list the datasets under data_path in a --config file",
        "data-args-path per-split-data-args-path",
    ),
    *_refused(
        "object stores are not supported; mount or copy the files, and give their local paths",
        "enable-msc object-storage-cache-path aml-data-download-path",
    ),
    *_refused(
        "tokenizers are used as they are; save the one that you mean, and give it as "
        "--tokenizer-model",
        """vocab-extra-ids=0 trust-remote-code tokenizer-metadata tokenizer-special-tokens
        tokenizer-sentencepiece-legacy""",
    ),
    *_refused(
        "NullTokenizer ends documents with its last token, and has no padding; use --vocab-size",
        "null-tokenizer-eod-id null-tokenizer-pad-id=-1",
    ),
    *_refused("use --vocab-size, or --make-vocab-size-divisible-by", "padded-vocab-size"),
    *_refused(
        "a run resumes with the flags that it is given; pass the checkpoint's settings.json as "
        "--config",
        "use-checkpoint-args use-mp-args-from-checkpoint-args",
    ),
    *_refused(
        "a resume takes the checkpoint's progress; choose one with --ckpt-step, or start at "
        "iteration 0 with --finetune",
        "load-tag reset-iteration no-load-lr-state override-ckpt-iteration",
    ),
    *_refused(
        "all checkpoints go to --save; for frequent ones that do not pile up, use --save-interval "
        "with --save-retain-interval",
        "non-persistent-* replication*",
    ),
    *_refused("checkpoints have one format; `megazero export` converts it", "ckpt-convert-*"),
    *_refused(
        "only checkpoints are saved; use --save-interval, or --log-layer-grad-norms",
        "save-params-interval save-activations-interval save-wgrads-interval save-dgrads-interval",
    ),
    *_refused(
        "only SIGTERM, SIGINT, SIGHUP and SIGUSR1 save and exit; send one of them",
        "exit-signal=sigterm,sigint,sighup,sigusr1,15,2,1,10 kill-switch-file",
    ),
    *_refused(
        "a resume finds its W&B run from the checkpoint; name the run with --wandb-exp-name",
        "wandb-run-id",
    ),
    *_refused(
        "there are no CUDA graphs; use --compile",
        """enable-cuda-graph external-cuda-graph optimizer-cuda-graph cuda-graph-impl=none
        cuda-graph-*""",
    ),
    *_refused(
        "use --bit-exact, which gives the same bits in every layout",
        "batch-invariant-*",
    ),
    *_refused(
        "there is no inference server; use `megazero generate`, or `megazero export` for another",
        """inference inference-* ds-inference flash-decode max-tokens-to-oom host coordinator-host
        use-legacy-static-engine decode-only-cuda-graphs enable-chunked-prefill
        mlp-chunks-for-prefill nccl-all-reduce-for-prefill num-speculative-tokens
        use-same-sampling-seed-across-dp-ranks disagg-kv-transport-backend""",
    ),
    *_refused(
        "there is no reinforcement learning; `megazero export` gives the model to a framework "
        "that has it",
        "perform-rl-step rl-* grpo-* langrl-env-config refit-*",
    ),
    *_refused(
        "there is no distillation or compression; leave it out",
        """kd kd-* mos load-teacher num-layers-teacher num-experts-teacher hidden-size-teacher
        num-attention-heads-teacher compression-training logits-save-* logits-load-*""",
    ),
    *_refused(
        "faults are never injected; leave it out",
        "error-injection-rate=0 error-injection-type fault-injector-*",
    ),
    *_refused("to evaluate without training, use --skip-train", "freeze-all-layers"),
    *_refused("use --dry-run", "fake-process-group use-dataset-only"),
    *_refused("use --profile-step-start and --profile-step-end", "profile-steps"),
    *_refused("use --config", "yaml-cfg"),
    *_refused("use --micro-batch-size", "batch-size"),
    *_refused("use --tensor-model-parallel-size", "model-parallel-size"),
    *_refused("use --lr-warmup-fraction", "warmup"),
)
