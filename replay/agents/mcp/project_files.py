"""Reads what a project's files say about MCP: its servers, its own tools and their prefixes."""

import ast
import os
import re
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from afterrun.collector.attributes import mapping, sequence
from afterrun.model.values import Json, as_text
from afterrun.project.settings import Config
from afterrun.replay.agents.mcp.servers import Server

_SKIPPED_FOLDERS = {"node_modules", "site-packages", "__pycache__", ".git", ".afterrun", "evals"}
_SCRIPTS = (".js", ".mjs", ".cjs", ".ts", ".mts", ".cts", ".tsx")
_MAX_FILE_BYTES = 2**19
_MAX_FILES = 5000
_SERVER_KEYS = ("mcpServers", "mcp_servers")
URL_KEYS = ("url", "serverUrl", "httpUrl")

_MAKES_A_SERVER = re.compile(
    r"\bmcp\.server\b|\bFastMCP\(|\bnew (McpServer|FastMCP)\b|modelcontextprotocol/(sdk/)?server"
)
_SCRIPT_TOOL = re.compile(
    r"""(\w+)["']?\s*:\s*(?:dynamicT|t)ool\("""
    r"""|\b(?:tool|createTool|\w+Tool)\(\s*\{\s*(?:name|id):\s*["']([\w.-]+)"""
)
_STATED_PREFIX = re.compile(
    r"(?:\.prefixed\(|(?:\btool_?(?:name_?)?|MCPClient\([^;]{0,400}?\b)prefix\s*[=:])"
    r"""\s*["']([\w-]*[^\W_])_?["']""",
    re.IGNORECASE,
)
# With these, a framework puts the name of each server before its tools.
_PREFIXES_WITH_NAME = re.compile(
    r"tool_name_prefix\s*=\s*True|prefixToolNameWithServerName:\s*true|load_mcp_(servers|toolsets)\("
)
_QUOTED_KEY = re.compile(r"""["']?([\w-]+)["']?\s*:\s*\{\s*["']?(?:url|command|transport)\b""")


@dataclass
class Evidence:
    """What is known about a project's MCP servers before any trial."""

    servers: list[Server] = field(default_factory=list)
    """The servers that afterrun.yaml names, and then those of the files in `configs`."""
    configs: dict[Path, dict[str, Json]] = field(default_factory=dict)
    """The JSON files that configure MCP clients."""
    own_tools: set[str] = field(default_factory=set)
    """The tools that the agent's source gives to its framework without a server."""
    prefixes: set[str] = field(default_factory=set)
    """What the agent's source has its framework put before the names of servers' tools."""


def read_project(root: Path, config: Config) -> Evidence:
    evidence, prefixes_with_name = Evidence(), False
    for name, given in config.mcp_servers.items():
        tools = None if given.tools is None else tuple(given.tools)
        evidence.servers.append(Server(name, tuple(given.command or ()), given.url or "", tools))
    for path, source in _files(root):
        if path.suffix == ".json":
            if "mcp" in f"{path.name} {source}".lower():
                _read_config(path, mapping(source.lstrip("\ufeff \t\r\n")), evidence)
        elif not _MAKES_A_SERVER.search(source):
            found = _python_tools(source) if path.suffix == ".py" else _script_tools(source)
            evidence.own_tools.update(found)
            if "mcp" in source.lower():
                evidence.prefixes.update(_STATED_PREFIX.findall(source))
            if _PREFIXES_WITH_NAME.search(source):
                prefixes_with_name = True
                evidence.prefixes.update(_QUOTED_KEY.findall(source))
    if prefixes_with_name:
        evidence.prefixes.update(server.name for server in evidence.servers)
    return evidence


def _read_config(path: Path, document: dict[str, Json], evidence: Evidence) -> None:
    if entries := server_entries(document, is_about_mcp="mcp" in path.name.lower()):
        evidence.configs[path] = document
        evidence.servers += [server_in(name, entry) for name, entry in entries.items()]


def server_entries(document: dict[str, Json], is_about_mcp: bool) -> dict[str, dict[str, Json]]:
    """Return the entries of a client's configuration by their servers' names, without copying."""
    places = [document.get(key) for key in _SERVER_KEYS]
    places += [document.get("servers"), document] if is_about_mcp else []
    return {
        name: entry
        for place in places
        if isinstance(place, dict)
        for name, entry in place.items()
        if isinstance(entry, dict)
        if any(isinstance(entry.get(key), str) for key in ("command", *URL_KEYS))
    }


def server_in(name: str, entry: dict[str, Json]) -> Server:
    if isinstance(program := entry.get("command"), str):
        return Server(name, command=(program, *map(as_text, sequence(entry.get("args")))))
    return Server(name, url=next(entry[key] for key in URL_KEYS if type(entry.get(key)) is str))


def _files(root: Path) -> Iterator[tuple[Path, str]]:
    """Yield the project's own source and JSON files with their text, each folder's own first."""
    count = 0
    for folder, folders, names in os.walk(root):
        if "pyvenv.cfg" in names and folder != str(root):
            folders.clear()
            continue
        folders[:] = sorted(set(folders) - _SKIPPED_FOLDERS)
        for path in (Path(folder, name) for name in sorted(names)):
            if path.suffix not in (".json", ".py", *_SCRIPTS):
                continue
            if (count := count + 1) > _MAX_FILES:
                return
            with suppress(OSError, UnicodeDecodeError):
                if path.is_file() and path.stat().st_size <= _MAX_FILE_BYTES:
                    yield path, path.read_text("utf-8")


def _script_tools(source: str) -> Iterator[str]:
    if "callTool(" not in source:  # Otherwise they may only pass their calls on to a server.
        yield from (key or name for key, name in _SCRIPT_TOOL.findall(source))


def _python_tools(source: str) -> Iterator[str]:
    """Yield the functions that are decorated as tools or listed as such, and call no server."""
    if "tool" not in source:
        return
    try:
        with warnings.catch_warnings(action="ignore"):
            nodes = list(ast.walk(ast.parse(source)))
    except (SyntaxError, ValueError, RecursionError):
        return
    lists = [node.value for node in nodes if isinstance(node, ast.keyword) and node.arg == "tools"]
    given = {name.id for one in lists for name in ast.walk(one) if isinstance(name, ast.Name)}
    for node in nodes:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            marks = [ast.unparse(mark).partition("(")[0] for mark in node.decorator_list]
            is_marked = any(re.search(r"tool(_plain)?$", mark) for mark in marks)
            if (is_marked or node.name in given) and "call_tool" not in ast.unparse(node):
                yield node.name
