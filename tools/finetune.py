"""`megazero finetune`: `megazero pretrain` on chats, under a name of its own."""

from collections.abc import Sequence

from megazero.config.settings import Settings
from megazero.tools import pretrain

_HELP = """\
usage: megazero finetune --init-from-hf NAME_OR_DIR --data FILE ... --save DIR [FLAGS]

Fine-tune a model on chats, with a loss on the assistant's answers only.

  --init-from-hf NAME_OR_DIR    the model, with its tokenizer and chat template
  --data FILE ...               messages, ShareGPT, prompt and completion, or Alpaca; as JSON Lines,
                                a JSON array, Parquet or CSV, compressed or not
  --save DIR, --load DIR        where checkpoints go; give both to resume
  --chat-template FILE_OR_NAME  another template: a Jinja file, or a model that has one
  --skip-bad-lines              count bad chats and leave them out, instead of stopping

  --epochs N                    default: 3
  --lr X                        default: 2e-5, or 2e-4 with LoRA; 3% warm-up, then a cosine
  --seq-length N                default: what the longest chat needs, up to 4096
  --global-batch-size N         packed samples per step; default: about 128 chats, or fewer if
                                an epoch would have under 32 steps
  --split TRAIN,VALID,TEST      default: 98,2,0, with 1,000 chats held out at most
  --valid-data-path FILE ...    chats to validate on, instead of a share of --data

  --lora-rank N                 train LoRA adapters, and freeze the model
  --lora-alpha X                default: the rank
  --lora-dropout X              default: 0
  --lora-targets MODULE ...     such as q_proj v_proj; default: every linear of the blocks

  --bf16                        the usual choice on GPUs; default: fp32
  --nproc N, --tp N, --pp N     any layout, with --zero-stage; default: one rank

Every flag of `megazero pretrain --help` is taken."""


def main(argv: Sequence[str]) -> int:
    if "-h" in argv or "--help" in argv:
        print(_HELP)
        return 0
    return pretrain.main(argv, check=_require_chats_and_weights)


def _require_chats_and_weights(settings: Settings) -> None:
    if not (settings["data"] or settings["sft"]):
        settings.lack("--data is required: one or more files of chats")
    described = settings["num_layers"] or settings["hf_config"] or settings["skip_train"]
    loads = settings["load"] or settings["pretrained_checkpoint"]
    if not (settings["init_from_hf"] or (loads and described)):
        settings.lack(
            "--init-from-hf is required, also beside --load: the model to fine-tune. "
            "`megazero export` makes one of a checkpoint"
        )
    if not (settings["save"] or settings["dry_run"] or settings["skip_train"]):
        settings.notices.append("there is no --save, so the fine-tuned model will not be kept")
