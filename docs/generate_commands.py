"""Prints docs/reference/commands.md, which is made of each command's `--help`."""

from collections.abc import Iterator

import click

from afterrun.cli.main import cli

INTRODUCTION = """\
# Commands

This page has the help of every command. You get the same text in a terminal:

```sh
afterrun promote --help
```

[Your project](../start/projects.md#the-commands) says which command does which job, and what their
exit statuses mean.

<!-- To update this page: python docs/generate_commands.py > docs/reference/commands.md -->"""


def sections(context: click.Context) -> Iterator[str]:
    yield f"## {context.command_path}\n\n```text\n{context.get_help()}\n```"
    if isinstance(context.command, click.Group):
        for name, command in sorted(context.command.commands.items()):
            yield from sections(click.Context(command, context, name))


if __name__ == "__main__":
    root = click.Context(cli, info_name="afterrun", terminal_width=100, **cli.context_settings)
    print("\n\n".join([INTRODUCTION, *sections(root)]))
