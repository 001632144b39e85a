"""Train a language model. `python pretrain_gpt.py --help` lists the flags."""

import sys

from megazero.cli import main

if __name__ == "__main__":
    sys.exit(main(["pretrain", *sys.argv[1:]]))
