"""`megazero samples`: the datasets, documents and text that an iteration reads."""

import json
import os
import sys
from collections.abc import Sequence

from megazero.config.command_line import CommandParser, typed
from megazero.config.values import SIZE
from megazero.log import logger


def main(argv: Sequence[str]) -> int:
    parser = CommandParser(
        "megazero samples FLAGS",
        "Show what an iteration reads. FLAGS are the run's own, as for `megazero pretrain`. With "
        "--load, earlier iterations are shown as they were read, whatever has changed since.",
    )
    add = parser.add_argument
    add("--iteration", required=True, type=typed(SIZE), metavar="N", help="counted from 1")
    add("--json", action="store_true", help="one line of JSON a sample, with its tokens")
    own, flags = parser.parse_known_args(argv)

    from megazero.data.chat.template import run_tokenizer
    from megazero.diagnostics.samples import find_samples
    from megazero.training.chat_notices import marked
    from megazero.training.job import prepare_job

    job = prepare_job(flags)
    samples, notices = find_samples(job, own.iteration)
    for notice in notices:
        logger.warning(notice)
    tokenizer = run_tokenizer(job.config)
    try:
        for sample in samples:
            text = tokenizer.decode([t for t in sample.tokens if t < tokenizer.vocab_size])
            if own.json:
                documents = [excerpt._asdict() for excerpt in sample.documents]
                fields = {key: x for key, x in sample._asdict().items() if x is not None}
                print(json.dumps(fields | {"documents": documents, "text": text}))
                continue
            places = (f"{e.document} [{e.start}:{e.start + e.length}]" for e in sample.documents)
            print(f"sample {sample.sample}: {sample.dataset}, documents {', '.join(places)}")
            if sample.trained:
                print(f"  {marked(sample.tokens, sample.trained, tokenizer)}")
            else:
                print(f"  {text!r}")  # Quoted, so that a terminal obeys nothing in the text.
        sys.stdout.flush()
    except BrokenPipeError:  # As under `| head`. The flush at exit must not fail too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 0
