"""Cut tensor-parallel collectives under NCCL, and the start-up timing that chooses the cut."""

from dataclasses import replace

from megazero.training import tp_overlap
from tests.cuda import card
from tests.cuda.runs import run_function
from tests.training.harness import GPT, NO_DROPOUT, layout, make_trainer, own_batches

FLAGS = f"{GPT} {NO_DROPOUT} --num-layers 1 --bf16 --kernel-backend torch --global-batch-size 1"


def step_where_one_round_is_fastest(flags):
    timed = []

    def seconds(step, topology, measure=tp_overlap._seconds):
        timed.append(measure(step, topology))
        return [3.0, 1.0, 2.0][len(timed) - 1]

    tp_overlap._seconds = seconds
    trainer = make_trainer(flags)
    batches = own_batches(trainer, 0)
    before = card.counts().syncs
    trainer.step(batches)
    syncs, choice = card.counts().syncs - before, trainer.kernel_choice
    timed.clear()
    config = replace(trainer.config, runtime=replace(trainer.config.runtime, deterministic=True))
    kept = [
        tp_overlap.choose_rounds(run, trainer.topology, choice, {"tp_overlap": "uncut"})[0]
        for run in (trainer.config, config)
    ]
    return choice.names["tp_overlap"], trainer.model.parallel.rounds, syncs, kept


def test_the_fastest_cut_is_used_and_a_resumed_run_keeps_its_own():
    run = run_function(
        step_where_one_round_is_fastest,
        f"{FLAGS} {layout(tp=3, sp=True)}",
        ranks=3,
        environment={"STAND_IN_SANITIZE": "1"},
    )
    assert run.values == [("1 round", 1, 1, [0, 0])] * 3
    sends, receives = (
        [(call["peer"], call["count"]) for call in run.trace(rank, kind)]
        for rank, kind in ((0, "send"), (2, "receive"))
    )
    to_last = [count for peer, count in sends if peer == 2]
    assert to_last == [count for peer, count in receives if peer == 0]
    assert len(to_last) > 6
