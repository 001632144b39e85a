"""The three Triton kernels of flash attention: the output, the queries' gradient, and the others'.

A program owns ROWS positions of one head and walks over the other side STEP positions at a time,
so no two programs write the same element. It makes two walks. The first covers the steps that all
of its rows see whole, with no mask. The second covers the edges on both sides of those: the
diagonal, a document's or a window's boundary, and the end of the sequence. Steps that no row sees
are skipped.

There are `length` queries and `past` more keys, so query i stands at the place of key past + i.

Tensors arrive as (pointer, batch stride, position stride, head stride). An input may instead be a
descriptor of [batch, heads, positions, channels]: the chip's copy engine (TMA) then fetches its
tiles and pads their edges, so no registers hold their addresses. Scores are in base 2.
"""

import math

import triton
import triton.language as tl

from megazero.kernels.dropout_triton import dropped, mix
from megazero.kernels.launch import program

LOG2_E = tl.constexpr(math.log2(math.e))
SERIES_LIMIT = tl.constexpr(0.25)  # Below it, four terms give tanh to fp32's precision.
SECTION = tl.constexpr(8)  # Heads whose programs are interleaved: few, to share the L2 cache.


@triton.jit
def _head(tensor: tl.tensor, sample: tl.tensor, head: tl.tensor) -> tl.tensor:
    """A [positions, channels] matrix: its address and row stride, or its place in a descriptor."""
    return (
        (tensor, sample.to(tl.int32), head.to(tl.int32))
        if isinstance(tensor, tl.tensor_descriptor)
        else (tensor[0] + sample * tensor[1] + head * tensor[3], tensor[2])
    )


@triton.jit
def _addresses(
    matrix: tl.tensor, first: tl.tensor, ROWS: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    within = tl.arange(0, ROWS).to(tl.int64)[:, None] * matrix[1] + tl.arange(0, WIDTH)[None, :]
    return matrix[0] + tl.cast(first, tl.int64) * matrix[1] + within


@triton.jit
def _existing(
    first: tl.tensor, length: tl.tensor, ROWS: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    return (first + tl.arange(0, ROWS) < length)[:, None] & (tl.arange(0, WIDTH) < SIZE)[None, :]


@triton.jit
def _load(
    matrix: tl.tensor,
    first: tl.tensor,
    length: tl.tensor,
    ROWS: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    EDGE: tl.constexpr,
) -> tl.tensor:
    if isinstance(matrix[0], tl.tensor_descriptor):
        rows = matrix[0].load([matrix[1], matrix[2], first, 0]).reshape(ROWS, WIDTH)
    elif EDGE or SIZE != WIDTH:
        addresses = _addresses(matrix, first, ROWS, WIDTH)
        rows = tl.load(addresses, _existing(first, length, ROWS, SIZE, WIDTH), other=0.0)
    else:
        rows = tl.load(_addresses(matrix, first, ROWS, WIDTH))
    return rows


@triton.jit
def _per_query(
    vector: tl.tensor, at: tl.tensor, length: tl.tensor, EDGE: tl.constexpr
) -> tl.tensor:
    return tl.load(vector + at, at < length, other=0) if EDGE else tl.load(vector + at)


@triton.jit
def _store(
    matrix: tl.tensor, first: tl.tensor, length: tl.tensor, rows: tl.tensor, SIZE: tl.constexpr
) -> None:
    addresses = _addresses(matrix, first, rows.shape[0], rows.shape[1])
    tl.store(addresses, rows, _existing(first, length, rows.shape[0], SIZE, rows.shape[1]))


@triton.jit
def _product(a: tl.tensor, b: tl.tensor, total: tl.tensor = None) -> tl.tensor:
    """Left to itself, Triton rounds fp32 operands to TF32."""
    return tl.dot(a.to(b.dtype), b, total, input_precision="ieee")


@triton.jit
def _walk(bounds: tl.tensor, EDGE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A loop's limits. `bounds` ascend: edge, whole steps, edge."""
    low, whole_low, whole_high, high = bounds
    return low if EDGE else whole_low, high - (whole_high - whole_low) if EDGE else whole_high


@triton.jit
def _step(index: tl.tensor, bounds: tl.tensor, EDGE: tl.constexpr) -> tl.tensor:
    """Where a step starts: the walk over the edges jumps over the whole steps."""
    if EDGE:
        index += tl.where(index >= bounds[1], bounds[2] - bounds[1], 0)
    return index


@triton.jit
def assignment(blocks: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """This program's head among all samples', and its block, counted from the longest walk.

    Programs start in order. Head after head, the last head's longest walk would start late and
    keep the whole chip waiting, so a section's long walks all go before its short ones.
    """
    number, all_lanes = program().to(tl.int32), tl.num_programs(0) // blocks
    last = tl.maximum(all_lanes // SECTION - 1, 0) * SECTION  # It also takes the heads left over.
    first_lane = tl.minimum(number // (blocks * SECTION) * SECTION, last)
    lanes = tl.where(first_lane == last, all_lanes - last, SECTION)
    within = number - first_lane * blocks
    return (first_lane + within % lanes).to(tl.int64), within // lanes


@triton.jit
def _query_block(
    starts: tl.tensor,
    window: tl.tensor,
    length: tl.tensor,
    past: tl.tensor,
    heads: tl.tensor,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's head among all samples', its first query, and its walk's bounds."""
    blocks = tl.cdiv(length, ROWS)
    lane, block = assignment(blocks)
    first = (blocks - 1 - block) * ROWS
    place, stop = past + first, past + tl.minimum(first + ROWS, length)
    diagonal = place // STEP * STEP
    if starts is None:
        low = first * 0
        whole_low = low
    else:
        starts += lane // heads * (past + length)
        low = tl.load(starts + place) // STEP * STEP
        whole_low = tl.minimum(tl.cdiv(tl.load(starts + stop - 1), STEP) * STEP, diagonal)
    if window is not None:
        low = tl.maximum(low, tl.maximum(place - window + 1, 0) // STEP * STEP)
        latest = tl.cdiv(tl.maximum(stop - window, 0), STEP) * STEP
        whole_low = tl.maximum(whole_low, tl.minimum(latest, diagonal))
    return lane, first, (low, whole_low, diagonal, stop)


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    """Near 0 the closed form cancels, and a soft cap would multiply its error."""
    square = x * x
    series = x + x * square * (-1 / 3 + square * (2 / 15 - 17 / 315 * square))
    closed = 1 - 2 / (tl.exp2(x * (2 * LOG2_E)) + 1)
    return tl.where(tl.abs(x) < SERIES_LIMIT, series, closed)


@triton.jit
def _scores(
    a: tl.tensor, b: tl.tensor, scale: tl.tensor, softcap: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Each row of `a` with each of `b`, and the factor that makes those the scores in base 2."""
    products, factor = _product(a, tl.trans(b)), scale
    if softcap is not None:
        products, factor = _tanh(products * (scale / softcap)), softcap
    return products, factor * LOG2_E


@triton.jit
def _hide(scores: tl.tensor, column: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """Each row sees the columns from its `low` to its `high`. Either may be None."""
    if low is not None:
        scores = tl.where(column[None, :] >= low[:, None], scores, -float("inf"))
    if high is not None:
        scores = tl.where(column[None, :] <= high[:, None], scores, -float("inf"))
    return scores


@triton.jit
def attend(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    out: tl.tensor,
    log_sums: tl.tensor,
    starts: tl.tensor,
    seeds: tl.tensor,
    row_keys: tl.tensor,
    numbers: tl.tensor,
    window: tl.tensor,
    softcap: tl.tensor,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Also writes each query's log-sum-exp and dropout key, for the backward."""
    length, past, first_key, heads, scale, threshold, kept = numbers
    lane, first, bounds = _query_block(starts, window, length, past, heads, ROWS, STEP)
    sample, head, row = lane // heads, lane % heads, first + tl.arange(0, ROWS)
    place, key_count = past + row, past + length
    if starts is not None:
        starts = tl.load(starts + sample * key_count + place, row < length, other=0)
    if window is not None:
        starts = place - window + 1 if starts is None else tl.maximum(starts, place - window + 1)
    keys, values = _head(key, sample, head // GROUP), _head(value, sample, head // GROUP)
    q = _load(_head(query, sample, head), first, length, ROWS, SIZE, WIDTH, True)
    if seeds is not None:
        row_key = mix(tl.load(seeds + lane) + mix(first_key + place + 1))
        tl.store(row_keys + lane * length + row, row_key, row < length)
    # Finite, as a row may see nothing of a step, and -inf less -inf is NaN.
    peak = tl.full((ROWS,), -1e38, tl.float32)
    total = tl.zeros((ROWS,), tl.float32)
    mixed = tl.zeros((ROWS, WIDTH), tl.float32)
    for EDGE in tl.static_range(2):
        begin, end = _walk(bounds, EDGE)
        for index in range(begin, end, STEP):
            at = _step(index, bounds, EDGE)
            column = at + tl.arange(0, STEP)
            k = _load(keys, at, key_count, STEP, SIZE, WIDTH, EDGE)
            scores, factor = _scores(q, k, scale, softcap)
            if EDGE:
                scores = _hide(scores, column, starts, place)
            higher = tl.maximum(peak, tl.max(scores, 1) * factor)
            weights = tl.exp2(scores * factor - higher[:, None])
            fade = tl.exp2(peak - higher)
            peak, total = higher, total * fade + tl.sum(weights, 1)
            if seeds is not None:
                gone = dropped(row_key[:, None], first_key + column[None, :], threshold)
                weights = tl.where(gone, 0.0, weights)
            v = _load(values, at, key_count, STEP, SIZE, WIDTH, EDGE)
            mixed = _product(weights, v, mixed * fade[:, None])
    tl.store(log_sums + lane * length + row, peak + tl.log2(total), row < length)
    _store(_head(out, sample, head), first, length, mixed * (1 / (total * kept))[:, None], SIZE)


@triton.jit
def query_gradient(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    grad_out: tl.tensor,
    out: tl.tensor,
    grad_query: tl.tensor,
    log_sums: tl.tensor,
    offsets: tl.tensor,
    starts: tl.tensor,
    row_keys: tl.tensor,
    numbers: tl.tensor,
    window: tl.tensor,
    softcap: tl.tensor,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Also writes `offsets`: what the softmax takes off each weight's gradient in a row."""
    length, past, first_key, heads, scale, threshold, kept = numbers
    lane, first, bounds = _query_block(starts, window, length, past, heads, ROWS, STEP)
    sample, head, row = lane // heads, lane % heads, first + tl.arange(0, ROWS)
    place, key_count = past + row, past + length
    if starts is not None:
        starts = tl.load(starts + sample * key_count + place, row < length, other=0)
    if window is not None:
        starts = place - window + 1 if starts is None else tl.maximum(starts, place - window + 1)
    keys, values = _head(key, sample, head // GROUP), _head(value, sample, head // GROUP)
    q = _load(_head(query, sample, head), first, length, ROWS, SIZE, WIDTH, True)
    g = _load(_head(grad_out, sample, head), first, length, ROWS, SIZE, WIDTH, True)
    o = _load(_head(out, sample, head), first, length, ROWS, SIZE, WIDTH, True)
    # Dropout's 1 / kept is applied once at the end, so this is scaled the other way.
    offset = tl.sum(g.to(tl.float32) * o.to(tl.float32), 1) * kept
    tl.store(offsets + lane * length + row, offset, row < length)
    log_sum = tl.load(log_sums + lane * length + row, row < length, other=0.0)
    if row_keys is not None:
        row_key = tl.load(row_keys + lane * length + row, row < length, other=0)
    grad_q = tl.zeros((ROWS, WIDTH), tl.float32)
    for EDGE in tl.static_range(2):
        begin, end = _walk(bounds, EDGE)
        for index in range(begin, end, STEP):
            at = _step(index, bounds, EDGE)
            column = at + tl.arange(0, STEP)
            k = _load(keys, at, key_count, STEP, SIZE, WIDTH, EDGE)
            v = _load(values, at, key_count, STEP, SIZE, WIDTH, EDGE)
            scores, factor = _scores(q, k, scale, softcap)
            slope = 1 - scores * scores  # Of the soft cap, if there is one.
            if EDGE:
                scores = _hide(scores, column, starts, place)
            weights = tl.exp2(scores * factor - log_sum[:, None])
            if softcap is not None:
                weights *= slope
            grad_weights = _product(g, tl.trans(v))
            if row_keys is not None:
                gone = dropped(row_key[:, None], first_key + column[None, :], threshold)
                grad_weights = tl.where(gone, 0.0, grad_weights)
            grad_q = _product(weights * (grad_weights - offset[:, None]), k, grad_q)
    _store(_head(grad_query, sample, head), first, length, grad_q * (scale / kept), SIZE)


@triton.jit
def key_value_gradients(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    grad_out: tl.tensor,
    grad_key: tl.tensor,
    grad_value: tl.tensor,
    log_sums: tl.tensor,
    offsets: tl.tensor,
    stops: tl.tensor,
    row_keys: tl.tensor,
    numbers: tl.tensor,
    window: tl.tensor,
    softcap: tl.tensor,
    FOLD: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Rows are keys here, and sum over FOLD query heads. Queries from `stops` on miss a key."""
    length, past, first_key, heads, scale, threshold, kept = numbers
    key_count = past + length
    lane, block = assignment(tl.cdiv(key_count, ROWS))
    first_lane, first = lane * FOLD, block * ROWS
    sample, head, row = first_lane // heads, first_lane % heads, first + tl.arange(0, ROWS)
    if stops is None:
        newest = None
        first_stop = first * 0 + key_count
        last_stop = first_stop
    else:
        stops += sample * key_count
        newest = tl.load(stops + row, row < key_count, other=0) - 1
        first_stop = tl.load(stops + first)
        last_stop = tl.load(stops + tl.minimum(first + ROWS, key_count) - 1)
    if window is not None:
        newest = row + window - 1 if stops is None else tl.minimum(newest, row + window - 1)
        first_stop = tl.minimum(first_stop, first + window)
        last_stop = tl.minimum(last_stop, first + ROWS - 1 + window)
    # The walk counts queries, and not their places.
    low = tl.maximum(first - past, 0) // STEP * STEP
    whole_low = tl.cdiv(tl.maximum(first + ROWS - past, 0), STEP) * STEP
    whole_high = tl.maximum(tl.maximum(first_stop - past, 0) // STEP * STEP, whole_low)
    bounds = low, whole_low, whole_high, tl.maximum(last_stop - past, low)
    k = _load(_head(key, sample, head // GROUP), first, key_count, ROWS, SIZE, WIDTH, True)
    v = _load(_head(value, sample, head // GROUP), first, key_count, ROWS, SIZE, WIDTH, True)
    grad_k = tl.zeros((ROWS, WIDTH), tl.float32)
    grad_v = tl.zeros((ROWS, WIDTH), tl.float32)
    for EDGE in tl.static_range(2):
        begin, end = _walk(bounds, EDGE)
        # One loop over steps and heads: nested loops would drain the pipeline, and spill.
        for turn in range(tl.cdiv(end - begin, STEP) * FOLD):
            at = tl.multiple_of(_step(begin + turn // FOLD * STEP, bounds, EDGE), STEP)
            column, member = at + tl.arange(0, STEP), turn % FOLD
            queries = _head(query, sample, head + member)
            grads = _head(grad_out, sample, head + member)
            base = (first_lane + member) * length
            q = _load(queries, at, length, STEP, SIZE, WIDTH, EDGE)
            g = _load(grads, at, length, STEP, SIZE, WIDTH, EDGE)
            # Queries past the end load as zeros, and so add nothing.
            log_sum = _per_query(log_sums + base, column, length, EDGE)
            offset = _per_query(offsets + base, column, length, EDGE)
            scores, factor = _scores(k, q, scale, softcap)
            slope = 1 - scores * scores  # Of the soft cap, if there is one.
            if EDGE:
                scores = _hide(scores, past + column, row, newest)
            weights = tl.exp2(scores * factor - log_sum[None, :])
            survivors = weights
            if row_keys is not None:
                row_key = _per_query(row_keys + base, column, length, EDGE)
                gone = dropped(row_key[None, :], first_key + row[:, None], threshold)
                survivors = tl.where(gone, 0.0, weights)
            if softcap is not None:
                weights *= slope
            grad_v = _product(survivors, g, grad_v)
            grad_weights = _product(v, tl.trans(g))
            if row_keys is not None:
                grad_weights = tl.where(gone, 0.0, grad_weights)
            grad_k = _product(weights * (grad_weights - offset[None, :]), q, grad_k)
    _store(_head(grad_key, sample, head // FOLD), first, key_count, grad_k * (scale / kept), SIZE)
    _store(_head(grad_value, sample, head // FOLD), first, key_count, grad_v * (1 / kept), SIZE)
