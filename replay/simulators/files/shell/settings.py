"""The settings of a shell tool in evals/tools.yaml."""

from typing import Literal

from afterrun.model.values import Json
from afterrun.project.yaml_files import Section


class ShellSettings(Section):
    """How a shell tool is called, which shell is behind it, and how it words its results."""

    command: str
    """The argument that holds the command, as text or as a list."""
    lists: Literal["words", "commands"] = "words"
    """Whether a list is the words of one command, or several commands."""
    cwd: str | None = None
    """The argument that names the working folder."""
    ignores: list[str] = []
    """Arguments that make no difference, such as a time limit."""
    keeps_cwd: bool | None = None
    """Whether `cd` and variables last from one call to the next. None if that is not known."""
    bash: bool = False
    """Whether the shell is known to be bash. A plain `sh` reads some commands differently."""
    system: Literal["gnu", "bsd"] = "gnu"
    sorts_by_bytes: bool = False
    """Whether names are known to be sorted as in the C locale."""
    read_only: list[str] = []
    """Commands, by their first words, that are taken to change no files."""
    ok: list[Json] = []
    """The forms of the result of a command that succeeded."""
    failed: list[Json] = []
    raises: bool = False
    """Whether the result of a failed command is the tool's error."""
    trims: bool = False
    """Whether the tool takes the white space off the ends of the output."""
    cuts_at: int | None = None
    """The length from which the tool may cut the output short."""
