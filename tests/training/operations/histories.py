"""Draws histories of one run, and checks that none loses or repeats anything.

python -m tests.training.operations.histories COUNT [FIRST_SEED]
"""

import itertools
import os
import random
import signal
import sys
import tempfile
import warnings
from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path

from megazero.checkpoint import series
from megazero.checkpoint.reader import Checkpoint
from megazero.diagnostics.samples import find_samples
from megazero.training.job import prepare_job
from tests.checkpoint.runs import assert_same_state
from tests.training.operations import runs
from tests.training.operations.runs import DATASETS, MODEL, dataset_of, held, newest, snapshot

LAYOUTS = {
    "": 1,
    "--zero-stage 3 --micro-batch-size 3": 2,
    "--tp 2": 2,
    "--pp 2 --micro-batch-size 3": 2,
    "--zero-stage 1 --micro-batch-size 2": 3,
}
SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1)
BATCHES = (6, 12, 18)
REFUSED = (
    "--hidden-size 8",
    "--ckpt-step 999 --load run",
    "--metrics-file a.idx",
    "--tensorboard-dir a.idx/board",
    "--load nothing --exit-on-missing-checkpoint",
    "--load nothing --finetune",
)


@dataclass(frozen=True)
class Settings:
    """What decides the samples of an iteration."""

    mix: tuple  # Of (weight, dataset).
    batch: int
    unit: str
    length: int
    seed: int = 1234
    seq_length: int = runs.SEQ
    skipped: tuple = ()

    def flags(self):
        data = " ".join(f"{weight} {name}" for weight, name in self.mix)
        skips = f" --iterations-to-skip {' '.join(map(str, self.skipped))}" * bool(self.skipped)
        return (
            f"{MODEL} --train-data-path {data} --global-batch-size {self.batch} --seed {self.seed} "
            f"--train-{self.unit} {self.length} --seq-length {self.seq_length}{skips} "
            "--micro-batch-size 6"
        )


@dataclass(frozen=True)
class Step:
    settings: Settings
    samples: list | None  # None: skipped.
    poisoned: bool = False


def kill_at_rename(count):
    """A hook: die just before this many files and folders have been renamed."""
    calls = itertools.count(1)

    def watch(event, _):
        if event == "os.rename" and next(calls) == count:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(watch)


@dataclass
class History:
    folder: Path
    draw: random.Random
    steady: bool  # No setting changes, so it must equal an unbroken run.
    settings: Settings = None
    saving: str = ""
    overrides: bool = False
    rollback: int | None = None  # The --ckpt-step that the command has.
    rollback_due: bool = False  # No start has carried it out yet.
    lineages: dict = field(default_factory=dict)  # By checkpoint: the steps that led to it.
    log: list = field(default_factory=list)
    done: Counter = field(default_factory=Counter)

    @property
    def root(self):
        return self.folder / "run"

    @property
    def latest(self):
        return newest(self.root).metadata["progress"]["iteration"] if held(self.root) else 0

    def play(self):
        draw, unit = self.draw, self.draw.choice(["iters", "samples", "tokens"])
        batch = draw.choice(BATCHES)
        length = draw.randint(8, 14) * {"iters": 1, "samples": batch, "tokens": 4 * batch}[unit]
        self.settings = Settings(self.draw_mix(), batch, unit, length + draw.randint(0, 3))
        self.saving = f"--save-interval {(interval := draw.randint(1, 3))} " + " ".join(
            draw.choice(options)
            for options in (
                ("", "--keep-checkpoints 1", "--keep-checkpoints 2"),
                ("", "", f"--save-retain-interval {2 * interval}"),
                ("", "--async-save"),
            )
        )
        self.start(self.draw_ending())
        for _ in range(draw.randint(2, 5)):
            self.start(self.draw_ending(), load=self.prepare())
        self.check_the_end(self.start(("finish", "", None), load=self.prepare()))

    def draw_mix(self):
        names = self.draw.sample(list(DATASETS), self.draw.randint(1, 3))
        return tuple((self.draw.randint(1, 5), name) for name in names)

    def draw_ending(self):
        """Its name, its flags and its hook."""
        draw, first = self.draw, self.rollback if self.rollback_due else self.latest
        at = first + draw.randint(1, 4)
        endings = [
            ("exit", f"--exit-interval {draw.randint(2, 5)}", None),
            *((number.name, "", runs.signalled(at, number)) for number in SIGNALS),
            *[("kill in a step", "", runs.signalled(at, signal.SIGKILL))] * 2,
            *[("kill in a save", "", (kill_at_rename, draw.randint(1, 8)))] * 3,
            *[("bad loss", "--max-skipped-steps 4", runs.poisoned(at))] * 2 * (not self.steady),
        ]
        return draw.choice(endings)

    def prepare(self):
        """What the team does between two starts. Returns whether the next has its --load."""
        draw, latest = self.draw, self.latest
        if draw.random() < 0.2 and latest:
            self.try_a_refused_command()
        good = [n for n in held(self.root) if n <= latest and not self.is_poisoned(n)]
        if self.is_poisoned(latest) and not self.rollback_due:
            return bool(good) and self.roll_back(good[-1])
        action = draw.choice(["requeue", "requeue", "change", "change", "roll back", "forget"])
        if action == "forget":
            return False
        if action == "roll back" and good[:-1]:
            return self.roll_back(draw.choice(good[:-1]))
        if action == "change" and not self.steady and not self.rollback_due:
            self.change()
        return True

    def is_poisoned(self, iteration):
        return any(step.poisoned for step in self.lineages.get(iteration, ()))

    def roll_back(self, target):
        if self.steady:
            if self.rollback == target:  # The same command: a requeue.
                return True
        else:
            free = sorted({*range(target + 1, self.latest + 1)} - {*self.settings.skipped})
            if not free:
                return True
            self.settings = replace(self.settings, skipped=(*self.settings.skipped, free[0]))
        self.rollback, self.rollback_due = target, True
        self.done["rollback"] += 1
        return True

    def change(self):
        draw, settings = self.draw, self.settings
        for name in draw.sample(["batch", "mix", "mix", "length", "seed", "seq_length"], 2):
            value = {
                "batch": draw.choice(BATCHES),
                "mix": self.draw_mix(),
                "length": int(settings.length * draw.choice([0.8, 1.3, 2])),
                "seed": draw.randint(0, 9),
                "seq_length": draw.choice([3, 4, 7]),
            }[name]
            settings = replace(settings, **{name: value})
            self.overrides |= name == "length"
            self.done[f"new {name}"] += 1
        self.settings, self.rollback = settings, None

    def command(self, load=True):
        words = [self.settings.flags(), "--save run --metrics-file metrics.jsonl", self.saving]
        if load:
            words += ["--load run", "--override-opt_param-scheduler" * self.overrides]
            words += [f"--ckpt-step {self.rollback}"] if self.rollback else []
        return " ".join(words)

    def try_a_refused_command(self):
        before, mistake = snapshot(self.folder), self.draw.choice(REFUSED)
        flags = self.command(load="size" in mistake or self.draw.random() < 0.5)
        self.log.append(f"refused: {flags} {mistake}")
        runs.start(self.folder, f"{flags} {mistake}", status=2)
        assert snapshot(self.folder) == before
        self.done["refusal"] += 1

    def start(self, ending, load=True):
        name, flags, hook = ending
        layout = "" if self.steady or self.draw.random() < 0.7 else self.draw.choice([*LAYOUTS])
        first = 0 if not load else self.rollback if self.rollback_due else self.latest
        steps, lineages = list(self.lineages[first]) if first else [], dict(self.lineages)
        named = self.rollback if load else None
        doomed = [n for n in held(self.root) if n > first]
        before = [snapshot(series.folder_of(self.root, n)) for n in doomed]
        flags = f"{self.command(load)} {layout} {flags}"
        self.log.append(f"{name} {hook and hook[1:]} on {LAYOUTS[layout]}: {flags}")
        outcome = runs.start(self.folder, flags, ranks=LAYOUTS[layout], hook=hook, status=...)
        self.log.append(outcome.output)

        endings = {"kill in a step": (0, None), "kill in a save": (0, None), "bad loss": (0, 1)}
        assert outcome.status in endings.get(name, (0,))
        self.done.update([name, "layout" if layout else "one rank", *["no --load"] * (not load)])
        assert list(outcome.steps) == list(range(first + 1, first + 1 + len(outcome.steps)))
        poisoned = {event.get("poisoned") for event in outcome.events}
        steps += [Step(self.settings, own, n in poisoned) for n, own in outcome.steps.items()]
        saves = [event["publishing"] for event in outcome.events if "publishing" in event]
        if outcome.steps or outcome.status == 0:  # It has taken the folder over.
            self.rollback_due = False
            self.lineages = {n: own for n, own in lineages.items() if n <= first}
            self.lineages |= {n: steps[:n] for n in saves}
            self.check_the_last_good_checkpoint(saves if outcome.status is not None else saves[:-1])
        if not load:
            self.rollback, self.rollback_due = None, False
        assert named is None or named in held(self.root)
        kept = [snapshot(path) for path in self.root.rglob("iter_*")]
        assert all(checkpoint in kept for checkpoint in before), "a checkpoint is lost"
        return steps

    def check_the_last_good_checkpoint(self, complete):
        earlier = [n for n in self.lineages if n < min(complete, default=self.latest + 1)]
        if good := [n for n in (*earlier, *complete) if not self.is_poisoned(n)]:
            there = [n for n in held(self.root) if n >= max(good) and not self.is_poisoned(n)]
            assert there, f"iteration {max(good)} was the last good checkpoint"
            Checkpoint(series.folder_of(self.root, there[0])).verify()

    def check_the_end(self, steps):
        assert self.latest == len(steps)
        assert runs.column(self.folder, "iteration") == list(range(1, len(steps) + 1))
        assert runs.column(self.folder, "skipped") == [step.samples is None for step in steps]
        self.check_the_budget(steps)
        filled = self.with_the_skipped_samples(steps)
        for name in DATASETS:
            self.check_the_order(name, filled)
        self.check_the_weights(filled)
        if self.steady:
            self.check_against_an_unbroken_run(steps)

    def check_the_budget(self, steps):
        settings = self.settings

        def cost(own):
            return {"iters": 1, "samples": own.batch, "tokens": own.batch * own.seq_length}[
                own.unit
            ]

        spent = sum(cost(step.settings) for step in steps)
        assert spent > settings.length - cost(settings)
        if steps[-1].settings.length == settings.length:  # Else it was cut below its progress.
            assert spent < settings.length + max(cost(settings), cost(steps[-1].settings))

    def with_the_skipped_samples(self, steps):
        """`megazero samples` gives those, and must give every other step's as they were read."""
        filled, start = [], Path.cwd()
        os.chdir(self.folder)
        try:
            job = prepare_job(f"{self.settings.flags()} --load run".split())
            for iteration, step in enumerate(steps, 1):
                shown = [tuple(sample.tokens) for sample in find_samples(job, iteration)[0]]
                assert step.samples in (None, shown) and len(shown) == step.settings.batch
                filled.append(replace(step, samples=shown))
        finally:
            os.chdir(start)
        return filled

    def check_the_order(self, name, steps):
        """A dataset is read in megatron-core's orders, each to its end before the next."""
        mixes = newest(self.root).metadata["data_history"]["mixes"]
        firsts = list(itertools.accumulate((len(step.samples) for step in steps), initial=0))
        chains = []  # A new sequence length starts a new one.
        for first, step in zip(firsts, steps, strict=False):
            mix = [mix for mix in mixes if mix["first"] <= first][-1]
            for stream in (own for own in mix["streams"] if own["name"] == name):
                start = stream["seq_length"], stream["earlier_tokens"], stream["orders"][0]["seed"]
                if not chains or chains[-1]["start"] != start:
                    assert not chains or chains[-1]["start"][0] != start[0]
                    chains.append({"start": start, "read": []})
                chains[-1]["orders"] = stream["orders"]
                chains[-1]["read"] += [own for own in step.samples if dataset_of(own) == name]
        for chain in chains:
            read = chain["read"]
            for order in chain["orders"]:
                shape = order["wanted"], order["seed"] % 2**32, chain["start"][0]
                expected = runs.megatrons(self.folder, [name], None, *shape)
                ours, read = read[: len(expected)], read[len(expected) :]
                fixed = min([len(ours), *(position for position, _ in order["reshuffles"])])
                assert ours[:fixed] == expected[:fixed] and not Counter(ours) - Counter(expected)
            assert not read

    def check_the_weights(self, steps):
        for settings, own in itertools.groupby(steps, lambda step: step.settings):
            drawn = Counter(dataset_of(sample) for step in own for sample in step.samples)
            total = sum(weight for weight, _ in settings.mix)
            for weight, name in settings.mix:
                assert abs(drawn[name] - drawn.total() * weight / total) <= 2
            assert drawn.keys() <= {name for _, name in settings.mix}

    def check_against_an_unbroken_run(self, steps):
        settings = self.settings
        runs.start(self.folder, f"{settings.flags()} --save whole --metrics-file whole.jsonl")
        assert runs.metrics(self.folder) == runs.metrics(self.folder, "whole.jsonl")
        assert_same_state(newest(self.root), newest(self.folder / "whole"))
        read = [sample for step in steps for sample in step.samples]
        size = settings.length if settings.unit == "samples" else len(read)
        weights, names = zip(*settings.mix, strict=True)
        assert read == runs.megatrons(self.folder, names, weights, size)[: len(read)]
        self.done["equal to an unbroken run"] += 1


def play(scratch, seed):
    """Returns a count of what happened."""
    runs.write_datasets(scratch / "work")
    history = History(scratch / "work", random.Random(seed), steady=seed % 5 == 0)
    try:
        history.play()
    except Exception as error:
        error.add_note("\n".join([f"history {seed}:", *history.log]))
        raise
    return history.done


if __name__ == "__main__":
    from tests.training.operations import histories  # Ranks find the hooks under this name.

    warnings.simplefilter("ignore")
    count, first, total = int(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 0, Counter()
    for seed in range(first, first + count):
        with tempfile.TemporaryDirectory() as scratch:
            total += histories.play(Path(scratch), seed)
    print(f"{count} histories hold:", ", ".join(f"{n} x {what}" for what, n in total.most_common()))
