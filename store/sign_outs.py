"""The web page's sessions that were ended before their time."""

import time

from afterrun.store.database import Database


def has_ended(database: Database, ticket: str, expires_at: float) -> bool:
    query = "FROM internal.sign_outs WHERE ticket = ? OR ticket IS NULL AND expires_at >= ?"
    return bool(database.rows(query, ticket, expires_at))


def end(database: Database, ticket: str | None, expires_at: float) -> None:
    """With no ticket, it ends all that expire by then."""
    with database.writing() as tables:
        past = "SELECT DISTINCT expires_at FROM internal.sign_outs WHERE expires_at < ?"
        tables.delete("sign_outs", "expires_at", tables.columns(past, time.time())["expires_at"])
        tables.insert("sign_outs", [{"ticket": ticket, "expires_at": expires_at}])
