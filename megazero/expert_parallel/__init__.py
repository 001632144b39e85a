"""Expert parallelism, as in GShard (Lepikhin et al., 2020), with no token ever dropped.

Each rank of the expert group holds some of a layer's experts. A token has one row for each of the
k experts that it chose, and the rows go to their experts and come back by all-to-all:

    [tokens, hidden] -> [tokens * k, hidden], sorted by expert -> dispatch
        -> grouped matmul, activation, grouped matmul -> combine -> weighted sum over k

An expert thus sees the tokens of its whole group, and its gradient is summed only over the ranks
that hold the same expert. Nothing is rescaled, as gradients are only ever summed.
"""
