"""Quoting the first line of a message inside another, with its options kept."""

from gradscope.base.messages import Message, as_message


def seen_and_advice(text: str) -> tuple[Message, Message]:
    """An error's first line says what was seen, and the others what to do."""
    parts = as_message(text).parts
    for number, part in enumerate(parts):
        if isinstance(part, str) and "\n" in part:
            last, _, first = part.partition("\n")
            return Message.of([*parts[:number], last]), Message.of([first, *parts[number + 1 :]])
    return as_message(text), Message()


def as_clause(text: str) -> Message:
    """What was seen, without its full stop."""
    *parts, last = seen_and_advice(text)[0].parts
    return Message.of([*parts, last.rstrip(".") if isinstance(last, str) else last])
