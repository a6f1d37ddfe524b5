"""The verbs in which an agent says that it acted, and which of them mean the same deed."""

from functools import lru_cache

from afterrun.model import naming
from afterrun.model.languages import without_accents


def any_of(words: str) -> str:
    return f"(?:{words.replace(' ', '|')})"


DONE = any_of(
    "updated changed modified cancelled canceled refunded booked rebooked reserved scheduled "
    "rescheduled created deleted removed submitted processed issued placed exchanged returned "
    "transferred escalated upgraded downgraded reset closed activated deactivated saved sent added "
    "applied emailed forwarded credited assigned reassigned initiated moved filed renewed voided "
    "unsubscribed uploaded renamed archived"
)
# After "was" or "is", the other verbs mostly tell a record's past or a rule.
PLAINLY_DONE = any_of("updated changed cancelled canceled refunded deleted rescheduled")
TO_DO = any_of("update change cancel refund book reschedule delete remove reset submit")
# Portuguese and Spanish stems, to which endings are added.
STEMS = any_of(
    "atualiz actualiz alter modific cambi troc mud cancel anul reembols estorn reserv agend cri "
    "cre elimin borr apag envi registr process proces tramit"
)
ANY_PAST = any_of(
    "[a-z-]{1,30}[a-df-z]ed done made put set paid sent took taken wrote written bought sold "
    "undone undid withdrew withdrawn froze frozen given shut split rewrote rewritten built"
)
ANY_IBERIAN = r"(?:\w{2,30}[ai]d[oa]s?|hech[oa]s?|feit[oa]s?|devuelt[oa]s?|puest[oa]s?|pag[oa]s?)"

_NO_DEEDS = (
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
"""How verbs of looking, thinking and talking start. They need no tool that writes."""

_DEEDS = {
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
"""A meeting is cancelled by `delete_event`, and a bag is removed by `update_baggage`."""
_CHANGING = ("updat", "chang", "modif", "atualiz", "actualiz", "alter", "cambi")
_MAKING = "creat open log submit criar crear abrir"
_FITS_A_REMOVAL = (
    "updat chang modif process submit appl issu initiat complet finish handl resolv fix sort took "
    "taken done made clos end stop return reset archiv deactiv disabl clean freed releas withdr "
    "scrap ditch wip kill revers undid undon dismiss "
    "atualiz actualiz alter cambi proces tramit conclu feit hech hice gestion efetu efectu realiz"
)
"""To close a loan is to end it or to process it, and not to renew it."""
_SHIPPING = ("ship", "deliver", "dispatch", "despach", "transit")
_STEM = 4


def is_a_deed(verb: str) -> bool:
    verb = without_accents(verb)
    return verb.startswith(("notif", "checked ")) or not verb.startswith(_NO_DEEDS)


@lru_cache(maxsize=1024)
def kind_of(verb: str) -> str | None:
    """None for a verb such as "updated" or "processed", which fits almost any write."""
    verb = without_accents(verb)
    return next((kind for kind, stems in _DEEDS.items() if _starts(verb, stems)), None)


def means(word: str, verb: str) -> bool:
    """`modify` means "modified" and `cancel` "anulado", but `reserve` does not mean "reset"."""
    if not verb:
        return False
    if word.startswith(verb[:_STEM]) and (verb.startswith(word[:-1]) or word.startswith(verb[:6])):
        return True
    return kind_of(verb) is not None and kind_of(word) == kind_of(verb)


@lru_cache(maxsize=4096)
def is_named_like(tool: str, verb: str) -> bool:
    return any(means(word, verb) for word in naming.purpose(tool))


def can_do(tool: str, verb: str) -> bool:
    """Whether a write by a tool of this name can be what the verb speaks of."""
    kind = kind_of(verb)
    if kind is None and len(verb) >= _STEM and _takes_away(tool):  # "di de baja" has a short verb
        return _starts(without_accents(verb), _FITS_A_REMOVAL)
    if kind is None:
        # To open a ticket is not to change an address.
        return not (verb.startswith(_CHANGING) and _starts(naming.words(tool)[0], _MAKING))
    return any(_starts(word, _ALSO_DONE_BY[kind]) for word in naming.words(tool))


def deed_stems(verb: str) -> tuple[str, ...]:
    """How a word starts that speaks of the same deed."""
    if not verb:
        return ()
    kind = kind_of(verb)
    return (verb[: max(_STEM, len(verb) - 3)], *(_DEEDS[kind].split() if kind else ()))


def status_stems(verb: str) -> tuple[str, ...]:
    """How a status starts that the verb may repeat, as "enviado" does `shipped`."""
    same = deed_stems(verb) if kind_of(verb) in ("cancel", "delete") else ()
    shipping = _SHIPPING if verb.startswith(("sent", "envi", "entreg")) else ()
    return (verb[:_STEM], *same, *shipping) if verb else ()


def _takes_away(tool: str) -> bool:
    first = "".join(naming.purpose(tool)[:1])
    return kind_of(first) in ("cancel", "delete") or first == "close"


def _starts(word: str, stems: str) -> bool:
    return word.startswith(tuple(stems.split()))
