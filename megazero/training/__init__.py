"""The pretraining command: its launcher, its loop and what it reports."""
