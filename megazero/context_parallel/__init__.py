"""Context parallelism: each sample's tokens are split over ranks, and only attention communicates.

A sample is cut into 2 x size chunks, of which rank r holds chunks r and 2 x size - 1 - r. This
zigzag gives every rank the same causal work. Attention then runs in one of two ways:

- all-gather, as in Llama 3 (Grattafiori et al., 2024): a rank's queries meet everyone's keys.
- all-to-all, as in Ulysses (Jacobs et al., 2023): a rank trades its tokens of all heads for all
  tokens of some heads, and back.

Neither splits a softmax, so any attention kernel serves. Both go through the heads in groups, and
one group's messages travel while another is computed. Tensors are [batch, seq, heads, size].
"""
