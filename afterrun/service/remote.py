"""The service's methods over HTTP. Both ends are this same release, so the route is private."""

import inspect
import json
from collections.abc import Callable
from functools import cache
from http.client import HTTPException
from typing import Any, get_type_hints
from urllib.error import HTTPError
from urllib.parse import urlsplit
from urllib.request import ProxyHandler, Request, build_opener

from pydantic import TypeAdapter, ValidationError

from afterrun.errors import AfterrunError, describe
from afterrun.service.operations import Service

ROUTE = "/api/internal"
OPERATIONS = frozenset(name for name in dir(Service) if not name.startswith("_"))
_JSON = "application/json"


class Unreachable(AfterrunError):
    pass


@cache
def _adapters(operation: str) -> dict[str, TypeAdapter[Any]]:
    hints = get_type_hints(getattr(Service, operation))
    return {name: TypeAdapter(hint) for name, hint in hints.items()}


def perform(service: Service, operation: str, body: bytes) -> bytes:
    """The server's half."""
    try:
        adapters = _adapters(operation) if operation in OPERATIONS else {}
        arguments = {k: adapters[k].validate_python(v) for k, v in json.loads(body).items()}
        inspect.signature(getattr(service, operation)).bind(**arguments)
        answer = adapters["return"]
    except (KeyError, TypeError, AttributeError, ValueError):
        raise AfterrunError("the server runs another release of Afterrun. Match them.") from None
    try:
        return answer.dump_json(getattr(service, operation)(**arguments))
    except AfterrunError:
        raise
    except Exception as error:
        raise AfterrunError(f"unexpected {describe(error)}, in the server.") from error


class RemoteService:
    """The command's half: stands in for the Service of a running server."""

    def __init__(self, url: str, token: str) -> None:
        self.url = url
        self._token = token
        is_local = urlsplit(url).hostname in ("127.0.0.1", "::1", "localhost")
        self._opener = build_opener(ProxyHandler({} if is_local else None))

    def __getattr__(self, operation: str) -> Callable[..., Any]:
        adapters = _adapters(operation)
        signature = inspect.signature(getattr(Service, operation))

        def call(*args: Any, **kwargs: Any) -> Any:
            given = signature.bind(self, *args, **kwargs).arguments
            del given["self"]
            body = {k: adapters[k].dump_python(v, mode="json") for k, v in given.items()}
            try:
                return adapters["return"].validate_json(self._post(operation, body))
            except ValidationError:
                raise AfterrunError(
                    f"{self.url} does not answer as this release of Afterrun does. Check the URL."
                ) from None

        return call

    def _post(self, operation: str, body: dict[str, Any]) -> bytes:
        timeout = 10 if operation == "ping" else None
        return self.request(f"{ROUTE}/{operation}", json.dumps(body).encode(), timeout)

    def request(
        self, path: str, body: bytes | None, timeout: float | None, accept: str = _JSON
    ) -> bytes:
        """With no body, a GET."""
        request = Request(f"{self.url}{path}", body, {"Content-Type": _JSON, "Accept": accept})
        request.add_unredirected_header("Authorization", f"Bearer {self._token}")
        try:
            with self._opener.open(request, timeout=timeout) as reply:
                return bytes(reply.read())
        except HTTPError as refusal:
            try:
                message = json.load(refusal)["error"]
            except (ValueError, KeyError, TypeError):
                message = f"{self.url} answered {refusal.code}. Is `afterrun serve` there?"
            raise AfterrunError(message) from None
        except (OSError, HTTPException, UnicodeError) as error:
            cause = getattr(error, "reason", error)
            raise Unreachable(
                f"no answer from {self.url}: {cause}. Is `afterrun serve` there?"
            ) from None
