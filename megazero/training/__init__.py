"""A pretraining run, from its flags to its last checkpoint.

job.py resolves the command line, resuming.py builds the run from a checkpoint or afresh, and
loop.py iterates. One iteration is `Trainer.step` in trainer.py, which is Megatron's train_step.
"""
