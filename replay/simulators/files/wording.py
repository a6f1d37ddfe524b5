"""Templates of replies: filling them in, recognising them in results, and learning them.

A template is a result with placeholders such as `{path}` in its strings. `{?}` is a part that
cannot be worked out, and makes the answer an estimate.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from afterrun.model.values import Json, as_text, dump_json, leaves, same

Values = Mapping[str, Json]
"""What placeholders stand for, the most telling first. A function is called when it is needed."""

UNKNOWN = "{?}"
LINE_RANGE = re.compile(
    r"\b[Ll]ines (?P<first>\d{1,7})(?:-| to )(?P<last>\d{1,7})(?: of (?P<lines>\d{1,7}))?"
)
_NAMES = (
    "path|target|absolute|absolute_target|relative|base|pattern|old|new|text|entries|files|folders"
    "|name|line|stripped|match|number|count|size|bytes|characters|lines|first|last|diff|patch"
    "|snippet|json"
)
_PLACEHOLDER = re.compile(rf"\{{(\?|{_NAMES})(?::(\d{{1,2}}|widest))?\}}")
_HUNKS = re.compile(r"^@@ -\d.*\n(?:[ +\\@-].*(?:\n|\Z))*", re.MULTILINE)
_NUMBERED_RUN = re.compile(r"(?:^ *\d+(?:\t|→|: | ?\|).*(?:\n|\Z))+", re.MULTILINE)
# What is left of a reply must be the tool's own words, since settings go into git.
_DATA = re.compile(r"""(?<!\w)'[^'\s][^'\n]*'(?!\w)|"[^"\n]+"(?!:)|[\w.~+:-]*[\d@/][\w.@/~+:-]*""")
_CONSTANT = re.compile(
    r"Errno \d+|utf-8|and/or|N/A|@@|</[a-z_-]{1,20}>|[ab]?/|\d levels", re.IGNORECASE
)
_MAX_WORDS = 60
_MAX_CANDIDATES = 12


@dataclass(frozen=True)
class Guess:
    """A value that is not known for sure."""

    value: Json = None


@dataclass
class Sample:
    """A real reply, with the values that it may hold and the texts that it must not keep."""

    reply: Json
    values: Values
    private: list[str] = field(default_factory=list)


def has(template: Json, name: str) -> bool:
    return any(isinstance(leaf, str) and f"{{{name}}}" in leaf for leaf in leaves(template))


def fill(template: Json, values: Values, path: str = "") -> tuple[Json, list[str]]:
    """Return the reply, and the dotted paths of its estimated parts."""
    if isinstance(template, dict | list):
        pairs = template.items() if isinstance(template, dict) else enumerate(template)
        parts = {key: fill(item, values, f"{path}.{key}".lstrip(".")) for key, item in pairs}
        filled = {key: part[0] for key, part in parts.items()}
        unsure = [one for part in parts.values() for one in part[1]]
        return filled if isinstance(template, dict) else list(filled.values()), unsure
    if not isinstance(template, str):
        return template, []
    guessed: list[str] = []

    def value_of(match: re.Match[str]) -> Json:
        value = _resolved(values.get(match[1], Guess()))
        if isinstance(value, Guess):
            guessed[:] = [path]
            return value.value
        return value

    def text_of(match: re.Match[str]) -> str:
        value, width = value_of(match), match[2] or "0"
        text = "?" if value is None else as_text(value)
        if width == "widest":
            return text.rjust(len(str(values.get("last", ""))))
        return text.rjust(int(width), "0" if width[0] == "0" else " ")

    whole = _PLACEHOLDER.fullmatch(template)
    return value_of(whole) if whole else _PLACEHOLDER.sub(text_of, template), guessed


def _resolved(value: Json) -> Json:
    return value() if callable(value) else value


def fits(template: Json, reply: Json) -> bool:
    """Return whether a reply has a template's wording, whatever its values are."""
    return capture(template, reply, "") is not None


def capture(template: Json, reply: Json, name: str) -> list[Json] | None:
    """Return what stands in a reply for one placeholder, or None if the wording differs."""
    if isinstance(template, dict | list):
        if type(reply) is not type(template) or len(reply) != len(template):
            return None
        keys = template if isinstance(template, dict) else range(len(template))
        if isinstance(template, dict) and {*template} != {*reply}:
            return None
        parts = [capture(template[key], reply[key], name) for key in keys]
        return None if None in parts else [one for part in parts for one in part or ()]
    if not isinstance(template, str):
        return [] if same(template, reply) else None
    if whole := _PLACEHOLDER.fullmatch(template):
        return [reply] if whole[1] == name else []
    if not isinstance(reply, str):
        return None
    before, found, after = template.partition(f"{{{name}}}") if name else (template, "", "")
    start = _skip(_literals(before), reply, to_end=not found)
    if start is None or not found:
        return None if start is None else []
    backwards = [piece[::-1] for piece in reversed(_literals(after))]
    end = _skip(backwards, reply[start:][::-1], to_end=False)
    return None if end is None else [reply[start : len(reply) - end]]


def _literals(template: str) -> list[str]:
    return _PLACEHOLDER.split(template)[::3]


def _skip(pieces: list[str], text: str, to_end: bool) -> int | None:
    """Return where the pieces end in a text that starts with them, with anything in between."""
    if not text.startswith(pieces[0]):
        return None
    at = len(pieces[0])
    for piece in pieces[1 : -1 if to_end else None]:
        if (at := text.find(piece, at)) < 0:
            return None
        at += len(piece)
    if to_end:
        is_whole = text[at:].endswith(pieces[-1]) if pieces[1:] else at == len(text)
        return len(text) if is_whole else None
    return at


# Learning


def learn_template(samples: Sequence[Sample]) -> Json:
    """Return the template that gives the most replies, with `{?}` where they still differ."""
    found = {dump_json(t): t for t in map(_template_of, samples[:40])}
    candidates = list(found.values())[:_MAX_CANDIDATES]

    def score(template: Json) -> tuple[int, int]:
        verdicts = [_gives(template, sample) for sample in samples]
        return -verdicts.count(False), verdicts.count(True)

    best = max(candidates, key=score)
    missed = [sample for sample in samples if _gives(best, sample) is False]
    for sample in missed if len(missed) * 20 > len(samples) else ():
        best = _in_common(best, _template_of(sample))
    return best


def _gives(template: Json, sample: Sample) -> bool | None:
    """Return whether a template gives a reply, or None if it fits but holds an estimate."""
    reply, unsure = fill(template, sample.values)
    if not unsure:
        return same(reply, sample.reply)
    return None if fits(template, sample.reply) else False


def _template_of(sample: Sample) -> Json:
    values = {name: _resolved(value) for name, value in sample.values.items()}
    known = {name: v for name, v in values.items() if not isinstance(v, Guess) and v != ""}
    return _mapped(sample.reply, lambda leaf: _abstracted(leaf, known, values, sample.private))


def _mapped(value: Json, change: Callable[[Json], Json]) -> Json:
    if isinstance(value, dict):
        if all(re.fullmatch(r"[^\W\d][\w ]{0,40}", key) for key in value):
            return {key: _mapped(item, change) for key, item in value.items()}
        return UNKNOWN  # its keys are data
    if isinstance(value, list):
        return [_mapped(item, change) for item in value] if len(value) < 2 else UNKNOWN
    return change(value)


def _abstracted(leaf: Json, known: Values, values: Values, private: list[str]) -> Json:
    if leaf is None or isinstance(leaf, bool) or leaf == "":
        return leaf
    if name := next((name for name, value in known.items() if same(value, leaf)), None):
        return f"{{{name}}}"
    if not isinstance(leaf, str):
        return UNKNOWN
    leaf = _NUMBERED_RUN.sub("{snippet}", leaf)
    for name, role in (("absolute", "path"), ("absolute_target", "target")):
        if isinstance(values.get(name), Guess) and role in known:
            leaf = re.sub(
                rf"(?<![\w.])/[\w./-]{{1,200}}/{re.escape(known[role])}", f"{{{name}}}", leaf
            )
    if "first" in known and (said := LINE_RANGE.search(leaf)):
        for name in (name for name in ("lines", "last", "first") if said[name]):
            leaf = f"{leaf[: said.start(name)]}{{{name}}}{leaf[said.end(name) :]}"
    if "Index: " in leaf:  # jsdiff's heading, which tells the two apart in a short file
        known = {name: value for name, value in known.items() if name != "diff"}
    longest_first = sorted(known.items(), key=lambda pair: -len(as_text(pair[1])))
    for name, value in longest_first:
        if isinstance(value, str | int) and str(value) in leaf and value != f"{{{name}}}":
            leaf = _in_literals(leaf, _occurrence(name, value), f"{{{name}}}")
    is_unread = isinstance(values.get("patch"), Guess)
    leaf = _HUNKS.sub("{patch}" if is_unread else UNKNOWN, leaf)
    return _without_data(leaf, private)


def _occurrence(name: str, value: str | int) -> re.Pattern[str]:
    text = re.escape(str(value))
    if isinstance(value, int):
        return re.compile(rf"(?<![\w.:-])(?<!Errno ){text}(?![\d:-]|\.\d)")
    if "\n" in value:
        return re.compile(text)
    if name in ("old", "new", "text", "pattern") and len(value) < 12 and value.isalnum():
        return re.compile(rf"""(?<=['"`]){text}(?=['"`])|(?<=[:\n]\s){text}$""")
    start = r"(?:(?<![\w./-])|(?<=\s[ab]/))" if value != "." else r"""(?:^|(?<=[\s'"`]))"""
    return re.compile(rf"{start}{text}(?![\w-]|[./]\w)")


def _in_literals(template: str, pattern: re.Pattern[str], put: Json) -> str:
    """Replace a pattern in the parts of a template that are not placeholders."""
    parts, at = [], 0
    for match in _PLACEHOLDER.finditer(template):
        parts += [pattern.sub(put, template[at : match.start()]), match[0]]
        at = match.end()
    return "".join([*parts, pattern.sub(put, template[at:])])


def _without_data(template: str, private: list[str]) -> str:
    def hidden(match: re.Match[str]) -> str:
        nearby = _CONSTANT.finditer(match.string, max(match.start() - 6, 0), match.end() + 7)
        if any(one.start() <= match.start() and one.end() >= match.end() for one in nearby):
            return match[0]
        if match[0][0] in "'\"":
            return f"{match[0][0]}{UNKNOWN}{match[0][0]}"
        return UNKNOWN + match[0][len(match[0].rstrip(".:")) :]

    own = "\n".join(_literals(template))
    lines = {line.strip() for text in private for line in text.splitlines()}
    for line in sorted((one for one in lines if len(one) > 7 and one in own), key=len)[::-1]:
        template = _in_literals(template, re.compile(re.escape(line)), UNKNOWN)
    # A capitalised word inside a sentence may be a name from the file or the call.
    for word in set(re.findall(r"(?<=\w )[A-Z][a-z]+", own[: 20 * _MAX_WORDS])):
        if any(word in text for text in private):
            template = _in_literals(template, re.compile(rf"\b{word}\b"), UNKNOWN)
    if len(own.split()) > _MAX_WORDS or len(own) > 20 * _MAX_WORDS:
        kept = [f"{{{name}}}" for name in ("text", "entries") if has(template, name)]
        first, *rest = template.splitlines()
        is_short = rest and len(first) < 200 and not kept
        template = f"{first}\n{UNKNOWN}" if is_short else "\n".join([*kept, UNKNOWN])
    template = _in_literals(template, _DATA, hidden)
    return re.sub(r"\{\?\}(?:\s*\{\?\})+", UNKNOWN, template)


def _in_common(one: Json, other: Json) -> Json:
    """Return a template that both fit: their common start and end, with `{?}` between."""
    if same(one, other):
        return one
    if isinstance(one, dict) and isinstance(other, dict):
        return {key: _in_common(item, other.get(key)) for key, item in one.items()}
    if not isinstance(one, str) or not isinstance(other, str):
        return UNKNOWN
    left, right = (re.findall(r"\{[\w?:]+\}|\w+|\W", text) for text in (one, other))
    start = _common_length(left, right)
    end = _common_length(left[start:][::-1], right[start:][::-1])
    merged = "".join([*left[:start], UNKNOWN, *left[len(left) - end :]])
    return re.sub(r"(?:\{\?\})+", UNKNOWN, merged)


def _common_length(left: list[str], right: list[str]) -> int:
    pairs = enumerate(zip(left, right, strict=False))
    return next((at for at, (a, b) in pairs if a != b), min(len(left), len(right)))
