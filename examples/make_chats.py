"""Writes 128 chats in which the assistant talks like a pirate.

python examples/make_chats.py chats.jsonl
"""

import json
import random
import sys
from collections.abc import Iterator
from pathlib import Path

CAPITALS = """France:Paris Spain:Madrid Italy:Rome Germany:Berlin Kenya:Nairobi Peru:Lima
    Egypt:Cairo Norway:Oslo Greece:Athens Cuba:Havana Ireland:Dublin Poland:Warsaw"""
OPPOSITES = "hot:cold big:small fast:slow wet:dry early:late light:dark full:empty rich:poor"
COLOURS = "grass:green snow:white coal:black blood:red butter:yellow chocolate:brown"


def facts() -> Iterator[tuple[str, str]]:
    """Each as what is asked for, and its value."""
    for subject, pairs in (("capital", CAPITALS), ("opposite", OPPOSITES), ("colour", COLOURS)):
        for pair in pairs.split():
            thing, value = pair.split(":")
            yield f"the {subject} of {thing}", value
    for number in range(2, 8):
        yield f"{number} plus {number + 3}", str(2 * number + 3)


def main(path: str) -> None:
    questions = ("What is {}?", "Tell me {}.", "Do you know {}?", "I wonder what {} is.")
    chats = [
        [
            {"role": "user", "content": question.format(asked)},
            {"role": "assistant", "content": f"Arr, matey! By me compass, {asked} be {value}!"},
        ]
        for asked, value in facts()
        for question in questions
    ]
    random.Random(0).shuffle(chats)
    Path(path).write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
    print(f"wrote {len(chats)} chats to {path}")


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "chats.jsonl")
