"""From text to micro-batches: tokenizers, Megatron's files and sample order, and the loader."""
