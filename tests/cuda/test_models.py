"""The families' own kernels, and a user's layers, on the CUDA build."""

import json

import pytest
import transformers

from tests.cuda.checks import SANITIZED, assert_sound
from tests.cuda.test_pretrain import DOCUMENTS, TORCH, TRITON, kernels, pretrain
from tests.finetune.support import make_chats, make_tokenizer, write_chats
from tests.models import workshop


@pytest.mark.parametrize("backend", [TORCH, TRITON])
def test_gemmas_windows_soft_caps_and_gated_gelu_train(flags, tmp_path, backend):
    sizes = {"num_key_value_heads": 2, "head_dim": 32, "intermediate_size": 256, "vocab_size": 128}
    config = {"model_type": "gemma2", "sliding_window": 16} | sizes
    (tmp_path / "config.json").write_text(json.dumps(config))
    layout = "--bf16 --zero-stage 3 --tp 2 --sequence-parallel"
    flags += f" --hf-config {tmp_path} {backend} {DOCUMENTS} {layout}"
    run = pretrain(flags, ranks=2, environment=SANITIZED)
    assert_sound(run, cards=2)
    assert bool(kernels(run, 0)) == (backend == TRITON)


def test_a_users_layers_losses_buffers_and_data_add_no_sync_and_no_race(tmp_path):
    steps = "--seq-length 12 --micro-batch-size 2 --global-batch-size 8 --train-iters 4 --lr 1e-3"
    layout = "--bf16 --zero-stage 3 --offload-param --tp 2 --sequence-parallel --pp 2"
    rest = f"--model-options dropout=0.1 --eval-iters 1 --log-interval 1 --save {tmp_path}"
    flags = f"{workshop.FLAGS} {steps} {layout} {rest} {TORCH} --recompute-granularity full"
    # The buffers' copies are compared once, after the first step.
    assert_sound(pretrain(flags, ranks=4, environment=SANITIZED), cards=4, warm_up=1)


@pytest.mark.parametrize(
    "flags", [TORCH, f"{TRITON} --lora-rank 8 --lora-dropout 0.1 --pipeline-schedule zero-bubble"]
)
def test_chats_and_lora_add_no_sync_and_no_race(tmp_path, flags):
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "vocab_size": 101}
    config = transformers.LlamaConfig(num_attention_heads=2, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path)
    make_tokenizer().save_pretrained(tmp_path)
    write_chats(tmp_path / "chats.jsonl", make_chats(60))
    flags += (
        f" --init-from-hf {tmp_path} --data {tmp_path}/chats.jsonl --data-cache-path {tmp_path}"
    )
    flags += " --global-batch-size 4 --train-iters 4 --bf16 --zero-stage 3 --tp 2 --pp 2"
    run = pretrain(
        f"{flags} --sequence-parallel --save {tmp_path}/out", ranks=4, environment=SANITIZED
    )
    assert_sound(run, cards=4)
