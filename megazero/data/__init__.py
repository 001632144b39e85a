"""The data pipeline, from text to micro-batches. docs/data.md is its manual.

`corpus` and `encoding` tokenize text into Megatron's indexed dataset (`indexed`: .bin and .idx).
`samples` packs shuffled documents into samples of seq_length + 1 tokens, as Megatron's GPTDataset
does, and `blend` interleaves datasets by weight, as its BlendedDataset does. `mix` keeps each
dataset's position over a resume, `cache` stores the indices, and `loader` prefetches micro-batches.
"""
