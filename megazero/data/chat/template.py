"""A tokenizer's chat template, rendered in Jinja's sandbox with what transformers offers it."""

import functools
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from megazero.config.data import TokenizerConfig
from megazero.config.files import read_text
from megazero.config.run import RunConfig
from megazero.data.chat.formats import Message
from megazero.data.tokenizers import TEXT_MARK, HuggingFaceTokenizer, Tokenizer, load_tokenizer
from megazero.errors import UsageError

PROBE = "Xq7probe"  # Text that no template writes of its own.
# Some templates write today's date, and the tokens must be the same after any resume. This is the
# date that Llama 3's has by default.
_TODAY = datetime(2024, 7, 26)
_JINJA = re.compile(r"\{[{%]")


def run_tokenizer(config: RunConfig) -> Tokenizer:
    if config.data.chats is None:
        return load_tokenizer(config.tokenizer)
    return chat_tokenizer(config.tokenizer, config.data.chats.template)


def chat_tokenizer(config: TokenizerConfig, template: str | None) -> HuggingFaceTokenizer:
    """`template` is --chat-template's value. The tokenizer's saved files then hold that one."""
    tokenizer = load_tokenizer(config)
    if not isinstance(tokenizer, HuggingFaceTokenizer):
        raise UsageError(f"chats need a Hugging Face tokenizer, and this one is {config.kind}")
    tokenizer.follow_transformers()
    if template is not None:
        tokenizer.replace_chat_template(_named_template(template))
    return tokenizer


def _named_template(name: str) -> str:
    if _JINJA.search(name):
        return name
    path = Path(name).expanduser()
    if path.is_file():
        if path.suffix == ".json" or not _JINJA.search(text := read_text(path)):
            raise UsageError(
                f"--chat-template {name} is not a Jinja template; give a .jinja file, or the "
                "folder of a model that has one"
            )
        return text
    if not path.is_dir() and (path.suffix in (".jinja", ".j2", ".txt") or name.count("/") != 1):
        raise UsageError(f"--chat-template {name} does not exist")
    theirs = chat_tokenizer(TokenizerConfig("huggingface", name), None).chat_templates
    if "default" not in theirs:
        raise UsageError(f"--chat-template {name} has no chat template")
    return theirs["default"]


class ChatTemplate:
    def __init__(self, tokenizer: HuggingFaceTokenizer) -> None:
        if "default" not in tokenizer.chat_templates:
            raise UsageError(
                "the tokenizer has no chat template, as is usual for a base model; give "
                "--chat-template a Jinja file, or the name of the model's instruction-tuned twin"
            )
        self._tokens = tokenizer.named_tokens
        self._templates = {name: _compiled(x) for name, x in tokenizer.chat_templates.items()}
        exchange = [{"role": "user", "content": "?"}, {"role": "assistant", "content": PROBE}]
        text = self.render(exchange, {})
        _, written, ending = text.partition(PROBE)
        if not written:
            raise UsageError("the chat template does not write the assistant's answers")
        end = _any_of(filter(str.strip, tokenizer.added_tokens())).search(ending)
        self.end_of_turn = end[0] if end else None
        # What follows that token belongs to no answer: most often a line break.
        self.after_turn = ending[end.end() :] if end else ""
        ends = (self._tokens.get(name, "") for name in ("bos_token", "eos_token"))
        own = " ".join([text, *ends, *tokenizer.chat_templates.values()])
        self._control = _any_of(x for x in tokenizer.added_tokens(special=True) if x in own)

    def render(
        self, messages: Sequence[Message], variables: Mapping[str, Any], *, prompt: bool = False
    ) -> str:
        """With `prompt`, it ends where the assistant's next answer begins."""
        name = "tool_use" if "tools" in variables and "tool_use" in self._templates else "default"
        given = {"tools": None, "documents": None, **self._tokens, **variables}
        render = functools.partial(
            self._templates[name].render, given, add_generation_prompt=prompt
        )
        try:
            try:
                return render(messages=messages)
            except TypeError:  # Some templates take tool calls only in OpenAI's form.
                return render(messages=list(map(_in_openais_form, messages)))
        except Exception as error:  # A template is a program, and can raise anything.
            raise UsageError(f"the chat template fails: {error}") from None

    def as_text(self, value: Any) -> Any:
        """`value`, with any of the template's own control tokens in its strings kept as text.

        An HTML tag such as </s> in an answer must not teach the model to stop there.
        """
        if isinstance(value, str):
            return self._control.sub(lambda token: token[0][0] + TEXT_MARK + token[0][1:], value)
        if isinstance(value, list):
            return list(map(self.as_text, value))
        if isinstance(value, dict):
            return {key: self.as_text(inner) for key, inner in value.items()}
        return value


def _in_openais_form(message: Message) -> Message:
    def encoded(call: dict[str, Any]) -> dict[str, Any]:
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        return call | {"function": call["function"] | {"arguments": arguments}}

    calls = list(map(encoded, message.get("tool_calls", ())))
    return message | {"tool_calls": calls} if calls else message


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted(texts, key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


class _Generation(Extension):
    """transformers' tag for marking answers. We find them without it."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


@functools.cache
def _compiled(source: str) -> jinja2.Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, "jinja2.ext.loopcontrols"]
    )
    # Jinja's own sorts the keys, and escapes for HTML.
    environment.filters["tojson"] = lambda x, **how: json.dumps(x, **{"ensure_ascii": False} | how)
    environment.globals |= {"raise_exception": _refuse, "strftime_now": _TODAY.strftime}
    try:
        return environment.from_string(source)
    except jinja2.TemplateSyntaxError as error:
        raise UsageError(f"the chat template, line {error.lineno}: {error.message}") from None
