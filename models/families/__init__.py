"""The Hugging Face model types that the built-in decoder can be, one file each.

A family maps its config.json to a ModelConfig and back, and names its tensors. It has no layers of
its own, and loads without torch.
"""
