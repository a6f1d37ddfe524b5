"""Reads a provider's response as it arrives, for an error and for why the reply ended."""

import json
import re
from contextlib import suppress
from typing import Any

from afterrun.model.provider_errors import Trouble, trouble_in_error, trouble_in_text

_FINISH = re.compile(
    rb'"(?:(?:finish|stop|done)_?reason|incomplete_details":\s*\{\s*"reason)":\s*"(\w{1,40})"',
    re.IGNORECASE,
)
_LONGEST_ERROR = 100_000


class ReplyBody:
    def __init__(self, status: int) -> None:
        self._status = status
        self._start = self._line = b""
        self.finishes: set[str] = set()
        self.trouble = self._refusal() if status >= 400 else None

    def add(self, chunk: object, is_last: bool) -> None:
        """A chunk is bytes, text, or an event that botocore has parsed."""
        if not isinstance(chunk, bytes | str):
            chunk = json.dumps(chunk, default=str) + "\n"
        data = chunk.encode(errors="replace") if isinstance(chunk, str) else chunk
        self._start += data[: _LONGEST_ERROR - len(self._start)]
        if self._status >= 400:
            self.trouble = self._refusal()
            return
        *lines, self._line = (self._line + data + b"\n" * is_last).split(b"\n")
        for part in [*lines, self._start] if is_last else lines:
            self.finishes.update(word.decode() for word in _FINISH.findall(part))
            if b'"error"' in part and (error := _error_in(part.removeprefix(b"data:"))):
                trouble = trouble_in_error(error)
                self.trouble = trouble and (trouble, json.dumps(error)[:1000])

    def _refusal(self) -> tuple[Trouble, str] | None:
        text = self._start.decode(errors="replace")
        trouble = trouble_in_text(text, is_from_model=True, status=self._status)
        return trouble and (trouble, f"{self._status} {' '.join(text[:1000].split())}".strip())


def _error_in(event: bytes) -> Any:
    with suppress(ValueError, RecursionError):
        match json.loads(event):
            case {"error": error} | {"response": {"error": error}} if error:
                return error
            case {"choices": [{"error": error}]}:  # OpenRouter's
                return error
            case {"type": "error"} as error:
                return error
    return None
