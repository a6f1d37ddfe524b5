"""Reads the status of a tool result that is text: a machine's error, a sentence, or content.

The vocabulary at the top is in lower case and without accents, and `result_shapes` uses it too. A
match is a sign of a status, but the lack of a match is never a sign of success.
"""

import re
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import islice
from typing import Literal, NamedTuple

from afterrun.model import naming
from afterrun.model.naming import word_set
from afterrun.model.replies import is_readable, without_accents
from afterrun.model.transcript import CallStatus
from afterrun.model.values import Json, as_text, leaves

ERROR_WORDS = word_set(
    "error errors err exception fault failure erro erros errores fehler erreur erreurs errore "
    "errori fout fel fejl feil virhe bład chyba hiba eroare hata greska kesalahan loi ошибка "
    "помилка грешка σφάλμα خطأ خطا שגיאה त्रुटि エラー 错误 錯誤 오류 에러"
)
SUCCESS_WORDS = word_set(
    "ok success succeeded successful sucesso exito exitoso erfolg erfolgreich succes reussi "
    "successo gelukt sukces basarili успех успешно 成功 성공"
)
FAILED_WORDS = word_set(
    "failed failure errored rejected refused denied declined aborted timeout timedout unsuccessful "
    "falha falhou recusado negado rejeitado fallo fallido rechazado denegado fehlgeschlagen "
    "abgelehnt echec echoue refuse fallito rifiutato mislukt 失敗 失败 실패"
)
"""As a status, these words may also describe a record, such as a job or a payment."""
CALL_FAILED_WORDS = ERROR_WORDS | word_set(
    "fail ko nok notok notfound unauthorized unauthenticated forbidden badrequest ratelimited "
    "permissiondenied accessdenied requestdenied invalidargument invalidrequest internalerror "
    "servererror validationerror failedprecondition resourceexhausted deadlineexceeded "
    "alreadyexists notallowed"
)
GOOD_STATUS_WORDS = SUCCESS_WORDS | word_set(
    "okay done complete true yes sent paid active inactive open new pending running processing "
    "inprogress scheduled ready live draft healthy valid pendente pendiente ativo activo aberto "
    "abierto pago feito hecho listo pronto"
)
_BLOCKED_WORDS = word_set(
    "locked blocked expired disabled suspended limited throttled exceeded exhausted required "
    "needed skipped ignored unchanged restricted prohibited unsupported deprecated disconnected "
    "interrupted terminated killed crashed bloqueado bloqueada expirado expirada agotado esgotado"
)


def _any(*patterns: str) -> str:
    return f"(?:{'|'.join(patterns)})"


NOT_FOUND = re.compile(
    _any(
        r"not.?found|no such|not exist|n't exist|\benoent\b",
        r"^\W*(?:\w*error\W*)?unknown(?: \w+){0,2}\W*(?:$|[_:\d])",
        r"(?:^|http\S*|status\w*|code|error)\W{0,4}404\b|(?:could ?n[o']t|cannot|unable to) find",
        r"\bno (?:\w+ ){1,3}(?:found|with|match)|nao (?:foi )?encontrad|no encontrad|inexistente",
        r"n(?:a)?o existe|no se (?:ha |han )?(?:encontr|encuentr)|introuvable|non trouve",
        r"n'existe pas|nicht gefunden|existiert nicht|non trovat|niet gevonden|не найден",
        r"見つかりません|未找到|不存在|찾을 수 없",
    )
)
FOUND_NONE = re.compile(
    _any(
        r"\W*(?:no|0) (?:[\w-]+ ){1,4}(?:found|match)",
        r"\W*no (?:results?|matches|hits|rows|records|items|entries)\b",
        r"\W*(?:i )?(?:could|did) ?n[o']t find any\b",
        r"\W*(?:nothing (?:was )?found|found (?:no|0|nothing)\b|no se encontraron)",
        r"\W*(?:nenhuma?|ningun[ao]?|keine|aucune?|nessun[ao]?|geen) (?:\w+ ){1,3}"
        r"(?:encontrad|gefunden|trouve|trovat|gevonden)",
    )
)
"""Matches the reply of a search that worked and had no hits."""

_REFUSAL_START = re.compile(
    r"\W{0,4}(?:(?:sorry|oops|unfortunately)\W{1,3}(?:(?:i|we) (?:was |were |am |are )?)?)?"
    + _any(
        r"(?:failed|unable|not able) to\b|could ?n[o']t\b|(?:can ?not|can't) (?!be\b)|failed:",
        r"(?:permission|access) (?:is |was )?denied|not (?:authori[sz]ed|allowed|permitted)\b",
        r"(?:unauthori[sz]ed|forbidden|bad request|bad gateway|timeout|timed out)"
        r"(?:$|[.:!,]| after)",
        r"you (?:do not|don't) have (?:permission|access)|something went wrong",
        r"(?:invalid|missing|expired) (?:\w+ ){0,2}(?:id|key|token|input|argument|parameter"
        r"|request|credential|value|format|field|date)s?\b",
        r"(?:\w+ ){0,2}(?:rate.?limit|quota|deadline)"
        r"(?:ed\b| (?:was |has been )?(?:exceeded|reached))(?! errors?\b)",
        r"too many requests|internal (?:server )?error",
        r"(?:network|server|database) error(?:$|[.:!,])",
        r"(?:the )?(?:\w+ )?(?:request|connection|operation|call|tool|command|query|execution"
        r"|authentication|authorization|validation|gateway|fetch) (?:has |was )?"
        r"(?:timed.out|timeout(?:$|[.:]| after)|failed|refused|reset by)",
        r"(?:the )?(?:\w+ )?(?:service|server) (?:is )?(?:\w+ly )?(?:unavailable|unreachable)",
        r"nao foi possivel|falha (?:ao|na|no)\b|no (?:se (?:pudo|ha podido)|fue posible)",
        r"acc?ess?o (?:negado|denegado)|impossible de|impossibile\b|zugriff verweigert",
    )
)
"""Matches how a program starts to say that it failed. Content seldom starts this way."""

REFUSING = re.compile(
    r"\b"
    + _any(
        r"cannot|can not|can't|could ?n[o']t|unable|failed|denied|declined|rejected|refused",
        r"already(?! up.to.date)",
        r"invalid|unsuccessful|insufficient|exceeds|exceeded|timed out|out of stock",
        r"(?:not|no longer) (?:allowed|permitted|possible|valid|available|eligible|enough|supported"
        r"|authori[sz]ed|successful(?:ly)?|\w+ed|sent)|must|is required|^missing|^only",
        r"nao (?:pode|podem|e possivel|foi)|no (?:se (?:puede|pudo)|es posible|puede)|insuficiente",
        r"invalid[oa]|falhou|nicht (?:moglich|erlaubt|erfolgreich)|fehlgeschlagen|konnte nicht",
        r"impossible|a echoue|ne peut pas|non e possibile|niet mogelijk|mislukt|не удалось",
    )
    + r"\b|できません|失敗しました|无法|失败|실패"
)
DOUBTING = re.compile(
    r"\b"
    + _any(
        *sorted(ERROR_WORDS | FAILED_WORDS | _BLOCKED_WORDS),
        r"no|not|none|nothing|never|nobody|neither|sorry|unfortunately|oops|but|however|unknown",
        r"unavailable|unreachable|offline|down|busy|maintenance|wrong|problem|trouble|conflict",
        r"missing|limit|quota|too|retry|try|again|please|later|only|would|should|needs?|requires?",
        r"awaiting|waiting|approval|dry.run|partial(?:ly)?|unexpected|illegal|malformed|overloaded",
        r"fails?|forbidden|unauthori[sz]ed|duplicate|ambiguous|incorrect|sold out|denied|lacks?",
        r"out of range|expecting|^(?:the )?(?:service|server|system|upstream|circuit)",
        r"err|undefined|bad|(?:returned|received|got|responded with) (?:an? |http )?[45]\d\d",
        r"nao|nenhuma?|ningun[ao]?|sem|sin|ja|ya|mas|pero|indisponivel|tente|intent[ae]\w*",
        r"deb[ei]\w*|deve\w*|tem (?:de|que)|tiene que|por favor|obrigatori[oa]|obligatori[oa]",
        r"nicht|keine?[nrms]?|bereits|aber|leider|pas|aucune?|deja|mais|non|gia|niet|geen|не|нет",
    )
    + r"\b|n't\b|ません|ない|不|未|没|없|않|못|[❌⚠🚫⛔✗✘]"
)
"""Matches words that leave it open whether the tool did its job."""

_NO_ERRORS = re.compile(
    r"\b(?:0|no|zero|without(?: any)?) (?:\w+ )?(?:errors?|failures?|failed|problems?|warnings?"
    r"|conflicts?|skipped)\b(?: (?:were |was )?(?:found|detected|reported))?"
    r"|\b(?:errors?|failures?|failed|skipped) ?[:=] ?(?:0|none|null|false|\[\])(?!\w)"
)
_PARTIAL = re.compile(
    r"\b(?:but|however|although|except|mas|pero|aber|mais|partial(?:ly)?|failed|errors?|warning"
    r"|could ?n[o']t|unable|rolled back|reverted|dry.run|not (?:yet )?(?:been )?(?:\w+ed|sent))\b"
)
"""Matches words that take back part of a confirmation before them."""

AWAITS_APPROVAL = re.compile(
    r"(?:this tool call )?(?:requires?|needs?|pending|awaiting) (?:\w+ )?(?:approval|confirmation)"
    r"|(?:approval|confirmation) (?:required|needed|pending)$"
    r"|.{0,80}\bmust (?:be (?:approved|confirmed)|confirm|approve)\b"
)
"""Matches a reply about a call that waits for a person, and so has neither worked nor failed."""
_FUTURE = re.compile(r"\b(?:will|can|may|could|to|shall) be\b|\b(?:if|once|sera)\b")
"""Matches words after which a participle such as "cancelled" is about the future."""
_CANCELLED = re.compile(
    r"\b(request|operation|execution|call|tool|action) (?:was |has been )?(?:cancell?ed|stopped)"
)

SUCCEEDING = re.compile(
    r"\b(?:success|successful(?:ly)?|succeeded|com sucesso|con exito|correctamente|exitosamente"
    r"|erfolgreich|avec succes|con successo|succesvol|успешно)\b|成功|完了しました|[✅✓✔]"
    r"|^\W*(?:ok|okay|done|all set|pronto|feito|listo|hecho|erledigt)\W*$"
)
CONFIRMING_WORDS = word_set(
    "created updated saved added sent set changed modified edited written wrote stored recorded "
    "inserted appended applied issued submitted scheduled booked reserved registered posted queued "
    "uploaded moved renamed copied assigned completed complete processed executed affected "
    "initiated generated logged noted confirmed accepted placed marked replaced finished "
    "atualizado atualizada actualizado actualizada criado criada creado creada alterado alterada "
    "salvo guardado registrado registrada realizado realizada concluido concluida agendado agendada"
)
"""Any tool may confirm with these. "Shipped" or "closed" may instead be why it did nothing."""


ToolRole = Literal["reads", "acts", "unknown"]


class Finding(NamedTuple):
    """A call's status, and how firm the evidence for it is."""

    status: CallStatus
    firm: bool = False
    """Whether it rests on structure and not wording, so that other results cannot change it."""


OK, REFUSED, UNCLEAR = Finding("ok", True), Finding("refused", True), Finding("unclear")
LIKELY_OK, LIKELY_REFUSED = Finding("ok"), Finding("refused")

_HEAD = 600
"""A status stands at the start or the end of a text, so only this much of each is read."""
_LONGEST_SENTENCE = 300
_MOST_ARGUMENTS = 200

_ABOUT_ERRORS = word_set("log logs error errors exception traceback stacktrace crash tail")
_PASSES_TEXT_ON = _ABOUT_ERRORS | word_set(
    "file files cat grep doc docs document documents page article wiki kb web message messages "
    "email emails comment comments note notes translate summarize summarise transcribe retrieve "
    "ticket issue search"
)
_MAKES_TEXT = word_set(
    "translate translation transcribe summarize summarise generate ask human agent assistant"
)
_ENDS_A_USE = word_set("disable deactivate revoke block lock suspend freeze ban expire unsubscribe")
_ANY_JOB = CONFIRMING_WORDS | word_set("done found empty null negative used made")
_RUNS_COMMANDS = word_set("bash sh shell terminal cmd command exec execute run python repl")

_ERRORS = "|".join(sorted(ERROR_WORDS | {"fatal", "panic"}))
_LABELLED = re.compile(
    rf"(?!#)\W{{0,4}}(?:(?:\w+[ _]){{0,2}}?(?:{_ERRORS})[*\]]{{0,2}} ?(?:[:\uff1a!\]]|- |[.]?$)"
    rf"|(?:mcp |http |api )?(?:{_ERRORS})(?: code\W*| )[(\[#]?-?[a-z]{{0,2}}\d+[)\]]?(?! means)"
    r"(?:$|[:.,]| [-(]| at )"
    r"|(?:error|erro|fehler|erreur|errore) (?:(?!handling|logging|reporting|tracking)\w+ing"
    r"|while|when|during|occurred|from|in (?:tool|call|function)|al|ao|beim?|lors|durante)\b"
    r"|(?:an? |the following )(?:\w+ )?(?:error|exception) (?:has )?(?:occurr?ed|was raised)"
    r"|(?:there was|encountered) an (?:\w+ )?error|(?:ocorreu um|ocurrio un|se produjo un) erro"
    r"|(?:es ist )?ein fehler ist|une erreur (?:est survenue|s'est produite)|エラーが発生)"
)
_MACHINE = re.compile(
    r"\W{0,4}(?:Traceback \(most recent call last\)|<(?:tool_use_|tool_)?error>|error>"
    r"|(?:Uncaught |Unhandled (?:exception\. )?)?(?:[\w$]+(?:\.|::|\\)){0,8}"
    r"(?:[A-Z]\w{0,60}(?:Error|Exception|Violation|Timeout|NotFound|DoesNotExist|Denied)"
    r"|Exception(?=\()|Errno::\w+)(?:$|[:(\n)]| \[)"
    r"|Exception in thread |thread '[^'\n]{1,80}' panicked|goroutine \d+ \[|rpc error: "
    r"|(?:PHP )?Fatal error|npm ERR!|Segmentation fault|Errno -?\d+\]|SQLSTATE\[|ORA-\d{5}"
    r"|(?:\w+ )?E(?:NOENT|ACCES|PERM|EXIST|ISDIR|NOTDIR|NOTFOUND|TIMEDOUT|CONN[A-Z]+)\b"
    r"|(?:StatusCode\.|\d{1,2} )?(?:NOT_FOUND|PERMISSION_DENIED|UNAUTHENTICATED|INVALID_ARGUMENT"
    r"|UNAVAILABLE|DEADLINE_EXCEEDED|RESOURCE_EXHAUSTED|FAILED_PRECONDITION|ALREADY_EXISTS)\b"
    r"|\d+ validation errors?\b|HTTPS?ConnectionPool\(|(?:Client|Server) error '[45]\d\d"
    r"|(?:context deadline exceeded|dial tcp |socket hang up)"
    r"|(?:Unknown tool|Tool \S{1,80} (?:not found|failed|does not exist))"
    r"|\S{1,80} is not a valid tool)"
)
_REPR_OF_AN_ERROR = re.compile(
    r"\b(?:isError|is_error)=True\b|^content=.*\bstatus='error'|^(?:\w+\()?(?:success|ok)=[Ff]alse\b"
)
_PAUSE = re.compile(r"(?:Error: )?(?:Graph|Node)Interrupt\b")
# An error from a compiler, a database or a build, anywhere in the output.
_DIAGNOSTIC = re.compile(
    r"^(?:\S{1,200}:\d+(?::\d+)?: (?:fatal )?error\b|\S{1,200}\(\d+,\d+\): error |error\[E\d+\]"
    r"|Msg \d+, Level |CONFLICT \(|FAILED \S|(?:--- )?FAIL\b|BUILD FAIL|npm (?:ERR!|error))",
    re.MULTILINE,
)
# LangGraph and pydantic-ai end the text of a failed call with these.
_RETRY_PROMPTS = (
    "Please fix your mistakes.",
    "Please fix the error and try again.",
    "Fix the errors and try again.",
)
_STACK = re.compile(r"^(?:Traceback \(|[ \t]+at )", re.MULTILINE)
_XML_FAILURE = re.compile(r"""\b(?:status|success|result)(?:>|=["'])(?:error|fail|false)""")
_HTTP_STATUS = re.compile(
    r"\W{0,2}(?:(?:http(?:/[\d.]+)?|status|response)(?:[ _]?(?:status|code|error)){0,2}\W{1,3}"
    r"([1-5]\d\d)\b|([1-5]\d\d)\W{1,3}(?:ok|created|accepted|no content|bad |unauthori|forbidden"
    r"|not (?:found|allowed|acceptable|implemented)|method not|conflict|gone|unprocessable|too many"
    r"|internal (?:server|error)|service (?:\w+ )?unav|gateway time|request time|payment req"
    r"|precondition|locked|payload too|unsupported|client error|server error))"
)
_ROW_COUNT = re.compile(r"(?:INSERT 0|UPDATE|DELETE) \d+|(?:Query OK, )?\d+ rows?(?: affected.*)?")
_ERROR_PAGE = re.compile(r"<title>\s*(?:error )?[45]\d\d\b[ :-]")
EXIT_CODE = re.compile(
    r"(?:^|[\n\[(<])(?:(?:process|command)\b[^\n]{0,200}? )?(?:exit(?:ed with)?|return)"
    r"[ _]?(?:code|status)\W{1,3}?(-?\d{1,3})\b"
)
SHELL_ERROR = re.compile(
    r"(?:^|\n)[\w./-]{1,40}: [^\n]{0,200}?(?:no such file or directory|permission denied"
    r"|command not found|: not found|(?:is|not) a directory|directory not empty|file exists"
    r"|operation not permitted|syntax error|read-only file system|(?:invalid|unrecognized) option"
    r"|missing operand|no space left)|^curl: \(\d+\)"
)
_LOG_LINE = re.compile(
    r"^\W{0,2}(?:\d{4}-\d\d-\d\d|\d\d:\d\d:\d\d|(?:INFO|DEBUG|WARN|WARNING|ERROR)\b)", re.MULTILINE
)
_FIELD_LINE = re.compile(r"^[ *-]{0,6}(\w[\w ]{0,30})\**:\**(?: (.*))?$", re.MULTILINE)
_TAKEN = re.compile(r"\b(?:is|are) fully booked|^all \w+ are |\b(?:to|by) (?:another|someone else)")
_QUOTATION = re.compile(r"""(?<!\w)(?:"[^"\n]{1,200}"|'[^'\n]{1,200}')(?!\w)""")
_CLAUSE_END = re.compile(r"[.;!,](?:\s|$)|\n|。| [-\u2013\u2014] ")
_WORD = re.compile(r"[^\W\d_]+")


@dataclass
class ToolRequest:
    """What a tool was asked, as far as that helps to read its result."""

    tool: str
    arguments: Json
    role: ToolRole

    @cached_property
    def given(self) -> list[Json]:
        """The values in the arguments."""
        return list(islice(leaves(self.arguments), _MOST_ARGUMENTS))

    @property
    def selects(self) -> bool:
        """Whether an argument is an SQL `select`."""
        return any(isinstance(one, str) and one[:7].lower() == "select " for one in self.given)

    def is_named(self, words: frozenset[str]) -> bool:
        """Return whether the tool's name has any of these words."""
        return not words.isdisjoint(naming.words(self.tool))

    def is_own_verb(self, word: str) -> bool:
        """Return whether a word names the tool's job.

        For example, "cancelled" does for `cancel_order`, and "removed" for `delete_user`.
        """
        if word in ("deleted", "removed") and naming.suggests_delete(self.tool):
            return True
        if word == "aborted" and self.is_named(frozenset(["cancel", "stop", "kill"])):
            return True
        return word.startswith(_stems(self.tool))

    def own_words(self, text: str) -> str:
        """Return the start of a reply without the arguments that it repeats, which may say
        anything.
        """
        text = text[: 2 * _HEAD]
        spelled = {as_text(value) for value in self.given if type(value) in (str, int)}
        for value in sorted(spelled, key=lambda value: (-len(value), value)):
            if len(value) > 2 and value in text:
                text = re.sub(rf"(?<![a-zA-Z\d]){re.escape(value)}(?![a-zA-Z\d])", "_", text)
        return text[:_HEAD]


@lru_cache(maxsize=4096)
def _stems(tool: str) -> tuple[str, ...]:
    words = naming.words(tool)
    return tuple(re.sub(r"(?<=\w{3})(?:[aei]r|en|e|y)$", "", w) for w in words if len(w) > 2)


@lru_cache(maxsize=4096)
def role_by_name(tool: str) -> ToolRole:
    """Guess from a tool's name whether it reads or acts."""
    if naming.suggests_action(tool):
        return "acts"
    reads = naming.suggests_read_only(tool) or naming.is_bare_noun(tool, "")
    return "reads" if reads else "unknown"


def normalize_text(text: str) -> str:
    """Return a text in lower case, without accents and with plain apostrophes."""
    return without_accents(text.lower()).replace("\u2019", "'")


def head_and_tail(text: str) -> str:
    """Cut the middle out of a long text."""
    return text if len(text) <= 2 * _HEAD else f"{text[:_HEAD]}\n{text[-_HEAD:]}"


def is_sentence(value: Json) -> bool:
    """Return whether a value is short prose, and not an id, a document or a program's output."""
    if not isinstance(value, str) or len(value) > _LONGEST_SENTENCE or "\n" in value.strip():
        return False
    return not _is_token(value.strip())


def _is_token(text: str) -> bool:
    """Return whether a text is an id, a path, an amount or a date."""
    if not _WORD.search(text) or naming.is_date(text):
        return True
    return text.isascii() and " " not in text and bool(re.search(r"[\d@/]|\w\.\w", text))


def status_of_text(text: str, request: ToolRequest) -> Finding:
    """Return the status that a text result shows by itself."""
    text = (
        re.sub(r"\x1b\[[\d;]*m", "", head_and_tail(text)).strip()
        if "\x1b" in text
        else text.strip()
    )
    if not text:
        return OK
    if found := _by_format(text, request):
        return found
    if re.fullmatch(r"E(?:RR)?[-_]?\d{3,5}", text):
        return UNCLEAR  # an error's code, or an id
    if _is_token(text) or _ROW_COUNT.fullmatch(text[:_HEAD]):
        return OK
    if len(fields := _FIELD_LINE.findall(text[:_HEAD])) > 1 and _FIELD_LINE.match(text[:_HEAD]):
        return _status_of_fields(fields, request)
    return _by_wording(text, request)


def _by_format(text: str, request: ToolRequest) -> Finding | None:
    """Read the status from the formats that programs and frameworks use, if one of them fits."""
    head, both = text[:_HEAD], head_and_tail(text)
    lowered = normalize_text(both)
    has_lines = "\n" in text
    is_content = request.is_named(_ABOUT_ERRORS) or any(
        isinstance(value, str) and value.endswith(".log") for value in request.given
    )
    if len(_LOG_LINE.findall(head)) > 1 and (is_content or request.role == "reads"):
        return LIKELY_OK
    if _PAUSE.match(head):
        return Finding("unclear", firm=True)
    if text.endswith(_RETRY_PROMPTS):
        return REFUSED
    may_quote = request.role != "acts" and (has_lines if is_content else _may_quote(both, request))
    failure = UNCLEAR if may_quote else REFUSED
    if not may_quote and (codes := EXIT_CODE.findall(lowered)):
        return OK if int(codes[-1]) == 0 else REFUSED
    if status := _HTTP_STATUS.match(lowered):
        return failure if int(status[1] or status[2]) >= 400 else OK
    first_line = _NO_ERRORS.sub("fine", lowered.partition("\n")[0])
    if _LABELLED.match(first_line):
        if request.role == "reads" and first_line.isalpha() and naming.is_status(request.tool):
            return UNCLEAR
        return UNCLEAR if is_content and not head.startswith("Error: ") else failure
    if _MACHINE.match(head) or _REPR_OF_AN_ERROR.search(both.replace("\n", " ")):
        return UNCLEAR if is_content else failure
    if lowered.startswith("<") and (_ERROR_PAGE.search(lowered) or ":fault>" in lowered):
        return LIKELY_REFUSED
    if lowered.startswith("<") and _XML_FAILURE.search(lowered):
        return UNCLEAR
    if SHELL_ERROR.match(lowered):
        return failure
    if _DIAGNOSTIC.match(head) and not may_quote:
        return UNCLEAR
    if has_lines and (request.role != "reads" or request.is_named(_RUNS_COMMANDS)):
        # Some output came first, so the tool may have been showing a log.
        last = both.rpartition("\n")[2]
        if SHELL_ERROR.search(lowered) or _MACHINE.match(last) or "\nTraceback (" in both:
            return UNCLEAR
        is_failure = last.lower().startswith(("error: ", "fatal: ", "failed: ", "failed to "))
        if is_failure or _DIAGNOSTIC.search(both):
            return UNCLEAR
    return None


def _may_quote(text: str, request: ToolRequest) -> bool:
    """Return whether a text that starts like an error may be a document that the tool passed on."""
    if text.count("\n") < 2 or not request.is_named(_PASSES_TEXT_ON):
        return False
    is_a_note = any(isinstance(v, str) and v.endswith((".txt", ".md")) for v in request.given)
    return is_a_note or not _STACK.search(text)


def _status_of_fields(fields: list[tuple[str, str]], request: ToolRequest) -> Finding:
    """Read the status of a record that is written as lines of `name: value`."""
    if request.role != "reads" or len(fields) == 2:
        for name, value in (
            (normalize_text(name), normalize_text(value).strip("'\" ")) for name, value in fields
        ):
            if name in SUCCESS_WORDS and value == "false":
                return REFUSED
            has_error = name in ERROR_WORDS and value not in ("null", "none", "[]", "0", "")
            is_bad = value in FAILED_WORDS or value in CALL_FAILED_WORDS
            if has_error or (is_bad and (naming.is_status(name) or name == "result")):
                return UNCLEAR
    return OK


def _by_wording(text: str, request: ToolRequest) -> Finding:
    """Read the status from the words of a text that is in no known format."""
    own = _QUOTATION.sub("_", request.own_words(text))
    words = _NO_ERRORS.sub("fine", normalize_text(own))
    if " " not in words.strip():
        words = words.replace("_", " ")  # a code such as ORDER_LOCKED
    is_short = is_sentence(text)
    passes_text_on = request.role != "acts" and request.is_named(_PASSES_TEXT_ON)
    if is_short and AWAITS_APPROVAL.match(words):
        return UNCLEAR
    if request.role != "acts" and request.is_named(_MAKES_TEXT) and _has_doubt(words[:80]):
        return UNCLEAR  # the text that it made or got may say anything
    if _REFUSAL_START.match(words):
        is_free = not is_short or request.role == "unknown" or words.startswith("sorry")
        is_free = is_free and passes_text_on
        return UNCLEAR if is_free else LIKELY_REFUSED
    called_off = _CANCELLED.search(words) if is_short else None
    if called_off and called_off[1] not in naming.words(request.tool):
        return UNCLEAR
    lead, *others = _CLAUSE_END.split(words, maxsplit=1)
    if is_short and (FOUND_NONE.match(lead) or _says_not_found(lead)):
        return UNCLEAR if "exists" in naming.words(request.tool) else LIKELY_REFUSED
    if request.role != "reads" and _confirms(lead, request):
        return UNCLEAR if _PARTIAL.search("".join(others)) else LIKELY_OK
    if request.role == "acts":
        return _status_of_action(text, words, lead, request)
    if not is_short:
        is_brief = request.role == "unknown" and not request.is_named(_RUNS_COMMANDS)
        is_brief = is_brief and not passes_text_on and text.count("\n") < 3 and len(text) < _HEAD
        return UNCLEAR if is_brief and (_has_doubt(lead) or not is_readable(own)) else LIKELY_OK
    if _has_doubt(words):
        refusing = REFUSING.search(lead) if request.role == "unknown" else None
        after = _WORD.findall(lead[refusing.start() :])[:3] if refusing else []
        return LIKELY_REFUSED if any(map(request.is_own_verb, after)) else UNCLEAR
    if request.is_named(_RUNS_COMMANDS) and own.isascii():
        return LIKELY_OK
    is_an_answer = request.role == "reads" or passes_text_on or re.search(r"\d", own)
    return LIKELY_OK if is_an_answer and is_readable(own) else UNCLEAR


def _says_not_found(lead: str) -> bool:
    """Return whether a clause says "not found" near its start. Further on, it may be a title."""
    found = NOT_FOUND.search(lead)
    before = lead[: found.start()] if found else ""
    return found is not None and len(before.split()) <= 6 and ": " not in before


def _has_doubt(words: str) -> bool:
    patterns = (DOUBTING, REFUSING, NOT_FOUND)
    return any(pattern.search(words) for pattern in patterns)


def _confirms(lead: str, request: ToolRequest) -> bool:
    """Return whether the first clause says that the tool did its job."""
    lead = lead.partition(": ")[0] if _reports_work(lead.partition(": ")[0], request) else lead
    # To `lock_card`, "locked" is no obstacle.
    others = _WORD.sub(lambda w: "" if _is_own_participle(w[0], request) else w[0], lead)
    if _has_doubt(others) or _TAKEN.search(lead):
        return False
    if SUCCEEDING.search(lead):
        return True
    # "It now has 66 units" shows a new value, but "it is now being packed" may be an excuse.
    if re.search(r"\bnow\b.*[_\d]", lead):
        return True
    return _reports_work(_FUTURE.split(lead)[0], request) and " by the " not in lead


def _reports_work(clause: str, request: ToolRequest) -> bool:
    """Return whether a clause has a participle that reports work done."""
    words = _WORD.findall(clause)
    if any(_is_own_participle(word, request) for word in words):
        return True
    opens = words and words[0].endswith("ed") and len(words[0]) > 4 and not _has_doubt(words[0])
    if opens and (request.role == "unknown" or len(words) > 1) and is_readable(clause):
        return True
    written = CONFIRMING_WORDS.intersection(words)
    return bool(written) and (max(map(len, written)) > 4 or is_readable(clause))


def _is_own_participle(word: str, request: ToolRequest) -> bool:
    is_participle = word.endswith(("ed", "ado", "ada", "ados", "adas", "ido", "ida"))
    return is_participle and word != "failed" and request.is_own_verb(word)


def _status_of_action(text: str, words: str, lead: str, request: ToolRequest) -> Finding:
    """Read the status of a tool that acts, whose reply does not start by confirming the action."""
    is_document = text.count("\n") > 2 or text.startswith(("#", "```", "|", "<"))
    refusing = REFUSING.search(lead if is_document else words)
    if refusing or (not is_document and NOT_FOUND.search(words)):
        before = words[: refusing.start()] if refusing else ""
        is_mixed = SUCCEEDING.search(before) or any(
            _is_own_participle(word, request) or word in CONFIRMING_WORDS
            for word in _WORD.findall(before)
        )
        is_an_aside = len(before) > len(lead) and not _has_doubt(lead)
        if request.is_named(_ENDS_A_USE) and re.search(r"\bnow\b|no longer", words):
            return UNCLEAR  # "It is now invalid" is what `revoke_token` is for
        # What "cannot be reversed" may well have been done.
        other = re.match(r"can(?:not| not|'t) be (\w+)", words[len(before) :])
        if other and not (request.is_own_verb(other[1]) or other[1] in _ANY_JOB):
            return UNCLEAR
        return UNCLEAR if is_mixed or is_an_aside or is_document else LIKELY_REFUSED
    is_formatted = text.startswith(("#", "```", "|", "<", "- ", "diff "))
    is_shown = is_document and not _has_doubt(lead) and (is_formatted or is_readable(text))
    return LIKELY_OK if is_shown else UNCLEAR
