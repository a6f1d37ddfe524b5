"""Starts an MCP server inside the sandbox, and joins its standard streams to the runner.

It is run as a plain script. Its job is JSON on standard input: the server's `command`, and the
runner's `port` with the `secret` to greet it with.
"""

import json
import os
import socket
import subprocess
import sys
import threading


def main() -> None:
    job, pipe = json.load(sys.stdin), subprocess.PIPE
    try:
        server = subprocess.Popen(job["command"], stdin=pipe, stdout=pipe)
    except OSError as error:
        sys.exit(f"{error.strerror}: {job['command'][0]}")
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
