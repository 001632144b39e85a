"""Packed documents through PyTorch's FlexAttention, which Inductor compiles for the card.

Its block mask lists, for each block of queries, the blocks of keys that it sees in part or whole.
`create_block_mask` would test every pair of positions. Here a block's first and last query decide.
"""

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from megazero.kernels.documents import once_per_micro_batch
from megazero.kernels.opaque import opaque

BLOCK = 128


@once_per_micro_batch
def block_tables(starts: Tensor) -> tuple[Tensor, Tensor]:
    """int32 counts [4, batch, 1, blocks] and indices [4, batch, 1, blocks, blocks].

    The four are the partial and the whole blocks of keys for each block of queries, and then those
    of queries for each block of keys.
    """
    length = starts.shape[1]
    # A query past the end sees nothing, so no block that it is in is whole.
    by_block = F.pad(starts, (0, -length % BLOCK), value=length).unflatten(1, (1, -1, BLOCK))
    keys = torch.arange(0, length, BLOCK, dtype=starts.dtype, device=starts.device)
    queries = keys[:, None]
    whole = (keys < queries) & (keys >= by_block[..., -1:])
    partial = (keys <= queries) & (keys + BLOCK > by_block[..., :1]) & ~whole
    listed = torch.stack([partial, whole, partial.mT, whole.mT]).int().contiguous()
    order = listed.argsort(dim=-1, descending=True, stable=True)
    return listed.sum(-1, dtype=torch.int32), order.int()


def _table_buffers(starts: Tensor) -> tuple[Tensor, Tensor]:
    shape = 4, len(starts), 1, -(-starts.shape[1] // BLOCK)
    return starts.new_empty(shape), starts.new_empty((*shape, shape[-1]))


@opaque("block_tables", _table_buffers)
def _copied_tables(starts: Tensor) -> tuple[Tensor, Tensor]:
    """Compiled code may reuse the memory that an operator returns."""
    counts, indices = block_tables(starts)
    return counts.clone(), indices.clone()


def block_mask(starts: Tensor, counts: Tensor, indices: Tensor) -> BlockMask:
    length = starts.shape[1]

    def visible(sample: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (key >= starts[sample, query])

    return BlockMask(
        seq_lengths=(length, length),
        kv_num_blocks=counts[0],
        kv_indices=indices[0],
        full_kv_num_blocks=counts[1],
        full_kv_indices=indices[1],
        q_num_blocks=counts[2],
        q_indices=indices[2],
        full_q_num_blocks=counts[3],
        full_q_indices=indices[3],
        BLOCK_SIZE=(BLOCK, BLOCK),
        mask_mod=visible,
    )


def _attend(
    query: Tensor, key: Tensor, value: Tensor, starts: Tensor, counts: Tensor, indices: Tensor
) -> Tensor:
    out = flex_attention(
        query.transpose(1, 2),
        key.transpose(1, 2),
        value.transpose(1, 2),
        block_mask=block_mask(starts, counts, indices),
        enable_gqa=True,
        kernel_options={"BACKEND": "TRITON"},  # Not its kernel for decoding, on short sequences.
    )
    assert isinstance(out, Tensor)
    return out.transpose(1, 2)


@functools.cache
def _compiled() -> Callable[..., Tensor]:
    """Uncompiled, it would store every score. Two kernels are not worth a pool of processes."""
    return torch.compile(_attend, fullgraph=True, dynamic=False, options={"compile_threads": 1})


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    document_starts: Tensor | None,
    dropout: float,
    seeds: Tensor | None,
) -> Tensor:
    if dropout or document_starts is None:
        raise ValueError(f"flex takes packed documents and no dropout; the dropout is {dropout}")
    if torch.compiler.is_compiling():
        return _attend(query, key, value, document_starts, *_copied_tables(document_starts))
    return _compiled()(query, key, value, document_starts, *block_tables(document_starts))
