"""Identifies a harness, which is what surrounds the model, so that a change in it can be named."""

import hashlib
import json
import re
from functools import lru_cache

from msgspec.json import decode, encode

from afterrun.model.transcript import ToolDefinition
from afterrun.model.values import Json

# Matches what a prompt template fills in, which differs on every request without making another
# harness. Short numbers stay, since "refund up to 50" is a different rule from "refund up to 500".
_CAPITALISED = r"[A-ZÀ-ÖØ-Þ][a-zß-öø-ÿĀ-ž][\w'’-]*"  # noqa: RUF001
_FILLED_IN = re.compile(
    "|".join(
        [
            r"(?<![\w.+-])[\w.+-]+@[\w.-]+",
            r"\b\d{1,4}[-/.]\d{1,2}[-/.]\d{1,4}(T[\d:.+Z-]+)?",
            r"\b\d{1,2}:\d{2}[\d:.+Z-]*( ?[AaPp][Mm]\b)?",
            r"\b\d{1,2}(st|nd|rd|th)? (of |de )?\w+,? (de )?\d{4}\b",
            rf"\b{_CAPITALISED} \d{{1,2}}(st|nd|rd|th)?,? \d{{4}}\b",
            r"(?<![\w-])(?=[\w-]*\d)((?=[\w-]*[^\W\d])[\w-]{4,}|[\d-]{5,})",
            r"(?i:(?<=\bid)( is|[:=#])? ?\S*\d\S*)",
            rf"(?<=[^\s.!?#*>-] ){_CAPITALISED}( (d[aeo]s? |van |von )?{_CAPITALISED})*",
        ]
    )
)


def harness_parts(
    system_prompt: str | None,
    tools: list[ToolDefinition],
    settings: dict[str, Json],
    version: str | None,
) -> dict[str, str]:
    """Return a short value for each part: system prompt, tools, settings and version."""
    parts = {"system prompt": _template_digest(system_prompt)} if system_prompt else {}
    parts |= _tool_parts(encode(tools))
    parts |= {f"setting {name}": json.dumps(v, sort_keys=True) for name, v in settings.items()}
    return dict(sorted((parts | ({"version": version} if version else {})).items()))


def harness_id(parts: dict[str, str]) -> str | None:
    """Return the id of a harness from its parts, or None if nothing is known of it."""
    return _digest(parts) if parts else None


def _digest(value: Json) -> str:
    return hashlib.sha256(encode(value, order="sorted")).hexdigest()[:8]


@lru_cache(maxsize=64)
def _tool_parts(tools: bytes) -> dict[str, str]:
    return {
        f"tool {t['name']}": _digest([t["description"], t["parameters"]]) for t in decode(tools)
    }


@lru_cache(maxsize=64)
def _template_digest(prompt: str) -> str:
    return _digest(_FILLED_IN.sub("_", prompt).strip())
