"""What a rule's formulas see of one call."""

import hashlib
import re
import string
from collections.abc import Container
from dataclasses import dataclass, field
from datetime import UTC, datetime
from itertools import count

from afterrun.model.outcome import Estimated, is_known, resolve_estimates
from afterrun.model.transcript import Transcript
from afterrun.model.values import Json, as_text
from afterrun.replay.simulators.records.expressions import (
    Arguments,
    LeftOut,
    NotThere,
    Partial,
    Scope,
    look_up,
)
from afterrun.replay.simulators.records.rules import Writing
from afterrun.replay.simulators.records.templates import render

ASKER = "$context.user_id"
_TENANT = re.compile(r"(^|[._])(tenant|org|organi[sz]ation|workspace)([._]?id)?$", re.IGNORECASE)
_ALPHABETS = {"9": string.digits, "A": string.ascii_uppercase, "a": string.ascii_lowercase}
_ALPHABETS |= {"f": "0123456789abcdef", "F": "0123456789ABCDEF"}


@dataclass(frozen=True)
class Setting:
    """Who is asking, and when."""

    context: dict[str, Json] = field(default_factory=dict)
    now: datetime | None = None

    @classmethod
    def of(cls, transcript: Transcript) -> "Setting":
        user = {"user_id": transcript.user_id} if transcript.user_id else {}
        tenant = {key: v for key, v in transcript.attributes.items() if _TENANT.search(key)}
        return cls(user | tenant, transcript.started_at)


def given(arguments: Json, key: Container[str] = ()) -> Arguments:
    """Models send null for the optional arguments that they skip. A lone null clears a field."""
    named = arguments if isinstance(arguments, dict) else {}
    if None not in named.values() or (key and sum(name not in key for name in named) == 1):
        return Arguments(named)
    return Arguments({name: value for name, value in named.items() if value is not None})


def scope_of(
    arguments: Arguments, setting: Setting, serial: int = 0, taken: Container[str] = ()
) -> dict[str, Json]:
    """`serial` makes fresh ids differ from call to call, and be the same from trial to trial."""

    def now(form: str = "%Y-%m-%dT%H:%M:%S") -> Estimated:
        moment = setting.now or datetime.now(UTC)
        epoch = {"seconds": int(moment.timestamp()), "ms": int(moment.timestamp() * 1000)}
        return Estimated(epoch.get(form) or moment.strftime(form), varies=True)

    def new_id(start: str | int, shape: str = "") -> Estimated:
        made = (_made_up_id(start, shape, n) for n in count(serial))
        tries = zip(range(1000), made, strict=False)
        return Estimated(
            next((one for _, one in tries if str(one) not in taken), None), varies=True
        )

    return {"args": arguments, "context": Partial(setting.context), "now": now, "new_id": new_id}


def _made_up_id(start: str | int, shape: str, serial: int) -> str | int:
    if isinstance(start, int):
        return start + serial
    noise = hashlib.shake_128(f"{start} {shape} {serial}".encode()).digest(len(shape))
    letters = (_ALPHABETS.get(mark, mark) for mark in shape)
    return start + "".join(among[n % len(among)] for among, n in zip(letters, noise, strict=True))


def key_parts(rule: Writing, scope: Scope) -> list[Json]:
    """Raises NotThere."""

    def part(name: str) -> Json:
        if name == ASKER and "user_id" not in scope["context"]:
            return "me"  # a conversation has one asker, named or not
        value = render(name, scope) if name.startswith("$") else look_up(scope["args"], [name])
        if value is None:
            raise LeftOut(name)
        if not is_known(value):
            raise NotThere(name)
        return resolve_estimates(value)

    return list(map(part, rule.key))


def keys_of(rule: Writing, scope: Scope) -> list[str]:
    """Several, where the argument is a list of keys. Raises NotThere."""
    parts = key_parts(rule, scope)
    if len(parts) == 1 and isinstance(parts[0], list):
        return list(dict.fromkeys(map(as_text, parts[0])))
    return [joined_key(parts)]


def joined_key(parts: list[Json]) -> str:
    return "/".join(map(as_text, parts))
