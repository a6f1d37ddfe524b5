"""The flags of `run` that say which agent to try. Each is a field of AgentChoice."""

import click

from afterrun.cli.output import Command


def agent_options(command: Command) -> Command:
    options = [
        click.option("--agent", metavar="MODULE:FUNCTION", help="In place of afterrun.yaml's."),
        click.option("--model", help="Run the agent as rebuilt from the trace, with this model."),
        click.option(
            "--system",
            type=click.Path(exists=True, dir_okay=False, resolve_path=True),
            help="Run the agent as rebuilt from the trace, with this system prompt.",
        ),
        click.option(
            "--base-url", metavar="URL", help="An OpenAI-compatible server for the rebuilt agent."
        ),
        click.option(
            "--simulate-user", is_flag=True, help="Let a model play the user in every task."
        ),
        click.option("--timeout", type=click.IntRange(1), help="Seconds for one trial."),
    ]
    for option in reversed(options):
        command = option(command)
    return command
