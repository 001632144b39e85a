"""`megazero evaluate`: `megazero pretrain --skip-train` under a name of its own."""

from collections.abc import Sequence

from megazero.tools import pretrain

_HELP = """\
usage: megazero evaluate --load DIR [--valid-data-path PREFIX ...] [FLAGS]

Print a checkpoint's loss on all of each dataset, and on all together.

  --load DIR                    a --save folder, or one checkpoint
  --ckpt-step N                 that iteration, and not the newest
  --init-from-hf NAME_OR_DIR    a Hugging Face model instead; it needs --seq-length
  --valid-data-path PREFIX ...  default: the validation and test data of the checkpoint's run
  --metrics-file FILE           add the result to this file, as one line of JSON
  --nproc N, --tp N, --pp N     any layout; default: one rank

The model, tokenizer, precision, sequence length and masks default to the checkpoint's.
Every flag of `megazero pretrain --help` is taken."""


def main(argv: Sequence[str]) -> int:
    if "-h" in argv or "--help" in argv:
        print(_HELP)
        return 0
    return pretrain.main([*argv, "--skip-train"])
