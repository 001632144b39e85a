"""`megazero pretrain`, with rank HELD_RANK held at the point HOLD until there is a file `go`.

Each rank that gets to the point writes its process id to `reached.RANK`.
Rank FROZEN_RANK freezes after the last barrier.
"""

import os
import signal
import sys
import time
from pathlib import Path

from megazero.cli import main
from megazero.metrics.reporter import Reporter
from megazero.pipeline.engine import PipelineEngine
from megazero.training.stopping import Stopping
from megazero.training.trainer import Trainer


def _reach(point):
    rank = os.environ.get("RANK", "0")
    if point == "end" and rank == os.environ.get("FROZEN_RANK"):
        signal.raise_signal(signal.SIGSTOP)
    if os.environ["HOLD"] != point:
        return
    Path(f".{rank}").write_text(str(os.getpid()))
    Path(f".{rank}").replace(f"reached.{rank}")
    while rank == os.environ["HELD_RANK"] and not Path("go").exists():
        time.sleep(0.02)


def _before(owner, name, point, when=lambda *_: True):
    method = getattr(owner, name)

    def held(*arguments, **keywords):
        if when(*arguments):
            _reach(point)
        return method(*arguments, **keywords)

    setattr(owner, name, held)


# At the top level, as the local launcher's ranks import this module again.
_before(Trainer, "__init__", "start-up")
_before(Trainer, "step", "step 3", lambda trainer, *_: trainer.progress.iteration == 2)
_before(Stopping, "exit_reason", "last step", lambda _, report, last: report.iteration == last)
_before(PipelineEngine, "evaluate", "evaluation")
_before(Reporter, "__exit__", "end")


def pretrain(words):
    sys.exit(main(["pretrain", *words]))


if __name__ == "__main__":
    pretrain(sys.argv[1:])
