"""Posting to an address that the user has set."""

from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError
from urllib.parse import urlsplit
from urllib.request import HTTPRedirectHandler, ProxyHandler, Request, build_opener

from afterrun.errors import AfterrunError

_TIMEOUT_SECONDS = 10


class NotDelivered(AfterrunError):
    def __init__(self, cause: str, status: int | None = None, retry_after: str = "") -> None:
        super().__init__(cause)
        self.status = status
        self.retry_after = min(int(retry_after[:9]), 3600) if retry_after.isdecimal() else 0


class _NoRedirect(HTTPRedirectHandler):
    """urllib would follow with a GET, and take its 200 for a delivery."""

    def redirect_request(self, *details: Any) -> None:
        return None


def post(url: str, body: bytes, headers: dict[str, str]) -> None:
    """The message names only the host: a webhook's path is its secret."""
    try:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https"):
            raise NotDelivered("the address does not start with http:// or https://")
        is_local = parts.hostname in ("127.0.0.1", "::1", "localhost")
        opener = build_opener(ProxyHandler({} if is_local else None), _NoRedirect)
        opener.open(Request(url, body, headers), timeout=_TIMEOUT_SECONDS).close()
    except HTTPError as refusal:
        wait = refusal.headers.get("Retry-After", "")
        raise NotDelivered(
            f"{parts.hostname} answered {refusal.code}", refusal.code, wait
        ) from None
    except OSError as error:
        cause = getattr(error, "reason", error)
        raise NotDelivered(f"no answer from {parts.hostname}: {cause}") from None
    except (HTTPException, ValueError) as error:
        raise NotDelivered(
            f"the address or its answer is not HTTP ({type(error).__name__})"
        ) from None
