"""The command's entry point, where every failure becomes one line and an exit status."""

import io
import logging
import os
import signal
import sys
import warnings

import click

from afterrun.cli import (
    demo,
    failures,
    labelling,
    mcp,
    promoting,
    reading,
    running,
    serving,
    soundness,
    status,
    storing,
    tools,
    trend,
)
from afterrun.cli.output import note
from afterrun.errors import AfterrunError, describe
from afterrun.model.values import encodable

BAD_INPUT = 2
INTERRUPTED = 130


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="afterrun")
def cli() -> None:
    """Turn an AI agent's production failures into regression tests.

    Start with `afterrun demo`, or with `afterrun init` in your agent's repository.
    """


for command in (
    *(demo.demo, serving.init, serving.serve, storing.import_, storing.grade),
    *(storing.forget, storing.backup, storing.restore, storing.migrate, status.status),
    *(failures.failures, reading.show, reading.sql, mcp.mcp),
    *(trend.trend, labelling.label, labelling.calibrate),
    *(promoting.promote, tools.tools, running.run, running.runs, running.compare),
    *(soundness.check, soundness.twin, soundness.graduate, soundness.schema),
):
    cli.add_command(command)


class _NoteHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        note(f"warning: {record.getMessage()}")


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    logging.getLogger("afterrun").addHandler(_NoteHandler())
    warnings.showwarning = lambda message, *_: note(f"warning: {message}")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.exit(_exit_status())


def _exit_status() -> int:
    try:
        if any(word != encodable(word) for word in sys.argv):
            raise AfterrunError("an argument is not valid text. Type it again, in UTF-8.")
        return int(cli.main(prog_name="afterrun", standalone_mode=False) or 0)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        return BAD_INPUT
    except click.UsageError as error:
        command = error.ctx.command_path if error.ctx else "afterrun"
        problem = f"{' '.join(error.format_message().split())} See `{command} --help`."
    except click.Abort:
        return INTERRUPTED
    except AfterrunError as error:
        problem = str(error)
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        problem = f"{place}{error.strerror or error}. Check the path, its permissions and the disk."
    except Exception as error:  # Python's own status for this is 1, which means "the agent failed"
        if os.environ.get("AFTERRUN_DEBUG"):
            raise
        problem = f"unexpected {describe(error)}. Set AFTERRUN_DEBUG=1 to see where."
    note(f"error: {problem}")
    return BAD_INPUT
