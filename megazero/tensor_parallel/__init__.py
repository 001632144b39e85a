"""Tensor parallelism (Shoeybi et al., 2019) and sequence parallelism (Korthikanti et al., 2022).

A column-parallel linear splits its outputs over the ranks, and the row-parallel linear after it
splits its inputs, so the pair needs one all-reduce. With sequence parallelism each rank keeps a
slice of the tokens between pairs, and the all-reduce becomes a reduce-scatter and an all-gather.
Activations are [tokens, width], with samples end to end.
"""
