"""Connections for the HTTP requests that Afterrun sends: to its server, and to users' addresses."""

import ssl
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

    is_direct = url.host in _LOOPBACK or proxy_bypass(url.netloc.decode())
    proxy = None if is_direct else getproxies().get(url.scheme)
    if proxy and "://" not in proxy:
        proxy = f"http://{proxy}"
    # Loading certificates is slow, so plain HTTP gets a context that trusts none.
    is_plain = url.scheme == "http"
    trust = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT) if is_plain else ssl.create_default_context()
    return httpx2.HTTPTransport(proxy=proxy, verify=trust, trust_env=False)
