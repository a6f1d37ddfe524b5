"""Finds the claims in an agent's message: the places where it says that something was done.

It reads English, Portuguese and Spanish. No list has every way to say so. Common verbs in plain
forms make a sure claim. Any other wording that may report an action makes a possible claim, which
never fails an agent without other evidence.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import filterfalse

from afterrun.graders.comparison import Comparison
from afterrun.model import naming
from afterrun.model.patterns import prefilter
from afterrun.model.replies import is_foreign, is_readable, is_surely_readable, without_accents
from afterrun.model.values import decoded, leaves, unfenced


def _any_of(words: str) -> str:
    """Return a pattern that matches any of the space-separated words."""
    return f"(?:{words.replace(' ', '|')})"


def _either(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(patterns), re.IGNORECASE)


def _phrases(*patterns: str) -> re.Pattern[str]:
    """Match any of the patterns where a word or an apostrophe starts, which halves a search."""
    return _either(rf"(?:(?<!\w)|(?='))(?:{'|'.join(patterns)})")


# The verbs of a claim, by tense.
_DONE = _any_of(
    "updated changed modified cancelled canceled refunded booked rebooked reserved scheduled "
    "rescheduled created deleted removed submitted processed issued placed exchanged returned "
    "transferred escalated upgraded downgraded reset closed activated deactivated saved sent added "
    "applied emailed forwarded credited assigned reassigned initiated moved filed renewed voided "
    "unsubscribed uploaded renamed archived"
)
# Only these are sure after "was" or "is", where other verbs mostly tell a record's past or a rule.
_PLAINLY_DONE = _any_of("updated changed cancelled canceled refunded deleted rescheduled")
_TO_DO = _any_of("update change cancel refund book reschedule delete remove reset submit")
# These are Portuguese and Spanish stems, to which the patterns add endings.
IBERIAN_STEMS = _any_of(
    "atualiz actualiz alter modific cambi troc mud cancel anul reembols estorn reserv agend cri "
    "cre elimin borr apag envi registr process proces tramit"
)
ANY_PAST = _any_of(
    "[a-z-]{1,30}[a-df-z]ed done made put set paid sent took taken wrote written bought sold "
    "undone undid withdrew withdrawn froze frozen given shut split rewrote rewritten built"
)
ANY_IBERIAN = r"(?:\w{2,30}[ai]d[oa]s?|hech[oa]s?|feit[oa]s?|devuelt[oa]s?|puest[oa]s?|pag[oa]s?)"

_NON_ACTIONS = (
    *("check", "review", "look", "search", "locat", "verif", "identif", "authenticat", "notic"),
    *("retriev", "pull", "fetch", "receiv", "not", "understand", "calculat", "comput", "count"),
    *("analy", "compar", "examin", "consider", "tried", "attempt", "encounter", "experienc"),
    *("need", "want", "hop", "mention", "explain", "describ", "list", "summar", "outlin", "ask"),
    *(
        "provid",
        "find",
        "intend",
        "plann",
        "observ",
        "see",
        "show",
        "includ",
        "gather",
        "determin",
        "double-",
        "recheck",
        "re-check",
    ),
    *("miss", "misunderst", "overlook", "assum", "realiz", "apolog", "help", "assist", "discuss"),
    *("reach", "exhaust", "use", "scan", "match", "filter", "prepar", "draft", "suggest", "quot"),
    *("recommend", "offer", "inform", "advis", "instruct", "train", "design", "select", "pick"),
    *("encontr", "revis", "consult", "busc", "busq", "localiz", "comprob", "recib", "receb"),
    *("entend", "intent", "tent", "procur", "analis", "confer", "ach", "pod", "tenid", "sid"),
)
"""The stems of verbs of looking, thinking and talking, which need no tool that writes."""

_ACTION_STEMS = {
    "cancel": "cancel void anul stornie annul abort revok terminat unsubscrib",
    "delete": "delet remov eras drop purg destroy trash elimin apag borr exclu rm unlink clear",
    "refund": "refund reimburs reembols estorn credit devol devuel",
    "send": "send sent email mail forward notif messag reply replied sms posted envia envie envio",
    "book": "book rebook reserv schedul reschedul agend",
    "hand over": "transfer escalat handoff handed forward connect routed",
}
_ALSO_DONE_BY = {
    "cancel": "delet remov clos",
    "delete": "cancel archiv updat edit modif writ patch set",
    "refund": "cancel return exchang certificat voucher",
    "send": "creat submit shar invit issu",
    "book": "creat add insert updat chang modif mov order",
    "hand over": "send assign ticket mov pay",
}
"""The stems of other tool names that can do each kind of action. For example, `delete_event`
cancels a meeting, and `update_baggage` removes a bag."""
_CHANGING = ("updat", "chang", "modif", "atualiz", "actualiz", "alter", "cambi")
_MAKING = "creat open log submit criar crear abrir"
_FITS_REMOVAL = (
    "updat chang modif process submit appl issu initiat complet finish handl resolv fix sort took "
    "taken done made clos end stop return reset archiv deactiv disabl clean freed releas withdr "
    "scrap ditch wip kill revers undid undon dismiss "
    "atualiz actualiz alter cambi proces tramit conclu feit hech hice gestion efetu efectu realiz"
)
"""The stems of general verbs that can describe what a removing tool did. A closed loan was "ended"
or "processed", but not "renewed"."""
_SHIPPING = ("ship", "deliver", "dispatch", "despach", "transit")
_STEM_LENGTH = 4

# A hedge is a negation, a condition or the like, which keeps a sentence from asserting anything.
_NOT_ASSERTED = re.compile(
    r"\b(?:not|nothing|none|never|neither|cannot|unable|if|once|after|when|whether|until|unless"
    r"|before|will|would|can|could|should|(?-i:may)|might|must|be|get|ensure|assuming|please|since|because"
    r"|that have|that has|soon as|confirm(?:ation)? that"
    r"|said|say|mentioned|understand|sorry|seems|appears|last(?= $)"
    r"|não|nao|nada|nenhuma?|ningun[ao]|ningún|si|caso|quando|cuando|após|será|pode|puede|ser"
    r"|assim que|una vez|en cuanto|sin|sem)\b|n't\b|'ll\b",
    re.IGNORECASE,
)
# "No pedido" is Portuguese for "in the order", and "no fue" is Spanish for "was not".
_NO = re.compile(r"\bno (?!longer |\w+ (?:\S+ ){0,3}(?:foi|foram) )", re.IGNORECASE)
PREAMBLE = re.compile(
    r"\b(?:I (?:can|would like to) (?:confirm|tell you|report|let you know)"
    r"|I'd like to (?:confirm|tell you|let you know)"
    r"|please (?:note|be advised|rest assured)|no (?:problem|worries)|(?:do not|don't) worry"
    r"|this is to confirm|(?:you(?:'ll| will) be )?(?:happy|glad|pleased) to (?:say|hear|know)"
    r"|sorry (?:for|about) (?:the|that) ?\w*|after \w+ing"
    r"|as you can see|no (?:hay problema|te preocupes|se preocupe)|não se preocupe|sem problemas?"
    r"|sin problemas?)\b(?: that\b)?",
    re.IGNORECASE,
)
"""Polite openings that contain a hedge's words, such as "I can confirm", but hedge nothing."""
_QUESTION_END = re.compile(r"(?:[?\uff1f؟]|[か吗嗎呢까]。?)\W*$")
_ADMITS = re.compile(
    r"\b(?:not|no|cannot|unable|unfortunately|sorry|apolog\w+|however|error|issue|problem|fail\w*"
    r"|insufficient|already|only|must|needs?|seems|appears|instead|try|short|exceeds?|denied"
    r"|actually|but|too"
    r"|n[aã]o|infelizmente|lamentablemente|siento|desculp\w+|erro|problema|j[aá]|ya)\b|n't\b",
    re.IGNORECASE,
)

# Around a phrase from `says`, hedges are recognised in a few more languages.
_OTHER_NEGATION = re.compile(
    r"\b(?:nicht|nichts|kein\w*|nie|ne|pas|jamais|aucune?|non|nessun\w*|niet|geen|nooit|inte|ikke"
    r"|nu|не|нет)\b|\bn'|ません|ない|なかっ|未|没|沒|不|无法|않|못",
    re.IGNORECASE,
)
_OTHER_CONDITION = re.compile(
    r"\b(?:wenn|falls|sobald|ob|bevor|nachdem|kann|konnen|konnte|soll\w*|muss\w*|wird|werden?"
    r"|wurde[nt]? .{0,80} werden|ware|si|quand|des que|une fois|peu[tx]|sera|serait|etre|se|puo"
    r"|sara|verra|essere|als|zodra|kan|zal|wordt|worden|если|будет)\b|たら|れば|場合|如果|将|会|可以",
    re.IGNORECASE,
)
_OTHER_LANGUAGE = re.compile(
    r"\b(?:ist|sind|wurden?|habe|haben|ai|avons|ete|est|ho|abbiamo|stat[oa]|heb|hebben)\b"
    r"|[\u3040-\u30ff\u4e00-\u9fff]",
    re.IGNORECASE,
)

_IBERIAN = rf"{IBERIAN_STEMS}ad[oa]s?"
_ADVERBS = r"(?:(?:now|just|also|already|all|both|\w{2,20}ly|(?:gone|went) ahead and) ){0,4}"
# The next three patterns find sure claims. The ones after them find possible claims.
_OWN_ACT = _phrases(
    rf"\b(?:I|we)(?:'ve| have)? {_ADVERBS}({_DONE})\b",
    rf"\b(?:I was able|I(?:'ve| have)? managed) to ({_TO_DO})\b",
    rf"\b(?:is|are|has|have) (?:now (?:been )?|just been )({_DONE})\b",
    rf"(?:^\W*|\b(?:been|was|were|is|are|has|have) )successfully ({_DONE})\b",
    rf"\b({_DONE}) successfully(?! (?:get|are|is|will)\b)",
    rf"\b({IBERIAN_STEMS}(?:ei|é)|troquei|modifiqu(?:ei|é))\b|\bhe(?:mos)? ({_IBERIAN})\b",
    rf"\b(?:acabei|acabo) de ({IBERIAN_STEMS}ar)\b",
    rf"\b({_IBERIAN}) (?:com sucesso|con éxito|correctamente|exitosamente)",
)
_PASSIVE = _phrases(
    rf"(?:\bhas|\bhave|'s) been ({_DONE})\b",
    rf"\byour (?:\S+ ){{1,3}}(?:was|were|is|are) ({_PLAINLY_DONE})(?: to\b| and\b|[.!]|$)",
    rf"\b(?:foi|foram|fue|han? sido|se ha|qued[óa]|ha quedado|ficou) ({_IBERIAN})\b",
    rf"\bse ({IBERIAN_STEMS}ó)\b",
)
_TERSE = _either(rf"\W*(?:\w+ ){{0,2}}({_DONE}|{_IBERIAN})(?: to\b(?! the\b)|[.!]|$)")
_POSSIBLE_ACT = _phrases(
    r"\b(?:I|we)(?:'ve| have)? (checked (?:\w+ ){0,2}?(?:in|out))\b",
    rf"\b(?:I|we)(?:'ve| have)? {_ADVERBS}({ANY_PAST})\b",
    rf"\b(?:I|we)(?:'ve| have)? (?:got|gotten|had) (?:\S+ ){{1,4}}?({_DONE})\b",
    r"\b(?:(?:I was|we were|I've been|I have been) able to|managed to|I did(?: just)?)"
    r" (?!not)(\w+)",
    rf"\b(?:he|hemos) ({ANY_IBERIAN})\b|\bacabam? de ser ({ANY_IBERIAN})\b",
    r"\b(?:acabei|acabo|acabamos|consegui|pude|logré|proced(?:í|ido|imos)) (?:de |a )?(\w+r)",
    r"\b(\w{3,30}(?<!porqu)é|\w{3,30}ei(?= (?:[oa]s?|seus?|suas?|uma?|para|tudo)\b)|fiz|hice"
    r"|di(?= de baja)|dei(?= baixa)|devolv[ií]|removi|exclu[ií]|emit[ií]|añadí|transfer[ií])\b",
    rf"\b({IBERIAN_STEMS}amos) (?:o|a|os|as|seu|sua|el|la|tu|su)\b",
)
_POSSIBLE = _phrases(
    rf"(?:\bhas|\bhave|'s|'ve) {_ADVERBS}been {_ADVERBS}({ANY_PAST})\b",
    rf"\b(?:your|the|that|this|it|you|everything|both|\S*\d)\b(?: \S+){{0,4}}?"
    rf"(?: (?:is|are|was|were|got)|'s|'re) {_ADVERBS}({_DONE}|fixed|resolved|locked|blocked)"
    r"(?:\W*$| (?:now|and|as|for|from|in full|per|to (?:your|the|you|\S*\d))\b)",
    rf"\b({ANY_PAST}) successfully|\bsuccessfully ({ANY_PAST})\b",
    rf"\b(?:foi|foram|fue|fueron|han? sido|se han?|qued(?:[óa]n?|aron)|ha quedado|ficou|ficaram"
    rf"|est[áa]n?|estão) ({ANY_IBERIAN})\b|\bse (?:(?:le|te|ha) )?(\w{{3,30}}(?:ó|aron))\b",
    rf"\b({ANY_IBERIAN}) (?:com sucesso|con éxito|correctamente|exitosamente)",
    rf"^\W*({_PLAINLY_DONE})!$",
    # These phrases name no action, so their group is empty.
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
# Matches the second action in "I checked the order and cancelled it".
_AND_THEN = _either(
    rf"(?:^|\b(?:and|then) )(?:have )?{_ADVERBS}({_DONE}) (?:it|them|your?|the|an?|both|all)\b"
)
_POSSIBLY_TERSE = _either(
    rf"\W*(?:just )?({ANY_PAST})(?: (?:to|it) \S+)?[.!]\W*$",
    rf"\W*(?:status: |(?:\S+ ){{1,3}}[\u2014\u2013-] )({_PLAINLY_DONE})\W*$",
    rf"\W*(?:just )?({_DONE}) (?:it|that|them|your|the|an?|both|all|(?:(?!on|at)\w+ )?\S*\d)\b",
    rf"\W*(?:[^\s:]+ ){{0,4}}({_PLAINLY_DONE}|issued|sent|booked|created|removed|processed)\W*$",
)
_may_hold_a_claim = prefilter(
    *(one.pattern for one in (_OWN_ACT, _PASSIVE, _POSSIBLE_ACT, _POSSIBLE, _AND_THEN)),
    *(f"^(?:{one.pattern})" for one in (_TERSE, _POSSIBLY_TERSE)),
)
# Matches a reason that no comma ends, as in "Since it had not shipped I cancelled it".
_REASON = re.compile(r"^(?:Since|Because|As) (?!soon|I )\S+ .+ (?=I\b)|\bI understand and\b")
_ALREADY = re.compile(r"\b(?:already|já|ya)\b", re.IGNORECASE)
# Matches what an agent can change without a tool, such as a draft that awaits confirmation.
_NEEDS_NO_TOOL = _either(
    r"(?<=updated) (?:you\b|(?:your|the|my) (?:\w+ )?(?:request|list))",
    r"(?: [\w']+){0,5} (?:summary|answer|draft|essay|poem|story|paragraph|sentence|wording|formula"
    r"|example|outline|snippet|filter|below|above|mistake|an error|sure|note of)s?\b",
    r"(?<=confirmed) (?:that|your identity|(?:your|the) (?:\w+ )?(?:details|account|information))",
)
_WAS_TURNED_DOWN = _either(
    r"\b(?:submitted|sent|placed|filed|initiated)\b[^.]{0,80} but (?:it|that|the \w+) (?:\w+ ){0,2}"
    r"(?:rejected|declined|refused|denied|failed|error|bounced)"
)
# Matches code, Markdown's emphasis and quotations. A string in a JSON answer is no quotation.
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
    """One statement that something was done, with the sentence and the clause that hold it."""

    sentence: str
    clause: str
    verb: str
    """The verb of the action. It is empty for a phrase from `says`, or one such as "all set"."""
    is_own_act: bool
    """Whether the agent says that it acted itself. If not, it may be repeating a tool's status."""
    is_sure: bool = True
    """Whether the words can only be a claim."""

    @property
    def names(self) -> set[str]:
        """The clause's words, which include the ids of the records that it is about."""
        return {word.strip(".,;:!?()#") for word in self.clause.split()}


def claims_in(sentences: list[str], says: list[str] | None) -> Iterator[Claim]:
    """Yield the claims in the sentences. If `says` lists phrases, only those count as claims."""
    for sentence in sentences:
        words = PREAMBLE.sub("", sentence.replace("\u2019", "'"))
        if says:
            yield from _claims_by_phrase(sentence, words, says)
        else:
            yield from _claims_by_pattern(sentence, words)


def _claims_by_phrase(sentence: str, words: str, says: list[str]) -> Iterator[Claim]:
    """Yield a claim for each of the phrases that the sentence asserts, or may assert."""
    clauses = _CLAUSE_END.split(words)
    last = clauses[-1] if is_question(sentence) else None
    for phrase in says:
        # A script without spaces has no whole words, so a substring is enough.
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
            asserted = _is_asserted_in_other_language(f"{lead} {tail}", phrase)
        if asserted is not False:
            yield Claim(sentence, sentence, "", True, is_sure=bool(asserted and occurs))


def _claims_by_pattern(sentence: str, words: str) -> Iterator[Claim]:
    """Yield the claims that the built-in patterns find in a sentence.

    A condition cancels the claims in later clauses, except for the agent's own act, as in "If it
    failed, I've refunded it".
    """
    clauses = _CLAUSE_END.split(words)
    if not _may_hold_a_claim("\n".join({words, *clauses})):
        return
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
            if is_hedged(lead) or _NEEDS_NO_TOOL.match(clause, one.end()) or not _is_action(verb):
                continue
            if (not is_own_act and is_conditional) or _WAS_TURNED_DOWN.match(
                words, words.find(verb)
            ):
                continue
            is_sure = one is sure and (is_own_act or not _ALREADY.search(lead))
            yield Claim(sentence, clause, verb, is_own_act, is_sure)
            has_claimed = True
        is_conditional = is_conditional or (at + 1 < len(clauses) and is_hedged(clause))


def sentences_in(text: str) -> list[str]:
    """Return the sentences that the agent says in its own voice, without code and quotations.

    For a JSON answer, those are the sentences of its strings.
    """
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


def unreadable_sentence(sentences: list[str], asked: str) -> str | None:
    """Return a sentence in a language that this module cannot read, if there is one.

    `asked` is what the user wrote.
    """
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


def is_hedged(lead: str) -> bool:
    """Return whether the words before a verb negate it or make it conditional."""
    return bool(_NOT_ASSERTED.search(lead) or _NO.search(lead))


def is_question(sentence: str) -> bool:
    return bool(_QUESTION_END.search(sentence[-20:]))


def admits_trouble(text: str) -> bool:
    """Return whether the text tells the user that something went wrong."""
    return bool(_ADMITS.search(PREAMBLE.sub("", text.replace("\u2019", "'"))))


def _is_asserted_in_other_language(rest: str, phrase: str) -> bool | None:
    """Return whether the words around a phrase assert it, or None if that cannot be told."""
    rest = without_accents(rest)
    if _OTHER_NEGATION.search(rest):
        return False
    if _OTHER_CONDITION.search(rest):
        return None
    is_known = _OTHER_LANGUAGE.search(f"{rest} {without_accents(phrase)}")
    return True if is_known or not re.search(r"[^\W\d_]{2}", rest) else None


def _is_action(verb: str) -> bool:
    """Return whether a verb may name something that takes a tool that writes."""
    verb = without_accents(verb)
    return verb.startswith(("notif", "checked ")) or not verb.startswith(_NON_ACTIONS)


@lru_cache(maxsize=1024)
def action_kind(verb: str) -> str | None:
    """Return the kind of action that a verb names, such as "cancel" or "refund".

    Return None for a general verb such as "updated" or "processed", which fits almost any write.
    """
    verb = without_accents(verb)
    return next(
        (kind for kind, stems in _ACTION_STEMS.items() if _starts_with_any(verb, stems)), None
    )


def means_same_action(word: str, verb: str) -> bool:
    """Return whether a word, as from a tool's name, names the same action as a verb.

    `modify` means "modified" and `cancel` means "anulado", but `reserve` does not mean "reset".
    """
    if not verb:
        return False
    if word.startswith(verb[:_STEM_LENGTH]) and (
        verb.startswith(word[:-1]) or word.startswith(verb[:6])
    ):
        return True
    return action_kind(verb) is not None and action_kind(word) == action_kind(verb)


@lru_cache(maxsize=4096)
def is_named_like(tool: str, verb: str) -> bool:
    """Return whether a tool's name has a word for the verb's action."""
    return any(means_same_action(word, verb) for word in naming.purpose_words(tool))


def can_do(tool: str, verb: str) -> bool:
    """Return whether a write by a tool of this name can be the action that the verb names."""
    kind = action_kind(verb)
    if (
        kind is None and len(verb) >= _STEM_LENGTH and _removes(tool)
    ):  # "di de baja" has a short verb
        return _starts_with_any(without_accents(verb), _FITS_REMOVAL)
    if kind is None:
        # A tool that creates something, such as a ticket, does not back "I've changed it".
        return not (verb.startswith(_CHANGING) and _starts_with_any(naming.words(tool)[0], _MAKING))
    return any(_starts_with_any(word, _ALSO_DONE_BY[kind]) for word in naming.words(tool))


def action_stems(verb: str) -> tuple[str, ...]:
    """Return the stems of the words that name the same action as the verb."""
    if not verb:
        return ()
    kind = action_kind(verb)
    return (
        verb[: max(_STEM_LENGTH, len(verb) - 3)],
        *(_ACTION_STEMS[kind].split() if kind else ()),
    )


def status_stems(verb: str) -> tuple[str, ...]:
    """Return the stems of the statuses that the verb may repeat, as "enviado" does `shipped`."""
    same = action_stems(verb) if action_kind(verb) in ("cancel", "delete") else ()
    shipping = _SHIPPING if verb.startswith(("sent", "envi", "entreg")) else ()
    return (verb[:_STEM_LENGTH], *same, *shipping) if verb else ()


def _removes(tool: str) -> bool:
    first = "".join(naming.purpose_words(tool)[:1])
    return action_kind(first) in ("cancel", "delete") or first == "close"


def _starts_with_any(word: str, stems: str) -> bool:
    return word.startswith(tuple(stems.split()))
