"""Documents, windows and soft caps through FlexAttention, which Inductor compiles for the card.

Its block mask lists, for each block of queries, the blocks of keys that it sees in part or whole.
`create_block_mask` would test every pair of positions. Here a block's first and last query decide.
A window only moves each query's first key, so layers with and without one share their kernels.
"""

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from megazero.kernels import attention as plain
from megazero.kernels.documents import once_per_micro_batch, window_starts
from megazero.kernels.interface import AttentionOptions
from megazero.kernels.opaque import opaque

BLOCK = 128


@once_per_micro_batch
def block_tables(starts: Tensor, past: int = 0) -> list[Tensor]:
    """int32 counts [2, batch, 1, blocks] and indices [2, batch, 1, blocks, blocks], twice.

    The two are the partial and the whole blocks. They are listed for each block of queries, and
    then for each block of keys.
    """
    length = starts.shape[1]
    # A query past the end sees nothing, so no block that it is in is whole.
    padded = F.pad(starts[:, past:], (0, (past - length) % BLOCK), value=length)
    by_block = padded.unflatten(1, (1, -1, BLOCK))
    keys = torch.arange(0, length, BLOCK, dtype=starts.dtype, device=starts.device)
    queries = torch.arange(past, length, BLOCK, dtype=starts.dtype, device=starts.device)[:, None]
    whole = (keys + BLOCK <= queries) & (keys >= by_block[..., -1:])
    partial = (keys < queries + BLOCK) & (keys + BLOCK > by_block[..., :1]) & ~whole
    by_query, tables = torch.stack([partial, whole]).int(), []
    for listed in (by_query, by_query.mT.contiguous()):
        order = listed.argsort(dim=-1, descending=True, stable=True)
        tables += [listed.sum(-1, dtype=torch.int32), order.int()]
    return tables


@functools.lru_cache(maxsize=4)
def _one_document(batch: int, length: int, device: torch.device) -> Tensor:
    """Kept, and with it what is derived from it."""
    return torch.zeros(batch, length, dtype=torch.int32, device=device)


def mask_tables(
    query: Tensor, starts: Tensor | None, window: int | None, past: int = 0
) -> list[Tensor]:
    """Each position's first key, and the tables of blocks."""
    # Or what an evaluation leaves in the cache could not be saved for a later backward.
    with torch.inference_mode(False):
        if starts is None:
            starts = _one_document(query.shape[0], past + query.shape[1], query.device)
        if window is not None:
            starts = window_starts(starts, window)
        return [starts, *block_tables(starts, past)]


def _table_buffers(query: Tensor, *_: object) -> list[Tensor]:
    batch, length = query.shape[:2]
    blocks = -(-length // BLOCK)
    shapes = [(batch, length), *[(2, batch, 1, blocks), (2, batch, 1, blocks, blocks)] * 2]
    return [query.new_empty(shape, dtype=torch.int32) for shape in shapes]


@opaque("block_tables", _table_buffers)
def _copied_tables(query: Tensor, starts: Tensor | None, window: int | None) -> list[Tensor]:
    """Compiled code may reuse the memory that an operator returns. A compiled block has no past."""
    tables = mask_tables(query, starts, window)
    return [table.clone(memory_format=torch.contiguous_format) for table in tables]


def block_mask(tables: list[Tensor], past: int = 0) -> BlockMask:
    starts, kv_counts, kv_indices, q_counts, q_indices = tables
    length = starts.shape[1]

    def visible(sample: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= past + query) & (key >= starts[sample, past + query])

    return BlockMask(
        seq_lengths=(length - past, length),
        kv_num_blocks=kv_counts[0],
        kv_indices=kv_indices[0],
        full_kv_num_blocks=kv_counts[1],
        full_kv_indices=kv_indices[1],
        q_num_blocks=q_counts[0],
        q_indices=q_indices[0],
        full_q_num_blocks=q_counts[1],
        full_q_indices=q_indices[1],
        BLOCK_SIZE=(BLOCK, BLOCK),
        mask_mod=visible,
    )


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    tables: list[Tensor],
    scale: float | None,
    softcap: float | None,
) -> Tensor:
    def capped(score: Tensor, sample: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        assert softcap is not None
        return softcap * torch.tanh(score / softcap)

    out = flex_attention(
        query.transpose(1, 2),
        key.transpose(1, 2),
        value.transpose(1, 2),
        score_mod=capped if softcap else None,
        block_mask=block_mask(tables, key.shape[1] - query.shape[1]),
        scale=scale,
        enable_gqa=True,
        kernel_options={"BACKEND": "TRITON"},  # Not its kernel for decoding, on short sequences.
    )
    assert isinstance(out, Tensor)
    return out.transpose(1, 2)


@functools.cache
def _compiled() -> Callable[..., Tensor]:
    """Uncompiled, it would store every score. Two kernels are not worth a pool of processes."""
    # Context parallelism's two chunks, two windows and evaluation already make Dynamo's 8 shapes.
    settings = torch._dynamo.config
    settings.recompile_limit = max(settings.recompile_limit, 32)
    return torch.compile(_attend, fullgraph=True, dynamic=False, options={"compile_threads": 1})


def attention(query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
    starts, dropout, _, window, scale, softcap, _ = plain.checked(options, key.shape[1])
    # Plain causal attention has faster kernels.
    if dropout or (starts is None and window is None and softcap is None):
        return plain.attention(query, key, value, options)
    if torch.compiler.is_compiling():
        tables = _copied_tables(query.detach(), starts, window)
        return _attend(query, key, value, tables, scale, softcap)
    tables = mask_tables(query, starts, window, key.shape[1] - query.shape[1])
    return _compiled()(query, key, value, tables, scale, softcap)
