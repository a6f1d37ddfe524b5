"""Inside a trial's process: notes how the agent's latest request to a model went.

Many agents catch a provider's error and apologise, or retry until the trial's time is up. The note
is a file, since the runner has to read it after it has killed the process.
"""

import json
import os
import re
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial, wraps
from pathlib import Path
from typing import Any

from wrapt import register_post_import_hook

from afterrun.model.provider_errors import MODEL_URL, Trouble, trouble_in, trouble_in_text

_STREAM_ERRORS = {
    "botocore.exceptions": "EventStreamError",
    "litellm.exceptions": "MidStreamFallbackError",
    "agents.exceptions": "ModelBehaviorError",
}
_FINISH = re.compile(
    rb'"(?:(?:finish|stop|done)_?reason|incomplete_details":\s*\{\s*"reason)":\s*"(\w{1,40})"',
    re.IGNORECASE,
)


class ModelWatch:
    def __init__(self, path: str) -> None:
        self._path = Path(path)
        self._lock = threading.RLock()
        self._trouble: tuple[Trouble, str] | None = None
        self._finishes: set[str] = set()
        self._unanswered: list[float] = []

    def install(self) -> None:
        """By inner modules, since a project may have an openai.py of its own."""
        for name in ("httpx", "httpx2"):
            _on_import(f"{name}._client", "Client", self._watch_sending)
            _on_import(f"{name}._client", "AsyncClient", self._watch_awaiting)
        _on_import("requests.sessions", "Session", self._watch_sending)
        _on_import("botocore.client", "BaseClient", self._watch_botocore)
        for name in ("openai", "anthropic"):
            _on_import(f"{name}._exceptions", "APIError", self._watch_raising)
        for module, name in _STREAM_ERRORS.items():
            _on_import(module, name, partial(self._watch_raising, always=True))

    def _watch_awaiting(self, client_class: Any) -> None:
        send = client_class.send

        @wraps(send)
        async def watched(client: Any, request: Any, **options: Any) -> Any:
            if not _is_for_model(request):
                return await send(client, request, **options)
            with self._asking():
                return self._answered(await send(client, request, **options), options)

        client_class.send = watched

    def _watch_sending(self, client_class: Any) -> None:
        send = client_class.send

        @wraps(send)
        def watched(client: Any, request: Any, **options: Any) -> Any:
            if not _is_for_model(request):
                return send(client, request, **options)
            with self._asking():
                return self._answered(send(client, request, **options), options)

        client_class.send = watched

    def _watch_botocore(self, client_class: Any) -> None:
        call = client_class._make_api_call

        @wraps(call)
        def watched(client: Any, *args: Any, **kwargs: Any) -> Any:
            if not client.meta.service_model.service_name.startswith("bedrock"):
                return call(client, *args, **kwargs)
            with self._asking():
                result = call(client, *args, **kwargs)
                self._trouble = None
                self._finishes.add(str(result.get("stopReason")))
                return result

        client_class._make_api_call = watched

    def _watch_raising(self, kind: Any, always: bool = False) -> None:
        """An error inside a stream comes after a 200, and only the SDK sees it."""
        initialise = kind.__init__

        @wraps(initialise)
        def watched(error: Any, *args: Any, **kwargs: Any) -> None:
            initialise(error, *args, **kwargs)
            if always or _is_for_model(getattr(error, "request", None)):
                self._failed(error)

        kind.__init__ = watched

    @contextmanager
    def _asking(self) -> Iterator[None]:
        self._unanswered.append(started := time.time())
        self._write()
        try:
            yield
        except Exception as error:
            self._failed(error)
            raise
        finally:
            self._unanswered.remove(started)
            self._write()

    def _answered(self, response: Any, options: dict[str, Any]) -> Any:
        self._trouble = None
        if (status := response.status_code) >= 400:
            body = ""
            with suppress(Exception):  # the body of a stream is not read yet
                body = response.text
            if trouble := trouble_in_text(body, is_from_model=True, status=status):
                self._trouble = trouble, f"{status} {' '.join(body[:1000].split())}".strip()
        elif not options.get("stream") and (finish := _FINISH.search(response.content)):
            self._finishes.add(finish[1].decode())
        return response

    def _failed(self, error: BaseException) -> None:
        if found := trouble_in(error):
            self._trouble = found
            self._write()

    def _write(self) -> None:
        with self._lock, suppress(OSError):
            note = {
                "trouble": self._trouble,
                "finishes": list(self._finishes),
                "asked_at": min(self._unanswered, default=None),
            }
            draft = self._path.with_suffix(f".{os.getpid()}")
            draft.write_text(json.dumps(note))
            draft.replace(self._path)


def _on_import(module: str, name: str, watch: Callable[[Any], None]) -> None:
    """Another version of the library may lack the class, and must still load."""
    register_post_import_hook(lambda m: watch(vars(m)[name]) if name in vars(m) else None, module)


def _is_for_model(request: Any) -> bool:
    path = str(getattr(request, "url", "")).partition("?")[0]
    return getattr(request, "method", None) == "POST" and bool(MODEL_URL.search(path))
