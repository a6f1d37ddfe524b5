"""What the conversations show outside a text: named values, and words that are nobody's data."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property

from afterrun.model import naming
from afterrun.model.values import Json
from afterrun.replay.simulators.records.learning.evidence import Conversation, ToolUse
from afterrun.replay.simulators.text.formats import TextFormat

FIELD_WORDS = naming.word_set(
    "id name title status state type kind date time created updated due email phone address city "
    "country price amount total balance quantity qty stock currency description summary subject "
    "body notes note owner author assignee priority category tags labels number code location "
    "start end customer user account order item product sku url link seat gate flight room plan "
    "role version size count score rating reference key departure arrival duration project"
)
LINKING_WORDS = naming.word_set(
    "a an the and or of to for from in on at by with as is are was were has have had be been will "
    "it its this that there here your you our we i no not none all per now new currently"
)
_RESULT_WORDS = naming.word_set(
    "found showing result results match matches matching details information info list page more "
    "following assigned added booked placed opened saved sent scheduled registered filed recorded "
    "successfully success confirmation departs arrives costs left available nothing empty record "
    "records items entry entries row rows query search yet any ok field value "
    "property attribute use json yaml csv"
)

_MAX_VALUE_LENGTH = 200
_MAX_RECORDS_PER_VALUE = 20
_MAX_VALUES_PER_WORD = 200
_MAX_RECORDS_PER_RESULT = 50
_FIRST_WORD = re.compile(r"\w++")


@dataclass(frozen=True)
class Sample:
    """A text, or a part of one, with the call that gave it."""

    text: str
    use: ToolUse
    count: int = 0
    """How many items its list has."""
    position: int = 0
    whole: str = ""
    """The text of the record that it is a part of."""


@dataclass(frozen=True)
class Named:
    """The values of one record, or of one call's arguments."""

    values: dict[str, Json]
    is_result: bool
    conversation: Conversation

    @cached_property
    def texts(self) -> dict[str, str]:
        return {name: str(value) for name, value in self.values.items()}


@dataclass
class Known:
    """The named values that the conversations hold."""

    words: set[str] = field(default_factory=set)
    """The words in the names of tools, arguments and fields."""
    blank: set[str] = field(default_factory=set)
    """The names of the fields that were seen to hold an empty text, as opposed to null."""
    numbers: set[str] = field(default_factory=set)
    """The names of the arguments and fields that were seen to hold a whole number."""
    formats: list[TextFormat] = field(default_factory=list)
    """The formats of other tools."""
    by_value: dict[str, list[Named]] = field(default_factory=lambda: defaultdict(list))
    _by_word: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))

    def add_call(self, use: ToolUse) -> None:
        self.words.update(naming.words(use.call.name))
        self.add(use.args, use, is_result=False)
        if use.accepted:
            self.add(use.result, use)

    def add_format(self, form: TextFormat, uses: list[ToolUse]) -> None:
        self.formats.append(form)
        for use in uses:
            with suppress(ValueError):
                self.add(form.read(use.result, use.call.arguments), use)

    def add(self, value: Json, use: ToolUse, is_result: bool = True) -> None:
        for record, _ in zip(_mappings(value), range(_MAX_RECORDS_PER_RESULT), strict=False):
            self.words.update(word for name in record for word in naming.words(name))
            self.blank.update(name for name, one in record.items() if one == "")
            self.numbers.update(name for name, one in record.items() if type(one) is int)
            named = Named(scalars(record), is_result, use.conversation)
            for text in set(named.texts.values()):
                holders = self.by_value[text]
                if not holders and (word := _FIRST_WORD.search(text)):
                    self._by_word[word[0]].append(text)
                if sum(one.is_result == is_result for one in holders) < _MAX_RECORDS_PER_VALUE:
                    holders.append(named)

    def is_wording(self, word: str) -> bool:
        """Return whether a word is so usual in a tool's reply that it cannot be someone's data."""
        bare = word.lower()
        forms = {bare, bare.removesuffix("s"), f"{bare}s"}
        verbs = {bare[:-1], bare[:-2]} if bare.endswith("ed") else set()
        is_named = bool(forms & FIELD_WORDS or (forms | verbs) & self.words)
        return is_named or bare in LINKING_WORDS or bare in _RESULT_WORDS

    def starts_a_value(self, word: str) -> bool:
        """Return whether a word is the first of a known value or is a possessive, as names are."""
        return word in self._by_word or word.endswith(("'s", "\u2019s"))

    def values_in(self, text: str) -> list[str]:
        """Return the known values that stand in a text as whole words."""
        words = dict.fromkeys(_FIRST_WORD.findall(text))
        likely = (v for word in words for v in self._by_word.get(word, [])[:_MAX_VALUES_PER_WORD])
        return [value for value in likely if spans_of(value, text)]

    def best_record(self, values: list[str], use: ToolUse) -> Named | None:
        """Return the known record that shares most of these values, if that is hardly chance."""
        shared: Counter[int] = Counter()
        records = {id(one): one for value in values for one in self.by_value.get(value, [])}
        for key, record in records.items():
            found = {*values} & {*record.texts.values()}
            is_near = record.conversation is use.conversation
            if len(found) > 1 and (is_near or any(map(naming.looks_like_id, found))):
                shared[key] = 4 * len(found) + 2 * record.is_result + is_near
        return records[shared.most_common(1)[0][0]] if shared else None


def scalars(record: dict[str, Json]) -> dict[str, Json]:
    """Return the texts and numbers of a record that could stand in a line."""
    return {
        name: value
        for name, value in record.items()
        if type(value) in (str, int, float) and re.fullmatch(r"[^\W\d]\w*+", name)
        if 0 < len(str(value)) <= _MAX_VALUE_LENGTH
    }


def spans_of(value: str, text: str) -> list[tuple[int, int]]:
    """Return where a value stands in a text, other than inside a longer word, number or code."""
    spans, start = [], text.find(value)
    while start >= 0:
        end = start + len(value)
        before, after = text[max(start - 2, 0) : start], text[end : end + 2]
        if not (re.search(r"\w[-.:/@]?$", before) or re.match(r"[-.:/@]?\w", after)):
            spans.append((start, end))
        start = text.find(value, end)
    return spans


def _mappings(value: Json) -> Iterator[dict[str, Json]]:
    if isinstance(value, dict):
        yield value
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _mappings(item)
