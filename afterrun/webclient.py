"""Connections for the HTTP requests that Afterrun sends: to its server, and to users' addresses."""

import ssl
from functools import cache
from typing import TYPE_CHECKING
from urllib.request import getproxies, proxy_bypass

if TYPE_CHECKING:  # It is slow to import, and most commands send nothing.
    import httpx2

_LOOPBACK = ("127.0.0.1", "::1", "localhost")


def transport_for(url: "httpx2.URL") -> "httpx2.HTTPTransport":
    """Return a transport with the proxy and the certificates that Python's own library would use.

    Left to itself, httpx2 would send loopback requests to a proxy too, and obey ALL_PROXY.
    """
    import httpx2

    return httpx2.HTTPTransport(proxy=_proxy_for(url), verify=_trust(url.scheme), trust_env=False)


def async_transport_for(url: "httpx2.URL") -> "httpx2.AsyncHTTPTransport":
    """Return the same for a client that is asynchronous, and is made anew for each request."""
    import httpx2

    trust = _shared_trust(url.scheme)
    return httpx2.AsyncHTTPTransport(proxy=_proxy_for(url), verify=trust, trust_env=False)


def _proxy_for(url: "httpx2.URL") -> str | None:
    is_direct = url.host in _LOOPBACK or proxy_bypass(url.netloc.decode())
    proxy = None if is_direct else getproxies().get(url.scheme)
    return f"http://{proxy}" if proxy and "://" not in proxy else proxy


def _trust(scheme: str) -> ssl.SSLContext:
    # Loading certificates is slow, so plain HTTP gets a context that trusts none.
    is_plain = scheme == "http"
    return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT) if is_plain else ssl.create_default_context()


_shared_trust = cache(_trust)
