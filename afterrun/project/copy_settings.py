"""The settings under `environment`, in a task or in afterrun.yaml: the fixtures to copy."""

import re
from typing import Annotated, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from afterrun.model.values import Json, as_text
from afterrun.project.mcp_settings import checked_command
from afterrun.project.yaml_files import Section

SERVER_VARIABLE = "AFTERRUN_POSTGRES_URL"
PLACEHOLDER = re.compile(r"\{(workspace|sqlite|postgres)\}")

_VariableName = Annotated[str, Field(pattern=r"^[A-Za-z_]\w*$")]
_Path = Annotated[str, Field(min_length=1), AfterValidator(lambda path: path.replace("\\", "/"))]
_Names = Annotated[list[str], BeforeValidator(lambda v: [v] if isinstance(v, str) else v)]


def _short_for(key: str) -> BeforeValidator:
    def expand(value: Json) -> Json:
        return {key: value} if isinstance(value, str) else value

    return BeforeValidator(expand)


def _variable_text(value: Json) -> str:
    """Return a variable's value as text. YAML reads `{workspace}` without quotes as a mapping."""
    if isinstance(value, dict) and list(value.values()) == [None]:
        return f"{{{next(iter(value))}}}"
    return as_text(value)


class SqliteSettings(Section):
    """`environment.sqlite`: a database file, or a script of SQL that makes one."""

    fixture: _Path
    at: _Path | None = None
    """The path in the project at which the agent opens its database, if not the fixture's own."""


class PostgresSettings(Section):
    """`environment.postgres`: a template database."""

    template: _Path
    server: str = SERVER_VARIABLE
    """The variable that holds the server's URL, with a user who may create databases and roles."""

    @model_validator(mode="after")
    def _holds_no_password(self) -> Self:
        if not self.server.isidentifier():
            raise ValueError("under `server`, give the name of a variable that holds the URL.")
        return self


class CopySettings(Section):
    """`environment`: what each trial gets a copy of. Paths start at the project's folder."""

    workspace: _Path | None = None
    sqlite: Annotated[SqliteSettings, _short_for("fixture")] | None = None
    postgres: Annotated[PostgresSettings, _short_for("template")] | None = None
    mcp: Annotated[list[str], BeforeValidator(checked_command)] | None = None
    """The command of an MCP server, which is started on each copy."""
    variables: dict[_VariableName, Annotated[str, BeforeValidator(_variable_text)]] = {}
    """Variables for the trial, in which {workspace}, {sqlite} and {postgres} name the copies."""
    ignore: _Names = []
    """Patterns of files in the workspace whose changes do not count."""
    real: _Names = []
    """Tools that run as written, although they have a rule."""
    simulated: _Names = []
    """Tools that never run as written."""

    @property
    def has_fixture(self) -> bool:
        return bool(self.workspace or self.sqlite or self.postgres)

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if not self.has_fixture and self.model_fields_set:
            raise ValueError("name what to copy, under `workspace`, `sqlite` or `postgres`.")
        for name in PLACEHOLDER.findall(" ".join([*self.variables.values(), *(self.mcp or ())])):
            if not getattr(self, name):
                raise ValueError(f"there is no `{name}` for {{{name}}} to stand for. Add it.")
        if both := sorted({*self.real} & {*self.simulated}):
            raise ValueError(f"{both[0]} is both `real` and `simulated`. Keep it under one.")
        return self
