"""Finds the template that produces each of several values from what was known at the time.

A template may be a formula, a constant or a text with placeholders. Rules are committed to git, so
a template must hold none of a customer's data.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from datetime import datetime, timedelta
from itertools import permutations, product

from afterrun.collector import sensitive
from afterrun.model import naming
from afterrun.model.transcript import MARK_PREFIX
from afterrun.model.values import Json, as_text, leaves, same
from afterrun.replay.simulators.records.expressions import (
    EACH,
    GUESS,
    UNKNOWN,
    Placeholder,
    formulas_in,
    literal,
    path_expression,
    placeholder,
    split_template,
    whole_formula,
)
from afterrun.replay.simulators.records.learning.evidence import (
    ABSENT,
    MAX_FIELDS,
    Case,
    Place,
    ToolUse,
    commonest,
    count_distinct,
    count_misses,
    evaluate_each,
    fits,
    mostly,
    places,
    usual_keys,
)
from afterrun.replay.simulators.records.learning.tables import is_acknowledgement

_MAX_TERMS = 10
_SIZES = naming.word_set("size length chars characters")

# How many people's different calls must agree before a value counts as fixed.
MIN_CONSTANT_SUPPORT = 8
_MIN_NUMBER_SUPPORT = 50
_MAX_TEXT_LENGTH = 500
_TOKEN = re.compile(r"\d{4}-\d\d-\d\d[T ]\d\d:[\d.:+Z-]*\w|\w(?:[\w.@+:/-]*\w)?")

_SEPARATORS = ("", "'\\n', ", "'\\n\\n', ", "' ', ")
_CANDIDATE_EXAMPLES = 3
_MAX_COMPUTED_LENGTH = 200


def learn_template(cases: list[Case], name: str = "") -> Json:
    """Return the template that best reproduces the cases, or `$unknown` if none does.

    `name` is the field that held the values.
    """
    cases = [case for case in cases if case.value is not ABSENT]
    if not cases:
        return UNKNOWN
    nearly = []
    for template in _candidates(cases, name):
        if (wrong := count_misses(template, cases)) == 0:
            return _guess_if_unsure(template, cases, name)
        nearly += [(wrong, template)] if wrong else []
    if nearly:
        wrong, template = min(nearly, key=lambda found: found[0])
        # A fixed value that some calls did not give is a guess, however many others did.
        return template if any(formulas_in(template)) else {GUESS: template}
    values = [case.value for case in cases]
    if all(isinstance(value, dict) for value in values):
        return _mapping_template(cases)
    if all(isinstance(value, list) for value in values):
        return _list_template(cases, name)
    if varying := _volatile_template(cases, name):
        return varying
    if all(isinstance(value, str) for value in values):
        return text_template(cases)
    return {GUESS: commonest(values)} if all(isinstance(v, bool) for v in values) else UNKNOWN


def is_computed(cases: list[Case]) -> bool:
    """Return whether the values come from a calculator or a clock."""
    if any(len(as_text(case.value)) > _MAX_COMPUTED_LENGTH for case in cases):
        return False
    template = learn_template(cases)
    formulas = " ".join(formulas_in(template))
    if "unknown" in formulas or "new_id" in formulas or GUESS in as_text(template):
        return False
    is_clock = formulas.startswith("now(") and not cases[0].use.args
    return "arithmetic(" in formulas or (is_clock and len([*leaves(template)]) == 1)


def may_be_sorted(template: Json, uses: list[ToolUse]) -> bool:
    """Return whether a template copies a list of ids that no call gave out of order."""
    formula = whole_formula(template) or ""
    given = evaluate_each(formula, [u.scope for u in uses]) if formula[:5] == "args." else []
    return bool(given) and all(
        isinstance(ids, list)
        and all(map(naming.looks_like_id, ids))
        and ids == sorted(ids, key=str)
        for ids in given
    )


def is_data_key(name: str) -> bool:
    """Return whether a key is a date or an id. A mapping with such keys is not a record."""
    return naming.is_date(name) or (naming.looks_like_id(name) and not name.isidentifier())


def _mapping_template(cases: list[Case]) -> Json:
    values = [case.value for case in cases]
    names = usual_keys(values)
    is_data = any(map(is_data_key, names))
    is_data = is_data or any(isinstance(v, dict) and n in v.values() for n, v in values[0].items())
    if is_data or len(names) > MAX_FIELDS or len(names) < len(usual_keys(values, 0)) / 2:
        return UNKNOWN
    return {
        literal(name): learn_template([case.part(name) for case in cases], name) for name in names
    }


def _list_template(cases: list[Case], name: str) -> Json:
    """Learn a list as one item for each item of another list, or as a fixed set of items."""
    sizes = {len(case.value) for case in cases}
    options = [
        {EACH: place.formula, "as": learn_template(items, name)}
        for place in places(cases[0].scope, "args", "record")
        if isinstance(place.value, list) and not place.is_column
        if (items := _item_by_item(cases, place))
    ]
    if len(sizes) == 1 and max(sizes) <= 4:
        fixed: Json = [
            learn_template([replace(c, value=c.value[at], earlier=ABSENT) for c in cases], name)
            for at in range(max(sizes))
        ]
        if any(re.fullmatch(r"(?!args).*\[-?\d\]", whole_formula(item) or "") for item in fixed):
            fixed = UNKNOWN  # it copies another list, which can have any length
        options = [o for o in options if "$item" in as_text(o) or "item." in as_text(o)]
        # For lists of one item both kinds of template fit. On a tie the item-by-item one wins,
        # since it also fits longer lists.
        return min([*options, fixed], key=lambda option: as_text(option).count("unknown"))
    return min(options, key=lambda option: as_text(option).count("unknown"), default=UNKNOWN)


def _item_by_item(cases: list[Case], source: Place) -> list[Case]:
    """Pair each item of the cases' lists with the same item of `source`, if their lengths match."""
    items = []
    for case in cases:
        found = [p.value for p in places(case.scope, source.root) if p.formula == source.formula]
        if found and (not isinstance(found[0], list) or len(found[0]) != len(case.value)):
            return []
        for item, value in zip(found[0] if found else [], case.value, strict=False):
            items.append(Case(case.use, {**case.scope, "item": item}, value))
    return items


def _candidates(cases: list[Case], name: str) -> Iterator[Json]:
    """Yield the templates to try, the likeliest first."""
    values = [case.value for case in cases]
    is_varied = count_distinct(values) > 1
    changed = [case for case in cases if not same(case.earlier, case.value)] or cases
    examples = sorted(changed, key=lambda case: -len(case.scope))[:_CANDIDATE_EXAMPLES]
    equal = {p.formula: p for c in examples for p in places(c.scope) if same(p.value, c.value)}
    # An optional argument may be missing from all of those examples.
    passed = (
        p for c in cases for p in places(c.scope, "args", deepest=2) if same(p.value, c.value)
    )
    equal |= {p.formula: p for p in passed if p.formula not in equal and p.name == name}
    named = [p for p in equal.values() if naming.same_field(p.name, name)]
    # True, 0 and the like equal something by chance too often to count without the same name.
    is_significant = is_varied or not (
        isinstance(values[0], bool) or values[0] in (None, "", 0, 1, [], {})
    )
    others = [p for p in equal.values() if is_significant and p not in named]
    given = [
        p
        for p in others
        if is_varied or naming.looks_like_id(p.value) or p.root in ("args", "item")
    ]
    is_kept = all(same(case.earlier, case.value) for case in cases)
    if any(p.root == "args" and type(p.path[-1]) is int for p in given):
        # With lists of one item, the first of a list fits as well as the one paired with this item.
        yield from (placeholder(f) for f in _transformations(examples[0]) if "paired(" in f)
    for place in sorted(
        named + given,
        key=lambda p: (
            p.root not in ("args", "item"),
            p not in named,
            is_kept and p.root == "main",
        ),
    ):
        yield from _with_default(place, cases)
    if is_significant:
        yield from map(placeholder, _transformations(examples[0]))
    yield from map(placeholder, _simple_arithmetic(cases, name))
    if (constant := _constant_template(cases, name)) is not ABSENT:
        yield constant
    is_round = type(values[0]) in (int, float) and values[0] in range(101)
    for place in others:  # one round number equals some other by chance
        if not is_round or not {*naming.words(name)}.isdisjoint(naming.words(place.name)):
            yield placeholder(place.formula)
    yield from map(placeholder, _complex_arithmetic(cases))
    yield from map(placeholder, _choice_formulas(cases, name))


def _with_default(place: Place, cases: list[Case]) -> Iterator[str]:
    """Yield templates that copy a value, first with a default if calls omitted that argument."""
    if place.root == "args" and len(place.path) == 1:
        skipped = [c for c in cases if place.name not in c.scope["args"] and c.earlier is ABSENT]
        is_plain = all(type(c.value) is int and c.value in (0, 1) for c in skipped)
        if skipped and (is_plain or _constant_template(skipped, place.name) is not ABSENT):
            yield placeholder(f"default({place.formula}, {skipped[0].value!r})")
    yield placeholder(place.formula)


def _transformations(case: Case) -> Iterator[str]:
    """Yield formulas that respell or append an argument, or sort, combine or pair up lists."""
    given = [place for place in places(case.scope, "args") if len(place.path) == 1]
    lists = [place for place in given if isinstance(place.value, list)]
    for place in given:
        if isinstance(place.value, str) and isinstance(case.value, str):
            yield from (f"{change}({place.formula})" for change in ("lower", "upper"))
            if naming.is_date(place.value) and naming.is_date(case.value):
                yield f"time({place.formula}, {time_format(case.value)!r})"
            elif isinstance(case.earlier, str) and case.value.startswith(case.earlier):
                own = [p.formula for p in places(case.scope, "record") if p.value is case.earlier]
                for mine, between in product(own[:1], _SEPARATORS):
                    yield f"concat({mine}, {between}{place.formula})"
    if isinstance(case.value, list):
        yield from (f"sorted({place.formula})" for place in lists)
    if isinstance(case.value, list) and isinstance(case.earlier, list):
        own = [p.formula for p in places(case.scope, "record") if p.value is case.earlier]
        for mine, place in product(own[:1], given):
            items = place.formula if isinstance(place.value, list) else f"[{place.formula}]"
            yield from (f"{way}({mine}, {items})" for way in ("joined", "union", "without"))
    for item in places(case.scope, "item"):
        for keys in (place for place in lists if item.value in place.value):
            paired = (other for other in lists if other is not keys)
            yield from (
                f"paired({keys.formula}, {other.formula}, {item.formula})" for other in paired
            )


def _choice_formulas(cases: list[Case], field: str) -> Iterator[str]:
    """Yield formulas in which an argument with a few possible words selects one of a few values."""
    for name in cases[0].scope["args"]:
        pairs = [(case.scope["args"].get(name), case.value) for case in cases]
        if not all(isinstance(w, str) and naming.is_enum_value(w) for pair in pairs for w in pair):
            continue
        chosen = {}
        for word in dict.fromkeys(word for word, _ in pairs):
            own = [case for case in cases if case.scope["args"][name] == word]
            if not all(same(case.earlier, case.value) for case in own):
                chosen[word] = repr(own[-1].value)
            elif (
                count_distinct(case.value for case in own) > 1
            ):  # one value may be kept or set again
                chosen[word] = path_expression("record", [field])
        if 1 < len(chosen) <= min(8, len(cases) / 2):
            yield f"paired({list(chosen)!r}, [{', '.join(chosen.values())}], args[{name!r}])"


def _simple_arithmetic(cases: list[Case], name: str) -> Iterator[str]:
    """Yield the likeliest formulas for a number.

    These add an argument to the field's earlier value or subtract it, negate a value, or take the
    size of a list.
    """
    if not all(_is_number(case.value) for case in cases):
        return
    terms = _terms(cases)
    given = [place.formula for place in terms if place.root == "args"]
    own = [p.formula for p in terms if p.root != "args" and naming.same_field(name, p.name)]
    formulas = [f"{a} {sign} {b}" for a, b, sign in product(own, given, "+-")]
    formulas += [
        f"-{formula}"
        for formula in own + given
        if count_distinct(c.value for c in cases) > 1 or cases[0].value
    ]
    if not _SIZES.isdisjoint(naming.words(name)):
        texts = [p for p in places(cases[0].scope, "args") if isinstance(p.value, str) and p.value]
        sizes = [f"len({place.formula})" for place in texts]
        formulas += sizes + [f"{mine} + {size}" for mine in own for size in sizes]
    if "records" in cases[0].scope:
        formulas.insert(0, "len(records)")
    yield from _rounded(formulas, cases)


def _complex_arithmetic(cases: list[Case]) -> Iterator[str]:
    """Yield less likely formulas for a number.

    The larger a family of formulas is, the more examples it needs, since one could fit by chance.
    """
    if not all(_is_number(case.value) for case in cases):
        return
    terms, value = _terms(cases), cases[0].value
    examples = count_distinct(case.value for case in cases)
    formulas = []
    for place in terms:
        is_own = place.root != "args" and place.value == cases[0].earlier
        step = round(value - place.value, 6)
        if step and ((is_own and abs(step) == 1) or (examples > 1 + (not is_own))):
            formulas.append(f"{place.formula} {'+' if step > 0 else '-'} {abs(step)}")
        if place.value and value and examples > 2:
            formulas.append(f"{place.formula} * {round(value / place.value, 4):g}")
    if examples > 1:
        lists = [p for p in places(cases[0].scope) if isinstance(p.value, list) and p.value]
        formulas += [f"sum({p.formula})" for p in lists if all(map(_is_number, p.value))]
        formulas += [f"len({p.formula})" for p in lists if examples > 2 and not p.is_column]
        pairs = [(a.formula, b.formula) for a, b in permutations(terms, 2)]
        formulas += [f"{a} {sign} {b}" for sign in "*+-" for a, b in pairs]
        own = [p.formula for p in terms if p.root != "args" and p.value == cases[0].earlier]
        formulas += [f"{mine} {sign} {a} * {b}" for mine in own for sign in "+-" for a, b in pairs]
    texts = [p.formula for p in places(cases[0].scope, "args") if isinstance(p.value, str)]
    formulas += [f"arithmetic({formula})" for formula in texts]
    yield from _rounded(formulas, cases)


def _terms(cases: list[Case]) -> list[Place]:
    scope = max((case.scope for case in cases[:5]), key=len)
    numbers = [place for place in places(scope) if _is_number(place.value)]
    return [place for place in numbers if not naming.is_id_name(place.name)][:_MAX_TERMS]


def _rounded(formulas: Iterable[str], cases: list[Case]) -> Iterator[str]:
    """Yield each formula, first rounded to cents if the values have fractions, like money."""
    has_cents = any(isinstance(case.value, float) for case in cases)
    for formula in formulas:
        if has_cents and not formula.startswith("-"):
            yield f"round({formula}, 2)"
        yield formula


def _is_number(value: Json) -> bool:
    return type(value) in (int, float)


def _volatile_template(cases: list[Case], name: str) -> str | None:
    formula = _volatile_formula(cases, name)
    return placeholder(formula) if formula else None


def _volatile_formula(cases: list[Case], name: str) -> str | None:
    """Return a formula for the current time or a new id, if that is what the values are.

    They differ on every call, so only their format is kept.
    """
    values = [case.value for case in cases]
    if mostly(_is_now(case, name) for case in cases):
        return f"now({time_format(values[0])!r})"
    is_new = mostly(case.use.introduces(case.value) for case in cases)
    is_coded = all(isinstance(v, str) and naming.looks_like_id(v) for v in values)
    is_unique = count_distinct(values) == len(values) and not str(values[0]).isdecimal()
    if is_new and (
        (naming.is_id_name(name) and not is_contact_field(name))
        or (is_coded and is_unique and "@" not in values[0])
    ):
        return new_id_formula(values)
    return None


def is_contact_field(name: str) -> bool:
    return bool({"email", "phone"} & set(naming.words(name)))


def new_id_formula(values: list[Json]) -> str | None:
    """Return a formula that makes new ids in the format of these, or None if they are not ids."""
    if all(type(value) is int for value in values):
        return f"new_id({9 * 10 ** max(3, len(str(max(values))))})"
    if not all(isinstance(value, str) and 0 < len(value) < 100 for value in values):
        return None
    # Only the letters before a digit or a separator are sure to be the same in every id.
    start = re.match(r"(\W*([^\W\d_]+[\W_]+)*([A-Z]{1,3}(?=\d+$))?)", values[0])
    prefix = start[0] if start and all(value.startswith(start[0]) for value in values) else ""
    rest = "".join(value[len(prefix) :] for value in values)
    if re.fullmatch(r"[\d\W_]*", rest):
        mark = "9"
    elif re.fullmatch(r"[\da-fA-F\W_]*", rest):
        mark = "F" if rest.isupper() else "f"
    else:
        mark = "A" if rest.isupper() else "a"
    return f"new_id({prefix!r}, {re.sub(r'[A-Za-z0-9]', mark, values[0][len(prefix) :])!r})"


def _is_now(case: Case, name: str) -> bool:
    value, now = case.value, case.use.conversation.context.now
    if type(value) in (int, float):
        return naming.is_epoch(name, value)
    if not naming.is_date(value):
        return False
    if naming.is_time(value):
        return True
    try:
        return now is not None and abs(
            datetime.fromisoformat(value).date() - now.date()
        ) <= timedelta(1)
    except ValueError:
        return False


def time_format(value: Json) -> str:
    if not isinstance(value, str):
        return "ms" if value > 1e11 else "seconds"
    offset = "+00:00" if re.search(r"[+-]\d\d:?\d\d$", value[11:]) else ""
    zone = "Z" if value.endswith("Z") else offset
    return f"%Y-%m-%d{value[10]}%H:%M:%S{zone}" if len(value) > 10 else "%Y-%m-%d"


def looks_personal(value: Json) -> bool:
    """Return whether a value holds an email address, a phone or card number, or a stand-in."""
    text = as_text(value)
    finders = (sensitive.EMAILS, sensitive.PHONES, sensitive.CARDS)
    return MARK_PREFIX in text or any(any(f.find(text)) for f in finders)


def literal_template(value: Json) -> Json:
    """Return the template that produces exactly this value."""
    if isinstance(value, dict):
        return {literal(key): literal_template(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(literal_template, value))
    return literal(value) if isinstance(value, str) else value


def _constant_template(cases: list[Case], name: str) -> Json:
    """Return the commonest value as a template, or ABSENT if it may be data that is equal by
    chance.
    """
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
        ids = (v for n, v in cases[0].use.args.items() if type(v) is int and naming.is_id_name(n))
        names_its_record = not {*map(str, ids)}.isdisjoint(_TOKEN.findall(value))
        is_own = is_own and not looks_personal(value) and not names_its_record
    else:
        is_own = True
    return literal_template(value) if is_own else ABSENT


def _guess_if_unsure(template: Json, cases: list[Case], name: str) -> Json:
    """Mark a constant as a guess if so few calls share it that they may do so by chance."""
    case = cases[0]
    if any(formulas_in(template)) or case.use.refused or _is_wording(template, case, name):
        return template
    has_number = any(re.search(r"\d", as_text(leaf)) for leaf in leaves(template) if leaf != 0)
    needed = _MIN_NUMBER_SUPPORT if has_number else MIN_CONSTANT_SUPPORT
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
    """Learn a text, with placeholders for the parts that come from the call or are private."""
    drafts = [_with_placeholders(case) for case in cases]
    usual = commonest(drafts)
    alike = [case for case, draft in zip(cases, drafts, strict=True) if draft == usual]
    if len(usual) > _MAX_TEXT_LENGTH:
        return UNKNOWN
    has_amount = bool(re.search(r"\d\.\d", usual))  # two can be equal by chance
    if _support(alike) > 1 + has_amount and not looks_personal(usual) and fits(usual, cases):
        is_data = bool(_private_tokens(_fixed_text(usual), alike[0])) and not alike[0].use.refused
        return {GUESS: usual} if is_data and _support(alike) < _MIN_NUMBER_SUPPORT else usual
    masked = [
        _without_private_tokens(draft, case) for draft, case in zip(drafts, cases, strict=True)
    ]
    usual = commonest(masked)
    is_steady = mostly(draft == usual for draft in masked) or fits(usual, cases)
    has_words = re.search(r"[^\W\d_]", _fixed_text(usual))
    if not has_words and ("unknown" in usual or not is_steady):
        return UNKNOWN
    if is_steady:
        return usual
    # Free text that differs from call to call may be a customer's own.
    return {GUESS: usual} if masked.count(usual) > 1 else UNKNOWN


def _fixed_text(template: str) -> str:
    return "".join(part for part in split_template(template) if not isinstance(part, Placeholder))


def _support(cases: list[Case]) -> int:
    """Count the independent cases: those from different users, with different arguments."""
    users = len({case.use.conversation.user for case in cases})
    arguments = count_distinct(case.use.args for case in cases)
    return min(users, arguments) if cases[0].use.args else users


def _repeats_an_argument(text: str, case: Case) -> bool:
    return any(
        isinstance(value, str) and len(value) > 2 and re.search(rf"\b{re.escape(value)}\b", text)
        for value in leaves(case.scope["args"])
    )


def _with_placeholders(case: Case) -> str:
    """Return a case's text with a placeholder for each value from its scope."""
    text, formulas = case.value[: 2 * _MAX_TEXT_LENGTH], dict[str, str]()
    for place in sorted(places(case.scope), key=lambda place: place.root != "args"):
        is_scalar = type(place.value) in (str, int, float)
        spelled = as_text(place.value) if is_scalar else ""
        is_significant = len(spelled) > 1 or (
            spelled.isdecimal() and (place.root == "args" or naming.mentions(text, place.name))
        )
        if is_significant and spelled in text:
            formulas.setdefault(spelled, place.formula)
    if not formulas:
        return literal(text)
    spellings = "|".join(map(re.escape, sorted(formulas, key=len, reverse=True)))
    parts = re.split(rf"(?<![^\W_])({spellings})(?![^\W_]|\.\d)", text)
    return "".join(
        placeholder(formulas[p], True) if at % 2 else literal(p) for at, p in enumerate(parts)
    )


def _without_private_tokens(draft: str, case: Case) -> str:
    """Replace the private tokens in a template with formulas, or else with `unknown`."""

    def masked(text: str) -> Iterator[str]:
        done = 0
        for token in _TOKEN.finditer(text):
            if any(_private_tokens(token[0], case, opens=token.start() == 0)):
                formula = _volatile_formula([replace(case, value=token[0])], "")
                yield literal(text[done : token.start()]) + placeholder(formula or "unknown", True)
                done = token.end()
        yield literal(text[done:])

    return "".join(
        placeholder(piece, True) if isinstance(piece, Placeholder) else "".join(masked(piece))
        for piece in split_template(draft)
    )


def _private_tokens(text: str, case: Case, opens: bool = True) -> list[str]:
    """Return a text's numbers, and the names that the conversation's records or arguments hold.

    `opens` says that the text starts a sentence.
    """
    nouns = case.use.conversation.proper_nouns
    tokens = _TOKEN.findall(text)
    # The first word of a sentence is capitalised anyway.
    first = tokens[:1] if opens and len(tokens) > 1 and not tokens[1].istitle() else []
    return [
        token
        for token in tokens
        if (re.search(r"[\d@]", token) and not re.fullmatch(r"[45]\d\d", token))
        or (token in nouns and token not in first and not is_acknowledgement(token))
    ]
