"""Runs the TypeScript examples as they would run in production."""

import json
import os
import socket
import subprocess
from contextlib import contextmanager
from urllib.request import urlopen

from helpers import eventually


@contextmanager
def node(project, *words, env=None):
    command, variables = ["node", "--import", "tsx", *words], os.environ | (env or {})
    with subprocess.Popen(
        command, cwd=project.root, env=variables, stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            yield process
        finally:
            process.terminate()


def run_in_production(project, variables, *messages):
    """Put messages to agent.ts while `serve` takes its traces, and return its replies."""
    replies = []
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    with project.serving() as collector:
        deployed = variables | {"PORT": str(port), "OTEL_EXPORTER_OTLP_ENDPOINT": collector.url}
        with node(project, "agent.ts", env=deployed) as agent:
            assert agent.stdout.readline() == "listening\n"
            for message in messages:
                body = json.dumps({"message": message}).encode()
                with urlopen(f"http://127.0.0.1:{port}/chat", body) as reply:
                    replies.append(json.load(reply)["reply"])
        eventually(lambda: len(project.sql("from transcripts")) == len(messages))
    return replies
