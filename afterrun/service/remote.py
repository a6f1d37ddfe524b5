"""The service's methods over HTTP. Both ends are this same release, so the route is private."""

import inspect
import json
from collections.abc import Callable
from functools import cache
from http.client import HTTPException
from typing import Any, get_type_hints
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

from pydantic import TypeAdapter

from afterrun.errors import AfterrunError
from afterrun.service.operations import Service

ROUTE = "/api/internal"
OPERATIONS = frozenset(name for name in vars(Service) if not name.startswith("_"))


class Unreachable(AfterrunError):
    pass


@cache
def _adapters(operation: str) -> dict[str, TypeAdapter[Any]]:
    hints = get_type_hints(getattr(Service, operation))
    return {name: TypeAdapter(hint) for name, hint in hints.items()}


def perform(service: Service, operation: str, body: bytes) -> bytes:
    """The server's half. Raises ValueError for a body that does not fit the operation."""
    adapters = _adapters(operation)
    try:
        arguments = {k: adapters[k].validate_python(v) for k, v in json.loads(body).items()}
        inspect.signature(getattr(service, operation)).bind(**arguments)
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(str(error)) from None
    return adapters["return"].dump_json(getattr(service, operation)(**arguments))


class RemoteService:
    """The command's half: stands in for the Service of a running server."""

    def __init__(self, url: str, token: str) -> None:
        self.url = url
        self._headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}
        self._opener = build_opener(ProxyHandler({}))

    def __getattr__(self, operation: str) -> Callable[..., Any]:
        adapters = _adapters(operation)
        signature = inspect.signature(getattr(Service, operation))

        def call(*args: Any, **kwargs: Any) -> Any:
            given = signature.bind(self, *args, **kwargs).arguments
            del given["self"]
            body = {k: adapters[k].dump_python(v, mode="json") for k, v in given.items()}
            return adapters["return"].validate_json(self._post(operation, body))

        return call

    def _post(self, operation: str, body: dict[str, Any]) -> bytes:
        url = f"{self.url}{ROUTE}/{operation}"
        try:
            with self._opener.open(Request(url, json.dumps(body).encode(), self._headers)) as reply:
                return bytes(reply.read())
        except HTTPError as refusal:
            try:
                message = json.load(refusal)["error"]
            except (ValueError, KeyError, TypeError):
                message = f"{self.url} answered {refusal.code}. Restart `afterrun serve` there."
            raise AfterrunError(message) from None
        except (OSError, HTTPException) as error:
            cause = getattr(error, "reason", error)
            raise Unreachable(f"no answer from {self.url}: {cause}. Try again.") from None
