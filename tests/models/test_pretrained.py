"""Real models, loaded in a parallel layout, give transformers' loss on real text."""

from pydoc_data.topics import topics

import pytest
import torch

from megazero.config.data import TokenizerConfig
from megazero.data.tokenizers import load_tokenizer
from tests.ranks import run_ranks
from tests.training.harness import layout, make_trainer, micro_batch

LENGTH = 96


def loss_on(flags, tokens):
    trainer = make_trainer(f"{flags} --seq-length {LENGTH}")
    data = trainer.topology.data
    own = tokens[data.rank :: data.size].split(1)
    totals = trainer.engine.evaluate([micro_batch(row, torch.ones(1, LENGTH)) for row in own])
    trainer.topology.world.all_reduce(totals)
    return (totals[0] / totals[1]).item()


@pytest.mark.parametrize(
    ("name", "ranks", "flags"),
    [
        ("openai-community/gpt2", 8, layout(tp=2, pp=2, zero=3, sp=True)),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", 6, layout(tp=3, pp=2)),
    ],
)
def test_a_pretrained_model_gives_transformers_loss(name, ranks, flags):
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    ids = load_tokenizer(TokenizerConfig("huggingface", name)).encode(topics["objects"])
    tokens = torch.tensor(ids[: 2 * (LENGTH + 1)]).view(2, -1)
    with torch.no_grad():
        wanted = model(tokens, labels=tokens).loss.item()
    assert wanted < 5  # It knows English.
    for loss in run_ranks(ranks, loss_on, f"--init-from-hf {name} {flags}", tokens, timeout=250):
        assert loss == pytest.approx(wanted, rel=1e-5)
