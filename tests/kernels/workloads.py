import torch

from megazero.config.model import ModelConfig
from megazero.kernels.selection.workload import Workload


def workload(dtype=torch.float32, **changes):
    """A tiny Llama on two tensor-parallel ranks, with dropout and document masks."""
    sizes = {"hidden_size": 24, "ffn_hidden_size": 44, "head_size": 8, "vocab_size": 101}
    style = {"positions": "rope", "norm": "rmsnorm", "activation": "swiglu", "linear_bias": False}
    counts = {"num_layers": 1, "num_heads": 4, "num_kv_heads": 1, "max_positions": 64}
    model = ModelConfig(**counts | sizes | style | changes)
    return Workload.of(
        model, dtype=dtype, micro_batch_size=2, seq_length=19, tensor_size=2, document_masks=True
    )
