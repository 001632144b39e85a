"""The first layer: token and position embeddings."""

from torch import Tensor, nn

from megazero.models.context import BuildContext, ForwardContext
from megazero.sharding.parameter import ShardedParam
from megazero.sharding.spec import Normal, ParamSpec
from megazero.tensor_parallel.embedding import vocab_parallel_embedding


def vocabulary_table(build: BuildContext, name: str) -> ShardedParam:
    """[vocabulary, hidden], split by rows. On one rank, both ends share a tied one."""
    config = build.config
    name = "embedding.weight" if config.tied_embeddings else name
    if name not in build.tables:
        build.tables[name] = build.parallel.declare(
            ParamSpec(
                name,
                (config.vocab_size, config.hidden_size),
                Normal(config.init_std),
                split_dim=0,
                pad_to=build.vocab_multiple,
                tied=config.tied_embeddings,
                embedding=True,
            )
        )
    return build.tables[name]


class Embedding(nn.Module):
    """The batch's tokens -> [this rank's tokens, hidden]."""

    def __init__(self, build: BuildContext) -> None:
        super().__init__()
        config, parallel = build.config, build.parallel
        self.build, self._words = build, vocabulary_table(build, "embedding.weight")
        self.weight, self._positions = self._words.param, None
        if config.positions == "learned":
            self._positions = parallel.declare(
                ParamSpec(
                    "positions.weight",
                    (config.max_positions, config.hidden_size),
                    Normal(config.init_std),
                    partial_gradient=parallel.sequence_parallel,
                )
            )
            self.position_weight = self._positions.param

    def forward(self, _: None, context: ForwardContext) -> Tensor:
        batch, config, parallel = context.batch, self.build.config, self.build.parallel
        tokens = batch.tokens.flatten()
        x = vocab_parallel_embedding(self._words, tokens, parallel, config.padding_token)
        if config.scale_embeddings:
            x = x * config.hidden_size**0.5
        if self._positions is not None:
            x = x + vocab_parallel_embedding(self._positions, batch.positions.flatten(), parallel)
        if (seeds := context.seeds.mlp_rows) is None:
            return x
        return self.build.kernels.bias_dropout_add(x, None, None, config.hidden_dropout, seeds)
