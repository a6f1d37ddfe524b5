"""The flags of `run` that say which agent to try. Each is a field of AgentChoice."""

import click

from afterrun.cli.output import Command


def agent_options(command: Command) -> Command:
    options = [
        click.option("--agent", metavar="MODULE:FUNCTION", help="In place of afterrun.yaml's."),
        click.option("--timeout", type=click.IntRange(1), help="Seconds for one trial."),
    ]
    for option in reversed(options):
        command = option(command)
    return command
