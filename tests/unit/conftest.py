"""Keeps the unit tests quick: one that starts a process or uses the network fails."""

import sys

import pytest

SLOW = {"subprocess.Popen", "os.fork", "os.posix_spawn", "socket.bind", "socket.connect"}
ADVICE = "This test starts a process or opens a socket. Move it to tests/integration."
watching = []


def note(event, arguments):
    if watching and event in SLOW:
        watching.append(event)


sys.addaudithook(note)


@pytest.fixture(autouse=True)
def no_process_or_socket(monkeypatch):
    monkeypatch.setattr("helpers.run_command", lambda *_: pytest.fail(ADVICE))
    watching.append(None)
    yield
    seen = set(watching[1:])
    watching.clear()
    assert not seen, ADVICE
