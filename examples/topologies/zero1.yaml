# For a model that fits one GPU: every rank is a replica, and optimizer state is sharded.
zero_stage: 1
