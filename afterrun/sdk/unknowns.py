"""Stands in for values that a tool's body would get from outside, and finds them in an answer.

In a dry run, `booking = backend.find(code)` gives an `Unknown`. If the body then returns
`f"Seat {booking['seat']}"` and the environment answered "Seat 14C", that seat is 14C.
"""

import dis
import json
import re
import sys
from collections import Counter
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

Key = tuple[Any, ...]
"""How a value was reached: a name, and then each attribute, item, call or operation."""
Known = dict[Key, Any]
Reach = Literal["outside", "agent", "state", "harmless", "chance"]
"""What calling a value does. `state` is a framework's own, and `chance` is a clock or a draw."""

TOKEN = re.compile(r"<\?(\d+)\?>")
SAME_DATA = "(as data)"
_SPREAD = "**"
_EXACT_FORMAT = re.compile(r"\(format ,?(d|\.[2-9]f)?\)")
_DUMPS = ("model_dump", "model_dump_json", "dict", "to_dict", "_asdict")
_STATE_WRITERS = re.compile(r"a?(put|set|update|delete|pop|clear)(_\w+)?")
_MOST_STEPS = 20_000
_MOST_CHOICES = 60
_LONGEST_MATCHED_TEXT = 100_000


class Stuck(BaseException):
    """A dry run cannot go on. It is no Exception, so that the body's handlers let it pass."""


@dataclass
class Findings:
    """What the dry runs of one call have learned so far, and share."""

    awaited: set[Key] = field(default_factory=set)
    exceptions: list[type[Exception]] = field(default_factory=lambda: [Exception])
    """The classes that the body names, any of which an outside call might raise."""
    drawn: Known = field(default_factory=dict)


class Way:
    """One way through a body, given by a choice at each point where an unknown value decides.

    A test is true (0) or false (1). An outside call returns a value (0), returns None (1) or raises
    one of the known exceptions (2 and up), and at most one call of a way does not return a value.
    """

    def __init__(self, choices: Known, known: Known | None, findings: Findings) -> None:
        self.choices, self.known, self.findings = choices, known, findings
        self.open: list[tuple[Key, int]] = []
        """The points that `choices` did not decide, each with its number of alternatives."""
        self.keys: list[Key] = []
        self.outside_calls = 0
        self.asks_agent = self.guessed_length = False
        self.went_wrong = any(key[-1] == "(ends)" and choice for key, choice in choices.items())
        self.lost: set[str] = set()
        """The framework's own stores that the body writes to."""
        self._counts: Counter[Key] = Counter()
        self._steps = 0

    def step(self) -> None:
        self._steps += 1
        if self._steps > _MOST_STEPS:
            raise Stuck

    def choose(self, key: Key, alternatives: int) -> int:
        self.step()
        if key not in self.choices and (key, alternatives) not in self.open:
            if len(self.open) > _MOST_CHOICES:
                raise Stuck
            self.open.append((key, alternatives))
        return int(self.choices.get(key, 0))

    def numbered(self, key: Key) -> Key:
        """Return a key for the next use of something that may give another value each time."""
        self._counts[key] += 1
        return (*key, f"({self._counts[key]})")

    def value(self, key: Key, reach: Reach, real: Any = None) -> Any:
        """Return the value that the answer showed for a key, or else an Unknown."""
        self.step()
        if self.known and key in self.known:
            return _as_records(self.known[key])
        self.keys.append(key)
        unknown = Unknown(f"<?{len(self.keys) - 1}?>")
        object.__getattribute__(unknown, "__dict__")["parts"] = self, key, reach, real
        return unknown


class Unknown(str):
    """A value that only running the real tool would show.

    It is a string whose text is a token, so that it survives formatting, joining and `json.dumps`.
    """

    def __getattribute__(self, name: str) -> Any:
        if name == "__class__":
            return Unknown
        if name.startswith("__") and name != "__name__":
            raise AttributeError(name)
        return derived(self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        _touch(self, is_write=True)

    def __setitem__(self, item: Any, value: Any) -> None:
        _touch(self, is_write=True)

    def __delitem__(self, item: Any) -> None:
        _touch(self, is_write=True)

    def __getitem__(self, item: Any) -> Any:
        _touch(self)
        return derived(self, item if type(item) in (str, int) else repr(item))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        way, key, reach, real = _parts(self)
        if key[-1] in _DUMPS:
            return way.value((*key[:-1], SAME_DATA), reach)
        if key[-1] == "keys" and _operation_of_caller()[0] in ("DICT_UPDATE", "DICT_MERGE"):
            return [f"{_SPREAD}{way.value((*key[:-1], SAME_DATA), reach)}"]  # as in {**booking}
        is_a_result = any(str(step).startswith("(") for step in key)
        if key[-1] == "get" and is_a_result and args and type(args[0]) is str:
            called = (*key[:-1], args[0])
        else:
            _touch(self, is_write=bool(_STATE_WRITERS.fullmatch(str(key[-1]))))
            called = way.numbered(key)
        way.asks_agent |= reach == "agent"
        shown = (known for known in way.known or () if known[-1] != "(error)")
        is_shown, ending = any(known[: len(called)] == called for known in shown), 0
        if reach == "chance" and real and way.known is not None and not is_shown:
            return way.findings.drawn.setdefault(called, real(*args, **kwargs))
        if reach == "outside" and not is_shown:
            ending = way.choose((*called, "(ends)"), 2 + len(way.findings.exceptions))
        if ending > 1:
            kind = way.findings.exceptions[ending - 2]
            error = kind.__new__(kind)
            error.args = (str(way.value((*called, "(error)"), "harmless")),)
            raise error
        result = None if ending else way.value(called, reach)
        is_awaited = called in way.findings.awaited and type(result) is not Unknown
        return _ready(result) if is_awaited else result

    def __await__(self) -> Generator[None, None, Any]:
        way, key, _, _ = _parts(self)
        way.findings.awaited.add(key)
        return _ready(self).__await__()

    def __bool__(self) -> bool:
        way, key, _, _ = _parts(self)
        return not way.choose((*key, "(is true)"), 2)

    def __contains__(self, item: Any) -> bool:
        _touch(self)
        return bool(derived(self, f"(has {item!r})"))

    def __iter__(self) -> Iterator[Any]:
        _touch(self)
        operation, count = _operation_of_caller()
        if operation != "UNPACK_SEQUENCE":
            _parts(self)[0].guessed_length = True
            count = bool(self)
        return iter([derived(self, at) for at in range(count)])

    def __len__(self) -> int:
        return 1  # Python asks for this as a hint. The body's own `len` gives an Unknown.

    def __hash__(self) -> int:
        raise Stuck

    def __str__(self) -> str:
        return str.__str__(self)

    __repr__ = __str__

    def __format__(self, spec: str) -> str:
        return str(derived(self, f"(format {spec})") if spec else self)

    def __enter__(self) -> Any:
        return derived(self, "(entered)")

    def __exit__(self, *_: object) -> None:
        pass

    async def __aenter__(self) -> Any:
        return derived(self, "(entered)")

    async def __aexit__(self, *_: object) -> None:
        pass


def _operation_of_caller() -> tuple[str, int]:
    """Return the body's instruction that called an Unknown's method, and its argument."""
    caller = sys._getframe(2)
    operation, argument = caller.f_code.co_code[caller.f_lasti : caller.f_lasti + 2]
    return dis.opname[operation], argument


def _operator(name: str) -> Callable[..., Any]:
    def operate(self: Unknown, *others: Any) -> Any:
        if name in ("add", "radd") and type(others[0]) is str:
            return f"{self}{others[0]}" if name == "add" else f"{others[0]}{self}"
        return derived(self, f"({name} {others!r})")

    return operate


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "or", "and"):
    setattr(Unknown, f"__{_name}__", _operator(_name))
    setattr(Unknown, f"__r{_name}__", _operator(f"r{_name}"))
for _name in ("eq", "ne", "lt", "le", "gt", "ge", "neg"):
    setattr(Unknown, f"__{_name}__", _operator(_name))


def derived(unknown: Unknown, step: Any) -> Any:
    """Return what an attribute, an item or an operation gives for an unknown value."""
    way, key, reach, _ = _parts(unknown)
    return way.value(key if step == key[-1] == SAME_DATA else (*key, step), reach)


def _parts(unknown: Unknown) -> tuple[Way, Key, Reach, Any]:
    return object.__getattribute__(unknown, "__dict__")["parts"]  # type: ignore[no-any-return]


def _touch(unknown: Unknown, is_write: bool = False) -> None:
    way, key, reach, _ = _parts(unknown)
    way.outside_calls += reach in ("outside", "state")
    if reach == "state" and is_write:
        way.lost.add(next((step for step in key if step in ("state", "store")), key[0]))


async def _ready(value: Any) -> Any:
    return value


class Record(dict[str, Any]):
    """An object from an answer. The real one may have been a model, so it has attributes too."""

    def __getattr__(self, name: str) -> Any:
        if name in self:
            return self[name]
        if name in _DUMPS:
            return lambda **_: json.dumps(self) if name.endswith("json") else dict(self)
        raise AttributeError(name)


def _as_records(value: Any) -> Any:
    if isinstance(value, dict):
        return Record({key: _as_records(item) for key, item in value.items()})
    return list(map(_as_records, value)) if isinstance(value, list) else value


def decoded(value: Any) -> Any:
    """Return what a text holds as JSON, or else the value as it is."""
    try:
        return json.loads(value) if type(value) is str else value
    except (ValueError, RecursionError):
        return value


def match(pattern: Any, answer: Any, keys: list[Key], found: Known) -> int | None:
    """Return how much of an answer a dry run's JSON result spells out, or None if they differ.

    What the answer has in place of each unknown value is added to `found`.
    """
    if isinstance(pattern, str):
        return _match_text(str(pattern), answer, keys, found)
    answer = decoded(answer)
    if isinstance(pattern, dict) and isinstance(answer, dict):
        pairs = [(pattern[name], answer[name]) for name in pattern if name in answer]
        if len(spread := [name for name in pattern if name.startswith(f"{_SPREAD}<?")]) == 1:
            pairs.append((spread[0].removeprefix(_SPREAD), answer))
        if not pairs and (pattern or answer):
            return None
    elif isinstance(pattern, list) and isinstance(answer, list) and len(pattern) == len(answer):
        pairs = list(zip(pattern, answer, strict=True))
    else:
        return 1 if pattern == answer else None
    scores = [match(*pair, keys, found) for pair in pairs]
    return None if None in scores else 1 + len(pairs) + sum(filter(None, scores))


def _match_text(pattern: str, answer: Any, keys: list[Key], found: Known) -> int | None:
    if whole := TOKEN.fullmatch(pattern):
        key = keys[int(whole[1])]
        found[key] = answer
        if key[-1] == SAME_DATA:
            found[key[:-1]] = (
                answer if isinstance(decoded(answer), int | float) else decoded(answer)
            )
        return 0
    if (data := decoded(pattern)) is not pattern:
        return match(data, decoded(answer) if isinstance(data, str) else answer, keys, found)
    if not isinstance(answer, str) or len(answer) > _LONGEST_MATCHED_TEXT:
        return None
    pieces = TOKEN.split(pattern)
    words, tokens = pieces[::2], pieces[1::2]
    if not tokens:
        return 1 + len(pattern) if pattern.strip() == answer.strip() else None
    # Values are cut out from both ends. One that the two cuts differ on is not shown.
    forwards = _between(words, answer)
    backwards = _between([word[::-1] for word in reversed(words)], answer[::-1])
    if forwards is None or backwards is None:
        return None
    for token, (start, end), other in zip(tokens, forwards, reversed(backwards), strict=True):
        if other == (len(answer) - end, len(answer) - start):
            key, text = keys[int(token)], answer[start:end]
            number = decoded(text.replace(",", ""))
            if _EXACT_FORMAT.fullmatch(str(key[-1])) and type(number) in (int, float):
                found.setdefault(key[:-1], number)
            else:
                found.setdefault(key, _as_printed(text))
    return sum(map(len, words))


def _as_printed(text: str) -> Any:
    """Return the number or constant that prints as this text, or else the text."""
    value = {"None": None, "True": True, "False": False}.get(text, decoded(text))
    return value if isinstance(value, int | float | None) and str(value) == text else text


def _between(words: list[str], text: str) -> list[tuple[int, int]] | None:
    """Return where a text lies between these words, taking each word where it first occurs."""
    first, *middle, last = words
    if not (text.startswith(first) and text[len(first) :].endswith(last)):
        return None
    start, end, parts = len(first), len(text) - len(last), []
    for word in middle:
        if (at := text.find(word, start, end)) < 0:
            return None
        parts.append((start, at))
        start = at + len(word)
    return [*parts, (start, end)]
