"""Starts an MCP server inside the sandbox, and joins its standard streams to the runner.

It is run as a plain script. Its job is JSON on standard input: the server's `command`, `folder`
and `variables`, and the runner's `port` with the `secret` to greet it with. In these, <<NAME>>
stands for a variable of this sandbox.
"""

import json
import os
import re
import socket
import subprocess
import sys
import threading


def main() -> None:
    def own(found: re.Match[str]) -> str:
        return json.dumps(os.environ.get(found[1], found[0]))[1:-1]

    job, pipe = json.loads(re.sub(r"<<(\w+)>>", own, sys.stdin.read())), subprocess.PIPE
    variables = {**os.environ, **job["variables"]}
    try:
        server = subprocess.Popen(
            job["command"], stdin=pipe, stdout=pipe, cwd=job["folder"], env=variables
        )
    except OSError as error:
        sys.exit(f"{error.strerror}: {error.filename}")
    runner = socket.create_connection(("127.0.0.1", job["port"]))
    runner.sendall(job["secret"].encode() + b"\n")

    def pass_requests() -> None:
        assert server.stdin
        with server.stdin:
            while data := runner.recv(2**16):
                server.stdin.write(data)
                server.stdin.flush()

    threading.Thread(target=pass_requests, daemon=True).start()
    assert server.stdout
    while data := os.read(server.stdout.fileno(), 2**16):
        runner.sendall(data)
    os._exit(server.wait())


if __name__ == "__main__":
    main()
