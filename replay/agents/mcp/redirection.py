"""Leads an agent's MCP clients to the runner, by each way in which an agent can name a server.

Hooks catch the clients in Python and Node, wherever their commands and URLs come from. For other
languages there are the project's configuration files, variables that hold a server's URL,
stand-ins for programs on PATH, and redirected addresses.
"""

import json
import os
import re
import shlex
from collections.abc import Mapping, Sequence
from copy import deepcopy
from pathlib import Path

from afterrun.collector.attributes import mapping
from afterrun.model.values import Json
from afterrun.replay.agents.mcp.project_files import URL_KEYS, Evidence, server_entries, server_in
from afterrun.replay.agents.mcp.servers import Server
from afterrun.replay.sandbox.plan import PROJECT_VARIABLE
from afterrun.replay.sandbox.process import Overrides
from afterrun.replay.trials.mcp_tools import BRIDGE

_HOOKS = Path(__file__).parent
_PACKAGE_RUNNERS = ("npx", "uvx", "bunx", "pipx", "pnpx", "docker", "podman")
_MCP_PACKAGE = re.compile(r"(?![./~]).*((?<![a-z])mcp(?![a-z])|modelcontextprotocol)", re.I)
_MCP_URL = re.compile(r"^(\w*_)?MCP(_\w*)?=|=[^?]*/mcp/?(\?|$)")
_MCP_KEY = re.compile(r"(^|_)MCP_(\w+_)?(KEY|TOKEN|SECRET)$")
_CONFIG_OPTION = "--mcp-config"
"""The Claude Agent SDK starts its servers through a program that takes them with this option."""


class Redirection:
    """What one trial gets in place of its servers. `url` is where the runner answers for them."""

    def __init__(self, url: str, evidence: Evidence, named: Sequence[Server], folder: Path) -> None:
        self._url, self._evidence, self._named = url, evidence, named
        self._bridge = [*BRIDGE, url]
        self._programs = folder
        """The folder of the stand-ins for programs."""

    def overrides(
        self, root: Path, python_path: str, variables: Mapping[str, str], port: int
    ) -> Overrides:
        """Write the stand-ins, and return all that the trial's processes get.

        `variables` are those that the trial would get otherwise, with any that name a server.
        """
        files = {
            path: json.dumps(self._replaced(document, "mcp" in path.name.lower()), indent=2)
            for path, document in self._evidence.configs.items()
        }
        commands = [server.command for server in self._named if server.command]
        for program in {*_PACKAGE_RUNNERS, *(command[0] for command in commands)}:
            if not os.path.dirname(program):
                (self._programs / program).write_text(self._stand_in("unknown", program))
                (self._programs / program).chmod(0o755)
        for program, *arguments in commands:
            is_whole = all(word.startswith("-") for word in arguments)
            path = Path(os.path.normpath(root / program))
            if is_whole and path.is_relative_to(root) and path.is_file():
                files[path] = self._stand_in("server", f"<<{PROJECT_VARIABLE}>>/{program}")
        words = [os.path.basename(word) for one in commands for word in one[-1:]]
        settings = {"url": self._url, "bridge": self._bridge, "words": [_CONFIG_OPTION, *words]}
        hook = json.dumps(str(_HOOKS / "node_hook.cjs"), ensure_ascii=False)
        urls = _server_urls(variables, self._named)
        changed = {
            **{name: value for name, value in variables.items() if _MCP_KEY.search(name)},
            **{name: self._url_for(url) for name, url in urls.items()},
            "AFTERRUN_MCP": json.dumps(settings),
            "PATH": _joined(self._programs, variables.get("PATH", os.defpath)),
            "PYTHONPATH": python_path,
            "NODE_OPTIONS": f"--require {hook} {variables.get('NODE_OPTIONS', '')}".strip(),
        }
        plain = [server.host for server in self._named if server.url.startswith("http:")]
        return Overrides(changed, files, dict.fromkeys([f"127.0.0.1:{port}", *plain], port))

    def is_server(self, command: Sequence[str]) -> bool:
        """Return whether a command that reads a pipe starts an MCP server."""
        is_package = os.path.basename(command[0]) in _PACKAGE_RUNNERS
        return any(server.is_started_by(command) for server in self._evidence.servers) or (
            is_package and any(_MCP_PACKAGE.match(word) for word in command[1:])
        )

    def real_path(self, path: str) -> str:
        """Return a trial's PATH without the stand-ins."""
        folders = path.split(os.pathsep)
        return os.pathsep.join(folder for folder in folders if folder != str(self._programs))

    def with_servers_replaced(self, arguments: Sequence[str]) -> tuple[list[str], list[Server]]:
        """Return a program's arguments with the servers in them replaced, and those servers."""
        replaced, servers = list(arguments), list[Server]()
        if any(word.partition("=")[0] == _CONFIG_OPTION for word in arguments):
            for at, word in enumerate(arguments):
                value = word.removeprefix(f"{_CONFIG_OPTION}=")
                if entries := server_entries(document := mapping(value), is_about_mcp=False):
                    servers += [server_in(name, entry) for name, entry in entries.items()]
                    replaced[at] = word.replace(value, json.dumps(self._replaced(document, False)))
        return replaced, servers

    def _replaced(self, document: dict[str, Json], is_about_mcp: bool) -> dict[str, Json]:
        document = deepcopy(document)
        for name, entry in server_entries(document, is_about_mcp).items():
            server = server_in(name, entry)
            if server.command and self._url not in server.command:
                arguments = [*self._bridge[1:], "server", *server.command]
                entry |= {"command": self._bridge[0], "args": arguments}
            elif server.url:
                entry |= {key: self._url_for(server.url) for key in URL_KEYS if key in entry}
                entry.pop("headers", None)  # They may name a secret that the trial lacks.
        return document

    def _url_for(self, real: str) -> str:
        if real.startswith(self._url):
            return real
        address = real.partition("?")[0]
        # Some clients choose their transport by how the URL ends.
        ending = "sse" if address.rstrip("/").endswith("/sse") else "mcp"
        return f"{self._url}/at/{address.encode().hex()}/{ending}"

    def _stand_in(self, role: str, program: str) -> str:
        return f'#!/bin/sh\nexec {shlex.join([*self._bridge, role, program])} "$@"\n'


def server_variables(variables: Mapping[str, str], named: Sequence[Server]) -> dict[str, str]:
    """Return the variables that an agent needs to connect: its servers' URLs, and made-up keys."""
    keys = {name: "replaced-in-trials" for name in variables if _MCP_KEY.search(name)}
    return keys | _server_urls(variables, named)


def _server_urls(variables: Mapping[str, str], named: Sequence[Server]) -> dict[str, str]:
    return {
        name: value
        for name, value in variables.items()
        if value.startswith(("http://", "https://"))
        if _MCP_URL.search(f"{name}={value}") or any(s.is_at(Server(url=value)) for s in named)
    }


def _joined(folder: Path, others: str | None) -> str:
    return os.pathsep.join(filter(None, [str(folder), others]))
