"""--bit-exact computes the right gradient, and keeps its promise beside other features."""

import dataclasses

import pytest

from tests.bit_exact.support import assert_same_bits
from tests.finetune import support as chats
from tests.models import workshop
from tests.models.commands import lines_of, run
from tests.ranks import run_ranks
from tests.training.harness import (
    GPT,
    LLAMA,
    NO_DROPOUT,
    assert_agree,
    gradient_error,
    train,
    train_each,
)
from tests.training.oracle import tiny_model, train_plainly

SIX = "--bit-exact --bit-exact-slices 6"
TWO = "--bit-exact --bit-exact-slices 2 --global-batch-size 4"


@pytest.mark.parametrize("style", ["gpt2", "llama", "qwen3", "gemma2"])
def test_gradients_are_as_close_to_transformers_as_without_the_flag(style, tmp_path):
    model = tiny_model(style, layers=3, kv_heads=3)
    model.save_pretrained(tmp_path)
    flags = f"--init-from-hf {tmp_path} {NO_DROPOUT}"
    half = f"{flags} --bf16"
    runs = flags, f"{flags} {SIX}", half, f"{half} {SIX}"
    ((plain, exact, plain_half, exact_half),) = run_ranks(1, train_each, *runs)
    reference = train_plainly(model, "adam")

    assert_agree(exact, reference)
    assert gradient_error(exact, reference) < 1.5 * gradient_error(plain, reference)
    assert gradient_error(exact_half, reference) < 1.5 * gradient_error(plain_half, reference)
    assert_same_bits(run_ranks(3, train, f"{flags} {SIX} --tp 3")[0], exact)


class Block(workshop.Block):
    """Without the state that it keeps between steps."""

    after_step = None


spec = dataclasses.replace(workshop.spec, block=Block)
WIDE = "--hidden-size 128 --num-attention-heads 2 --kv-channels 128 --ffn-hidden-size 256"
LONG = "--seq-length 512 --max-position-embeddings 512 --num-layers 1"
FP8 = f"{WIDE} --seq-length 256 --max-position-embeddings 256 --num-layers 2 --fp8-format e4m3"
LATENT = (
    "--multi-latent-attention --q-lora-rank 10 --kv-lora-rank 14 --qk-head-dim 4 --v-head-dim 6 "
    "--qk-pos-emb-head-dim 4 --qk-layernorm --position-embedding-type rope"
)
FEATURES = {
    "SGD": (f"{GPT} --optimizer sgd", "--tp 2 --zero-stage 2", 4),
    "Muon": (f"{LLAMA} --optimizer muon --bf16", "--tp 2 --zero-stage 1", 4),
    "Muon in fp32, HSDP": (
        f"{GPT} --optimizer muon --muon-fp32",
        "--zero-stage 3 --zero-shard-size 2",
        4,
    ),
    "FP8": (f"{GPT} {FP8} --bf16", "--tp 2 --pp 2 --pipeline-schedule zero-bubble", 4),
    "latent attention": (f"{GPT} {LATENT}", "--tp 2 --no-overlap", 2),
    "three stages, three replicas": (f"{GPT} --global-batch-size 6", "--pp 3 --zero-stage 1", 9),
    "sizes for which the CPU has other kernels": (f"{GPT} {WIDE} {LONG}", "--tp 2", 2),
    "Triton's kernels": (
        f"{GPT} --num-layers 1 --num-attention-heads 2 --kv-channels 16 --global-batch-size 2 "
        "--kernel-backend triton",
        "--tp 2",
        2,
    ),
}


@pytest.mark.parametrize("name", FEATURES)
def test_a_feature_gives_the_same_bits_in_a_layout(name):
    model, layout, ranks = FEATURES[name]
    (alone,) = run_ranks(1, train, f"{TWO} {model}", 3)
    for steps in run_ranks(ranks, train, f"{TWO} {model} {layout}", 3):
        assert_same_bits(steps, alone)


def same_lines(folder, *names):
    keys = ("loss", "grad_norm", "fingerprint", "metrics", "final_validation_loss")
    first, *others = ([[x.get(k) for k in keys] for x in lines_of(folder / n)] for n in names)
    return len(first) > 1 and all(lines == first for lines in others)


def test_a_users_layers_losses_and_dataset(tmp_path):
    command = (
        f"pretrain {workshop.FLAGS} --model {__name__}:spec --model-options dropout=0.2 --lr 0.01 "
        "--seq-length 12 --micro-batch-size 1 --global-batch-size 4 --train-iters 4 --eval-iters 1"
    )
    exact = f"{command} --bit-exact --bit-exact-slices 3"
    run(tmp_path, f"{command} --metrics-file plain", f"{exact} --metrics-file alone")
    run(tmp_path, f"{exact} --tp 3 --metrics-file split", ranks=3)
    run(tmp_path, f"{exact} --pp 2 --zero-stage 3 --metrics-file staged", ranks=4)
    assert same_lines(tmp_path, "alone", "split", "staged")
    for ours, plain in zip(*(lines_of(tmp_path / n) for n in ("alone", "plain")), strict=True):
        assert ours["grad_norm"] == pytest.approx(plain["grad_norm"], rel=1e-5)
        assert ours["metrics"] == pytest.approx(plain["metrics"], rel=1e-5)

    output = run(tmp_path, f"{exact} --model {workshop.__name__}:spec", status=2)
    assert "--bit-exact does not go with layers.0.after_step" in output


@pytest.mark.parametrize("lora", ["", "--lora-rank 3 --lora-dropout 0.2"], ids=["full", "lora"])
def test_fine_tuning_on_chats_and_its_replay(tmp_path, lora):
    chats.save_model("llama", tmp_path / "llama")
    chats.write_chats(tmp_path / "chats.jsonl", chats.CHATS)
    tune = (
        "finetune --data chats.jsonl --data-cache-path cache --init-from-hf llama --lr 0.02 "
        f"--epochs 2 {TWO} --global-batch-size 3 --bf16 {lora}"
    )
    run(tmp_path, f"{tune} --metrics-file alone --save out --save-interval 1")
    run(tmp_path, f"{tune} --tp 2 --zero-stage 2 --metrics-file split", ranks=4)
    assert same_lines(tmp_path, "alone", "split")
    output = run(tmp_path, "replay --load out --ckpt-step 1 --against split --tp 2", ranks=2)
    assert "gave the same bits" in output
