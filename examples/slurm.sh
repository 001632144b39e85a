#!/bin/bash
# One torchrun a node. Every argument goes to `megazero pretrain`:
#
#   sbatch --nodes 64 examples/slurm.sh \
#       --config examples/recipes/llama3-70b.yaml --topology examples/topologies/tp4-pp2.yaml \
#       --data-path DATA --tokenizer-type HuggingFaceTokenizer --tokenizer-model TOKENIZER \
#       --save CHECKPOINTS --load CHECKPOINTS --save-interval 500
#
# Ten minutes before its time limit the job saves and requeues itself, until the run is complete.
# That takes --save, and --load or --pretrained-checkpoint. See docs/launching.md.
#
#SBATCH --job-name=megazero
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@600
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

# The warning comes to this shell only (B:), and goes on as a file that the ranks on this node see.
# torchrun would kill its ranks 30 s after any signal that it passes on, even in mid-save.
MEGAZERO_CONTROL_DIR=$(mktemp -d)
export MEGAZERO_CONTROL_DIR
cancelled=false
trap 'touch "$MEGAZERO_CONTROL_DIR/stop"; echo "slurm.sh: asking the run to save and stop"' USR1
trap 'cancelled=true' TERM  # scancel. The ranks get it from Slurm, and need this shell to wait.
trap 'rm -rf "$MEGAZERO_CONTROL_DIR"' EXIT

ulimit -Sn hard  # The first node's torchrun keeps a socket or two to every rank.
head_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)

# In the background, as bash runs no trap while it waits for a command in the foreground.
srun --cpus-per-task="$SLURM_CPUS_ON_NODE" --kill-on-bad-exit=1 torchrun \
    --nnodes "$SLURM_JOB_NUM_NODES" \
    --nproc-per-node "${NPROC_PER_NODE:-gpu}" \
    --max-restarts 3 \
    --rdzv-backend c10d \
    --rdzv-id "$SLURM_JOB_ID" \
    --rdzv-endpoint "$head_node:${MASTER_PORT:-29500}" \
    -m -- megazero pretrain "$@" &
step=$!
while kill -0 "$step" 2>/dev/null; do
    wait "$step" || true  # Each trap ends the wait early.
done
wait "$step"  # A run that has failed or been refused ends the script here, with its status.

if [[ -e $MEGAZERO_CONTROL_DIR/unfinished ]] && ! $cancelled; then
    echo "slurm.sh: requeueing job $SLURM_JOB_ID"
    trap '' TERM  # Slurm answers with one, which would cut the clean-up short.
    scontrol requeue "$SLURM_JOB_ID"
elif [[ -e $MEGAZERO_CONTROL_DIR/stop ]] && ! $cancelled; then
    echo "slurm.sh: not requeued: training is complete, or the command lacks --save or --load"
fi
