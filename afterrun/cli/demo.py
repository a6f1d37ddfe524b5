"""`demo`: the whole loop on a copy of the bundled example, played with the real commands."""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import chdir, contextmanager, suppress
from importlib import import_module
from pathlib import Path

import click

from afterrun.cli.command import Command, wait_for_interrupt
from afterrun.cli.output import say, styled
from afterrun.errors import AfterrunError
from afterrun.model.values import short_id

_CUSTOMERS = 12
_RULE = "shipped_orders_keep_their_address"
_TASK = "change-address-shipped"
_TREND = (
    "select day, harness, passed, graded, pass_rate, low, high from grade_trends "
    f"where source = 'live' and grader = '{_RULE}' order by day, pass_rate"
)


@click.command(cls=Command)
@click.option("--exit", "exit_after", is_flag=True, help="Stop at the end, with no web page.")
def demo(exit_after: bool) -> None:
    """Play the whole loop on an example agent, with no key and no network."""
    say("A support agent may change a delivery address only before dispatch.")
    say("Its model is scripted; its traces, the collector and the trials are real.")
    with _in_copy_of_example() as folder, _collector() as url:
        _play(url)
        if not exit_after:
            say(f"\nThe web page is up at {url}. Ctrl-C ends the demo. Until then, also try")
            say(f"  cd {shlex.quote(str(folder))} && afterrun failures")
            with suppress(KeyboardInterrupt):
                wait_for_interrupt()


def _play(url: str) -> None:
    _step("The agent serves customers. Its prompt does not mention dispatch.")
    _traffic(url, "careless", graded_after=_CUSTOMERS)
    _step("The live graders caught it changing orders that had shipped.")
    _afterrun("failures")
    failed = "select transcript_id from grades where verdict = 'fail' order by started_at"
    failure = short_id(str(_query(url, failed)[0]["transcript_id"]))
    _afterrun("show", failure)
    _step("One failure becomes a task, with the order as it was before the agent acted.")
    _afterrun("promote", failure, "--name", _TASK, "--unchanged", "--raw")
    _prompt(f"cat evals/tasks/{_TASK}.yaml")
    say(Path(f"evals/tasks/{_TASK}.yaml").read_text(encoding="utf-8").rstrip())
    _step("Promoting also learned the tools' rules, so the stored traces are graded with those.")
    _afterrun("grade")
    _step("The broken agent fails the task.")
    _afterrun("run", "-k", "3", "--agent", "support.agent:careless", status=1)
    _step("The fixed agent, whose prompt states the rule, passes it.")
    _afterrun("run", "-k", "3", "--agent", "support.agent:answer")
    _step("The fix ships. A new prompt is a new harness, and SQL shows the trend.")
    _traffic(url, "answer", graded_after=2 * _CUSTOMERS)
    _afterrun("sql", _TREND)
    say("\nThat is the loop. For your own agent, start with `afterrun init` in its repository.")


@contextmanager
def _in_copy_of_example() -> Iterator[Path]:
    # The user's own settings must not send the demo anywhere else.
    for name in list(os.environ):
        if name.startswith(("OTEL_", "AFTERRUN_")) or name.lower().endswith("_proxy"):
            del os.environ[name]
    example = Path(import_module("afterrun.examples").__path__[0], "support")
    made_by_demo = shutil.ignore_patterns("tasks", "tools.yaml", ".afterrun", "__pycache__")
    with tempfile.TemporaryDirectory(prefix="afterrun-demo-") as scratch:
        folder = Path(scratch, "support")
        shutil.copytree(example, folder, ignore=made_by_demo, copy_function=shutil.copyfile)
        say(f"Everything happens in {folder}, which is removed at the end.")
        with chdir(folder):
            yield folder


@contextmanager
def _collector() -> Iterator[str]:
    words = ["afterrun", "serve", "--port", "0", "--grpc-port", "0"]
    _step("Start the collector, here on free ports.")
    _prompt(f"{' '.join(words)} &")
    command = [sys.executable, "-m", *words]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, errors="replace") as process:
        try:
            for line in process.stdout or ():
                say(line.rstrip())
                if line.startswith("OTLP over HTTP"):
                    yield line.split()[-1]
                    return
            raise AfterrunError("the demo's collector did not start. See the line above.")
        finally:
            process.terminate()


def _afterrun(*words: str, status: int = 0) -> None:
    typed = " ".join(f'"{word}"' if " " in word else word for word in words)
    _prompt(f"afterrun {typed}")
    cli = click.get_current_context().find_root().command
    if (ended := cli.main(words, "afterrun", standalone_mode=False) or 0) != status:
        raise AfterrunError(f"the demo's last command exited with {ended}, not {status}.")


def _traffic(url: str, agent: str, graded_after: int) -> None:
    _prompt(f"OTEL_EXPORTER_OTLP_ENDPOINT={url} python -m support.traffic {agent}")
    variables = os.environ | {"OTEL_EXPORTER_OTLP_ENDPOINT": url}
    subprocess.run([sys.executable, "-m", "support.traffic", agent], env=variables, check=True)
    graded = f"from grades where source = 'live' and grader = '{_RULE}'"
    deadline = time.monotonic() + 60
    while len(_query(url, graded)) < graded_after:
        if time.monotonic() > deadline:
            raise AfterrunError("the demo's traces were not graded. See the lines above.")
        time.sleep(0.1)


def _step(text: str) -> None:
    say("\n", styled(f"# {text}", "bold"))


def _prompt(typed: str) -> None:
    say(styled(f"$ {typed}", "bold cyan"))


def _query(url: str, query: str) -> list[dict[str, object]]:
    import httpx2

    reply = httpx2.post(f"{url}/api/sql", json={"query": query}, timeout=None, trust_env=False)
    return list(reply.raise_for_status().json())
