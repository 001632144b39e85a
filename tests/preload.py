"""What the fork server imports once, so that each rank starts at once."""

import gc

import pytest  # noqa: F401
import torch
import torch._dynamo  # noqa: F401

import megazero.training.loop  # noqa: F401

gc.freeze()  # Or each rank's first full collection copies all of the server's pages.
