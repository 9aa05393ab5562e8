"""Checks a row's messages and tools, and gives them the form that chat templates expect."""

import collections
import contextlib
import json
from typing import Any

from common.rows import BadRow, Row

Message = dict[str, Any]
Messages = list[Message]

_ROLES = "system", "developer", "user", "assistant", "tool"
_TEXTS = "content", "reasoning_content", "reasoning", "thinking"


def read_messages(row: Row, name: str, marks: list[str]) -> Messages:
    """Returns a column of messages, none of which may hold one of the tokenizer's `marks`."""
    if not isinstance(row[name], list) or not row[name]:
        raise BadRow(f"`{name}` must be a list of messages. Received {row[name]!r:.60}.")
    found = []
    for at, given in enumerate(row[name], 1):
        which = f"message {at} of `{name}`"
        if not isinstance(given, dict) or given.get("role") not in _ROLES:
            raise BadRow(f"{which} needs a `role` among {_ROLES}. Received {given!r:.60}.")
        message = {key: value for key, value in given.items() if value is not None}
        if calls := message.pop("tool_calls", None):
            message = {"content": "", **message, "tool_calls": _calls(row, which, calls)}
        if not isinstance(message.get("content"), str):
            raise BadRow(f"{which} needs text as its `content`. Received {given!r:.60}.")
        text = str(message)
        if mark := next((each for each in marks if each in text), None):
            raise BadRow(f"{which} holds {mark}, which the tokenizer would not read as text.")
        found.append(message)
    return found


def read_tools(row: Row) -> Any:
    return _without_padding(_parsed(row.get("tools"), "`tools`"))


def check_rendered(message: Message, text: str) -> None:
    """Refuses an answer if the `text` that the template made of it lacks a part."""
    names = [call.get("function", call)["name"] for call in message.get("tool_calls", ())]
    for name, count in collections.Counter(names).items():
        if text.count(name) < count:
            raise BadRow(f"the chat template leaves out a call of `{name}`.")
    for key in _TEXTS:
        # Templates trim the reasoning and the answer, and may put their own tags around them.
        for part in str(message.get(key, "")).replace("<think>", "</think>").split("</think>"):
            if (line := part.strip().partition("\n")[0].rstrip()) not in text:
                raise BadRow(f"the chat template leaves out {line!r:.60} of an answer's `{key}`.")


def _calls(row: Row, which: str, calls: Any) -> list[Any]:
    found = []
    for given in calls if isinstance(calls, list) else [calls]:
        function = given.get("function", given) if isinstance(given, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise BadRow(f"{which} needs a `name` for each call. Received {given!r:.60}.")
        # OpenAI's format holds them as JSON, which a template would encode a second time.
        arguments = _parsed(function.get("arguments") or {}, f"the arguments in {which}")
        if not isinstance(arguments, dict):
            raise BadRow(f"the arguments in {which} must be an object. Received {arguments!r:.60}.")
        call = _without_padding(given)
        if not isinstance(function.get("arguments"), str):
            nullable = _nullable(row, function["name"])
            arguments = {
                key: value if key in nullable else _without_padding(value)
                for key, value in arguments.items()
                if value is not None or key in nullable
            }
        call.get("function", call)["arguments"] = arguments
        found.append(call)
    return found


def _nullable(row: Row, name: str) -> set[str]:
    """Returns the parameters of a function in which the row's `tools` allow a null."""
    with contextlib.suppress(AttributeError, KeyError, TypeError):  # Tools need not be schemas.
        for function in (each.get("function", each) for each in read_tools(row)):
            if function.get("name") == name:
                schemas = function["parameters"]["properties"]
                return {key for key, each in schemas.items() if _allows_null(each)}
    return set()


def _allows_null(schema: Any) -> bool:
    return "'null'" in str(schema) or "'nullable': True" in str(schema)


def _parsed(value: Any, what: str) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except json.JSONDecodeError as error:
        raise BadRow(f"{what} must be JSON. {error.msg}: column {error.colno}.") from error


def _without_padding(value: Any) -> Any:
    """`datasets` gives each record the keys of all the others, and a template would print them."""
    if isinstance(value, dict):
        meant = {"default"} if "default" in value and _allows_null(value) else ()
        kept = (key for key in value if value[key] is not None or key in meant)
        return {key: _without_padding(value[key]) for key in kept}
    return [*map(_without_padding, value)] if isinstance(value, list) else value
