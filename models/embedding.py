"""The first layer: token and position embeddings."""

from torch import Tensor

from megazero.models.context import BuildContext, Context, Seeds
from megazero.pipeline.layers import Layer
from megazero.sharding.parameter import ShardedParam
from megazero.sharding.spec import Normal, ParamSpec
from megazero.tensor_parallel.embedding import vocab_parallel_embedding

EMBEDDING_NUMBER = -1  # Where the embedding's dropout seeds stand among the blocks'.


def vocabulary_table(build: BuildContext, name: str, pad_to: int) -> ShardedParam:
    config = build.config
    return build.parallel.declare(
        ParamSpec(
            f"{name}.weight",
            (config.vocab_size, config.hidden_size),
            Normal(config.init_std),
            split_dim=0,
            pad_to=pad_to,
            tied=config.tied_embeddings,
            embedding=True,
        )
    )


def own_unit(table: ShardedParam) -> dict[str, list[ShardedParam]]:
    """Alone in its unit, a tied table has the same shards on the first stage and the last."""
    return {table.spec.name: [table]}


class Embedding(Layer):
    backward_reads_parameters = False

    def __init__(self, build: BuildContext, words: ShardedParam) -> None:
        super().__init__()
        config, parallel = build.config, build.parallel
        self.build, self.words, self.positions = build, words, None
        self.units = own_unit(words)
        if config.positions == "learned":
            self.positions = parallel.declare(
                ParamSpec(
                    "positions.weight",
                    (config.max_positions, config.hidden_size),
                    Normal(config.init_std),
                    partial_gradient=parallel.sequence_parallel,
                )
            )
            self.units |= own_unit(self.positions)

    def forward(self, _: None, context: Context) -> Tensor:
        batch, parallel = context.batch, self.build.parallel
        x = vocab_parallel_embedding(self.words, batch.tokens.flatten(), parallel)
        if self.positions is not None:
            x = x + vocab_parallel_embedding(self.positions, batch.positions.flatten(), parallel)
        if (seeds := context.seeds.get(EMBEDDING_NUMBER, Seeds()).mlp_rows) is None:
            return x
        dropout = self.build.config.hidden_dropout
        return self.build.kernels.bias_dropout_add(x, None, None, dropout, seeds)
