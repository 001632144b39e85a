"""Builds a trainer from flags on each rank, and compares what it computes."""

import math
import os

import torch

from megazero.data.loader import own_places, own_tokens
from megazero.diagnostics.verify import observed_step
from megazero.pipeline.batch import MicroBatch
from megazero.sharding.randomness import digest
from megazero.training.job import prepare_job
from megazero.training.trainer import Trainer, join_job

VOCABULARY, LENGTH, BATCH = 101, 12, 12
RUN = (
    f"--mock-data --seq-length {LENGTH} --micro-batch-size 1 --global-batch-size {BATCH} "
    "--train-iters 100 --lr 0.01 --lr-decay-style constant --weight-decay 0.1 --adam-eps 1e-3 "
    "--make-vocab-size-divisible-by 8 --eval-iters 0"
)
GPT = (
    f"--num-layers 3 --hidden-size 24 --num-attention-heads 12 --vocab-size {VOCABULARY} "
    f"--max-position-embeddings {LENGTH} --init-method-std 0.1"
)
LLAMA = (
    f"{GPT} --kv-channels 4 --ffn-hidden-size 36 --swiglu --normalization RMSNorm "
    "--position-embedding-type rope --disable-bias-linear --group-query-attention "
    "--num-query-groups 6"
)
NO_DROPOUT = "--hidden-dropout 0 --attention-dropout 0"


def layout(tp=1, pp=1, zero=0, sp=False):
    flags = f"--tensor-model-parallel-size {tp} --pipeline-model-parallel-size {pp}"
    return f"{flags} --zero-stage {zero}" + " --sequence-parallel" * sp


def make_trainer(flags):
    config = prepare_job(f"{RUN} {flags}".split(), int(os.environ.get("WORLD_SIZE", 1))).config
    trainer = Trainer(config, join_job(config))
    trainer.initialize_weights()
    return trainer


def global_batch(step, size=BATCH, length=LENGTH):
    """Tokens and a mask. Samples have very different counts of tokens, and two have none."""
    generator = torch.Generator().manual_seed(step)
    tokens = torch.randint(VOCABULARY, (size, length + 1), generator=generator)
    shares = torch.rand(size, 1, generator=generator)
    mask = (torch.rand(size, length, generator=generator) < shares).float()
    mask[2:4] = 0
    return tokens, mask


def micro_batch(tokens, mask, first=0):
    return MicroBatch(
        tokens=tokens[:, :-1],
        labels=tokens[:, 1:],
        loss_mask=mask,
        positions=torch.arange(mask.shape[1]).expand(mask.shape),
        seeds=torch.tensor([digest(first + row) for row in range(len(mask))], dtype=torch.int32),
    )


def own_batches(trainer, step):
    config, data, device = trainer.config, trainer.topology.data, trainer.topology.device
    size, count = config.layout.micro_batch_size, config.training.batch.final_size
    tokens, mask = global_batch(step, count, config.data.seq_length)
    batches = [
        micro_batch(tokens[at : at + size], mask[at : at + size], step * count + at)
        for at in range(data.rank * size, count, data.size * size)
    ]
    places = own_places(config.layout, trainer.topology.context.rank, config.data.seq_length)
    return [(own_tokens(batch, places) if places else batch).to(device) for batch in batches]


def weights(trainer):
    trainer.engine.state.synchronize()
    return trainer.engine.state.assemble(lambda unit: unit.weights)


def sharded_params(trainer):
    return {
        sharded.spec.name: sharded
        for unit in trainer.engine.state.units
        for sharded in unit.sharded_params
    }


def train(flags, steps=2):
    trainer = make_trainer(flags)
    return [observed_step(trainer, own_batches(trainer, step)) for step in range(steps)]


def train_each(*runs):
    return [train(flags) for flags in runs]


def gradient_error(steps, exact):
    """Of the last step's whole gradient."""
    pairs = [(steps[-1].gradients[name], grad) for name, grad in exact[-1].gradients.items()]
    return math.sqrt(sum((got - want).square().sum() for got, want in pairs))


def assert_agree(steps, reference, tolerance=1e-5):
    for got, want in zip(steps, reference, strict=True):
        assert math.isclose(got.loss, want.loss, rel_tol=tolerance)
        assert math.isclose(got.norm, want.norm, rel_tol=tolerance)
        assert got.gradients.keys() == want.gradients.keys()
        for name, grad in want.gradients.items():
            # The second term is for gradients that are truly zero, as the key bias's is.
            allowed = tolerance * grad.norm() + tolerance / 100 * want.norm
            assert (got.gradients[name] - grad).norm() <= allowed, name


def assert_identical(steps, reference):
    for got, want in zip(steps, reference, strict=True):
        assert (got.loss, got.norm) == (want.loss, want.norm)
        assert_same_tensors(got.gradients, want.gradients)


def assert_same_tensors(got, want):
    assert got.keys() == want.keys()
    for name, tensor in want.items():
        assert torch.equal(got[name], tensor), name
