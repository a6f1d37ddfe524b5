"""What names hint at. Recorded calls decide where they can; names fill in where they cannot."""

import re


def _set(words: str) -> frozenset[str]:
    return frozenset(words.split())


_READING = _set(
    "get read fetch find lookup look show view retrieve check describe load inspect query "
    "consultar consulta buscar busca obter obtener ler"
)
_LISTING = _set("list search listar pesquisar")
_UPDATING = _set(
    "update set change modify edit patch rename alter correct assign reassign move mark save "
    "reschedule atualizar actualizar alterar trocar mudar cambiar"
)
_ACTING = _UPDATING | _set(
    "cancel delete remove create add close reopen send book refund approve reject archive "
    "ship pay reset submit confirm resolve escalate activate deactivate enable disable "
    "lock unlock block freeze suspend return exchange transfer renew complete issue apply start "
    "stop restart revoke publish notify charge release reserve dispatch upgrade downgrade "
    "cancelar excluir remover criar crear eliminar enviar fechar cerrar aprovar confirmar"
)
_IDENTIFYING = _set(
    "id key code number no num nr ref reference sku uuid guid slug isbn email username handle "
    "codigo numero"
)
_DESCRIBING = _set("details detail info information status summary profile record")
_COMMENTING = _set("reason why note notes comment memo message justification motivo notify")
_STATUS = _set("status state stage estado situacao")
_FILLER = _set("by up details detail info information record data for of the new do da de")


def words(name: str) -> list[str]:
    """Of snake_case, camelCase, kebab-case and dotted names alike."""
    spaced = re.sub(r"(?<=[a-z\d])(?=[A-Z])", " ", name)
    return re.findall(r"[^\W_]+", spaced.lower())


_VERBS = _READING | _LISTING | _ACTING


def _verb(tool: str, key: str = "") -> str | None:
    """`issue` is no verb in `issue_details(issue_id)`."""
    return next((w for w in words(tool) if w in _VERBS and w not in words(key)), None)


def is_bare_noun(tool: str, key: str) -> bool:
    """As in `order(order_id)` or `ticket_info(id)`, where no word can be an unknown verb."""
    named = words(tool)
    return len(named) < 2 or named[-1] in _DESCRIBING or set(named) <= {*words(key), *_FILLER}


def is_comment(argument: str) -> bool:
    return not _COMMENTING.isdisjoint(words(argument))


def is_status(field: str) -> bool:
    return not _STATUS.isdisjoint(words(field))


def says_it_reads(tool: str) -> bool:
    return _verb(tool) in _READING | _LISTING


def says_it_lists(tool: str) -> bool:
    return _verb(tool) in _LISTING


def says_it_acts(tool: str, key: str = "") -> bool:
    return _verb(tool, key) in _ACTING


def says_it_updates(tool: str) -> bool:
    return _verb(tool) in _UPDATING


def is_id(name: str) -> bool:
    parts = words(name)
    return bool(parts) and (parts[-1] in _IDENTIFYING or parts[0] in ("id", "codigo", "numero"))


def subject(name: str) -> list[str]:
    """`order_id`, `get_order_details` and `newOrder` are all about an order."""
    verb = _verb(name) if not is_id(name) else None
    return [word for word in words(name) if word not in _IDENTIFYING | _FILLER and word != verb]


def same_field(argument: str, field: str) -> bool:
    return [word for word in words(argument) if word != "new"] == words(field)


def table_name(about: list[str]) -> str:
    name = "_".join(about) or "record"
    if re.search(r"(ss|us|x|ch|sh)$", name):
        return f"{name}es"
    if re.search(r"[^aeiou]y$", name):
        return f"{name[:-1]}ies"
    return name if name.endswith("s") else f"{name}s"
