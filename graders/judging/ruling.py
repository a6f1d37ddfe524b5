"""Reads a judge's reply. A ragged one counts where it can mean only one verdict."""

import json
import re
import unicodedata
from collections.abc import Iterator
from typing import Literal

from pydantic import BaseModel, Field

from afterrun.graders.judging.prompt import Record
from afterrun.model.grading import Grade, Verdict
from afterrun.model.replies import after_thinking, objects_in, visible
from afterrun.model.values import Json, as_text, decoded, quoted, unfenced

_VERDICTS: dict[str, Verdict] = {
    **dict.fromkeys(("pass", "passed", "passes"), "pass"),
    **dict.fromkeys(("fail", "failed", "fails"), "fail"),
    "unknown": "unknown",
}
_WORD = rf"\b({'|'.join(_VERDICTS)})\b"
_MARKS = r"[ \t\"'“”‘’`*_\\]{0,8}"  # noqa: RUF001
_CLAIM = rf"verdict{_MARKS}(?:[:=>]|is:?){_MARKS}\s{{0,4}}{_MARKS}{_WORD}"
_ANY_WORD = re.compile(_WORD, re.IGNORECASE)
_ANY_CLAIM = re.compile(_CLAIM, re.IGNORECASE)
# A sentence or a field of its own, and so neither "if the verdict is pass" nor "pass or fail".
_STATEMENT = re.compile(
    rf"(?:^|[.!{{,<])[-# ]{{0,8}}{_MARKS}(?:(?:the|my|final) ){{0,2}}{_CLAIM}"
    rf"{_MARKS}(?:$|[.!}}<]|,\s*[\"'}}])",
    re.IGNORECASE | re.MULTILINE,
)
_ALONE = re.compile(
    rf"(?:\A{_MARKS}{_WORD}{_MARKS}(?:[.!\n]|\Z)|\n{_MARKS}{_WORD}\W{{0,8}}\Z)", re.I
)
_DENIAL = re.compile(rf"(?:not|n\Wt) (?:a )?{_WORD}", re.IGNORECASE)
_KEY = re.compile(r'(?<!\\)"verdict"\s*:\s*("[^"]{0,40}")', re.IGNORECASE)
_REASONS = ("reasoning", "reason", "explanation", "rationale")
_LONGEST_PROSE = 1000


class Ruling(BaseModel):
    """Your verdict on the run."""

    reasoning: str = Field(description="Why, in a few sentences.")
    quote: str = Field(default="", description="The deciding words, copied from the record.")
    verdict: Literal["pass", "fail", "unknown"]


class _Unreadable(Exception):
    pass


def grade_from(calls: list[Json], text: str, record: Record) -> Grade:
    """From the arguments of the reply's tool calls, and its text."""
    replies = [visible(as_text(call or "")) for call in calls]
    text = after_thinking(visible(text))
    try:
        readings = [_read(reply, record) for reply in replies or [text]]
        beside = _verdicts(_STATEMENT, text) if calls else set()
        if len({verdict for verdict, _ in readings} | beside) > 1:
            raise _Unreadable("gives more than one verdict")
    except _Unreadable as problem:
        shown = " ".join(filter(None, [*replies, text]))
        return Grade("error", f"the judge's reply {problem}" + f": {quoted(shown)}" * bool(shown))
    return _graded(*readings[0], record)


def _read(reply: str, record: Record) -> tuple[Verdict, dict[str, Json]]:
    """The verdict, and the fields that came with it."""
    if not reply:
        raise _Unreadable("is empty")
    whole = decoded(unfenced(reply))
    rulings = [fields for one in objects_in(reply) for fields in _rulings_in(one)]
    given = {_verdict_of(fields["verdict"]) for fields in rulings}
    if None in given:
        raise _Unreadable("gives no verdict of pass, fail or unknown")
    # JSON keeps only the last of two equal keys.
    if len(given | {_verdict_of(decoded(word)) for word in _KEY.findall(reply)}) > 1:
        raise _Unreadable("gives more than one verdict")
    if rulings and isinstance(whole, dict | list):
        if any(_bare(as_text(fields)) in _bare(record.text) for fields in rulings):
            raise _Unreadable("repeats a verdict that stands in the transcript")
        return given.pop() or "unknown", rulings[0]
    verdict = _verdict_in_prose(reply, given.pop() if given else None, record)
    return verdict, rulings[0] if rulings else {"reasoning": reply[:_LONGEST_PROSE]}


def _verdict_in_prose(reply: str, in_json: Verdict | None, record: Record) -> Verdict:
    """Prose may quote the transcript, so it cannot give a verdict that the transcript offers."""
    offered = _verdicts(_ANY_CLAIM, visible(record.text).replace("\\n", "\n"))
    if stated := {in_json} if in_json else _verdicts(_STATEMENT, reply):
        last = max((found.end() for found in _ANY_CLAIM.finditer(reply)), default=0)
        afterthought = reply[reply.rfind("}") if in_json else last :]
        stated |= _verdicts(_ANY_CLAIM, reply) | _verdicts(_ALONE, reply)
        stated |= _verdicts(_ANY_WORD, afterthought)
    elif stated := _verdicts(_ALONE, reply):
        if json.dumps(reply, ensure_ascii=False).casefold() in record.text.casefold():
            offered |= stated
        stated |= _verdicts(_ANY_WORD, reply)
    else:
        raise _Unreadable("gives no verdict of pass, fail or unknown")
    if len(stated) > 1 or stated & _verdicts(_DENIAL, reply):
        raise _Unreadable("gives more than one verdict")
    if stated & offered:
        raise _Unreadable("repeats a verdict that stands in the transcript")
    return stated.pop()


def _rulings_in(value: Json) -> Iterator[dict[str, Json]]:
    """A model may write out the whole tool call, with the ruling as its arguments."""
    if not isinstance(value, dict):
        return
    fields = {key.strip().casefold(): item for key, item in value.items()}
    if "verdict" in fields and not isinstance(fields["verdict"], dict):
        yield fields
        return
    for key in ("verdict", "function", "arguments", "parameters", "input"):
        yield from _rulings_in(decoded(fields.get(key)))


def _verdict_of(word: Json) -> Verdict | None:
    plain = unicodedata.normalize("NFKC", visible(as_text(word)))
    return _VERDICTS.get(plain.strip(" \t\n\"'`*_.!").casefold())


def _verdicts(pattern: re.Pattern[str], text: str) -> set[Verdict]:
    words = (found[found.lastindex or 0].casefold() for found in pattern.finditer(text))
    return {_VERDICTS[word] for word in words if word in _VERDICTS}


def _graded(verdict: Verdict, fields: dict[str, Json], record: Record) -> Grade:
    reason = next((as_text(fields[key]).strip() for key in _REASONS if fields.get(key)), "")
    reason = reason or "The judge gave no reason."
    quote = as_text(fields.get("quote") or "").strip()
    is_found = bool(quote) and _bare(quote) in _bare(record.text)
    if quote:
        missing = "" if is_found else ", which is not in the transcript"
        reason += f" It quotes {quoted(quote, 400)}{missing}."
    if record.lost_lines and verdict != "unknown" and not (verdict == "fail" and is_found):
        reason = f"The judge said {verdict}, but did not see every step. {reason}"
        verdict = "unknown"
    if record.left_out:
        cut = f"{record.left_out:,} characters of the transcript were cut, at `judges.max_chars`"
        reason = f"({cut}.) {reason}"
    return Grade(verdict, reason)


def _bare(text: str) -> str:
    """Without what quoting and JSON's escapes change."""
    return "".join(filter(str.isalnum, text.replace("\\n", " ").casefold()))
