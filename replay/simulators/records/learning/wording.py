"""Constants and texts for a rule. It goes into git, so it must hold nothing of a customer's."""

import re
from collections.abc import Iterator
from dataclasses import replace

from afterrun.collector import sensitive
from afterrun.model import naming
from afterrun.model.transcript import MARK_PREFIX
from afterrun.model.values import Json, as_text, leaves, same
from afterrun.replay.simulators.records.expressions import (
    GUESS,
    UNKNOWN,
    Placeholder,
    formulas_in,
    literal,
    placeholder,
    split_template,
)
from afterrun.replay.simulators.records.learning.cases import ABSENT, Case, fits, places
from afterrun.replay.simulators.records.learning.evidence import commonest, distinct, mostly
from afterrun.replay.simulators.records.learning.shapes import is_acknowledgement
from afterrun.replay.simulators.records.learning.volatile import formula_of

# How many people's different calls must agree before a value counts as fixed.
ENOUGH_FOR_A_CONSTANT = 8
ENOUGH_FOR_A_NUMBER = 50
_LONGEST = 500
_TOKEN = re.compile(r"\d{4}-\d\d-\d\d[T ]\d\d:[\d.:+Z-]*\w|\w(?:[\w.@+:/-]*\w)?")


def looks_personal(value: Json) -> bool:
    text = as_text(value)
    finders = (sensitive.EMAILS, sensitive.PHONES, sensitive.CARDS)
    return MARK_PREFIX in text or any(any(f.find(text)) for f in finders)


def escaped(value: Json) -> Json:
    """The template that gives just this value."""
    if isinstance(value, dict):
        return {literal(key): escaped(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(escaped, value))
    return literal(value) if isinstance(value, str) else value


def constant_of(cases: list[Case], name: str) -> Json:
    """ABSENT unless the value is the tool's own, and not just the same by chance."""
    value = commonest([case.value for case in cases])
    agreeing = [case for case in cases if same(case.value, value)]
    support = _support(agreeing)
    if isinstance(value, dict | list):
        is_own = not value
    elif type(value) in (int, float):
        is_own = support > 2 or is_acknowledgement(value) or (value == 0 and support > 1)
    elif isinstance(value, str):
        is_plain = not any(_private_tokens(value, cases[0]))
        is_plain = is_plain and not _repeats_an_argument(value, cases[0])
        is_own = (
            (naming.is_status(name) and naming.is_enum_value(value))
            or is_plain
            or (
                support > 1 + naming.looks_like_id(value)
                and not naming.is_id_name(name)
                and not naming.is_time(value)
            )
        )
        is_own = is_own and not looks_personal(value)
    else:
        is_own = True
    return escaped(value) if is_own else ABSENT


def hedged(template: Json, cases: list[Case], name: str) -> Json:
    """Return a fixed value as a guess, if a few calls may have shared it by chance."""
    case = cases[0]
    if any(formulas_in(template)) or case.use.refused or _is_wording(template, case, name):
        return template
    has_number = any(re.search(r"\d", as_text(leaf)) for leaf in leaves(template) if leaf != 0)
    needed = ENOUGH_FOR_A_NUMBER if has_number else ENOUGH_FOR_A_CONSTANT
    return template if _support(cases) >= needed else {GUESS: template}


def _is_wording(value: Json, case: Case, name: str) -> bool:
    """Return whether a value is how the tool says what it did, as opposed to data."""
    is_flag = isinstance(value, bool) and (
        is_acknowledgement(name)
        or case.earlier is (not value)
        or "more" in naming.words(name)
        or (value and name.lower()[:4] in case.use.call.name.lower())
    )
    is_text = isinstance(value, str) and not re.search(r"\d", value)
    is_named = is_text and value.lower()[:5] in case.use.call.name.lower()
    is_message = is_text and (naming.is_prose(value) or name.lower() in ("", "message", "result"))
    is_status = naming.is_status(name) and (
        naming.is_enum_value(value) or is_acknowledgement(value)
    )
    is_done = isinstance(value, str) and is_acknowledgement(value) and is_text
    return value in (None, [], {}) or is_flag or is_named or is_message or is_status or is_done


def text_template(cases: list[Case]) -> Json:
    """Of texts."""
    drafts = [_generalised(case) for case in cases]
    usual = commonest(drafts)
    alike = [case for case, draft in zip(cases, drafts, strict=True) if draft == usual]
    if len(usual) > _LONGEST:
        return UNKNOWN
    has_amount = bool(re.search(r"\d\.\d", usual))  # two can be equal by chance
    if _support(alike) > 1 + has_amount and not looks_personal(usual) and fits(usual, cases):
        own = "".join(
            piece for piece in split_template(usual) if not isinstance(piece, Placeholder)
        )
        is_data = bool(_private_tokens(own, alike[0])) and not alike[0].use.refused
        return {GUESS: usual} if is_data and _support(alike) < ENOUGH_FOR_A_NUMBER else usual
    masked = [_masked(draft, case) for draft, case in zip(drafts, cases, strict=True)]
    usual = commonest(masked)
    is_steady = mostly(draft == usual for draft in masked) or fits(usual, cases)
    has_words = re.search(
        r"[^\W\d_]", "".join(p for p in split_template(usual) if not isinstance(p, Placeholder))
    )
    if not has_words and ("unknown" in usual or not is_steady):
        return UNKNOWN
    if is_steady:
        return usual
    # Free text that differs from call to call may be a customer's own.
    return {GUESS: usual} if masked.count(usual) > 1 else UNKNOWN


def _support(cases: list[Case]) -> int:
    """How many different people's different calls agree."""
    askers = len({case.use.conversation.asker for case in cases})
    arguments = distinct(case.use.args for case in cases)
    return min(askers, arguments) if cases[0].use.args else askers


def _repeats_an_argument(text: str, case: Case) -> bool:
    return any(
        isinstance(value, str) and len(value) > 2 and re.search(rf"\b{re.escape(value)}\b", text)
        for value in leaves(case.scope["args"])
    )


def _generalised(case: Case) -> str:
    text, formulas = case.value[: 2 * _LONGEST], dict[str, str]()
    for place in sorted(places(case.scope), key=lambda place: place.root != "args"):
        is_scalar = type(place.value) in (str, int, float)
        spelled = as_text(place.value) if is_scalar else ""
        is_telling = len(spelled) > 1 or (
            spelled.isdecimal() and (place.root == "args" or naming.mentions(text, place.name))
        )
        if is_telling and spelled in text:
            formulas.setdefault(spelled, place.formula)
    if not formulas:
        return literal(text)
    spellings = "|".join(map(re.escape, sorted(formulas, key=len, reverse=True)))
    parts = re.split(rf"(?<![^\W_])({spellings})(?![^\W_]|\.\d)", text)
    return "".join(
        placeholder(formulas[p], True) if at % 2 else literal(p) for at, p in enumerate(parts)
    )


def _masked(draft: str, case: Case) -> str:
    def masked(text: str) -> Iterator[str]:
        done = 0
        for token in _TOKEN.finditer(text):
            if any(_private_tokens(token[0], case, opens=token.start() == 0)):
                formula = formula_of([replace(case, value=token[0])], "")
                yield literal(text[done : token.start()]) + placeholder(formula or "unknown", True)
                done = token.end()
        yield literal(text[done:])

    return "".join(
        placeholder(piece, True) if isinstance(piece, Placeholder) else "".join(masked(piece))
        for piece in split_template(draft)
    )


def _private_tokens(text: str, case: Case, opens: bool = True) -> list[str]:
    """Numbers, and names that the conversation's records or arguments hold."""
    nouns = case.use.conversation.proper_nouns
    tokens = _TOKEN.findall(text)
    # A sentence's first word has its capital anyway.
    first = tokens[:1] if opens and len(tokens) > 1 and not tokens[1].istitle() else []
    return [
        token
        for token in tokens
        if (re.search(r"[\d@]", token) and not re.fullmatch(r"[45]\d\d", token))
        or (token in nouns and token not in first and not is_acknowledgement(token))
    ]
