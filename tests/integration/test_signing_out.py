"""Signing out ends a session for whoever has a copy of its cookie."""

import time

import pytest

from afterrun.server.auth import Tickets
from afterrun.store import metadata
from afterrun.store.database import StorageFault
from afterrun.store.metadata import TICKET_SECONDS
from helpers import Workspace
from lakes import need_scale

TOKENS = {"AFTERRUN_TOKEN": "r" * 20}


def sign_in(server):
    reply = server.request("/sign-in", f"token={TOKENS['AFTERRUN_TOKEN']}")
    return reply.getheader("Set-Cookie").partition(";")[0].partition("=")[2]


def visit(server, ticket, path="/runs", body=None):
    cookie = f"afterrun{server.url.rpartition(':')[2]}={ticket}"
    return server.request(path, body, Cookie=cookie).status


def test_a_copied_cookie_stops_working_also_after_a_restart_or_a_restore(project):
    with project.serving(env=TOKENS) as server:
        ended, other = sign_in(server), sign_in(server)
        project.run("backup", "copy")
        assert visit(server, ended) == 200 and visit(server, ended, "/sign-out", "") == 303
        assert (visit(server, ended), visit(server, other)) == (401, 200)
        for junk in ("", "..", "1.a.b", f"{other}0", ended):
            assert visit(server, junk, "/sign-out", "") == 303
        assert len(project.sql("from internal.sign_outs")) == 1
    with project.serving(env=TOKENS) as server:
        assert (visit(server, ended), visit(server, other)) == (401, 200)
    project.run("restore", "copy")
    with project.serving(env=TOKENS) as server:
        assert (visit(server, ended), visit(server, sign_in(server))) == (401, 200)


def test_the_collectors_of_a_lake_share_sessions_and_their_end(tmp_path):
    need_scale("deltalake")
    one, two = Workspace(tmp_path / "one"), Workspace(tmp_path / "two")
    for project in (one, two):
        project.write("afterrun.yaml", {"lake": str(tmp_path / "lake")})
    with one.serving(env=TOKENS) as first, two.serving(env=TOKENS) as second:
        ticket = sign_in(first)
        assert visit(second, ticket) == 200
        visit(first, ticket, "/sign-out", "")
        assert visit(second, ticket) == 401


def test_a_ticket_expires_and_its_sign_out_is_then_dropped(store, monkeypatch):
    tickets, now = Tickets(store.database, lambda: b"secret"), time.time()
    ended, kept = tickets.issue(), tickets.issue()
    tickets.end(ended)
    assert tickets.is_valid(kept) and not Tickets(store.database, lambda: b"other").is_valid(kept)
    monkeypatch.setattr(time, "time", lambda: now + TICKET_SECONDS + 60)
    assert not tickets.is_valid(kept)
    tickets.end(tickets.issue())
    assert len(store.database.rows("from internal.sign_outs")) == 1


def test_a_sign_out_that_cannot_be_stored_holds_and_is_stored_later(store, monkeypatch):
    def refuse(*_):
        raise StorageFault("the disk is full.")

    tickets, restarted = (Tickets(store.database, lambda: b"secret") for _ in range(2))
    ticket = tickets.issue()
    with monkeypatch.context() as patch:
        patch.setattr(metadata, "record_sign_out", refuse)
        with pytest.raises(StorageFault, match="a restart would undo"):
            tickets.end(ticket)
        assert not tickets.is_valid(ticket)
    assert tickets.is_valid(tickets.issue()) and not restarted.is_valid(ticket)
