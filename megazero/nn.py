"""The layers of the built-in models, for use in your own. See docs/custom-models.md."""

from megazero.models.after_step import StepContext
from megazero.models.attention import DotProductAttention, RotaryEmbedding, SelfAttention
from megazero.models.block import TransformerBlock
from megazero.models.context import BuildContext, ForwardContext
from megazero.models.dropout import Dropout
from megazero.models.embedding import Embedding
from megazero.models.experts import MixtureOfExperts
from megazero.models.latent_attention import LatentAttention
from megazero.models.lm_head import LMHead
from megazero.models.mlp import MLP
from megazero.models.norm import Norm
from megazero.models.reporting import AuxLoss, Metric
from megazero.sharding.spec import Segment
from megazero.tensor_parallel.linear import ColumnParallelLinear, RowParallelLinear
from megazero.tensor_parallel.regions import (
    copy_to_tensor_parallel_region,
    reduce_from_tensor_parallel_region,
)

__all__ = [
    "MLP",
    "AuxLoss",
    "BuildContext",
    "ColumnParallelLinear",
    "DotProductAttention",
    "Dropout",
    "Embedding",
    "ForwardContext",
    "LMHead",
    "LatentAttention",
    "Metric",
    "MixtureOfExperts",
    "Norm",
    "RotaryEmbedding",
    "RowParallelLinear",
    "Segment",
    "SelfAttention",
    "StepContext",
    "TransformerBlock",
    "copy_to_tensor_parallel_region",
    "reduce_from_tensor_parallel_region",
]
