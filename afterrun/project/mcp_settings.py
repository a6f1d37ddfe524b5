"""The settings of one MCP server that `intercept: mcp` replaces."""

import re
import shlex
from typing import Annotated, Self

from pydantic import AfterValidator, BeforeValidator, model_validator

from afterrun.model.values import Json, as_text
from afterrun.project.yaml_files import Section

_URL = re.compile(r"https?://(?:[\w.-]+|\[[\da-f:]+\])(?::(\d{1,5}))?(?:[/?]\S*)?", re.I | re.A)


def checked_command(value: Json) -> Json:
    if value is None:
        return None
    try:
        words = shlex.split(value) if isinstance(value, str) else value
    except ValueError:
        raise ValueError("a quote is not closed, or it ends in \\. Correct it.") from None
    is_list = isinstance(words, list) and not any(isinstance(w, dict | list | None) for w in words)
    if not (is_list and words and words[0]):
        raise ValueError("write the command that starts the server, such as [node, server.js].")
    return [as_text(word) for word in words]


def _checked_url(text: str) -> str:
    if not (found := _URL.fullmatch(text.strip())) or int(found[1] or 0) > 65535:
        raise ValueError("write the server's URL in full, such as http://localhost:8000/mcp.")
    scheme, _, rest = found[0].partition(":")
    return f"{scheme.lower()}:{rest}"


class McpServerSettings(Section):
    """An entry of `mcp_servers`: how to recognise one of the agent's servers, and its tools."""

    command: Annotated[list[str] | None, BeforeValidator(checked_command)] = None
    args: list[Annotated[str, BeforeValidator(as_text)]] = []
    """More words of the command, as MCP's configuration files write them."""
    url: Annotated[str, AfterValidator(_checked_url)] | None = None
    tools: list[str] | None = None
    """Its tools, by the names under which the server lists them."""

    @model_validator(mode="after")
    def _names_one_server(self) -> Self:
        if self.command and self.url:
            raise ValueError("a server has a `command` or a `url`. Remove one.")
        if not self.command and (self.args or not (self.url or self.tools is not None)):
            raise ValueError("give the server's `command` or its `url`.")
        self.command, self.args = self.command and [*self.command, *self.args], []
        return self
