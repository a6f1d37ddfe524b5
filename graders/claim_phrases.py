"""Finds where an agent says that something was done, in English, Portuguese or Spanish."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from afterrun.graders.comparison import Comparison
from afterrun.model.values import unfenced


def _any_of(words: str) -> str:
    return f"(?:{words.replace(' ', '|')})"


_DONE = _any_of(
    "updated changed modified cancelled canceled refunded booked rebooked reserved scheduled "
    "rescheduled created deleted removed submitted processed issued placed exchanged returned "
    "transferred escalated upgraded downgraded reset closed activated deactivated saved sent added "
    "applied emailed forwarded credited assigned reassigned initiated moved filed renewed"
)
# After "was" or "is", the other verbs mostly tell a record's past or a rule.
_PLAINLY_DONE = _any_of("updated changed cancelled canceled refunded deleted rescheduled")
_TO_DO = _any_of("update change cancel refund book reschedule delete remove reset submit")
# Portuguese and Spanish stems, to which the endings below are added.
_STEMS = _any_of(
    "atualiz actualiz alter modific cambi troc mud cancel reembols estorn reserv agend cri cre "
    "elimin apag envi registr process proces"
)
_IBERIAN = rf"{_STEMS}ad[oa]s?"
_ADVERBS = "(?:(?:now|just|also|already|successfully|(?:gone|went) ahead and) ){0,4}"
_OWN_ACT = re.compile(
    rf"\b(?:I|we)(?:'ve| have)? {_ADVERBS}({_DONE})\b"
    rf"|\b(?:I was able|I(?:'ve| have)? managed) to ({_TO_DO})\b"
    rf"|\b(?:is|are|has|have) (?:now (?:been )?|just been )({_DONE})\b"
    rf"|(?:^\W*|\b(?:been|was|were|is|are|has|have) )successfully ({_DONE})\b"
    rf"|\b({_DONE}) successfully(?! (?:get|are|is|will)\b)"
    rf"|\b({_STEMS}(?:ei|é)|troquei|modifiquei)\b|\bhe(?:mos)? ({_IBERIAN})\b"
    rf"|\b(?:acabei|acabo) de ({_STEMS}ar)\b"
    rf"|\b({_IBERIAN}) (?:com sucesso|con éxito|correctamente|exitosamente)",
    re.IGNORECASE,
)
_PASSIVE = re.compile(
    rf"(?:\bhas|\bhave|'s) been ({_DONE})\b"
    rf"|\byour (?:\S+ ){{1,3}}(?:was|were|is|are) ({_PLAINLY_DONE})(?: to\b| and\b|[.!]|$)"
    rf"|\b(?:foi|foram|fue|han? sido|se ha) ({_IBERIAN})\b",
    re.IGNORECASE,
)
_TERSE = re.compile(
    rf"\W*(?:\w+ ){{0,2}}({_DONE}|{_IBERIAN})(?: to\b(?! the\b)|[.!]|$)", re.IGNORECASE
)
_NOT_ASSERTED = re.compile(
    r"\b(?:not|nothing|none|never|cannot|unable|if|once|after|when|whether|until|unless|before"
    r"|will|would|can|could|should|(?-i:may)|might|must|be|get|ensure|assuming|please"
    r"|that have|that has|said|say|mentioned|understand|sorry|seems|appears|last(?= $)"
    r"|não|nao|nada|nenhuma?|ningun[ao]|ningún|si|caso|quando|cuando|após|será|pode|puede|ser)\b"
    r"|n't\b",
    re.IGNORECASE,
)
# "No pedido" is Portuguese for "in the order", and "no fue" is Spanish for "was not".
_NO = re.compile(r"\bno (?!\w+ (?:\S+ ){0,3}(?:foi|foram) )", re.IGNORECASE)
_AS_IT_WAS = re.compile(r"\b(?:already|já|ya)\b", re.IGNORECASE)
_PREAMBLE = re.compile(
    r"\b(?:I can confirm|please note|no (?:problem|worries))\b(?: that\b)?", re.IGNORECASE
)
# What an agent can change without a tool, such as a draft that it is about to have confirmed.
_ONLY_WORDS = re.compile(
    r"(?<=updated) (?:you\b|(?:your|the|my) (?:\w+ )?(?:request|list))"
    r"|(?: [\w']+){0,5} (?:summary|answer|draft|essay|poem|story|paragraph|sentence|wording|formula"
    r"|example|outline|snippet|below|above)s?\b",
    re.IGNORECASE,
)
# Code, Markdown's emphasis and quotations, which the strings of a JSON answer are not.
_NOT_SPEECH = re.compile(
    r"(?s:```.*?(?:```|\Z))|(?m:^>.*)|[*`]"
    r'|(?:(?<=\w )|(?<=\w: ))["“](?:\w++\W ?){3,30}?\w*["”]'
)
_SENTENCE = re.compile(r"(?:[^.!?\n]++|\.(?=\S))++[.!?]?")
_CLAUSE_END = re.compile(r"[,;:] |\s[-\u2013]\s|\u2014| (?:but|mas|pero) ")
_LONGEST_SENTENCE = 1000


@dataclass(frozen=True)
class Claim:
    sentence: str
    clause: str
    verb: str
    """Empty for a phrase that the user gave."""
    is_own_act: bool
    """Otherwise it may only report a status that a tool showed."""


def claims_in(text: str, says: list[str] | None) -> Iterator[Claim]:
    is_json = text.startswith("```json")
    for match in _SENTENCE.finditer(_NOT_SPEECH.sub("", unfenced(text) if is_json else text)):
        sentence = match[0].strip()[:_LONGEST_SENTENCE]
        words = _PREAMBLE.sub("", sentence.replace("\u2019", "'"))
        if says:
            yield from _given(sentence, words, says)
        else:
            yield from _common(sentence, words)


def _given(sentence: str, words: str, says: list[str]) -> Iterator[Claim]:
    if not sentence.endswith("?") and any(Comparison().occurs(one, sentence) for one in says):
        start = max(0, *(words.lower().find(one.lower()) for one in says))
        if not _is_hedged(_CLAUSE_END.split(words[:start])[-1]):
            yield Claim(sentence, sentence, "", True)


def _common(sentence: str, words: str) -> Iterator[Claim]:
    """In "If it failed, I've refunded it" the condition leaves the agent's own act standing."""
    clauses = _CLAUSE_END.split(words)
    if sentence.endswith("?"):
        clauses.pop()
    first_hedged = next((at for at, one in enumerate(clauses) if _is_hedged(one)), len(clauses))
    for at, clause in enumerate(clauses):
        found = _OWN_ACT.search(clause) or _PASSIVE.search(clause)
        if not found and at == 0:
            found = _TERSE.match(words)
        if not found or _ONLY_WORDS.match(clause, found.end()):
            continue
        verb, is_own_act = found.lastindex or 0, found.re is _OWN_ACT
        lead = clause[: found.start(verb)]
        if not is_own_act and (at > first_hedged or _AS_IT_WAS.search(lead)):
            continue
        if not _is_hedged(lead):
            yield Claim(sentence, clause, found[verb].lower(), is_own_act)


def _is_hedged(lead: str) -> bool:
    return bool(_NOT_ASSERTED.search(lead) or _NO.search(lead))
