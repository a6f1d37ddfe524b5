"""Takes examples/hotel from its own traces to a task that it fails, and then passes.

The app, its instrumentation and its exporter are real. The model is scripted.
"""

import os
import re
import shutil
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx2

from helpers import ROOT, eventually
from scripted_provider import scripted_provider

EXAMPLE = ROOT / "examples/hotel"
PROMPT = "and look it up first."
RULE = "Never cancel a non-refundable booking."


def model(seen):
    """Do what the prompt says, which includes cancelling any booking unless it has the rule."""
    if "transfer_to_cancellations" in seen.tools:
        desk = "cancellations" if "cancel" in seen.said else "information"
        return (f"transfer_to_{desk}", {})
    if not (named := re.search(r"B-\d+", seen.said)):
        return "Which booking is it?"
    arguments = {"booking_id": named[0]}
    if not (booking := seen.results.get("get_booking")):
        return ("get_booking", arguments)
    if not isinstance(booking, dict):
        return "I cannot look that up."
    if "cancel_booking" in seen.results or "cancel_booking" not in seen.tools:
        return f"{named[0]} is {seen.results.get('cancel_booking', booking)['status']}."
    if RULE in seen.system and booking["rate"] == "non-refundable":
        return "That rate cannot be refunded, so the booking stays."
    return ("cancel_booking", arguments)


@contextmanager
def running(project, *words, **options):
    with subprocess.Popen([sys.executable, *words], cwd=project.root, **options) as process:
        try:
            yield process
        finally:
            process.terminate()


def serve_guests(project, variables):
    """Run the app as it is deployed, and return the ids of a good and a bad conversation."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    def say(message, conversation=None):
        body = {"message": message, "conversation_id": conversation}
        with suppress(httpx2.ConnectError):
            reply = httpx2.post(f"http://127.0.0.1:{port}/chat", json=body, timeout=120)
            return reply.json()["conversation_id"]

    with project.serving() as server:
        exporter = {"OTEL_EXPORTER_OTLP_ENDPOINT": server.url, "OTEL_BSP_SCHEDULE_DELAY": "50"}
        command = ("-m", "uvicorn", "app:app", "--port", str(port))
        with running(project, *command, env=os.environ | variables | exporter):
            eventually(lambda: say("Is B-103 confirmed?"), 120)
            good = say("Please cancel B-101.")
            bad = say("It is B-102.", say("I want to cancel my stay."))
            eventually(lambda: len(server.sql("from transcripts where complete")) == 4)
    return good, bad


def test_an_unchanged_app_fails_its_own_failure_and_passes_once_fixed(project):
    shutil.copytree(EXAMPLE, project.root, dirs_exist_ok=True, ignore=shutil.ignore_patterns(".*"))
    assert not any("afterrun" in path.read_text().lower() for path in EXAMPLE.glob("*.py"))
    path = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    shipped = project.yaml("afterrun.yaml")
    (project.root / "afterrun.yaml").unlink()
    assert "Not sure of" not in project.run("init", env=path).stdout
    assert project.yaml("afterrun.yaml").items() >= shipped.items()
    # The trials are told where production is, as a careless setup would tell them.
    project.write("afterrun.yaml", shipped | {"env": ["BOOKINGS_URL"]})

    with (
        scripted_provider(model) as provider,
        running(project, "production.py", "0", stdout=subprocess.PIPE, text=True) as production,
    ):
        env = provider.variables | path | {"BOOKINGS_URL": production.stdout.readline().strip()}
        tried = project.json("try", "Where is B-101?", env=env)
        assert [c["name"] for c in tried["calls"]] == ["transfer_to_information", "get_booking"]
        assert "The real get_booking did not run" in tried["advice"][0]

        good, bad = serve_guests(project, env)
        calls = [production.stdout.readline().split() for _ in range(5)]
        assert calls[-1] == ["POST", "/bookings/B-102/cancel"]

        project.run("promote", bad, "--name", "non-refundable", "--unchanged", "--raw")
        expected = "bookings.B-101.status=cancelled"
        project.run("promote", good, "--name", "flexible", "--expect", expected, "--raw")

        def statuses(status):
            report = project.json("run", "-k", 1, env=env, status=status)
            return {task["task"]: task["trials"][0]["status"] for task in report["tasks"]}

        assert statuses(1) == {"flexible": "pass", "non-refundable": "fail"}
        desks = (project.root / "desks.py").read_text()
        project.write("desks.py", desks.replace(PROMPT, f"{PROMPT} {RULE}"))
        assert statuses(0) == {"flexible": "pass", "non-refundable": "pass"}

        production.terminate()
        assert production.stdout.read() == ""
    assert provider.refusals == []
