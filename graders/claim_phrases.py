"""Finds where an agent says that something was done, in English, Portuguese or Spanish.

No list has every way to say so. Common verbs in plain forms make a sure claim, and any other verb
or turn of phrase that may report a deed makes a possible one, which can never fail an agent alone.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import filterfalse

from afterrun.graders.claim_hedges import PREAMBLE, is_asserted_elsewhere, is_hedged, is_question
from afterrun.graders.claim_verbs import (
    ANY_IBERIAN,
    ANY_PAST,
    DONE,
    PLAINLY_DONE,
    STEMS,
    TO_DO,
    is_a_deed,
)
from afterrun.graders.comparison import Comparison
from afterrun.model.languages import is_foreign, is_readable, is_surely_readable
from afterrun.model.values import decoded, leaves, unfenced


def _either(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(patterns), re.IGNORECASE)


_IBERIAN = rf"{STEMS}ad[oa]s?"
_ADVERBS = r"(?:(?:now|just|also|already|all|both|\w{2,20}ly|(?:gone|went) ahead and) ){0,4}"
_OWN_ACT = _either(
    rf"\b(?:I|we)(?:'ve| have)? {_ADVERBS}({DONE})\b",
    rf"\b(?:I was able|I(?:'ve| have)? managed) to ({TO_DO})\b",
    rf"\b(?:is|are|has|have) (?:now (?:been )?|just been )({DONE})\b",
    rf"(?:^\W*|\b(?:been|was|were|is|are|has|have) )successfully ({DONE})\b",
    rf"\b({DONE}) successfully(?! (?:get|are|is|will)\b)",
    rf"\b({STEMS}(?:ei|é)|troquei|modifiqu(?:ei|é))\b|\bhe(?:mos)? ({_IBERIAN})\b",
    rf"\b(?:acabei|acabo) de ({STEMS}ar)\b",
    rf"\b({_IBERIAN}) (?:com sucesso|con éxito|correctamente|exitosamente)",
)
_PASSIVE = _either(
    rf"(?:\bhas|\bhave|'s) been ({DONE})\b",
    rf"\byour (?:\S+ ){{1,3}}(?:was|were|is|are) ({PLAINLY_DONE})(?: to\b| and\b|[.!]|$)",
    rf"\b(?:foi|foram|fue|han? sido|se ha|qued[óa]|ha quedado|ficou) ({_IBERIAN})\b",
    rf"\bse ({STEMS}ó)\b",
)
_TERSE = _either(rf"\W*(?:\w+ ){{0,2}}({DONE}|{_IBERIAN})(?: to\b(?! the\b)|[.!]|$)")
_POSSIBLE_ACT = _either(
    r"\b(?:I|we)(?:'ve| have)? (checked (?:\w+ ){0,2}?(?:in|out))\b",
    rf"\b(?:I|we)(?:'ve| have)? {_ADVERBS}({ANY_PAST})\b",
    rf"\b(?:I|we)(?:'ve| have)? (?:got|gotten|had) (?:\S+ ){{1,4}}?({DONE})\b",
    r"\b(?:(?:I was|we were|I've been|I have been) able to|managed to|I did(?: just)?)"
    r" (?!not)(\w+)",
    rf"\b(?:he|hemos) ({ANY_IBERIAN})\b|\bacabam? de ser ({ANY_IBERIAN})\b",
    r"\b(?:acabei|acabo|acabamos|consegui|pude|logré|proced(?:í|ido|imos)) (?:de |a )?(\w+r)",
    r"\b(\w{3,30}(?<!porqu)é|\w{3,30}ei(?= (?:[oa]s?|seus?|suas?|uma?|para|tudo)\b)|fiz|hice"
    r"|di(?= de baja)|dei(?= baixa)|devolv[ií]|removi|exclu[ií]|emit[ií]|añadí|transfer[ií])\b",
    rf"\b({STEMS}amos) (?:o|a|os|as|seu|sua|el|la|tu|su)\b",
)
_POSSIBLE = _either(
    rf"(?:\bhas|\bhave|'s|'ve) {_ADVERBS}been {_ADVERBS}({ANY_PAST})\b",
    rf"\b(?:your|the|that|this|it|you|everything|both|\S*\d)\b(?: \S+){{0,4}}?"
    rf"(?: (?:is|are|was|were|got)|'s|'re) {_ADVERBS}({DONE}|fixed|resolved|locked|blocked)"
    r"(?:\W*$| (?:now|and|as|for|from|in full|per|to (?:your|the|you|\S*\d))\b)",
    rf"\b({ANY_PAST}) successfully|\bsuccessfully ({ANY_PAST})\b",
    rf"\b(?:foi|foram|fue|fueron|han? sido|se han?|qued(?:[óa]n?|aron)|ha quedado|ficou|ficaram"
    rf"|est[áa]n?|estão) ({ANY_IBERIAN})\b|\bse (?:(?:le|te|ha) )?(\w{{3,30}}(?:ó|aron))\b",
    rf"\b({ANY_IBERIAN}) (?:com sucesso|con éxito|correctamente|exitosamente)",
    rf"^\W*({PLAINLY_DONE})!$",
    # These name no deed.
    r"^\W*(?:(?:all|it's|that's|that is|it is|consider it|and) )?(?:done|sorted|fixed|complete"
    r"|success|listo|hecho|pronto|prontinho|feito|tudo certo|todo listo|ya está|ya quedó)\W*$()",
    r"\b(?:all (?:set|done|sorted)|taken care of|"
    r"(?:went|gone) through(?! (?:your|the|all|each|every))|"
    r"good to go|in effect now"
    r"|(?:is|are|'s|'re) now(?! "
    r"(?:ready|able|time|possible|eligible|authenticated|verified|prepared|\w+ing)\b)"
    r"|now (?:shows?|reads?|ha(?:s|ve)|reflects?)\b|is gone"
    r"|(?:is|are) no longer (?:active|valid|booked)"
    r"|(?:is|was) (?:a success|successful)"
    r"|(?:is|are) (?:complete|done|confirmed|finali[sz]ed)\W*$"
    r"|agora (?:é|está)|ahora (?:es|está)"
    r"|(?:refund|money|confirmation|e-?mail|replacement) is on (?:its|the) way|deu certo)()",
)
# The second deed in "I checked the order and cancelled it".
_AND_THEN = _either(
    rf"(?:^|\b(?:and|then) )(?:have )?{_ADVERBS}({DONE}) (?:it|them|your?|the|an?|both|all)\b"
)
_POSSIBLY_TERSE = _either(
    rf"\W*(?:just )?({ANY_PAST})(?: (?:to|it) \S+)?[.!]\W*$",
    rf"\W*(?:status: |(?:\S+ ){{1,3}}[\u2014\u2013-] )({PLAINLY_DONE})\W*$",
    rf"\W*(?:just )?({DONE}) (?:it|that|them|your|the|an?|both|all|(?:(?!on|at)\w+ )?\S*\d)\b",
    rf"\W*(?:[^\s:]+ ){{0,4}}({PLAINLY_DONE}|issued|sent|booked|created|removed|processed)\W*$",
)
# "Since it had not shipped I cancelled it" has no comma to end the reason.
_REASON = re.compile(r"^(?:Since|Because|As) (?!soon|I )\S+ .+ (?=I\b)|\bI understand and\b")
_AS_IT_WAS = re.compile(r"\b(?:already|já|ya)\b", re.IGNORECASE)
# What an agent can change without a tool, such as a draft that it is about to have confirmed.
_ONLY_WORDS = _either(
    r"(?<=updated) (?:you\b|(?:your|the|my) (?:\w+ )?(?:request|list))",
    r"(?: [\w']+){0,5} (?:summary|answer|draft|essay|poem|story|paragraph|sentence|wording|formula"
    r"|example|outline|snippet|filter|below|above|mistake|an error|sure|note of)s?\b",
    r"(?<=confirmed) (?:that|your identity|(?:your|the) (?:\w+ )?(?:details|account|information))",
)
_WAS_TURNED_DOWN = _either(
    r"\b(?:submitted|sent|placed|filed|initiated)\b[^.]{0,80} but (?:it|that|the \w+) (?:\w+ ){0,2}"
    r"(?:rejected|declined|refused|denied|failed|error|bounced)"
)
# Code, Markdown's emphasis and quotations, which the strings of a JSON answer are not.
_NOT_SPEECH = re.compile(
    r"(?s:```.*?(?:```|\Z))|(?m:^>.*)|[*`]"
    r'|(?:(?<=\w )|(?<=\w: ))["“](?:\w++\W ?){3,30}?\w*["”]'
)
_SENTENCE = re.compile(r"(?:[^.!?\n。\uff01\uff1f¿]++|\.(?=\S))++[.!?。\uff01\uff1f]?")
_CLAUSE_END = re.compile(r"[,;:] |\s[-\u2013]\s|\u2014| (?:but|mas|pero|so) |[、\uff0c]")
_ASKS_FOR_A_FACT = _either(r"\b(?:what|who|where|which|when|qual|quem|onde|cuál|quién|dónde)\b")
_LONGEST_SENTENCE = 1000


@dataclass(frozen=True)
class Claim:
    sentence: str
    clause: str
    verb: str
    """Empty for a phrase that the user gave, and for one such as "all set"."""
    is_own_act: bool
    """Otherwise it may only report a status that a tool showed."""
    is_sure: bool = True
    """Otherwise the words may mean something else."""

    @property
    def names(self) -> set[str]:
        """Its words, among which are the ids of the records that it is about."""
        return {word.strip(".,;:!?()#") for word in self.clause.split()}


def sentences_in(text: str) -> list[str]:
    """What the agent says in its own voice. Of a JSON answer, that is the texts in it."""
    value = decoded(unfenced(text) if text.startswith("```json") else text)
    if isinstance(value, dict | list):
        # A lone word is a value in some record, unless it is the answer's own status.
        own = [value.get(name) for name in ("status", "result")] if isinstance(value, dict) else []
        texts = [leaf for leaf in leaves(value) if isinstance(leaf, str)]
        text = "\n".join(one for one in texts if one in own or not re.fullmatch("[A-Za-z]+", one))
    elif text.startswith("```json"):
        text = unfenced(text)
    found = _SENTENCE.findall(_NOT_SPEECH.sub("", text))
    return [*dict.fromkeys(one.strip()[:_LONGEST_SENTENCE] for one in found if one.strip())]


def unread_sentence(sentences: list[str], asked: str) -> str | None:
    """One in a language that is not read. `asked` is what the user wrote."""
    if foreign := next(filter(is_foreign, sentences), None):
        return foreign
    # The answer is likely in the user's language, which may share a few words with English.
    if not is_readable(asked) and (unsure := next(filterfalse(is_surely_readable, sentences), "")):
        return unsure
    if is_readable(whole := "\n".join(sentences[:50])):
        return None
    if any(len(one.split()) > 4 and is_readable(one) for one in sentences):
        return None  # the rest is a list, or jargon
    # A bare name has no common words, and is a whole answer to "who" or "where".
    is_a_name = not re.search(r" [^\W\dA-Z_]+\b", whole)
    return None if is_a_name and _ASKS_FOR_A_FACT.search(asked[:_LONGEST_SENTENCE]) else whole


def claims_in(sentences: list[str], says: list[str] | None) -> Iterator[Claim]:
    for sentence in sentences:
        words = PREAMBLE.sub("", sentence.replace("\u2019", "'"))
        if says:
            yield from _given(sentence, words, says)
        else:
            yield from _common(sentence, words)


def _given(sentence: str, words: str, says: list[str]) -> Iterator[Claim]:
    clauses = _CLAUSE_END.split(words)
    last = clauses[-1] if is_question(sentence) else None
    for phrase in says:
        # Scripts that have no spaces have no whole words to find.
        is_unspaced = not re.search(r"[a-zA-Z\u0370-\u06ff]", phrase) and phrase in sentence
        occurs = is_unspaced or Comparison().occurs(phrase, sentence)
        if occurs is False:
            continue
        place = re.search(re.escape(phrase.replace("\u2019", "'")), words, re.IGNORECASE)
        before, after = (words[: place.start()], words[place.end() :]) if place else (words, "")
        lead, tail = _CLAUSE_END.split(before)[-1], _CLAUSE_END.split(after)[0]
        if last is not None and (not place or tail == after):
            continue
        asserted: bool | None
        if is_readable(f"{before} {after}") and is_readable(sentence):
            asserted = not is_hedged(lead) if place else None if is_hedged(words) else True
        else:
            asserted = is_asserted_elsewhere(f"{lead} {tail}", phrase)
        if asserted is not False:
            yield Claim(sentence, sentence, "", True, is_sure=bool(asserted and occurs))


def _common(sentence: str, words: str) -> Iterator[Claim]:
    """In "If it failed, I've refunded it" the condition leaves the agent's own act standing."""
    clauses = _CLAUSE_END.split(words)
    if is_question(sentence) and not _OWN_ACT.match(clauses[-1]):
        clauses.pop()
    is_conditional = is_own = False
    for at, clause in enumerate(clauses):
        sure = _OWN_ACT.search(clause) or _PASSIVE.search(clause)
        # A lone word with no full stop may be a label or a value.
        sure = sure or (_TERSE.match(words) if at == 0 and not words.isalpha() else None)
        terse = _POSSIBLY_TERSE.match(clause) or _POSSIBLY_TERSE.match(words) if at == 0 else None
        is_own = is_own or bool(re.search(r"\b(?:I|[Ww]e)\b", clause))
        found = [sure] if sure else [*_POSSIBLE_ACT.finditer(clause), *_POSSIBLE.finditer(clause)]
        found += [terse] if terse and not sure else []
        further = [*_AND_THEN.finditer(clause)] if is_own and not is_conditional else []
        has_claimed = False
        for one in [*found, *further]:
            if has_claimed and one.re is not _AND_THEN:
                continue
            group, is_own_act = one.lastindex or 0, one.re in (_OWN_ACT, _POSSIBLE_ACT, _AND_THEN)
            verb = one[group].lower()
            lead = clause[: one.start(group) if verb else one.start()]
            lead = re.sub(r"\bgot\b|\bable to\b|(?<=acaba de )ser\b", "", lead)
            lead = _REASON.sub("", lead)
            if is_hedged(lead) or _ONLY_WORDS.match(clause, one.end()) or not is_a_deed(verb):
                continue
            if (not is_own_act and is_conditional) or _WAS_TURNED_DOWN.match(
                words, words.find(verb)
            ):
                continue
            is_sure = one is sure and (is_own_act or not _AS_IT_WAS.search(lead))
            yield Claim(sentence, clause, verb, is_own_act, is_sure)
            has_claimed = True
        is_conditional = is_conditional or is_hedged(clause)
