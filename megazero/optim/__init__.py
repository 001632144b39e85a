"""The distributed optimizer: each rank updates its own fp32 [P / N] shard of every unit.

Mixed precision keeps fp32 master weights and scales the loss (Micikevicius et al. 2018, "Mixed
Precision Training"). A step all-reduces the squared gradient norm, clips by it, applies each unit's
update rule, and all-gathers the new weights. The usual rule is AdamW (Loshchilov and Hutter 2019,
"Decoupled Weight Decay Regularization"), whose two moments have the shard's shape.
"""
