"""What the user asked for, which shows whether "I've cancelled it" is the agent's own voice."""

import re
from dataclasses import dataclass, replace
from functools import cached_property

from afterrun.graders.claim_hedges import is_question
from afterrun.graders.claim_phrases import Claim, sentences_in
from afterrun.graders.claim_verbs import STEMS, kind_of, means
from afterrun.model import naming
from afterrun.model.languages import without_accents

_LONGEST = 2000
_ORDER = re.compile(
    r"(?:^\W*|(?<=[.!?,;\n])\s*|\b(?:and|then|please|also|just|you|(?:want|need|like) to|help me"
    r"|e|y|favor|pode|poderia|puedes?|quero|quiero|necesito|preciso) )(?=([a-z]+))"
)
_REWORDING = (
    r"translat\w+|tradu[czj]\w+|uberset\w+|tradui\w+|rephras\w+|reword|paraphrase|proofread"
    r"|reescr\w+|corri[jg]\w+"
)
_WRITING = re.compile(
    rf"{_REWORDING}|write|rewrite|draft|compose|summari[sz]e|shorten|polish|suggest|pretend|imagine"
    r"|generate|roleplay|classify|extract|escr[ei][vb]\w+|redact\w+|redi[jg]\w+|resum(?:a|ir|eme)"
)
_REWORDS = re.compile(
    rf"\b(?:{_REWORDING}|grammar|spelling|how (?:do|would) (?:i|you) say|como se di[zc]"
    r"|more (?:formal|polite|professional|friendly|casual|concise))"
)
_ABOUT_A_TEXT = re.compile(
    rf"{_REWORDS.pattern}|\btl;?dr|\b(?:make|turn|put) (?:this|these)\b|\b(?:shorter|a sentence)\b"
    r"|\bwhat (?:does|is) .{1,200} (?:mean|say|tell)|\bhow (?:should|do|can) i (?:reply|respond)"
    r"|\b(?:(?:give|tell|show) me|need|want|create|generate|prepare|make) (?:[\w-]+ ){0,4}?"
    r"(?:letter|story|poem|template|draft|summary|example|\w*copy|text|wording|reply|post)s?\b"
    r"|^(?:[\w-]+ ){1,2}(?:letter|message|template)\b"
)
_WRITERS_ROLE = re.compile(
    r"\b(?:translat|tradu[ct]|summari[sz]|proofread|rewrite|paraphras|copywrit|ghostwrit"
    r"|writing assistant|you (?:draft|write|generate|suggest)\b|role.?play)"
)
_MATERIAL = re.compile(r""":\s|\n|(?:^|\s)["'“«]""")
_ASKS_FOR_A_FACT = re.compile(
    r"^\W*(?:what|why|who|where|when|which|how|tell me about|explain|describe|show|check)\b"
    r"|\b(?:status|latest|news)\b"
)
_ASKS_FOR_A_FAVOUR = re.compile(r"\b(?:can|could|may) i (?:get|have)\b|\bpossible to\b")
_OF_THE_ASKER = re.compile(r"\b(?:my|our|meus?|minhas?|mis?)\b")
OF_THE_USER = re.compile(r"\b(?:your?|seus?|suas?|tus?|sus?)\b", re.IGNORECASE)
_LETTER = re.compile(
    r"^\W{0,4}(?:subject:|(?:dear|hi|hello|hey|prezad[oa]|car[oa]|ol[aá]|estimad[oa]|hola)\b"
    r"[^\n.!?]{0,4}[^\n!?]{0,40}$)(?s:.{0,6000}?)"
    r"^(?:(?:\w+ )?regards|best(?: wishes)?|(?:yours )?sincerely|(?:many )?thanks|thank you|cheers"
    r"|warmly|atenciosamente|atentamente|(?:un )?saludos?|abraços?)[ ,.!*]{0,3}$"
    r"(?:\n.{1,40}$){0,3}",
    re.IGNORECASE | re.MULTILINE,
)
_INTRODUCES = re.compile(
    r"\b(?:wrote|writes|says|reads|means|draft|template|example|translation|(?:reply|respond) with"
    r"|(?:could|can|might) (?:say|send|use|write|reply)|rascunho|borrador|ejemplo|exemplo)\b"
    r"[^:]{0,60}:(?: |$)",
    re.IGNORECASE,
)
_FILE = re.compile(r"\w\.[a-z]{1,4}\b")
_EDITS = ("add", "remov", "chang", "updat", "modif", "creat", "renam", "mov", "appl")


@dataclass
class Asked:
    """One message of the user's."""

    text: str
    before: "Asked | None" = None
    by_role: bool = False
    """The system prompt makes the agent a writer or a translator."""

    def __post_init__(self) -> None:
        words = without_accents(self.text[:_LONGEST].lower())
        head = _MATERIAL.split(words, maxsplit=1)[0]
        # What follows "Translate:" is material, and orders nothing.
        self._has_material = head != words and _is_about_a_text(head)
        self._instruction = head if self._has_material else words
        self.deeds = [verb for verb in _ORDER.findall(self._instruction) if _is_a_deed(verb)]
        self._shows_a_text = head != words
        is_an_edit = all(verb.startswith(_EDITS) for verb in self.deeds)
        is_an_edit = is_an_edit and not (self.deeds and _OF_THE_ASKER.search(words))
        goes_on = self.before is not None and self.before.wants_text and is_an_edit
        self.wants_text: bool = self.by_role or goes_on or _is_about_a_text(self._instruction)

    @cached_property
    def wants_a_fact(self) -> bool:
        asks = "?" in self.text[-_LONGEST:] or _ASKS_FOR_A_FACT.search(self._instruction)
        is_a_request = self.deeds or _ASKS_FOR_A_FAVOUR.search(self._instruction)
        return not is_a_request and (bool(asks) or is_question(self.text))

    @property
    def wants_a_change(self) -> bool:
        """It orders something that no reply can do by itself, as "create" or "add" may be."""
        is_real = any(kind_of(verb) or not naming.says_it_creates(verb) for verb in self.deeds)
        return is_real and not self.wants_text

    def orders(self, verb: str) -> bool:
        return any(means(deed, verb) for deed in self.deeds)

    def own_sentences(self, answer: str) -> list[str]:
        """Without the letter or the translation that was asked for."""
        if not self.wants_text:
            return sentences_in(answer)
        sentences = sentences_in(_LETTER.sub("", answer))
        if self.deeds or not (self._has_material and _REWORDS.search(self._instruction)):
            return sentences
        # A translation has as many sentences as its source, so more would be the agent's own.
        given = sentences_in(_MATERIAL.split(self.text, maxsplit=1)[-1])
        is_all_text = sum(not one.endswith(":") for one in sentences) <= len(given)
        return [] if is_all_text and not _REWORDS.search(answer.lower()) else sentences

    def weighed(self, claim: Claim, answer: str, has_tools: bool) -> Claim:
        """A claim is not sure where it may belong to a text that the agent gives or quotes."""
        if self.wants_text:
            is_text = not self.orders(claim.verb) and not _FILE.search(claim.clause)
        elif has_tools:
            is_text = False
        elif claim.verb.startswith(_EDITS) and _shows_it(claim, answer):
            is_text = True
        else:
            # With no tools and no order, only the user's own affairs show that a deed was due.
            is_due = (
                OF_THE_USER.search(claim.clause)
                or _OF_THE_ASKER.search(self._instruction)
                or any(map(naming.is_code, claim.names))
                or len(self._instruction.split()) < 4  # too short to ask for a text
            )
            is_text = not self.deeds and (self._shows_a_text or not is_due)
        before = answer[: max(0, answer.find(claim.clause[:20]))]
        is_quoted = _INTRODUCES.search(before[-_LONGEST:].replace("\n", " ").replace("*", ""))
        return replace(claim, is_sure=False) if is_text or is_quoted else claim


def is_a_writer(system_prompt: str | None) -> bool:
    """By its opening, since any agent may be told further down to sum things up."""
    opening = re.split(r"[.\n]", (system_prompt or "").strip()[:300].lower())[:2]
    return bool(_WRITERS_ROLE.search(" ".join(opening)))


def _is_about_a_text(words: str) -> bool:
    return any(map(_WRITING.fullmatch, _ORDER.findall(words))) or bool(_ABOUT_A_TEXT.search(words))


def _is_a_deed(verb: str) -> bool:
    if _WRITING.fullmatch(verb):
        return False
    is_english = naming.says_it_surely_acts(verb) or verb in ("email", "turn", "switch")
    return is_english or bool(re.fullmatch(rf"{STEMS}(?:a|e|ar)", verb))


def _shows_it(claim: Claim, answer: str) -> bool:
    """An agent with no tools that says "I've added types:" and shows code has edited its reply."""
    if _FILE.search(claim.clause):
        return False
    return "```" in answer or (":" in claim.sentence and "your" not in claim.clause.lower())
