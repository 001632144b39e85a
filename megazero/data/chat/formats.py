"""A record in any of the usual formats, as the messages that chat templates take."""

import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from megazero.data.corpus import checked_text
from megazero.errors import UsageError

Message = dict[str, Any]

_LISTS = ("messages", "conversations", "conversation")
_PAIRS = (("prompt", "completion"), ("instruction", "output"))
_OTHERS = ("input", "system", "history", "tools", "chat_template_kwargs", "chosen", "label")
_MEDIA = ("image", "images", "video", "videos", "audio", "audios")
# All that is read of a record.
KEYS = (*_LISTS, *_PAIRS[0], *_PAIRS[1], *_OTHERS, *_MEDIA)
_MESSAGES_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from)["']\s*:""")
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython"), "tool"),
}


class Chat(NamedTuple):
    messages: list[Message]
    answers: list[int]  # The messages to train on.
    variables: dict[str, Any]  # For the template: `tools`, and switches such as `enable_thinking`.


def parse_chat(record: Mapping[str, Any]) -> Chat:
    """Raises UsageError, without the place."""
    # A table that holds several formats has empty cells for the others' keys, or NaN.
    fields = {k.strip().lower(): x for k, x in record.items() if x not in (None, "") and x == x}
    _refuse_other_tasks(fields)
    messages = _messages(fields, list(record))
    if "system" in fields:
        system = _message({"role": "system", "content": fields["system"]})
        if messages[0]["role"] != "system":
            messages.insert(0, system)
        elif messages[0]["content"] != system["content"]:
            raise UsageError("its key `system` differs from its system message; keep one")
    weights = [message.pop("weight", 1) for message in messages]
    # A greeting that opens a chat answers nothing, and templates have no prompt for it.
    answers = [n for n, x in enumerate(messages) if n and weights[n] and x["role"] == "assistant"]
    if not answers:
        raise UsageError("it has no assistant's answer to train on")
    for number, message in enumerate(messages[: answers[-1] + 1]):
        needs_text = number in answers or message["role"] == "user"
        if needs_text and not (message["content"].strip() or "tool_calls" in message):
            raise UsageError(f"its message {number + 1} ({message['role']}) is empty")
    variables = _from_json(fields.get("chat_template_kwargs", {}), dict, "chat_template_kwargs")
    if tools := _from_json(variables.pop("tools", None) or fields.get("tools", []), list, "tools"):
        variables["tools"] = [_from_json(tool, dict, "each of the tools") for tool in tools]
    chat = Chat(messages[: answers[-1] + 1], answers, variables)
    checked_text("the chat", json.dumps(chat, ensure_ascii=False))
    return chat


def conversations(chat: Chat) -> list[Chat]:
    """For Megatron's --sft, where each system turn starts another."""
    starts = sorted({0, *(n for n, x in enumerate(chat.messages) if x["role"] == "system")})
    found = []
    for start, stop in zip(starts, [*starts[1:], len(chat.messages)], strict=True):
        if answers := [number - start for number in chat.answers if start <= number < stop]:
            found.append(Chat(chat.messages[start:][: answers[-1] + 1], answers, chat.variables))
    return found


def _refuse_other_tasks(fields: Mapping[str, Any]) -> None:
    if media := [key for key in _MEDIA if fields.get(key) not in (None, [], "[]")]:
        raise UsageError(f"it has {media[0]}, and only text can be trained on")
    if "chosen" in fields and "completion" not in fields:
        raise UsageError("it is a preference pair; to train on `chosen`, rename that `completion`")
    if "completion" in fields and str(fields.get("label")).lower() == "false":
        raise UsageError("its label is false, which marks an answer that must not be learnt")


def _messages(fields: Mapping[str, Any], keys: list[str]) -> list[Message]:
    if key := next(filter(fields.__contains__, _LISTS), None):
        if listed := _from_json(fields[key], list, key):
            return list(map(_message, listed))
        raise UsageError(f"its {key} are empty")
    given = [key.strip().lower() for key in keys]
    for ask, answer in _PAIRS:
        if ask in given and answer in given:
            break
    else:
        raise UsageError(
            f"its keys are {keys[:20]}, and a chat has messages, conversations, prompt and "
            "completion, or instruction and output"
        )
    prompt = fields.get(ask, "")
    if "input" in fields:
        parts = (_text(fields[key], key) for key in (ask, "input") if key in fields)
        prompt = "\n\n".join(filter(str.strip, parts))
    earlier = []
    for pair in _from_json(fields.get("history", []), list, "history"):
        if not (isinstance(pair, list) and len(pair) == 2):
            raise UsageError("its history must be a list of [question, answer] pairs")
        earlier += _turns(pair[0], "user") + _turns(pair[1], "assistant")
    context = [message | {"weight": 0} for message in _turns(prompt, "user")]
    return earlier + context + _turns(fields.get(answer, ""), "assistant")


def _turns(value: Any, role: str) -> list[Message]:
    """A prompt or a completion is text, or messages."""
    if isinstance(value, str) and _MESSAGES_AS_TEXT.match(value):
        value = _from_json(value, list, "a prompt or a completion that holds messages")
    listed = value if isinstance(value, list) else [{"role": role, "content": value}]
    return list(map(_message, listed))


def _message(given: Any) -> Message:
    if not isinstance(given, dict):
        raise UsageError(f"a message must have a role and content, and one is {repr(given)[:60]}")
    message = {key: value for key, value in given.items() if value is not None}
    stated = message.pop("from", message.get("role"))
    if (role := _ROLES.get(str(stated).strip().lower())) is None:
        raise UsageError(
            f"a message has the role {repr(stated)[:40]}; use system, user, assistant or tool"
        )
    content = message.pop("value", message.get("content", ""))
    calls = message.pop("tool_calls", None) or message.pop("function_call", None)
    if stated == "function_call":  # ShareGPT's.
        content, calls = "", content
    if not (calls or "content" in given or "value" in given):
        raise UsageError(f"a message has no content, only {list(given)[:20]}")
    if message.get("weight", 1) not in (0, 1):
        raise UsageError(f"a message's weight must be 0 or 1, not {repr(message['weight'])[:40]}")
    if role == "tool" and not isinstance(content, str) and not _is_parts(content):
        content = json.dumps(content, ensure_ascii=False)
    message |= {"role": role, "content": _text(content, "a message's content")}
    if calls := calls and _from_json(calls, list | dict, "tool_calls"):
        message["tool_calls"] = list(map(_tool_call, calls if isinstance(calls, list) else [calls]))
    return message


def _is_parts(content: Any) -> bool:
    return isinstance(content, list) and all(
        isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)
        for part in content
    )


def _text(value: Any, name: str) -> str:
    if _is_parts(value):
        return "".join(part["text"] for part in value)
    if type(value) in (int, float) and value == value:
        return str(value)  # Spreadsheets and dataframes store the answer 42 as a number.
    if not isinstance(value, str):
        raise UsageError(f"{name} must be text, not {repr(value)[:60]}")
    return value


def _tool_call(call: Any) -> dict[str, Any]:
    """Templates take the arguments as an object, where OpenAI's files have JSON in a string."""
    function = call.get("function", call) if isinstance(call, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise UsageError(f"a tool call must name its function, and one is {repr(call)[:60]}")
    arguments = _from_json(function.get("arguments") or {}, dict, "a tool call's arguments")
    named = {"name": function["name"], "arguments": arguments}
    return {"type": "function", **{k: x for k, x in call.items() if k == "id"}, "function": named}


def _from_json(value: Any, kind: Any, name: str) -> Any:
    """A table's cell holds a list or an object as JSON."""
    try:
        decoded = json.loads(value, strict=False) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        decoded = None
    if not isinstance(decoded, kind):
        wanted = "an object" if kind is dict else "a list"
        raise UsageError(f"{name} must be {wanted}, or one as JSON text, not {repr(value)[:60]}")
    return decoded
