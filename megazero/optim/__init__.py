"""The optimizer step on flat shards: update rules, loss scaling and learning rates."""
