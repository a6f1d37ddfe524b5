"""Starts a real MCP server, and asks it to describe itself. It never calls a tool.

It runs as a plain script in a sandbox that has no network. Its job is JSON on standard input, with
the server's `command`, `folder` and `variables`, and the `requests` to make. It prints the result
of each by its method, and leaves out those that the server refused.
"""

import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import count
from typing import Any

_MAX_PAGES = 100
_CLIENT = {"name": "afterrun", "version": "1"}
_STATELESS = {
    "io.modelcontextprotocol/protocolVersion": "2026-07-28",
    "io.modelcontextprotocol/clientCapabilities": {},
}
# Without these, `npx` and `uvx` keep trying the network although they have the package.
_OFFLINE = {"npm_config_offline": "true", "UV_OFFLINE": "1"}


class Connection:
    """The client's side of a session with a server, over any transport."""

    def __init__(
        self, send: Callable[[dict[str, Any]], None], replies: Iterable[str] | Iterable[bytes]
    ) -> None:
        self._send_message, self._replies = send, replies
        self._ids = count(1)
        self._envelope: dict[str, Any] = {}

    @classmethod
    def to(cls, server: "subprocess.Popen[bytes]") -> "Connection":
        """Return a connection over a process's standard input and output."""
        requests = server.stdin
        assert requests and server.stdout

        def send(message: dict[str, Any]) -> None:
            requests.write(json.dumps(message).encode() + b"\n")
            requests.flush()

        return cls(send, server.stdout)

    def open(self) -> Any:
        """Greet the server in whichever way it knows, and return what it says of itself."""
        greeting = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": _CLIENT}
        if (result := self.ask("initialize", greeting)) is not None:
            self._send(method="notifications/initialized")
            return result
        self._envelope = {"_meta": _STATELESS}
        return self.ask("server/discover", {})

    def ask_for_all_pages(self, method: str, params: dict[str, Any]) -> Any:
        whole = self.ask(method, params)
        for _ in range(_MAX_PAGES):
            if not (whole and (cursor := whole.pop("nextCursor", None))):
                break
            if (page := self.ask(method, {**params, "cursor": cursor})) is None:
                return None
            for key, value in page.items():
                whole[key] = whole.get(key, []) + value if isinstance(value, list) else value
        return whole

    def ask(self, method: str, params: dict[str, Any]) -> Any:
        number = next(self._ids)
        self._send(id=number, method=method, params={**params, **self._envelope})
        for line in self._replies:
            with suppress(ValueError, AttributeError):  # Some servers log to standard output.
                message = json.loads(line)
                if message.get("method") and "id" in message:
                    self._send(id=message["id"], error={"code": -32601, "message": "not offered"})
                elif message.get("id") == number:
                    return message.get("result")
        raise EOFError

    def _send(self, **message: Any) -> None:
        self._send_message({"jsonrpc": "2.0", **message})


def main() -> None:
    text = sys.stdin.read()
    for name, default in json.loads(text)["folders"].items():
        folder = json.dumps(os.environ.get(name, default))[1:-1]
        text = text.replace(f"<<{name}>>", folder)
    job = json.loads(text)
    results = {}
    try:
        pipe, variables = subprocess.PIPE, {**os.environ, **job["variables"], **_OFFLINE}
        server = subprocess.Popen(
            job["command"], stdin=pipe, stdout=pipe, cwd=job["folder"], env=variables
        )
        connection = Connection.to(server)
        results["initialize"] = connection.open()
        for method, params in job["requests"].items():
            results[method] = connection.ask_for_all_pages(method, params)
    except (EOFError, BrokenPipeError):
        pass
    except OSError as error:
        print(f"{error.strerror}: {error.filename}", file=sys.stderr)
    print(json.dumps({method: found for method, found in results.items() if type(found) is dict}))


if __name__ == "__main__":
    main()
