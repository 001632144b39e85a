"""What the fork server imports once, so that each rank starts at once."""

import torch
import torch._dynamo  # noqa: F401
