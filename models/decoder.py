"""A GPT-2 or Llama style decoder: the stages of it that one rank holds."""

import torch
from torch import Tensor

from megazero.config.layout import LayoutConfig
from megazero.config.model import ModelConfig
from megazero.distributed.topology import Topology
from megazero.kernels.interface import Kernels
from megazero.models.block import Block
from megazero.models.context import BuildContext, Context, Seeds
from megazero.models.cost import block_flops, output_flops
from megazero.models.embedding import EMBEDDING_NUMBER, Embedding, vocabulary_table
from megazero.models.lm_head import LMHead
from megazero.models.rotary import rotary_table
from megazero.pipeline.batch import MicroBatch
from megazero.pipeline.layers import Layer
from megazero.pipeline.partition import balance
from megazero.sharding.randomness import derive
from megazero.tensor_parallel.context import TensorParallel


def stage_blocks(config: ModelConfig, layout: LayoutConfig, seq_length: int) -> list[range]:
    """The blocks of each pipeline stage."""
    output_cost = output_flops(config) / block_flops(config, seq_length)
    return balance(config.num_layers, layout.pipeline * layout.chunks, output_cost)


class Decoder:
    """Building it allocates no weights: the engine gives each parameter its memory."""

    def __init__(
        self,
        config: ModelConfig,
        layout: LayoutConfig,
        topology: Topology,
        kernels: Kernels,
        *,
        seq_length: int,
        dtype: torch.dtype = torch.float32,
        overlap_rounds: int = 0,
    ) -> None:
        self.config = config
        self.parallel = TensorParallel(
            topology.tensor,
            layout.sequence_parallel,
            dtype,
            topology.device,
            layout.zero.overlap,
            overlap_rounds,
        )
        build = BuildContext(config, self.parallel, kernels)
        blocks = stage_blocks(config, layout, seq_length)
        selective = layout.recompute.granularity == "selective"
        words = vocabulary_table(build, "embedding", layout.vocab_multiple)
        self.stages: dict[int, list[Layer]] = {}
        self._numbers: dict[int, range] = {}
        for stage in range(topology.pipeline.rank, len(blocks), topology.pipeline.size):
            self.stages[stage] = [Block(build, number, selective) for number in blocks[stage]]
            self._numbers[stage] = blocks[stage]
            if stage == 0:
                self.stages[stage].insert(0, Embedding(build, words))
                self._numbers[stage] = range(EMBEDDING_NUMBER, blocks[stage].stop)
            if stage == len(blocks) - 1:
                if not config.tied_embeddings:
                    words = vocabulary_table(build, "output", layout.vocab_multiple)
                self.stages[stage].append(LMHead(build, words))
        self._rotary = None
        if config.positions == "rope":
            self._rotary = [table.to(topology.device) for table in rotary_table(config, seq_length)]

    def compile(self) -> None:
        for layers in self.stages.values():
            for block in layers:
                if isinstance(block, Block):
                    compiled = torch.compile(block.transform, fullgraph=True, dynamic=False)
                    block.transform = compiled  # type: ignore[method-assign]

    def activation_buffer(self, batch: MicroBatch) -> Tensor:
        parallel = self.parallel
        shape = batch.tokens.numel() // parallel.token_slices, self.config.hidden_size
        return torch.empty(shape, dtype=parallel.dtype, device=parallel.device)

    def context(self, batch: MicroBatch, stage: int, training: bool) -> Context:
        rotary = None
        if self._rotary is not None:
            cos, sin = self._rotary
            rotary = cos[batch.positions], sin[batch.positions]
        drops = training and (self.config.hidden_dropout or self.config.attention_dropout)
        return Context(batch, rotary, self._seeds(batch, self._numbers[stage]) if drops else {})

    def _seeds(self, batch: MicroBatch, numbers: range) -> dict[int, Seeds]:
        """Hashes of (sample, layer, site, head or position), for a whole stage in a few kernels."""
        config, group = self.config, self.parallel.group

        def count(start: int, stop: int) -> Tensor:
            return torch.arange(start, stop, dtype=torch.int32, device=batch.seeds.device)

        sites = count(3 * numbers.start, 3 * numbers.stop).view(-1, 3, 1, 1)
        bases = derive(batch.seeds[:, None], sites)  # [layer, site, sample, 1]
        own = config.num_heads // group.size
        heads = derive(bases[:, 0], count(group.rank * own, (group.rank + 1) * own))
        rows = derive(bases[:, 1:], count(0, batch.tokens.shape[1])).flatten(2)
        return {
            number: Seeds(
                heads[index] if config.attention_dropout else None,
                *(self.parallel.own_tokens(site) for site in rows[index] if config.hidden_dropout),
            )
            for index, number in enumerate(numbers)
        }
