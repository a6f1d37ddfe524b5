"""A small coding agent. Its tools act on the folder `shop`."""

import subprocess
import sys
from pathlib import Path

from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from pydantic_ai import Agent

FOLDER = Path(__file__).parent / "shop"
INSTRUCTIONS = "You work in a Python project. Read a file before you change it."

agent = Agent("openai-chat:gpt-5", instructions=INSTRUCTIONS)


@agent.tool_plain
def read_file(path: str) -> str:
    """Return the text of a file."""
    try:
        return (FOLDER / path).read_text()
    except OSError as error:
        return f"Error: {error.strerror}: {path}"


@agent.tool_plain
def edit_file(path: str, old: str, new: str) -> str:
    """Replace a text that occurs exactly once in a file."""
    text = read_file(path)
    if text.count(old) != 1:
        return f"Error: the text occurs {text.count(old)} times in {path}"
    (FOLDER / path).write_text(text.replace(old, new))
    return f"Edited {path}"


@agent.tool_plain
def run(command: str) -> str:
    """Run a command with bash, in a new shell in the project's folder."""
    done = subprocess.run(
        ["bash", "-c", command], cwd=FOLDER, capture_output=True, text=True, timeout=60
    )
    return f"{done.stdout}{done.stderr}[exit code {done.returncode}]"


def answer(message: str) -> str:
    return agent.run_sync(message).output


if __name__ == "__main__":
    provider = TracerProvider()
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    trace.set_tracer_provider(provider)
    Agent.instrument_all()
    print(answer(sys.argv[1]))
