"""`status`."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import click

from afterrun.cli.command import Command
from afterrun.cli.output import format_option, print_json, print_table, say, styled
from afterrun.model.values import one_line, pluralize

if TYPE_CHECKING:
    from afterrun.api.monitoring import Status


@click.command(cls=Command)
@format_option()
def status(form: str) -> None:
    """Say what has arrived, what was refused, and what is missing."""
    from afterrun.client import connect
    from afterrun.project.settings import Project

    with connect(Project.find(), warn=False) as service:
        found = service.status()
    advice = list(_advice(found))
    if form == "json":
        print_json(vars(found) | {"advice": advice})
        return
    if found.lake:  # which has no list of its servers
        say(f"Lake          {found.lake}")
    else:
        say(f"Server        {found.server or 'not running'}")
    say(f"Live graders  {', '.join(found.graders) or 'none'}")
    if found.retention:
        say(f"Retention     {found.retention}")
    if (judges := found.judges).waiting or judges.calls_today:
        today = f"{pluralize(judges.calls_today, 'call')} today"
        cost = f", ${judges.usd_today:.2f}" if judges.usd_today > 1e-9 else ""
        say(f"Judges        {today}{cost}; {judges.waiting:,} waiting")
    if found.services:
        say()
        headers = [
            "service",
            "spans",
            "log records",
            "transcripts",
            "dialects",
            "last arrival (UTC)",
        ]
        print_table(
            headers,
            [
                (
                    one_line(s.service or "(no name)", 60),
                    *(f"{n:,}" for n in (s.spans, s.log_records, s.transcripts)),
                    ", ".join(s.dialects) or "none",
                    f"{s.last_received:%Y-%m-%d %H:%M:%S}",
                )
                for s in found.services
            ],
        )
    refused = [f"{r.count:,}, last at {r.last_at:%m-%d %H:%M}: {r.reason}" for r in found.refusals]
    missing = [
        f"{s.service or '(no name)'}, {pluralize(warning.count, 'transcript')}: {warning.what}"
        for s in found.services
        for warning in s.warnings
    ]
    _section("Refused in the last week", refused)
    _section("Missing from traces", missing)
    _section("Grades with no verdict", [f"{g.count:,}: {g.what}" for g in found.undecided_grades])
    _section("Next", advice)


def _section(heading: str, lines: list[str]) -> None:
    if lines:
        say("\n", styled(heading, "bold"))
    for line in lines:
        say(f"  {one_line(line, 600)}")


def _advice(found: "Status") -> Iterator[str]:
    yield from found.problems
    if found.judges.problem:
        yield f"Judges are held up: {found.judges.problem}."
    if not found.services and not found.server:
        yield "Nothing has arrived. Start `afterrun serve`, or use `afterrun import FILE`."
    elif not found.services:
        yield (
            f"Nothing has arrived. Set OTEL_EXPORTER_OTLP_ENDPOINT={found.server} and "
            "OTEL_EXPORTER_OTLP_PROTOCOL=http/protobuf for the agent. A short script must shut "
            "its tracer provider down before it exits."
        )
    for service in found.services:
        name = service.service or "a service with no name"
        if not service.transcripts and not service.spans:
            yield f"{name} sends only log records. Set OTEL_TRACES_EXPORTER=otlp for it too."
        elif not service.transcripts:
            yield (
                f"No span from {name} is a model or tool call in a dialect that is read. If it "
                "runs an agent, instrument its model client or its framework."
            )
        if (service.service or "").startswith("unknown_service"):
            yield f"To give {name} a name, set OTEL_SERVICE_NAME."
    for unseen in found.unseen_harnesses:
        yield (
            f"{unseen.service or 'Production'} runs the harness {unseen.harness}, which the suite "
            f"has not seen. It differs from the latest trial's in: {', '.join(unseen.differs_in)}. "
            "Try that code with `afterrun run`."
        )
    if found.waiting_traces:
        yield (
            f"{pluralize(found.waiting_traces, 'trace')} not graded yet. One that lacks its root "
            "span waits a minute for it."
            + " `afterrun grade --watch` grades a lake."
            * bool(found.lake)
        )
    if not found.graders and not found.problems:
        yield "Nothing is graded until graders are listed under `live` in afterrun.yaml."
