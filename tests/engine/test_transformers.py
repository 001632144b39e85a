"""Models of transformers, and the examples that fine-tune them.

The ranks import transformers once, which takes longer than all that they then do.
"""

import contextlib
import copy
import io
import json
import runpy
import sys
from pathlib import Path
from unittest import mock

import torch

import megazero
from megazero.checkpoint.reader import Checkpoint
from tests.engine.support import OFFLOAD_PARAM, Pair, assert_close, on_ranks, settings, start

EXAMPLES = Path(__file__).parents[2] / "examples"
WORDS = ["<s>", "<blank>", "</s>", *"abcdefgh"]
BLOCKS = {"reduce_bucket_size": 10**6}


def llama(tied=False):
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=11, tie_word_embeddings=tied, **sizes, **heads)
    return transformers.LlamaForCausalLM(config)


def bart():
    import transformers

    torch.manual_seed(0)
    each = {"layers": 2, "attention_heads": 2, "ffn_dim": 24, "layerdrop": 0.3}
    sides = {f"{side}_{key}": v for side in ("encoder", "decoder") for key, v in each.items()}
    config = transformers.BartConfig(
        vocab_size=11, d_model=16, max_position_embeddings=32, dropout=0.0, **sides
    )
    return transformers.BartForConditionalGeneration(config)


def language_loss(model, step, micro, rank):
    torch.manual_seed(hash((step, micro, rank)) % 2**31)  # LayerDrop differs between the ranks.
    tokens = torch.randint(3, 11, (2, 6))
    return model(input_ids=tokens, labels=tokens, use_cache=False).loss


def bart_with_layerdrop_equals_one_process(topology, _):
    Pair(bart(), settings(3, 1, BLOCKS), topology).train(language_loss)


def partly_frozen_llama_with_recomputation_equals_one_process(topology, _):
    for reentrant in (False, True):
        model = llama()
        for name, param in model.named_parameters():
            param.requires_grad = "norm" not in name and "mlp" not in name
        reference = copy.deepcopy(model)
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        Pair(model, settings(3, 1, BLOCKS), topology, reference).train(language_loss, steps=2)


def embeddings_are_resized_before_initialize(topology, _):
    for tied in (False, True):
        reference, plain = llama(tied), llama(tied)
        with megazero.zero.Init(topology=topology):
            sharded = llama(tied)
        for model in (reference, plain, sharded):
            ends = [model.get_input_embeddings().weight, model.get_output_embeddings().weight]
            with megazero.zero.GatheredParameters(ends, modifier_rank=0):
                torch.manual_seed(1)
                model.resize_token_embeddings(14)
        for model in (plain, sharded):
            pair = Pair(model, settings(3, 1), topology, copy.deepcopy(reference))
            pair.train(language_loss, steps=1)
            assert model.lm_head.weight.shape == (14, 16)


def ranks_generate_texts_of_different_lengths(topology, _):
    prompt, length = torch.tensor([[3, 4 + topology.data.rank]]), 2 + 3 * topology.data.rank
    options = {"max_new_tokens": length, "min_new_tokens": length, "num_beams": 1}
    for make in (llama, bart):
        engine = start(make(), settings(3, 1, OFFLOAD_PARAM), topology).eval()
        with engine.join():
            generated = engine.generate(prompt, **options)
        assert torch.equal(generated, make().eval().generate(prompt, **options))


def _run_example(topology, folder, name, model):
    import tokenizers
    import transformers

    folder = folder / name
    if topology.world.rank == 0:
        words = tokenizers.Tokenizer(
            tokenizers.models.WordLevel({w: i for i, w in enumerate(WORDS)})
        )
        words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
        pad = {"pad_token": "<blank>" if name == "bart" else None}  # So Llama's embeddings grow.
        fast = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="</s>", **pad)
        fast.save_pretrained(folder)
        model.save_pretrained(folder)
        texts = [" ".join("abcdefgh"[: 3 + index % 4]) for index in range(16)]
        rows = (json.dumps(dict.fromkeys(("text", "source", "target"), text)) for text in texts)
        (folder / "data.jsonl").write_text("\n".join(rows))
    config = settings(3, 1, BLOCKS)
    (own := folder.with_name(f"{topology.world.rank}.json")).write_text(json.dumps(config))
    topology.world.barrier()

    flags = f"--model {folder} --data {folder}/data.jsonl --output {folder}/out"
    printed = io.StringIO()
    for more in (f"--epochs 2 --deepspeed-config {own}", "--epochs 3"):
        with (
            mock.patch.object(sys, "argv", ["example", *flags.split(), *more.split()]),
            mock.patch.object(sys, "path", [str(EXAMPLES), *sys.path]),
            contextlib.redirect_stdout(printed),
        ):
            runpy.run_path(str(EXAMPLES / f"finetune_{name}.py"), run_name="__main__")
    if topology.world.rank == 0:
        losses = [float(line.split()[-1]) for line in printed.getvalue().splitlines()]
        assert len(losses) == 3 and losses[2] < losses[0] - 0.1
        tuned = type(model).from_pretrained(folder / "out" / "model")
        saved = Checkpoint(folder / "out" / "checkpoints" / "global_step6")
        assert_close(
            dict(tuned.named_parameters()),
            {n: saved.read(n) for n, _ in model.named_parameters()},
            0,
        )


def the_llama_example_trains_resumes_and_exports(topology, folder):
    _run_example(topology, folder, "llama", llama(tied=True))


def the_bart_example_trains_resumes_and_exports(topology, folder):
    _run_example(topology, folder, "bart", bart())


CASES = [
    bart_with_layerdrop_equals_one_process,
    partly_frozen_llama_with_recomputation_equals_one_process,
    embeddings_are_resized_before_initialize,
    ranks_generate_texts_of_different_lengths,
    the_llama_example_trains_resumes_and_exports,
    the_bart_example_trains_resumes_and_exports,
]


@on_ranks(2)
def test_models_of_transformers_and_the_examples(topology, tmp_path):
    for case in CASES:
        case(topology, tmp_path)
