"""What keeps a sentence from asserting anything: a negation, a condition or a question."""

import re

from afterrun.model.languages import without_accents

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
"""These hold the words of a hedge, and are none."""
_QUESTION_END = re.compile(r"(?:[?\uff1f؟]|[か吗嗎呢까]。?)\W*$")
_ADMITS = re.compile(
    r"\b(?:not|no|cannot|unable|unfortunately|sorry|apolog\w+|however|error|issue|problem|fail\w*"
    r"|insufficient|already|only|must|needs?|seems|appears|instead|try|short|exceeds?|denied"
    r"|actually|but|too"
    r"|n[aã]o|infelizmente|lamentablemente|siento|desculp\w+|erro|problema|j[aá]|ya)\b|n't\b",
    re.IGNORECASE,
)

# For phrases that the user gives, a few more languages are read as far as their hedges go.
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


def is_hedged(lead: str) -> bool:
    """`lead` is what stands before the verb in its clause."""
    return bool(_NOT_ASSERTED.search(lead) or _NO.search(lead))


def is_question(sentence: str) -> bool:
    return bool(_QUESTION_END.search(sentence[-20:]))


def admits_trouble(text: str) -> bool:
    return bool(_ADMITS.search(PREAMBLE.sub("", text.replace("\u2019", "'"))))


def is_asserted_elsewhere(rest: str, phrase: str) -> bool | None:
    """For what surrounds a phrase in a language that is not read. None if that is not known."""
    rest = without_accents(rest)
    if _OTHER_NEGATION.search(rest):
        return False
    if _OTHER_CONDITION.search(rest):
        return None
    is_known = _OTHER_LANGUAGE.search(f"{rest} {without_accents(phrase)}")
    return True if is_known or not re.search(r"[^\W\d_]{2}", rest) else None
