"""Recognises text that stands where content would be: a sender's mask, or an object's repr.

Only a whole value counts, so an answer that mentions one of these is still an answer.
"""

import re
from typing import Literal

from afterrun.model.values import Json, leaves

Missing = Literal["masked", "object"]

WHOLE_ATTRIBUTES = ("__REDACTED__", "<REDACTED>", "[REDACTED]", "<elided>", "redacted-by-litellm")
"""What senders write in place of a whole attribute when they are told to hide content."""

_LONGEST = 400
_HIDDEN = "redacted|scrubbed|masked|elided|omitted|hidden|filtered|replaced|truncated|removed"
_SUBJECT = "fully|content|message|text|input|output|prompt|response|value|data|tool|result|pii"
_MASK = re.compile(
    rf"""__redacted__ | redacted[-_]by[-_]\w+ | \*+redacted\*+ | (?-i:REDACTED) | \*{{3,}}
    | [<\[(] [ ]? (?:redacted | (?:content[ ])?not[ ](?:captured|recorded|logged)) [ ]? [>\])]
    | [<\[] (?:(?:{_SUBJECT})[ _]){{0,2}} (?:{_HIDDEN})
        (?:(?:[:_]|[ ](?:due[ ]to|by|for|\d|\(|(?:{_SUBJECT})\b))[^<>\[\]]*)? [>\]]
    | [<\[] (?:not[ ]|non-|un)serializable [^<>\[\]]* [>\]] | <not[ ]specified>
    | <\w+:[ ]omitted,[ ]sanitization[ ]failed>""",
    re.IGNORECASE | re.VERBOSE,
)
_OBJECT = re.compile(
    r"""<(?:[\w.<>\[\]]+[ ]object|function|bound[ ]method)[ ](?:\S+[ ])?at[ ]0x[0-9a-fA-F]+>
    | <[\w.]+[ ]object> | \#?<[A-Z][\w:]*[: ][ ]?0x[0-9a-f]+[^<>]*> | <\w*Mock[ ].*id='\d+'>
    | \[(?:Object|Circular|(?:Async)?(?:Generator|Function)(?::[ ]\w+|[ ]\(anonymous\))?)\]
    | <(?:Task|Future)[ ](?:pending|finished|at[ ]0x).*>
    # Langfuse writes only the name of the type.
    | <(?:(?:async_)?generator|coroutine|\w+_iterator
        |(?:[A-Z]\w*)?(?:Stream|Generator|Iterator)(?:Wrapper|Manager|Response|ingResponse)?)>
    | \[object[ ][A-Z]\w*\](?:,?\[object[ ][A-Z]\w*\])*
    | Promise[ ]\{[ ]<pending>[ ]\} | Object[ ]\[(?:Async)?Generator\][ ]\{\}
    | ReadableStream[ ]\{[ ]locked:.*\}
    | (?:[a-z]\w*\.){2,}[A-Z][\w$]*@[0-9a-f]{4,8}  # Java
    | System\.(?:\w+\.)+\w+`\d[+\[]\S*  # .NET
    """,
    re.VERBOSE,
)
_RESPONSE = re.compile(
    r"<\w*Response \[\d{3}[^\]]{0,40}\].{0,200}>"
    r"|(?:ChatCompletion|ModelResponse|Response|Message)(?:Chunk|Stream)?\(id='.*\)"
    r"|(?:AIMessage(?:Chunk)?|(?:Agent)?RunResult(?:Streaming)?|StreamedRunResult)\(\w+=.*\)"
)


def missing_as(value: Json) -> Missing | None:
    if type(value) is not str or len(value) > _LONGEST:
        return None
    value = value.strip()
    if _MASK.fullmatch(value):
        return "masked"
    is_enclosed = value[:2] in ('"<', "[<") and value[-2:] in ('>"', ">]")
    return "object" if _OBJECT.fullmatch(value[1:-1] if is_enclosed else value) else None


def missing_from_message(words: str | None) -> Missing | None:
    """A response's repr is nobody's words, though from a tool it is a result with a status."""
    return missing_as(words) or ("object" if words and _RESPONSE.fullmatch(words) else None)


def wholly_missing(value: Json) -> Missing | None:
    """A record with one masked field is still a record, but `{"result": MASK}` is none."""
    found = None
    for leaf in leaves(value):
        if not (found := missing_as(leaf)):
            break
    return found


def partly_missing(value: Json) -> Missing | None:
    return next(filter(None, map(missing_as, leaves(value))), None)
