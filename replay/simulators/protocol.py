""" """

import re
from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal

from afterrun.model.transcript import Transcript
from afterrun.model.values import Json

_TENANT = re.compile(r"(^|[._])(tenant|org|organi[sz]ation|workspace)([._]?id)?$", re.IGNORECASE)


@dataclass(frozen=True)
class CallContext:
    """Who is asking, and when."""

    caller: dict[str, Json] = field(default_factory=dict)
    now: datetime | None = None

    @classmethod
    def of(cls, transcript: Transcript) -> "CallContext":
        user = {"user_id": transcript.user_id} if transcript.user_id else {}
        tenant = {key: v for key, v in transcript.attributes.items() if _TENANT.search(key)}
        return cls(user | tenant, transcript.started_at)


Source = Literal["state", "recorded", "code", "gap"]


@dataclass(frozen=True)
class Answer:
    result: Json = None
    error: str | None = None
    """The tool's refusal. For a gap, why there is no answer and what to add."""
    source: Source = "state"
    estimated: list[str] = field(default_factory=list)
    """Dotted paths into the result. The empty one is the whole answer."""
    refused: bool = False
    """The tool refused, by its `error` or by a result that says so."""
