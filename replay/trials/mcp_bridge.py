"""The program that an agent starts in place of an MCP server on standard input and output.

It passes each message on to the runner, which does all the work. It starts once for each server in
every trial, so it is run as a plain script that needs no packages and no variables:

    python -I -S mcp_bridge.py URL [ROLE COMMAND...]

COMMAND is what the agent meant to start. ROLE is `server` if that is known to be an MCP server, and
`unknown` if the runner must decide.
"""

import json
import os
import socket
import stat
import sys
from contextlib import suppress


def main(url: str, role: str = "", *command: str) -> None:
    if command:
        url = _introduce(url, role == "server", list(command))
    for line in sys.stdin.buffer:
        if line.strip() and (reply := _post(url, line)):
            sys.stdout.buffer.write(reply + b"\n")
            sys.stdout.buffer.flush()


def _introduce(url: str, is_server: bool, command: list[str]) -> str:
    """Tell the runner what the agent meant to start, and return the URL that stands in for it.

    If it is no MCP server, this process becomes that program and the call does not return.
    """
    mode = os.fstat(0).st_mode
    started = {
        "command": command,
        "is_server": is_server,
        "is_piped": stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode),
        "folder": os.getcwd(),
        "variables": dict(os.environ),
    }
    reply = json.loads(_post(f"{url}/start", json.dumps(started).encode()))
    if "url" in reply:
        return str(reply["url"])
    import shutil
    import signal

    # Python ignores these signals, and the program would inherit that.
    for name in {"SIGPIPE", "SIGXFSZ"} & vars(signal).keys():
        signal.signal(getattr(signal, name), signal.SIG_DFL)
    with suppress(OSError):
        if program := shutil.which(command[0], path=reply["path"]):
            os.execv(program, [program, *reply["arguments"]])
    print(f"{command[0]}: command not found", file=sys.stderr)
    sys.exit(127)


def _post(url: str, body: bytes) -> bytes:
    """Return the runner's reply to a request. Importing `http.client` would double the start-up."""
    address, _, path = url.removeprefix("http://").partition("/")
    host, _, port = address.rpartition(":")
    head = f"POST /{path} HTTP/1.0\r\nHost: {address}\r\nContent-Length: {len(body)}\r\n\r\n"
    with socket.socket() as connection:
        connection.connect((host, int(port)))
        connection.sendall(head.encode() + body)
        status, _, reply = connection.makefile("rb").read().partition(b"\r\n\r\n")
    if not status[9:].startswith(b"2"):
        raise OSError(f"the runner answered {status[9:12].decode()} {reply[:200]!r}")
    return reply


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except (BrokenPipeError, KeyboardInterrupt):
        os._exit(0)  # The client has finished with its server.
    except Exception as error:
        reason = f"Afterrun's MCP bridge failed: {error!r}"
        with suppress(OSError):
            _post(f"{sys.argv[1]}/give-up", json.dumps({"reason": reason}).encode())
        sys.exit(reason)
