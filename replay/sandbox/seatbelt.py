"""Wraps a trial's command in macOS's sandbox, Seatbelt. It has not been run on a Mac.

Seatbelt cannot filter by host name, so the trial reaches other machines only through the
supervisor's HTTP proxy.
"""

import json
from collections.abc import Iterator

from afterrun.replay.sandbox.hosts import LOOPBACK, Host
from afterrun.replay.sandbox.plan import Restrictions

PROGRAM = "/usr/bin/sandbox-exec"


def confined(
    command: list[str], restrictions: Restrictions, trials: str, writable: list[str], proxy: int
) -> list[str]:
    """Return a command that runs `command` in the sandbox.

    `trials` is the folder of all trials' folders, and `proxy` the port of the HTTP proxy.
    """
    return [PROGRAM, "-p", "\n".join(_profile(restrictions, trials, writable, proxy)), *command]


def _profile(
    restrictions: Restrictions, trials: str, writable: list[str], proxy: int
) -> Iterator[str]:
    """Yield the rules. Where two match, the later one counts."""
    own = " ".join(f"(subpath {_quoted(path)})" for path in writable)
    yield "(version 1) (allow default)"
    yield "(deny file-write* network* appleevent-send lsopen job-creation signal)"
    yield "(allow signal (target same-sandbox))"
    yield f"(deny file-read-data (subpath {_quoted(trials)}))"
    yield f"(allow file-read-data file-write* {own})"
    yield '(allow file-write-data (regex #"^/dev/(null|zero|tty.*|ptmx|dtracehelper|fd/.*)$"))'
    for path in restrictions["hidden"]:
        yield f"(deny file-read-data file-write* (subpath {_quoted(path)}))"
    yield '(allow network-bind network-inbound (local ip "localhost:*"))'
    yield f"(allow network* {own})"
    for host in [Host(LOOPBACK, proxy), *map(Host._make, restrictions["hosts"])]:
        if host.name == LOOPBACK:
            yield f'(allow network-outbound (remote ip "localhost:{host.port or "*"}"))'
        elif host.name.startswith("/"):
            yield f"(allow network-outbound (literal {_quoted(host.name)}))"


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
