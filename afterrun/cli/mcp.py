"""`mcp`."""

import os
import signal

import click

from afterrun.errors import AfterrunError


# Not our Command: the SDK has to find standard output in place, and then diverts prints itself.
@click.command()
@click.option(
    "--project",
    "folder",
    default=".",
    metavar="FOLDER",
    help="Run as if started in this folder.",
)
def mcp(folder: str) -> None:
    """Offer sql, failures and show to a coding agent, as a read-only MCP server on stdio."""
    from afterrun.project.settings import Project

    folder = os.path.expanduser(folder)  # no shell stands between the client and us
    if not os.path.isdir(folder):
        raise AfterrunError(f"there is no folder {folder}. Give --project the project's folder.")
    try:
        from afterrun.server.mcp import serve
    except ImportError as error:
        raise AfterrunError(
            f"this needs the extra `mcp` ({error}). Install afterrun[mcp]."
        ) from None
    os.chdir(folder)
    # An exception would wait for the thread that reads standard input. The store survives this.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)
    serve(Project.find())
