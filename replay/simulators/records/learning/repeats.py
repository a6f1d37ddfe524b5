"""What a call that was made twice shows, whatever the form of its results."""

import re
from collections import Counter, defaultdict

from afterrun.model import naming
from afterrun.model.values import as_text, dump_json, leaves
from afterrun.replay.simulators.records.learning.evidence import Evidence, Use, mostly

_TIME = re.compile(r"\d{4}-\d\d-\d\d[T ]\d\d:[\d.:+Z-]+")
_FARTHEST = 20


class Repeats:
    def __init__(self, evidence: Evidence) -> None:
        self._evidence = evidence
        self._quiet: Counter[str] = Counter()
        """How often a repeated call answered the same, with this tool called in between."""
        self._blamed: Counter[str] = Counter()
        """How often it did not, and no other tool in between can have been the cause."""
        for conversation in evidence.conversations:
            latest: dict[str, Use] = {}
            for use in (use for use in conversation.uses if use.accepted):
                asked = dump_json([use.call.name, use.args])
                if (first := latest.get(asked)) and use.at - first.at <= _FARTHEST:
                    self._compare(first, use)
                latest[asked] = use

    def _compare(self, first: Use, again: Use) -> None:
        between = first.conversation.uses[first.at + 1 : again.at]
        tools = {use.call.name for use in between if not use.refused} - {first.call.name}
        if _timeless(first) == _timeless(again):
            self._quiet.update(tools or [first.call.name])
        elif not tools and _is_used_up(first, again):
            self._blamed[first.call.name] += 1
        elif len(tools) == 1:
            self._blamed.update(tools)
        elif len(unnamed := [t for t in tools if not naming.suggests_read_only(t)]) == 1:
            self._blamed.update(unnamed)

    def suspects(self, tool: str) -> bool:
        """Return whether other tools' answers changed across its calls more than by chance."""
        blamed = self._blamed[tool]
        return blamed > self._quiet[tool] and 10 * blamed > len(self._evidence.uses[tool])

    def is_steady(self, tool: str) -> bool:
        """Return whether it tells something new, and tells it again or is acted on.

        A write that is made twice also answers the same, but in one set of words for all calls.
        """
        uses = self._evidence.accepted(tool)
        answers: dict[str, list[str]] = defaultdict(list)
        for use in uses:
            answers[dump_json(use.args)].append(_timeless(use))
        is_repeated = mostly((len({*r}) < len(r) for r in answers.values() if len(r) > 1), 0.5)
        wordings = set(map(_own_words, uses))
        is_telling = len(wordings) > 1 if len(answers) > 1 else not uses[0].args
        if mostly(map(_shows_what_it_was_given, uses), 0.5):
            return False
        return (is_telling and is_repeated) or 2 * sum(map(_is_acted_on, uses)) > len(uses)


def _timeless(use: Use) -> str:
    return _TIME.sub("", as_text(use.result))


def _is_used_up(first: Use, again: Use) -> bool:
    """Return whether a second call got nothing, or another record, as from a queue."""
    one, other = first.result, again.result
    if isinstance(one, dict) and isinstance(other, dict) and other:
        own = next((name for name in one if naming.is_id_name(name)), "")
        return one.get(own) != other.get(own) and "request" not in naming.words(own)
    return bool(one) and not other


def _shows_what_it_was_given(use: Use) -> bool:
    """Return whether the reply holds several of the call's texts, as what it stored would."""
    reply = " ".join(re.findall(r"\w+", as_text(use.result)))
    given = (" ".join(re.findall(r"\w+", value)) for value in use.values)
    return sum(bool(text) and text in reply for text in given) > 1


def _own_words(use: Use) -> frozenset[str]:
    said = set(re.findall(r"[^\W\d]+", " ".join(use.values)))
    return frozenset(re.findall(r"[^\W\d]+", as_text(use.result))) - said


def _is_acted_on(use: Use) -> bool:
    """Return whether it listed things, and a later call of another tool took one of them."""
    if not isinstance(use.result, list):
        return False
    shown = {
        as_text(leaf) for leaf in leaves(use.result) if naming.looks_like_id(leaf)
    } - use.values
    later = use.conversation.uses[use.at + 1 : use.at + _FARTHEST]
    return any(o.call.name != use.call.name and o.accepted and o.values & shown for o in later)
