"""FP8 rounds the same blocks in every layout."""

import functools

import pytest
import torch

import megazero
import megazero.nn
from megazero.config.fp8 import Fp8Config
from megazero.models import fp8 as assembly_fp8
from megazero.tensor_parallel import fp8
from tests.config.runs import parse, refusal
from tests.finetune import support as chats
from tests.models.commands import lines_of, run
from tests.ranks import run_ranks
from tests.training.harness import (
    GPT,
    LLAMA,
    RUN,
    assert_identical,
    gradient_error,
    layout,
    make_trainer,
    own_batches,
    train,
    train_each,
)

SIZES = (
    "--num-layers 2 --hidden-size 128 --num-attention-heads 4 --kv-channels 128 --seq-length 128 "
    "--ffn-hidden-size 256 --max-position-embeddings 512 --global-batch-size 4 "
    "--init-method-std 0.03"
)
SMALL = f"{LLAMA} {SIZES} --num-query-groups 2"
BLOCKWISE = "--fp8-format e4m3 --fp8-recipe blockwise"
MX = "--fp8-format e4m3 --fp8-recipe mxfp8"
SEQUENCE = layout(tp=2, sp=True)


@functools.cache
def alone(flags):
    return run_ranks(1, train, f"{flags} --micro-batch-size 4")[0]


@pytest.mark.parametrize(
    ("model", "recipe", "ranks", "layouts"),
    [
        (
            SMALL,
            BLOCKWISE,
            2,
            [
                SEQUENCE,
                f"{SEQUENCE} --micro-batch-size 2",  # Whole tiles, so the gathers carry FP8.
                f"{layout(tp=2)} --recompute-granularity full --micro-batch-size 2",
                f"{layout(zero=3)} --offload-param",
                f"{layout(pp=2)} --pipeline-schedule zero-bubble",
            ],
        ),
        (
            f"{GPT} {SIZES} --kv-channels 32",
            MX,
            4,
            [
                f"{layout(2, 2, sp=True)} --pipeline-schedule zero-bubble --micro-batch-size 2",
                f"{layout(tp=2, zero=2)} --cp 2",
            ],
        ),
        (
            f"{SMALL} --num-experts 4 --moe-router-topk 4",
            f"{MX} --no-fp8-wgrad",
            4,
            [f"{SEQUENCE} --ep 2 --micro-batch-size 2"],
        ),
    ],
    ids=["blockwise", "mxfp8", "experts, 16-bit wgrad"],
)
def test_a_layout_errs_at_most_twice_as_much_as_one_process(model, recipe, ranks, layouts):
    exact, rounding = alone(model), gradient_error(alone(f"{model} --bf16"), alone(model))
    flags = f"{model} --bf16 {recipe}"
    allowed = gradient_error(alone(flags), exact)
    assert 2 * rounding < allowed < 0.2 * exact[-1].norm
    for steps in run_ranks(ranks, train_each, *(f"{flags} {each}" for each in layouts))[0]:
        assert gradient_error(steps, exact) <= 2 * allowed


def same_bits(flags):
    torch.compile = functools.partial(torch.compile, backend="aot_eager")  # It traces the same.
    return train_each(
        flags, f"{flags} --recompute-granularity full --zero-stage 3", f"{flags} --compile"
    )


@pytest.mark.parametrize("split", ["--zero-stage 2", SEQUENCE])
def test_keeping_casts_changes_no_bit_and_compiled_blocks_are_in_fp8_too(split):
    flags = f"{SMALL} {BLOCKWISE} --micro-batch-size 2 {split}"
    kept, cast_again, compiled = run_ranks(2, same_bits, flags)[0]
    assert_identical(cast_again, kept)
    assert gradient_error(compiled, kept) < gradient_error(kept, alone(SMALL)) / 2


def fused_then_apart(flags):
    fused = train(flags)
    assembly_fp8._fused = lambda *_: None
    return fused, train(flags)


@pytest.mark.parametrize("more", ["--zero-stage 3", f"{SEQUENCE} --pipeline-schedule zero-bubble"])
def test_fusing_the_activation_with_its_casts_changes_no_bit(more):
    flags = f"{SMALL} {BLOCKWISE} --bf16 --micro-batch-size 2 {more}"
    assert_identical(*run_ranks(2, fused_then_apart, flags)[0])


class AddingMlp(megazero.nn.MLP):
    def forward(self, x, context):
        plain = super().forward(x, context)
        assert torch.equal(super().forward(x, context, add_to=x.clone()), x + plain)
        return plain


def adding_block(build, layer):
    return megazero.nn.TransformerBlock(build, layer, mlp=AddingMlp(build))


adding = megazero.ModelSpec(model_type="adding", block=adding_block)


def test_the_fused_mlp_adds_to_what_it_is_given():
    flags = f"{SMALL} {BLOCKWISE} --bf16 --micro-batch-size 4"
    assert_identical(*run_ranks(1, train_each, flags, f"{flags} --model {__name__}:adding")[0])


def own_block(build, layer):
    return megazero.nn.TransformerBlock(build, layer)


spec = megazero.ModelSpec(model_type="own", block=own_block)


def test_a_users_block_is_split_as_a_built_in_one_is():
    flags = f"{SMALL} {BLOCKWISE} --bf16 --micro-batch-size 2 {SEQUENCE}"
    assert_identical(*run_ranks(2, train_each, flags, f"{flags} --model {__name__}:spec")[0])


def counts(flags):
    matmuls, weights, multiply, quantize = [], [], fp8.scaled_matmul, fp8.quantize
    fp8.scaled_matmul = lambda *given: matmuls.append(1) or multiply(*given)
    fp8.quantize = lambda *given: weights.append(given[2] == "128x128") or quantize(*given)
    trainer = make_trainer(flags)
    for step in range(2):
        trainer.step(own_batches(trainer, step))
    return len(matmuls), sum(weights)


def test_the_spared_layers_have_no_fp8_and_weights_are_cast_once_a_step():
    flags = f"{SMALL} {BLOCKWISE} --num-layers 5 --first-last-layers-bf16 --micro-batch-size 2"
    steps, micro_batches, layers = 2, 2, 2
    (found,) = run_ranks(1, counts, f"{flags} --num-layers-at-end-in-bf16 2")
    assert found == (steps * micro_batches * layers * 12, steps * layers * 4)


def first_step(flags):
    trainer = make_trainer(flags)
    return trainer.step(own_batches(trainer, 0)).skipped


def test_an_overflow_in_fp16_still_skips_the_step():
    flags = f"{SMALL} {BLOCKWISE} --fp16 --micro-batch-size 4 --initial-loss-scale"
    assert [run_ranks(1, first_step, f"{flags} {x}")[0] for x in (2**8, 2**40)] == [False, True]


def test_a_resume_switches_it_on_and_off_and_verify_passes(tmp_path):
    flags = f"pretrain {RUN} {SMALL} --bf16 --train-iters 6 --lr 1e-3 --eval-iters 1"
    run(tmp_path, f"{flags} --metrics-file whole")
    flags += " --save out --load out --metrics-file parts --exit-interval 2"
    output = run(tmp_path, flags, f"{flags} {BLOCKWISE}", f"{flags} {BLOCKWISE} --fp8-format none")
    assert "FP8 (--fp8-format, --fp8-recipe) is off" in output
    whole, parts = ([x["loss"] for x in lines_of(tmp_path / name)] for name in ("whole", "parts"))
    assert whole[:2] == parts[:2] and whole[2] != parts[2]
    assert parts == pytest.approx(whole, rel=0.01)
    checked = run(
        tmp_path,
        f"verify {LLAMA} --hidden-size 64 --kv-channels 32 --ffn-hidden-size 64 "
        f"--optimizer dist_muon --max-position-embeddings 128 --bf16 {MX} {SEQUENCE} --save .",
        ranks=2,
    )
    assert "in bfloat16 with FP8" in checked and "computes what one process does" in checked


@pytest.mark.parametrize(
    ("flags", "problem", "remedy"),
    [
        (
            "--tp 4 --nproc 4",
            "ranks share the 2 key/value heads",
            "tensor-model-parallel-size 2",
        ),
        (
            "--tp 2 --ffn-hidden-size 384",
            "would cut one in --ffn-hidden-size",
            "--data-parallel-size 2",
        ),
        ("--seq-length 64", "do not divide --micro-batch-size 1 x", "--micro-batch-size 2"),
        ("--cp 2", "--context-parallel-size 2 would cut one", "a multiple of 512"),
        ("--hidden-size 192", "do not divide --hidden-size of 192", "leave FP8 out"),
    ],
)
def test_a_layout_that_would_cut_a_block_is_refused_with_one_that_does_not(flags, problem, remedy):
    message = refusal(f"{RUN} {SMALL} {BLOCKWISE} {flags}")
    assert problem in message and remedy in message


def test_chats_get_a_length_of_whole_blocks(tmp_path):
    chats.make_tokenizer().save_pretrained(tmp_path)
    chats.write_chats(tmp_path / "chats.jsonl", chats.CHATS)
    model = f"{LLAMA} --hidden-size 128 --kv-channels 32 --ffn-hidden-size 128"
    model += " --max-position-embeddings 512"
    model += " --tokenizer-type HuggingFaceTokenizer --tokenizer-model ."
    data = "--data chats.jsonl --data-cache-path . --epochs 1 --cp 2"
    assert "of 512 tokens" in run(tmp_path, f"pretrain {model} {data} {BLOCKWISE}", ranks=2)


def test_a_recipe_that_would_follow_the_layout_runs_as_blockwise():
    parsed = parse(f"{RUN} {SMALL} --fp8-format hybrid")
    assert parsed.config.precision.fp8 == Fp8Config("blockwise")
    assert any("hybrid runs as e4m3" in notice for notice in parsed.notices)
    assert any("delayed runs as blockwise" in notice for notice in parsed.notices)
