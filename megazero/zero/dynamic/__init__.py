"""ZeRO for a wrapped model, whose ranks may call different modules in any order.

As in DeepSpeed's ZeRO-3, a module's call all-gathers its unit, [P / N] to [P], and gradient hooks
reduce-scatter it. Here hooks only request: the ranks agree on one order by a union of bit vectors
on the host, like Horovod's negotiation (Sergeev and Del Balso 2018, "Horovod: fast and easy
distributed deep learning in TensorFlow").
"""
