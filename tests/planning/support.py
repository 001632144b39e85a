"""Plans, dry runs and measurements of the same flags."""

import os
from pathlib import Path

from megazero.config.gpus import find_gpu
from megazero.diagnostics.dry_run import blank_step
from megazero.diagnostics.meta_gpu import TensorMemory
from megazero.planning.cluster import Cluster
from megazero.planning.request import Request
from megazero.planning.search import Planner
from megazero.training.job import prepare_job
from megazero.training.trainer import Trainer, join_job

RECIPES = Path(__file__).parents[2] / "examples" / "recipes"
RUN = "--mock-data --train-iters 10 --lr 1e-3 --micro-batch-size 1"
SIZES = (
    "--num-layers 4 --hidden-size 128 --num-attention-heads 4 --seq-length 128 --vocab-size 1000 "
    "--global-batch-size 4"
)
NO_DROPOUT = "--hidden-dropout 0 --attention-dropout 0"
GPT = f"{RUN} {SIZES} {NO_DROPOUT}"
LLAMA = (
    f"{GPT} --swiglu --normalization RMSNorm --position-embedding-type rope --disable-bias-linear "
    "--num-key-value-heads 2 --untie-embeddings-and-output-weights"
)


def configured(flags, ranks):
    return prepare_job(flags.split(), ranks).config


def planner_for(config, cpu=False):
    gpus = config.layout.world_size
    cluster = Cluster(gpus, 8, 0.1, 10, 1, 1, 10, cpu=True)
    if not cpu:
        cluster = Cluster.of(find_gpu("h100-80gb"), gpus, config.precision.dtype)
    return Planner(Request(config, {}), cluster)


def measured_step(flags):
    """On a real rank: its pipeline rank, its tensors' peak, and the second step's operations."""
    config = configured(flags, int(os.environ["WORLD_SIZE"]))
    topology = join_job(config)
    topology.watchdog.leave()  # It holds a stack's tensors for the moment that it looks at it.
    with TensorMemory("cpu") as memory:
        trainer = Trainer(config, topology)
        trainer.engine.state.fill(lambda part: part.view.fill_(0.01))
        batches = blank_step(config)
        for _ in range(2):
            topology.comm_stats.recent.clear()
            memory.peak = memory.current
            trainer.step(batches)
        trainer.engine.state.synchronize()
    return topology.pipeline.rank, memory.peak, list(topology.comm_stats.recent)


def measured_steps(*runs):
    return [measured_step(flags) for flags in runs]
