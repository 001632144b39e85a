#!/bin/bash
# One torchrun a node. Every argument goes to `megazero pretrain`:
#
#   sbatch --nodes 64 examples/slurm.sh \
#       --config examples/recipes/llama3-70b.yaml --topology examples/topologies/tp4-pp2.yaml \
#       --data-path DATA --tokenizer-type HuggingFaceTokenizer --tokenizer-model TOKENIZER \
#       --save CHECKPOINTS --load CHECKPOINTS --save-interval 500 --exit-duration-in-mins 230
#
# With one shared folder for --save and --load, a restarted or resubmitted job carries on.
#
#SBATCH --job-name=megazero
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=04:00:00
#SBATCH --requeue
set -euo pipefail

ulimit -Sn hard  # The first node's torchrun keeps a socket or two to every rank.
head_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)

exec srun --cpus-per-task="$SLURM_CPUS_ON_NODE" --kill-on-bad-exit=1 torchrun \
    --nnodes "$SLURM_JOB_NUM_NODES" \
    --nproc-per-node gpu \
    --max-restarts 3 \
    --rdzv-backend c10d \
    --rdzv-id "$SLURM_JOB_ID" \
    --rdzv-endpoint "$head_node:29500" \
    -m -- megazero pretrain "$@"
