"""Pipeline parallelism: GPipe, 1F1B, interleaved 1F1B and zero-bubble (ZB-H1).

The papers are Huang et al. (2019), Narayanan et al. (2021) and Qi et al. (2023). A schedule is
data: each rank's list of forward, backward and weight-gradient passes. The simulator adds the sends
and receives, and proves that they cannot deadlock. A stage turns each pass into one task per layer.
Stages exchange one [tokens, hidden] tensor per micro-batch, in each direction.
"""
