"""DeepSpeed's JSON: its keys, and what they mean for an engine and for a pretraining run."""
