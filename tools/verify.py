"""`megazero verify`: does this layout compute what one process does?"""

import os
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from megazero.config.axes import describe_sizes
from megazero.config.command_line import launched_world_size
from megazero.config.environment import unset_harmful_variables
from megazero.config.layout import local_layout
from megazero.config.miniature import miniature
from megazero.config.parse import gather_settings
from megazero.config.resolve_data import reads_chats
from megazero.log import prefixed
from megazero.training.chat_flags import resolve_with_data, shortest_length

_STEPS = 4
_HELP = """usage: megazero verify FLAGS

Takes the flags of `megazero pretrain`, of which only the model's and the layout's are needed.
Keeps their features, shrinks their sizes, and trains a few steps beside one process, through a
save and a resume. Under torchrun, srun or mpirun it uses the real ranks and devices, and writes its
checkpoint to a temporary folder in --save, or else in the working directory, which all ranks must
share."""
# Stand-ins for what a command line may leave out. The length suits most tensor-parallel sizes.
_DEFAULTS = {
    "mock_data": True,
    "vocab_size": 1024,
    "seq_length": 480,
    "micro_batch_size": 1,
    "train_iters": _STEPS,
    "lr": 1.0,
}


def main(argv: Sequence[str]) -> int:
    if "-h" in argv or "--help" in argv:
        print(_HELP)
        return 0
    world, ignored = launched_world_size(), unset_harmful_variables()
    settings = gather_settings(argv, {})
    if not settings.attempt(reads_chats):  # Chats bring their own defaults.
        length = settings.attempt(lambda own: own["fp8_format"] and shortest_length(own))
        settings = settings.with_defaults(_DEFAULTS | ({"seq_length": length} if length else {}))
    config = resolve_with_data(settings, world).config
    if (config.data.custom or config.data.chats) and not config.model.vocab_size:
        from megazero.data.tokenizers import load_tokenizer

        size = load_tokenizer(config.tokenizer).vocab_size
        config = replace(config, model=replace(config.model, vocab_size=size))
    small = miniature(config, config.layout if world else local_layout(config.layout), _STEPS)
    import torch

    from megazero.diagnostics.verify import verify
    from megazero.distributed.launcher import launch

    layout = small.layout
    if os.environ.get("RANK", "0") == "0":
        for notice in ignored:
            print(prefixed(notice))
        print(
            f"Training {small.model.num_layers} small layers for {_STEPS} steps as "
            f"{describe_sizes(layout.sizes)} with ZeRO-{layout.zero.stage}, and in one process.",
            flush=True,
        )
        if layout.zero.shard_size == 1 != config.layout.zero.shard_size:
            print("Sharding beside replicas takes more ranks: to check it, run under torchrun.")
    if not world or not torch.cuda.device_count():  # The flags may be meant for another machine.
        small = replace(small, runtime=replace(small.runtime, distributed_backend=None))
    if world:
        verify(small, Path(config.checkpoint.save or "."))
        return 0
    if 0 < torch.cuda.device_count() < layout.world_size:
        print(f"That takes {layout.world_size} GPUs, so it runs on the CPU.", flush=True)
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    return launch(layout.world_size, verify, small, Path(tempfile.gettempdir()))
