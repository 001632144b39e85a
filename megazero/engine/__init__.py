"""DeepSpeed's API, `initialize` and its engine: ZeRO data parallelism for any nn.Module.

Rasley et al. 2020, "DeepSpeed: System Optimizations Enable Training Deep Learning Models with Over
100 Billion Parameters". The module tree is divided into layers, whose parameters keep their shapes
as views of flat [P] buffers. `zero/dynamic` shards those, and `optim` updates the [P / N] shards
with the settings of the caller's torch optimizer.
"""
