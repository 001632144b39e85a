"""Distributed checkpoints that any layout can load (resharding on load), and their export.

A checkpoint is a folder of safetensors shards and a JSON manifest. Each rank writes the boxes of
the logical tensors that it owns, and reads the boxes that it needs. A folder appears by renaming,
and CRC-32s guard every byte. Folders are named as Megatron's are, but the format is megazero's
own: docs/checkpoints.md describes it.
"""
