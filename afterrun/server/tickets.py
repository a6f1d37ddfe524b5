"""The cookies that open the web page.

A ticket is signed, so signing in writes nothing and works on a full disk. Signing out is written
to the store, where a restarted server and the other collectors of a lake find it.
"""

import hmac
import secrets
import time
from collections.abc import Callable
from contextlib import suppress

from afterrun.store import metadata
from afterrun.store.database import Database, StorageFault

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
