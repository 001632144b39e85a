"""Which of a chat's tokens are trained on: those that the model must write when it is prompted.

The turns before an answer are rendered with the generation prompt, and then again with the
answer. The answer is the difference, through its end-of-turn token. The whole text is tokenised
once, and tokens are matched to answers by their offsets.

A template may write a turn in another way once later turns follow, as Qwen3's drops earlier
reasoning. That answer then gets a sequence of its own, which ends with it. So every answer is
trained once, after the very text that would prompt it.
"""

import re
from collections.abc import Iterator
from os.path import commonprefix
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from megazero.data.chat.formats import Chat, Message
from megazero.data.chat.template import PROBE, ChatTemplate
from megazero.data.tokenizers import HuggingFaceTokenizer
from megazero.errors import UsageError

# A template may move these, or add them, and still write all of an answer.
_WITHOUT_MEANING = re.compile(r"\s+|</?think>")
_ADVICE = "give a --chat-template that does"


class MaskedTokens(NamedTuple):
    """The first is never trained."""

    ids: NDArray[np.int32]
    trained: NDArray[np.bool_]

    def truncated(self, inputs: int) -> "MaskedTokens":
        """One more token stays, as the last input's label."""
        return MaskedTokens(self.ids[: inputs + 1], self.trained[: inputs + 1])


def masked_sequences(
    chat: Chat, template: ChatTemplate, tokenizer: HuggingFaceTokenizer
) -> Iterator[MaskedTokens]:
    """Raises UsageError, without the place, where the mask cannot be derived."""
    chat = Chat(template.as_text(chat.messages), chat.answers, template.as_text(chat.variables))
    texts: dict[str, list[range]] = {}  # Each with its answers' characters.
    for number in reversed(chat.answers):
        text, start = _through_answer(chat, number, template)
        if not texts:
            _require_all_written(chat, text, template)
        whole = next((longer for longer in texts if longer.startswith(text)), text)
        texts.setdefault(whole, []).append(range(start, len(text)))
    for text, answers in reversed(texts.items()):
        yield _tokenized(text, answers, tokenizer)


def _through_answer(chat: Chat, number: int, template: ChatTemplate) -> tuple[str, int]:
    """The text up to the end of that answer, and where in it the answer starts."""
    prompt = template.render(chat.messages[:number], chat.variables, prompt=True)
    text = template.render(chat.messages[: number + 1], chat.variables)
    if not text.startswith(prompt):
        same = len(commonprefix([prompt, text]))  # noqa: RUF071
        raise UsageError(
            f"the chat template does not write message {number + 1} after its own generation "
            f"prompt, which has {prompt[same:][:40]!r} where the chat has {text[same:][:40]!r}; "
            + _ADVICE
        )
    written = _WITHOUT_MEANING.sub("", text[len(prompt) :])
    for key in ("content", "reasoning_content", "thinking"):
        if _WITHOUT_MEANING.sub("", str(chat.messages[number].get(key, ""))) not in written:
            raise UsageError(
                f"the chat template does not write all the {key} of message {number + 1}, which "
                f"is an answer; {_ADVICE}"
            )
    return text.removesuffix(template.after_turn), len(prompt)


def _require_all_written(chat: Chat, text: str, template: ChatTemplate) -> None:
    """Many templates pass over what they do not know, and the model would learn to make it up."""

    def require(what: str, messages: list[Message], **variables: Any) -> None:
        if PROBE not in template.render(messages, chat.variables | variables):
            raise UsageError(f"the chat template does not write {what}; {_ADVICE}")

    for number, message in enumerate(chat.messages):
        before, after = chat.messages[:number], chat.messages[number + 1 :]
        if message["content"].strip() not in text:  # It may only be quoted, or shortened.
            what = f"the text of message {number + 1} ({message['role']})"
            require(what, [*before, message | {"content": PROBE}, *after])
        if calls := message.get("tool_calls"):  # Some write only the first.
            require("tool calls", [*before, message | {"tool_calls": _last_renamed(calls)}])
    if tools := chat.variables.get("tools"):
        require("the chat's tools", chat.messages, tools=_last_renamed(tools))


def _last_renamed(functions: list[dict[str, Any]]) -> list[dict[str, Any]]:
    *others, last = functions
    if isinstance(last.get("function"), dict):
        return [*others, last | {"function": last["function"] | {"name": PROBE}}]
    return [*others, last | {"name": PROBE}]


def _tokenized(text: str, answers: list[range], tokenizer: HuggingFaceTokenizer) -> MaskedTokens:
    ids, offsets = tokenizer.encode_rendered(text)
    starts, stops = np.array(offsets, np.int64).reshape(-1, 2).T
    trained = np.zeros(len(ids), np.bool_)
    for answer in answers:
        own = (stops > answer.start) & (starts < answer.stop)
        # A token may span the prompt's end. It is the answer's if it has more of that than spaces.
        for index in np.flatnonzero(own & (starts < answer.start)):
            own[index] = bool(text[answer.start : stops[index]].strip())
        own[:1] = False  # Nothing comes before it, to predict it from.
        if not own.any():
            raise UsageError(f"the chat template writes no token for an answer; {_ADVICE}")
        trained |= own
    length = np.flatnonzero(trained)[-1] + 1
    return MaskedTokens(np.array(ids[:length], np.int32), trained[:length])
