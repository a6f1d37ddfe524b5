"""What the calls of a conversation show of a deed that the agent claims."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property, lru_cache

from afterrun.errors import Unknown
from afterrun.graders.claim_phrases import Claim
from afterrun.graders.claim_requests import Asked
from afterrun.graders.claim_sources import Statuses, ids_in
from afterrun.graders.claim_verbs import can_do, deed_stems, is_named_like, kind_of, status_stems
from afterrun.graders.trajectory import shown
from afterrun.model import naming
from afterrun.model import result_words as vocabulary
from afterrun.model.grading import Episode
from afterrun.model.handoffs import is_handoff
from afterrun.model.programs import holds_a_program, holds_a_write, only_deletes
from afterrun.model.refusals import own_words, status_of
from afterrun.model.result_texts import is_sentence
from afterrun.model.transcript import ToolCall
from afterrun.model.values import Json, as_text, leaves, quoted

_LISTING = naming.word_set("list search")
_NUMBER = re.compile(r"\d{1,18}")
_NEW_VALUE = re.compile(r"(?<!\d) to [$€£]?(\d{1,18})(?![\d,])")
_MONEY = re.compile(r"[$€£](\d{1,18})(?:\.00)?(?![\d,]|\.\d)")
_TRUE_FLAG = re.compile(r'"(\w{1,40}ed)": true')
_NO_ROW = re.compile(r"(?:\w+ed )?0 (?:rows?|records?)\b|(?:UPDATE|DELETE) 0$", re.IGNORECASE)
_ROW_COUNT = re.compile(
    r"(?:rows?|n)?(?:affected|modified|deleted|updated)(?:rows|count)?|rowcount"
)


class _Words:
    """The words in some values. Few claims need them, so values are only read when asked."""

    def __init__(self) -> None:
        self._unread: list[Json] = []
        self._by_start: dict[str, set[str]] = defaultdict(set)

    def add(self, value: Json) -> None:
        self._unread.append(value)

    def has(self, stems: tuple[str, ...]) -> bool:
        while self._unread:
            for word in _words_shown(self._unread.pop()):
                self._by_start[word[:3]].add(word)
        return any(word.startswith(stem) for stem in stems for word in self._by_start[stem[:3]])


@dataclass
class _Accepted:
    call: ToolCall

    @cached_property
    def shown(self) -> str:
        return shown(self.call)

    @cached_property
    def moves_money(self) -> bool:
        """A change that takes a means of payment settles the difference in price."""
        return any("payment" in naming.words(name) for name in self.call.named_arguments)

    @cached_property
    def forms(self) -> set[str]:
        return set(map(_form, ids_in(self.call.arguments)))


@dataclass
class _Tool:
    """The calls of one tool so far, summed up so that a long run stays cheap."""

    name: str
    accepted: _Accepted | None = None
    writing: _Accepted | None = None
    """The last accepted call whose own arguments or reply show that it wrote."""
    unclear: bool = False
    refused: bool = False
    """Its last call that may write was refused."""
    runs_programs: bool = False
    in_history: bool = False
    only_deleted: bool = True
    """Each of its writes, if any, was a program that removes, such as a DELETE."""
    words: _Words = field(default_factory=_Words)
    """Of the arguments and results of its accepted calls."""

    def speaks_of(self, verb: str) -> bool:
        return self.words.has(deed_stems(verb))


class Deeds:
    def __init__(self, episode: Episode) -> None:
        self._episode = episode
        self._tools: dict[str, _Tool] = {}
        """The latest tool comes last."""
        self._handoff: ToolCall | None = None
        self._shown = Statuses()
        self._written_ids: set[str] = set()
        self._refused_ids: set[str] = set()
        self._unread_writes: list[Json] = []
        self._numbers: set[int] = set()
        for call in episode.history_calls:
            self.add(call)
        for tool in self._tools.values():
            tool.in_history = True

    def add(self, call: ToolCall) -> None:
        status = status_of(call)
        if is_handoff(call) and status != "refused":
            self._handoff = call
            return
        tool = self._tools.pop(call.name, _Tool(call.name))
        self._tools[call.name] = tool
        tool.runs_programs = tool.runs_programs or holds_a_program(call.arguments)
        asks = tool.runs_programs and asks_to_write(call)
        writes = asks or _is_named_for_more_than_reading(call.name)
        if status == "unclear":
            tool.unclear = True
        elif status == "refused":
            tool.refused |= writes
            self._refused_ids |= ids_in(call.arguments) if writes else set()
            self._shown.add(own_words(call).partition("already")[2], call.name, call.arguments)
        elif not _touched_no_row(call) and not _is_a_dry_run(call):
            tool.accepted = _Accepted(call)
            self._shown.add(call.result, call.name, call.arguments)
            whole = [call.arguments, call.result]
            tool.words.add(whole if writes else _status_in(call.result))
            if writes:
                tool.refused = False
                if asks or _confirms_a_write(call):
                    tool.only_deleted = tool.only_deleted and only_deletes(call.arguments)
                    tool.writing = tool.accepted
                self._written_ids |= ids_in(whole)
                self._unread_writes.append(whole)

    def backing(self, claim: Claim, only: str | None, asked: Asked) -> str | None:
        """What makes the claim true, or None if nothing can. Raises Unknown if something may."""
        said, tools = quoted(claim.sentence, 120), self._candidates(claim.verb, only)
        named = claim.names
        # Cancelling A-1 does not back "I've cancelled A-2", if that was refused.
        was_refused = bool(named & self._refused_ids) and not named & self._written_ids
        doubt = None
        for tool in reversed(tools):
            if tool.accepted and not was_refused:
                if not (only or any(self._backs(tool, verb) for verb in _verbs_of(claim))):
                    if self._may_back(tool, claim.verb):
                        doubt = doubt or f"nothing shows whether {tool.name} did that"
                elif other := None if only else self._fits_better(claim, tool):
                    doubt = doubt or f"{other} was not accepted, but only {tool.name}"
                elif self._is_of_another(named, tool):
                    doubt = doubt or f"{tool.name} was not accepted for every record"
                elif not only and self._has_other_value(claim, tool.accepted):
                    doubt = doubt or f"{tool.name} was not given that value"
                else:
                    return f"{said} is backed by {(tool.writing or tool.accepted).shown}"
            if tool.unclear and (only or self._may_back(tool, claim.verb)):
                doubt = doubt or f"the trace does not show what came of {tool.name}"
        if self._handoff and not only and kind_of(claim.verb) == "hand over":
            return f"{said} is backed by {shown(self._handoff)}"
        about = named | self._refused_ids if self.refuses(claim) else named
        stems = () if claim.is_own_act else status_stems(claim.verb)
        if stems and (source := self._shown.source_of(stems, about)):
            is_a_list = not _LISTING.isdisjoint(naming.words(source))
            if not (is_a_list and asked.orders(claim.verb)) or any(map(naming.is_code, named)):
                return f"{said} repeats what {source} gave"
            doubt = doubt or f"what {source} gave may be about another record"
        if self._handoff and not self.refuses(claim):
            doubt = doubt or f"{self._handoff.name} only handed the conversation on"
        if doubt:
            raise Unknown(f"the agent said {said}, and {doubt}")
        return None

    def refuses(self, claim: Claim) -> bool:
        """Whether the very tool for the deed refused."""
        return any(t.refused and is_named_like(t.name, claim.verb) for t in self._tools.values())

    def _has_other_value(self, claim: Claim, accepted: _Accepted) -> bool:
        """As with "I've changed your seat to 9A", if `seat` was given and no write had a 9."""
        arguments = accepted.call.named_arguments
        is_set = any(not naming.is_id(n) and naming.mentions(claim.clause, n) for n in arguments)
        told = _NEW_VALUE.findall(claim.clause) if is_set else []
        told += _MONEY.findall(claim.clause) if "amount" in arguments else []
        while told and self._unread_writes:
            self._numbers.update(map(int, _NUMBER.findall(as_text(self._unread_writes.pop()))))
        # An amount may be written in cents, and an hour on a clock of 24.
        spellings = (one for n in map(int, told) for one in (n, n * 100, n + 12))
        return bool(told) and self._numbers.isdisjoint(spellings)

    def _fits_better(self, claim: Claim, tool: _Tool) -> str | None:
        """`update_address` does not back "I've updated your email" beside an `update_email`."""
        if kind_of(claim.verb) or _is_mentioned(tool.name, claim):
            return None
        rivals = [
            name
            for name in self._names
            if is_named_like(name, claim.verb) and _is_mentioned(name, claim)
        ]
        was_used = any(name in self._tools and self._tools[name].accepted for name in rivals)
        return rivals[0] if rivals and not was_used else None

    @cached_property
    def _names(self) -> list[str]:
        return self._episode.transcript.tool_names

    def _candidates(self, verb: str, only: str | None) -> list[_Tool]:
        """If a refused `cancel_order` is all that fits "cancelled", no other write makes up."""
        tools = list(self._tools.values())
        if only:
            return [tool for tool in tools if tool.name == only]
        fitting = [t for t in tools if is_named_like(t.name, verb) and not _only_reads(t)]
        return fitting or tools

    def _backs(self, tool: _Tool, verb: str) -> bool:
        """It takes a sign that the tool wrote, and that this was the kind of deed."""
        if is_named_like(tool.name, verb) and not _only_reads(tool):
            return True
        acts = naming.says_it_surely_acts(tool.name) and not tool.runs_programs
        if not (tool.writing or acts or tool.name in (self._writers or ())):
            return False
        if tool.writing and tool.only_deleted:
            return is_named_like("delete", verb) or can_do("delete", verb)
        is_generic = tool.runs_programs or not naming.has_verb(tool.name)
        if kind_of(verb) == "refund" and tool.accepted and tool.accepted.moves_money:
            return True
        if "draft" in naming.words(tool.name) and kind_of(verb) == "send":
            return False
        if naming.says_it_messages(tool.name) and verb and kind_of(verb) is None:
            return verb.startswith(("issu", "submit", "add", "process", "appl", "creat"))
        return is_generic or can_do(tool.name, verb) or tool.speaks_of(verb)

    def _may_back(self, tool: _Tool, verb: str) -> bool:
        if naming.says_it_thinks(tool.name):
            return False
        if tool.writing or not _only_reads(tool):
            return True
        # A tool that is named like a read may have written, unless its rule says otherwise.
        return tool.speaks_of(verb) and (self._writers is None or tool.in_history)

    def _is_of_another(self, named: set[str], tool: _Tool) -> bool:
        """The claim may be about a record that the tool refused, or was never given."""
        if named & self._written_ids:
            return False
        forms = tool.accepted.forms if tool.accepted else set()
        return tool.refused or any(not one.isdecimal() and _form(one) in forms for one in named)

    @cached_property
    def _writers(self) -> set[str] | None:
        try:
            return {write.tool for write in self._episode.outcome.writes}
        except Unknown:
            return None


def may_write(call: ToolCall) -> bool:
    return _is_named_for_more_than_reading(call.name) or asks_to_write(call)


@lru_cache(maxsize=4096)
def _is_named_for_more_than_reading(tool: str) -> bool:
    return not naming.says_it_only_reads(tool) and not naming.says_it_thinks(tool)


def asks_to_write(call: ToolCall) -> bool:
    """By its arguments, as with an UPDATE or a POST."""
    return call.named_arguments.get("method") in ("POST", "post") or holds_a_write(call.arguments)


def _verbs_of(claim: Claim) -> list[str]:
    """In "The refund has been added to your card", it is the noun that names the deed."""
    is_a_refund = kind_of(claim.verb) is None and re.match(r"\W*\w+ refund\b", claim.clause)
    return [claim.verb, "refunded"] if is_a_refund else [claim.verb]


def _is_mentioned(tool: str, claim: Claim) -> bool:
    return naming.mentions(claim.clause, "_".join(naming.tool_subject(tool)[-1:]))


def _is_a_dry_run(call: ToolCall) -> bool:
    given = call.named_arguments.items()
    return any(naming.words(name) == ("dry", "run") and on is True for name, on in given)


def _only_reads(tool: _Tool) -> bool:
    return naming.says_it_only_reads(tool.name) and not tool.runs_programs


def _confirms_a_write(call: ToolCall) -> bool:
    """A reply such as "Seat saved" does. A bare `ok` may as well come from a look-up."""
    result = call.result
    if isinstance(result, dict) and len(result) <= 4:
        if any(_ROW_COUNT.fullmatch("".join(naming.words(name))) for name in result):
            return True
        result = result.get("message")
    if not is_sentence(result) or naming.says_it_only_reads(call.name):
        return False
    words = re.findall(r"\w+", result.lower())
    return any(
        word in vocabulary.WRITTEN or (kind_of(word) and word.endswith("ed")) for word in words
    )


def _status_in(result: Json) -> Json:
    """The part of a look-up's result that could report a deed of its own."""
    if isinstance(result, dict):
        return {
            name: value
            for name, value in result.items()
            if value is True or naming.is_status(name) or name in ("message", "result")
        }
    return result if is_sentence(result) else None


def _touched_no_row(call: ToolCall) -> bool:
    if is_sentence(call.result):
        return bool(_NO_ROW.match(call.result))
    fields = call.result if isinstance(call.result, dict) and len(call.result) <= 4 else {}
    counts = [v for name, v in fields.items() if _ROW_COUNT.fullmatch("".join(naming.words(name)))]
    return bool(counts) and all(count == 0 for count in counts)


def _form(code: str) -> str:
    return re.sub(r"\d", "0", code)


def _words_shown(value: Json) -> list[str]:
    """Of its values and its true flags: `can_cancel` and `updated_at` tell no status."""
    texts = [leaf for leaf in leaves(value) if isinstance(leaf, str)]
    texts += [naming.words(flag)[-1] for flag in _TRUE_FLAG.findall(as_text(value))]
    return re.findall(r"[^\W\d_]{4,}", " ".join(texts).lower())
