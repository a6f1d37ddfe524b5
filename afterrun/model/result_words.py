"""The words in which tools report success and failure, in lower case and without accents.

A match is a sign of a status. The lack of a match is never a sign of success.
"""

import re

from afterrun.model.naming import word_set

ERROR = word_set(
    "error errors err exception fault failure erro erros errores fehler erreur erreurs errore "
    "errori fout fel fejl feil virhe bład chyba hiba eroare hata greska kesalahan loi ошибка "
    "помилка грешка σφάλμα خطأ خطا שגיאה त्रुटि エラー 错误 錯誤 오류 에러"
)
SUCCESS = word_set(
    "ok success succeeded successful sucesso exito exitoso erfolg erfolgreich succes reussi "
    "successo gelukt sukces basarili успех успешно 成功 성공"
)
FAILED = word_set(
    "failed failure errored rejected refused denied declined aborted timeout timedout unsuccessful "
    "falha falhou recusado negado rejeitado fallo fallido rechazado denegado fehlgeschlagen "
    "abgelehnt echec echoue refuse fallito rifiutato mislukt 失敗 失败 실패"
)
"""As a status, these may also describe a record, such as a job or a payment."""
CALL_FAILED = ERROR | word_set(
    "fail ko nok notok notfound unauthorized unauthenticated forbidden badrequest ratelimited "
    "permissiondenied accessdenied requestdenied invalidargument invalidrequest internalerror "
    "servererror validationerror failedprecondition resourceexhausted deadlineexceeded "
    "alreadyexists notallowed"
)
GOING_WELL = SUCCESS | word_set(
    "okay done complete true yes sent paid active inactive open new pending running processing "
    "inprogress scheduled ready live draft healthy valid pendente pendiente ativo activo aberto "
    "abierto pago feito hecho listo pronto"
)
BLOCKED = word_set(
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
"""A search that worked, and had no hits."""

OPENS_A_REFUSAL = re.compile(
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
"""How a program starts to say that it failed. Content seldom starts so."""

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
        *sorted(ERROR | FAILED | BLOCKED),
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
"""Words that leave it open whether the tool did its job."""

NO_TROUBLE = re.compile(
    r"\b(?:0|no|zero|without(?: any)?) (?:\w+ )?(?:errors?|failures?|failed|problems?|warnings?"
    r"|conflicts?|skipped)\b(?: (?:were |was )?(?:found|detected|reported))?"
    r"|\b(?:errors?|failures?|failed|skipped) ?[:=] ?(?:0|none|null|false|\[\])(?!\w)"
)
PARTLY = re.compile(
    r"\b(?:but|however|although|except|mas|pero|aber|mais|partial(?:ly)?|failed|errors?|warning"
    r"|could ?n[o']t|unable|rolled back|reverted|dry.run|not (?:yet )?(?:been )?(?:\w+ed|sent))\b"
)
"""After a confirmation, these take some of it back."""

HELD_BACK = re.compile(
    r"(?:this tool call )?(?:requires?|needs?|pending|awaiting) (?:\w+ )?(?:approval|confirmation)"
    r"|(?:approval|confirmation) (?:required|needed|pending)$"
    r"|.{0,80}\bmust (?:be (?:approved|confirmed)|confirm|approve)\b"
)
"""The call waits for a person, so it has neither worked nor failed."""
NOT_YET = re.compile(r"\b(?:will|can|may|could|to|shall) be\b|\b(?:if|once|sera)\b")
"""With these, "cancelled" tells of the future."""
CALLED_OFF = re.compile(
    r"\b(request|operation|execution|call|tool|action) (?:was |has been )?(?:cancell?ed|stopped)"
)

SUCCEEDING = re.compile(
    r"\b(?:success|successful(?:ly)?|succeeded|com sucesso|con exito|correctamente|exitosamente"
    r"|erfolgreich|avec succes|con successo|succesvol|успешно)\b|成功|完了しました|[✅✓✔]"
    r"|^\W*(?:ok|okay|done|all set|pronto|feito|listo|hecho|erledigt)\W*$"
)
WRITTEN = word_set(
    "created updated saved added sent set changed modified edited written wrote stored recorded "
    "inserted appended applied issued submitted scheduled booked reserved registered posted queued "
    "uploaded moved renamed copied assigned completed complete processed executed affected "
    "initiated generated logged noted confirmed accepted placed marked replaced finished "
    "atualizado atualizada actualizado actualizada criado criada creado creada alterado alterada "
    "salvo guardado registrado registrada realizado realizada concluido concluida agendado agendada"
)
"""Any tool may confirm in these. "Shipped" or "closed" may instead be why it did nothing."""
