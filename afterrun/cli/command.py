"""What every command starts with."""

from typing import Any

import click

from afterrun.cli.output import divert_prints


class Command(click.Command):
    """Commands import what they need as they run, so that `--help` answers at once."""

    def invoke(self, context: click.Context) -> Any:
        divert_prints()
        return super().invoke(context)
