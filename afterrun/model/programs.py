"""Recognises calls whose arguments say what to do: SQL, a shell command, code, an HTTP request.

One such call reads and the next one deletes, so what the tool did before says nothing of it.
These patterns only ever withhold a rule. They never prove that a call is harmless.
"""

import re
from collections.abc import Iterator

from afterrun.model import naming
from afterrun.model.values import Json, named_leaves

_HEAD = 2000
_COMMENTS = r"(?:\s|--[^\n]*+\n|/\*[^*]*+\*/|\()*+"
_NAME = r"""[\w."`\[\]]++"""
_WRITING_SQL = (
    rf"(?:insert|replace|merge|upsert)\s+(?:or\s+\w+\s+)?into\s|delete\s+from\s+{_NAME}"
    rf"|update\s+{_NAME}\s+(?:(?:as\s+)?\w+\s+)?set\s|truncate\s+(?:table\s+)?{_NAME}\s*(?:;|$)"
    r"|(?:create|drop|alter)\s+(?:\w+\s+){0,3}(?:table|index|view|schema|database|trigger)\s+"
    rf"(?:if\s|{_NAME}\s*(?:[(;]|$|add\s|drop\s|rename\s|as\s|on\s))"
)
_STATEMENT = re.compile(
    rf"{_COMMENTS}(?:{_WRITING_SQL}"
    rf"|select\s+(?:distinct\s+|top\s+\d+\s+)?(?:\*|{_NAME}\s*(?:[,(;*]|from\s|as\s|$))"
    r"|with\s+(?:recursive\s+)?\w+\s*(?:\(|as\s*\()|pragma\s+\w|show\s+(?:tables|columns)\b"
    r"|(?:query|mutation)\s*\w*\s*[({]|\{\s*\w+\s*[({]"  # GraphQL
    r"|(?:match|merge|create)\s*\(\w*[:)]|db\.\w+[.(]"  # Cypher and MongoDB
    r"|(?:get|post|put|patch|delete)\s+(?:/|https?://))",
    re.IGNORECASE,
)
_WRITES = re.compile(rf"(?:^|;){_COMMENTS}({_WRITING_SQL})", re.IGNORECASE)
_REMOVING = ("delete", "drop", "truncate")
_WRITING_METHODS = ("PUT", "PATCH", "DELETE")
_METHODS = ("GET", "HEAD", "POST", *_WRITING_METHODS)
_HOLDS_A_PROGRAM = naming.word_set("sql command commands cmd argv script cypher comando befehl")
_MAY_HOLD_CODE = naming.word_set("code source program input snippet")
_CODE = re.compile(r"\w\(.*\)|^\s*(?:import|from|def|const|let) \w|\w = \S", re.MULTILINE)
_SELECTORS = naming.word_set("action operation op verb subcommand accion acao aktion")


def holds_a_program(arguments: Json) -> bool:
    return any(
        last in _HOLDS_A_PROGRAM
        or (last in ("method", "verb") and text.upper() in _METHODS)
        or (last in _MAY_HOLD_CODE and _CODE.search(text))
        or text in _METHODS
        or _STATEMENT.match(text)
        for last, text in _texts(arguments)
    )


def holds_a_write(arguments: Json) -> bool:
    """Return whether the program plainly writes, whatever a rule says of its tool."""
    return any(
        _WRITES.search(text) or (last == "method" and text.upper() in _WRITING_METHODS)
        for last, text in _texts(arguments)
    )


def only_deletes(arguments: Json) -> bool:
    """Return whether each plain write in the program is a removal."""
    texts = list(_texts(arguments))
    writes = [found[1] for _, text in texts for found in _WRITES.finditer(text)]
    writes += [text for last, text in texts if last == "method"]
    return bool(writes) and all(one.lower().startswith(_REMOVING) for one in writes)


def chooses_the_operation(argument: str, value: Json) -> bool:
    """Return whether an argument is like `action="list"`, which another call can make "delete"."""
    last = naming.words(argument)[-1:]
    if not isinstance(value, str) or not last:
        return False
    return last[0] in _SELECTORS or (last[0] in ("method", "mode") and naming.has_verb(value))


def _texts(arguments: Json) -> Iterator[tuple[str, str]]:
    """Yield the start of each text, with the last word of the name that it stands under."""
    for name, value in named_leaves(arguments):
        if isinstance(value, str):
            yield "".join(naming.words(name)[-1:]), value[:_HEAD]
