"""Reads and rebuilds LangGraph's Command, with which a tool updates its graph's state.

A Command holds the tool's words for the model in a ToolMessage, beside its other updates. Some
traces record only those words, and others the whole Command.
"""

import ast
from typing import Any

from .functions import lineage
from .results import as_text
from .stand_ins import Made, NotKnown, as_real


def update_of(command: Made) -> dict[str, Any]:
    """Return what a dry run's Command sets, apart from the tool's own message."""
    update = command._fields.get("update") or {}
    if not isinstance(update, dict):
        return {"state": update}
    return {name: value for name, value in update.items() if _tool_message(value) is None}


def words_of(command: Made) -> Any:
    """Return the content of the tool's message in a dry run's Command, or None."""
    update = command._fields.get("update")
    found = map(_tool_message, update.values() if isinstance(update, dict) else ())
    return next((message.get("content") for message in found if message is not None), None)


def command_from(made: Made, state: dict[str, Any], words: Any, originals: dict[int, Any]) -> Any:
    """Return a real Command with this state and these words, or raise NotKnown."""
    update = made._fields.get("update") or {}
    if not isinstance(update, dict):
        raise NotKnown
    messages = {}
    for name, value in update.items():
        if (message := _tool_message(value)) is not None:
            message["content"] = as_text(words)
            message.pop("artifact", None)
            messages[name] = as_real(value, originals)
    others = {name: value for name, value in made._fields.items() if name != "update"}
    return made._kind(update=(state | messages) or None, **as_real(others, originals))


def described_command(answer: Any) -> tuple[dict[str, Any], Any]:
    """Return the state and the words in an answer, which may describe a whole Command."""
    described = _parsed(answer) if str(answer).startswith("Command(") else answer
    is_command = isinstance(described, dict) and (described is not answer or "goto" in described)
    if not is_command:
        return {}, answer
    state, words = described.get("update"), None
    state = state if isinstance(state, dict) else {}
    for value in state.values():
        last = value[-1] if isinstance(value, list) and value else None
        if isinstance(last, dict):
            fields = last.get("data") or last.get("kwargs") or last
            if isinstance(fields, dict) and "tool_call_id" in fields:
                words = fields.get("content")
    return state, words


def _tool_message(value: Any) -> dict[str, Any] | None:
    """Return the fields of the last ToolMessage in a list of messages, if the value is one."""
    for item in reversed(value if isinstance(value, list) else [value]):
        if type(item) is Made and ("langchain_core", "ToolMessage") in lineage(item._kind):
            return item._fields  # type: ignore[no-any-return]
        if type(item) is dict and "tool_call_id" in item:
            return item
    return None


def _parsed(text: str) -> Any:
    """Return the data in a Command's repr, with each object as its keyword arguments."""

    def data(node: ast.expr | None) -> Any:
        match node:
            case ast.Call(_, _, keywords):
                return {word.arg: data(word.value) for word in keywords}
            case ast.Dict(keys, values):
                return {str(data(k)): data(v) for k, v in zip(keys, values, strict=True)}
            case ast.List(items) | ast.Tuple(items):
                return list(map(data, items))
        return ast.literal_eval(node) if node else None

    try:
        return data(ast.parse(text, mode="eval").body)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return text
