"""What a run on chats shows at its start, so that a wrong template or mask is seen at once."""

from collections.abc import Iterable
from itertools import groupby

from megazero.data.chat.dataset import ChatSources
from megazero.data.tokenizers import Tokenizer

_LONGEST_RUN, _MOST_RUNS = 300, 8  # Characters, and runs of trained or untrained tokens.


def describe_chats(sources: ChatSources, tokenizer: Tokenizer, seq_length: int) -> list[str]:
    notices = list(sources.notices)
    if train := sources.train:
        held_out = sum(part.chats for part in (*sources.valid, *sources.test))
        filled = train.tokens / (len(train) * seq_length)
        notices.append(
            f"{train.chats:,} chats to train on, packed into {len(train):,} samples "
            f"({filled:.0%} full); {held_out:,} held out"
        )
        if (more := len(train.sequences) - train.chats) > 0:
            notices.append(
                f"they make {more:,} more sequences than chats: a chat is cut where the template "
                "rewrites an earlier turn and, with --sft, at each system turn"
            )
    elif count := sum(part.chats for part in (*sources.valid, *sources.test)):
        notices.append(
            f"evaluating {count:,} chats: those that --split holds out of --data, or all of "
            "--valid-data-path"
        )
    if shown := train or next(iter(sources.valid), None):
        example = marked(*shown.first(), tokenizer, shorten=True)
        notices.append(f"only the tokens in [[ ]] have a loss: {example}")
    return notices


def marked(
    ids: Iterable[int], mask: Iterable[bool], tokenizer: Tokenizer, *, shorten: bool = False
) -> str:
    """With escapes, so that line breaks show and a terminal obeys nothing in the text."""
    runs = []
    for trained, pairs in groupby(zip(ids, mask, strict=True), lambda pair: pair[1]):
        text = tokenizer.decode([token for token, _ in pairs])
        if shorten and len(text) > _LONGEST_RUN:
            text = f"{text[: _LONGEST_RUN // 2]} ... {text[-_LONGEST_RUN // 2 :]}"
        text = "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
        runs.append(f"[[{text}]]" if trained else text)
    if shorten and len(runs) > _MOST_RUNS:
        runs[_MOST_RUNS:] = [" ..."]
    return "".join(runs)
