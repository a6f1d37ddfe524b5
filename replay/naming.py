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
    "update set change modify edit patch rename atualizar actualizar alterar trocar mudar cambiar"
)
_ACTING = _UPDATING | _set(
    "cancel delete remove create add close reopen send book refund approve reject mark archive "
    "ship pay reset submit confirm assign resolve escalate activate deactivate enable disable "
    "lock unlock block freeze suspend return exchange transfer renew complete issue apply start "
    "stop restart revoke publish notify charge release reserve dispatch upgrade downgrade "
    "cancelar excluir remover criar crear eliminar enviar fechar cerrar aprovar confirmar"
)
_IDENTIFYING = _set(
    "id key code number no num nr ref reference sku uuid guid slug isbn email username handle "
    "codigo numero"
)
_FILLER = _set("by up details detail info information record data for of the new do da de")


def words(name: str) -> list[str]:
    """Of snake_case, camelCase, kebab-case and dotted names alike."""
    spaced = re.sub(r"(?<=[a-z\d])(?=[A-Z])", " ", name)
    return re.findall(r"[^\W_]+", spaced.lower())


def _verb(tool: str) -> str | None:
    return next((word for word in words(tool) if word in _READING | _LISTING | _ACTING), None)


def says_it_reads(tool: str) -> bool:
    return _verb(tool) in _READING | _LISTING


def says_it_lists(tool: str) -> bool:
    return _verb(tool) in _LISTING


def says_it_acts(tool: str) -> bool:
    return _verb(tool) in _ACTING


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
