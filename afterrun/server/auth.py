"""Who may send traces, and who may read.

The cookies that open the web page.

A ticket is signed, so signing in writes nothing and works on a full disk. Signing out is written
to the store, where a restarted server and the other collectors of a lake find it.
"""

import base64
import hmac
import ipaddress
import os
import secrets
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from urllib.parse import urlsplit

from afterrun.client import READ_TOKEN
from afterrun.collector.otlp import Refused
from afterrun.errors import AfterrunError
from afterrun.store import metadata
from afterrun.store.database import Database, StorageFault

INGEST_TOKEN = "AFTERRUN_INGEST_TOKEN"
SHORTEST_TOKEN = 16

# Docker Desktop passes a container's requests for this name on to the host's loopback.
_LOCAL_NAMES = ("localhost", "host.docker.internal")


class Guard:
    def __init__(self, on_loopback: bool) -> None:
        self.local_token = secrets.token_hex(24)
        """For commands on this machine, which find it in a file that only this user can read."""
        self._read = os.environ.get(READ_TOKEN, "").strip()
        self._ingest = os.environ.get(INGEST_TOKEN, "").strip()
        advice = "Make each with `openssl rand -hex 24`."
        if not on_loopback and not (self._read and self._ingest):
            raise AfterrunError(
                f"listening beyond loopback needs two tokens: {INGEST_TOKEN} for exporters, and "
                f"{READ_TOKEN} for reading. {advice}"
            )
        if any(0 < len(token) < SHORTEST_TOKEN for token in (self._read, self._ingest)):
            raise AfterrunError(f"a token is under {SHORTEST_TOKEN} characters. {advice}")
        if self._ingest and self._read in ("", self._ingest):
            raise AfterrunError(
                f"{INGEST_TOKEN} needs a different {READ_TOKEN} beside it, or exporters could "
                f"read. {advice}"
            )

    @property
    def needs_ingest_token(self) -> bool:
        return bool(self._ingest)

    @property
    def needs_read_token(self) -> bool:
        return bool(self._read)

    def check_sender(self, headers: Mapping[str, str]) -> None:
        if not self._ingest:
            _refuse_other_sites(headers)
        elif not _presents(headers, self._ingest, self._read):
            raise Refused(
                401,
                "the ingest token is missing or wrong: set "
                "OTEL_EXPORTER_OTLP_HEADERS=authorization=Bearer%20TOKEN",
            )

    def check_reader(self, headers: Mapping[str, str]) -> None:
        if self._read:
            self.check_command(headers)
        else:
            _refuse_other_sites(headers)

    def secret_with(self, key: bytes) -> bytes:
        """For signing tickets. They end with the token, and open no store but the key's."""
        return hmac.digest(key, self._read.encode(), "sha256")

    def check_command(self, headers: Mapping[str, str]) -> None:
        if _presents(headers, self._read, self.local_token):
            return
        if _presents(headers, self._ingest):
            raise Refused(403, f"the ingest token cannot read. Use the server's {READ_TOKEN}.")
        raise Refused(401, f"the token is missing or wrong. Set {READ_TOKEN} as on the server.")


def _presents(headers: Mapping[str, str], *tokens: str) -> bool:
    """In the places where OpenTelemetry's, Langfuse's, LangSmith's and Opik's clients put one."""
    scheme, _, credentials = headers.get("authorization", "").strip().rpartition(" ")
    offered = [credentials.encode(), headers.get("x-api-key", "").encode()]
    if scheme.lower() == "basic":
        with suppress(ValueError):
            offered.append(base64.b64decode(credentials).partition(b":")[2])
    return any(hmac.compare_digest(one, t.encode()) for one in offered for t in tokens if t)


def _refuse_other_sites(headers: Mapping[str, str]) -> None:
    """A web page can send requests to loopback, and can point its own host name there."""
    host = headers.get("host", "localhost")
    same_origin = headers.get("origin") in (None, f"http://{host}")
    if not (same_origin and _is_local(host)):
        raise Refused(
            403,
            "a request from another web site, or for a host name other than localhost, needs "
            f"tokens: start the server with {INGEST_TOKEN} and {READ_TOKEN}",
        )


def _is_local(host: str) -> bool:
    try:
        name = urlsplit(f"//{host}").hostname or ""
        return name in _LOCAL_NAMES or ipaddress.ip_address(name).is_loopback
    except ValueError:
        return False


TICKET_SECONDS = 14 * 86400


class Tickets:
    def __init__(self, database: Database, secret: Callable[[], bytes]) -> None:
        self._database = database
        self._secret = secret
        self._unsaved: dict[str, float] = {}
        """The sign-outs that the store has not taken yet."""

    def issue(self) -> str:
        return self._signed(f"{int(1000 * (time.time() + TICKET_SECONDS))}.{secrets.token_hex(16)}")

    def is_valid(self, ticket: str) -> bool:
        with suppress(StorageFault):
            self._save()
        found = self._read(ticket)
        return bool(
            found
            and found[0] not in self._unsaved
            and not metadata.is_signed_out(self._database, *found)
        )

    def end(self, ticket: str) -> None:
        if found := self.is_valid(ticket) and self._read(ticket):
            self._unsaved.update([found])
            try:
                self._save()
            except StorageFault as fault:
                raise StorageFault(
                    f"you are signed out of this server, but a restart would undo that: {fault}"
                ) from fault

    def _save(self) -> None:
        for name, expires_at in self._unsaved.copy().items():
            metadata.record_sign_out(self._database, name, expires_at)
            self._unsaved.pop(name, None)

    def _read(self, ticket: str) -> tuple[str, float] | None:
        """The id and the expiry of a ticket that is ours and has not expired."""
        claim = ticket.rpartition(".")[0]
        if not hmac.compare_digest(ticket.encode(), self._signed(claim).encode()):
            return None
        expiry_ms, _, name = claim.partition(".")
        return (name, expires_at) if (expires_at := int(expiry_ms) / 1000) > time.time() else None

    def _signed(self, claim: str) -> str:
        signature = hmac.digest(self._secret(), f"web page {claim}".encode(), "sha256")
        return f"{claim}.{signature.hex()}"
