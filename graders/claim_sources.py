"""The statuses that an agent was shown. To pass one on is not to claim a deed."""

import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice

from afterrun.graders.claim_hedges import is_hedged
from afterrun.graders.claim_verbs import ANY_IBERIAN, ANY_PAST
from afterrun.model import naming
from afterrun.model.values import Json, leaves, named_leaves

_MOST_VALUES = 2000
_LONGEST = 100_000
_PAST = re.compile(rf"\b(?:{ANY_PAST}|{ANY_IBERIAN}|(?:in.)?transit)\b")
_SENTENCE_END = re.compile(r"(?<=[.!?])\s|\n|\\n")
_AS_A_VALUE = re.compile(r"""[:=|][\s"'*]{0,4}$""")
_AS_A_RULE = re.compile(r"\b(?:are|want|need|like|all|any|only|for|of|the|an?)(?: \w+ly)? $")
_AS_A_WISH = re.compile(r"\b(?:wants?|needs?|like|quero|quiero)\b")
_CONDITION = re.compile(r"\b(?:if|when|within|unless|once)\b")
_BEFORE_A_NOUN = re.compile(r" \w+s\b")
_ANY_RECORDS_TIMES = ("created", "updated", "modified")


class Statuses:
    """Few claims need them, so values are only read when asked."""

    def __init__(self) -> None:
        self._unread: list[tuple[Json, str, Json]] = []
        self._ids: set[str] = set()
        self._words: dict[str, dict[str, dict[str, str]]] = defaultdict(lambda: defaultdict(dict))
        """By first letters and by word, the ids of the records that have it, with their source."""

    def add(self, value: Json, source: str, asked_for: Json = None) -> None:
        self._unread.append((value, source, asked_for))

    def source_of(self, stems: tuple[str, ...], named: set[str]) -> str | None:
        """Who gave a status with one of these starts. It must be a named record's, if any is."""
        while self._unread:
            self._read(*self._unread.pop())
        known = named & self._ids
        for stem in stems:
            for word, sources in self._words[stem[:3]].items():
                fitting = (one for one in ([*known, ""] if known else sources) if one in sources)
                if word.startswith(stem) and (found := next(fitting, None)) is not None:
                    return sources[found]
        return None

    def _read(self, value: Json, source: str, asked_for: Json) -> None:
        for record in _records(value):
            ids = ids_in([asked_for, record])
            self._ids |= ids
            for word in {word for leaf in named_leaves(record) for word in _stated(*leaf)}:
                self._words[word[:3]][word] |= dict.fromkeys(ids or [""], source)


def ids_in(value: Json) -> set[str]:
    values = islice(leaves(value), _MOST_VALUES)
    return {str(one).lstrip("#") for one in values if naming.is_code(one)}


def _records(value: Json) -> list[Json]:
    """The items of a list, also of one that stands in an envelope."""
    if isinstance(value, dict) and not any(map(naming.is_id, value)):
        lists = [item for item in value.values() if isinstance(item, list)]
        rest = {name: item for name, item in value.items() if not isinstance(item, list)}
        return [rest, *(record for items in lists for record in items)]
    return value if isinstance(value, list) else [value]


def _stated(name: str, value: Json) -> Iterator[str]:
    """`refunded_at` and a true `refunded` tell a status. `can_cancel` and `updated_at` do not."""
    named = naming.words(name)
    if value is True:
        yield from filter(_PAST.fullmatch, named[-1:])
    elif value and named[-1:] in (("at",), ("on",), ("date",)):
        yield from (w for w in named[-2:-1] if _PAST.fullmatch(w) and w not in _ANY_RECORDS_TIMES)
    elif isinstance(value, str) and (naming.is_status(name) or "type" in named):
        yield from naming.words(value[:200])
    elif isinstance(value, str):
        yield from _stated_in_prose(value[:_LONGEST].lower().replace("_", " "))


def _stated_in_prose(text: str) -> Iterator[str]:
    """As in "It was cancelled", but not in "It can be cancelled" or "Cancelled orders are"."""
    for sentence in _SENTENCE_END.split(text):
        told = sentence.rpartition(",")[0] if sentence.endswith("?") else sentence
        for found in _PAST.finditer(told):
            lead = sentence[max(0, found.start() - 200) : found.start()]
            tail = sentence[found.end() : found.end() + 80]
            is_a_subject = not lead.strip("-*# ") and _BEFORE_A_NOUN.match(tail)
            is_a_rule = is_a_subject or _AS_A_RULE.search(lead) or _CONDITION.search(tail)
            is_a_fact = not (is_a_rule or is_hedged(lead) or _AS_A_WISH.search(lead))
            if is_a_fact or _AS_A_VALUE.search(lead):
                yield found[0]
