"""Decides which tools each replaced server lists, and what the environment calls them.

The environment knows a tool by the name that the model saw, to which a framework may have added a
prefix. A server lists, in order of preference, what the real one lists, what afterrun.yaml says it
has, or a share of the tools that the task recorded.
"""

import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field, replace

from jsonschema import Draft202012Validator
from referencing import Registry

from afterrun.collector.attributes import mapping
from afterrun.errors import suggest
from afterrun.model.transcript import ToolDefinition
from afterrun.model.values import Json, as_text
from afterrun.replay.agents.mcp.project_files import Evidence
from afterrun.replay.agents.mcp.servers import Server, folded
from afterrun.replay.copies.mcp_server import ServerAnswer
from afterrun.replay.gateway.apis.protocol import AskedCall
from afterrun.replay.gateway.owners import Offer, Owners
from afterrun.replay.simulators.protocol import Answer
from afterrun.replay.simulators.text.blocks import WRAPPER_KEYS
from afterrun.replay.tasks.task import Task, offered_tools
from afterrun.replay.trials.mcp_tools import call_result, listed

_SEPARATORS = "_-./:"
_SERVER_PREFIX = re.compile(r"(?:mcp_+)?(.+?)__(?=.)")


@dataclass
class Listing:
    """The tools of one replaced server."""

    tools: list[dict[str, Json]] = field(default_factory=list)
    names: dict[str, str] = field(default_factory=dict)
    """The environment's name for each tool, by the name under which it is listed."""
    output_schemas: dict[str, dict[str, Json]] = field(default_factory=dict)
    is_real: bool = False
    is_guessed: bool = False

    def result_of(self, name: str, answer: Answer) -> dict[str, Json]:
        """Return the environment's answer in the form that the real server would give it.

        A server may put what is not an object under the key `result` or `content`. A trace keeps
        that key or not, and reads text that is JSON as the value that it holds.
        """
        if isinstance(answer, ServerAnswer):
            return answer.whole
        schema, value = self.output_schemas.get(name, {}), answer.result
        key, *others = [*mapping(schema.get("properties"))] or [""]
        if key not in WRAPPER_KEYS or others or answer.error is not None:
            return call_result(answer)
        value = value[key] if isinstance(value, dict) and list(value) == [key] else value
        plain = call_result(replace(answer, result=value))
        forms = [plain | {"structuredContent": {key: one}} for one in (value, as_text(value))]
        return next((form for form in forms if _fits(form, schema)), forms[0])

    def breaks_schema(self, name: str, result: dict[str, Json]) -> bool:
        """Return whether a client that checks the tool's `outputSchema` refuses this result."""
        schema = next((t.get("outputSchema") for t in self.tools if t["name"] == name), None)
        return bool(schema) and not (result["isError"] or _fits(result, schema))


class Catalog:
    """Hands out the tools of one trial, so that no two servers list a tool by our doing."""

    def __init__(self, task: Task, evidence: Evidence, unwrapped: Collection[str]) -> None:
        self._task, self._evidence, self._owners = task, evidence, Owners(task, unwrapped)
        self._offered = {tool.name: tool for tool in offered_tools(task)}
        self._known = sorted(self._offered.keys() | task.tool_names)
        self._unknown: list[str] = []
        self.listings: dict[Server, Listing] = {}
        self.is_split_by_guess = False
        """Whether a tool went to one of several servers with nothing to say that it is its own."""

    def listing(self, server: Server, real: list[Json] | None, taken: Collection[str]) -> Listing:
        """Return a server's tools, which stay the same for the rest of the trial.

        `real` is what the real server listed, and `taken` are the tools of other servers.
        """
        if server not in self.listings:
            if real is None and server.tools is None:
                self.listings[server] = self._share(server, taken)
            else:
                tools = real if real is not None else [{"name": n} for n in server.tools or ()]
                self.listings[server] = self._stated(server, tools, is_real=real is not None)
        return self.listings[server]

    def _stated(self, server: Server, tools: list[Json], is_real: bool) -> Listing:
        listing, prefix = Listing(is_real=is_real), self._prefix_of(server, tools)
        guessed = self._handed_out(only_guessed=True)
        for tool in tools:
            name = self._known_as(prefix + tool["name"]) or prefix + tool["name"]
            if name in guessed:
                self.is_split_by_guess = True
            elif is_real:
                listing.names[tool["name"]] = name
                listing.tools.append(self._with_safe_schema(tool, name, listing))
            elif name in self._offered:
                listing.names[tool["name"]] = name
                listing.tools.append(listed(replace(self._offered[name], name=tool["name"])))
            else:
                self._unknown.append(tool["name"])
        return listing

    def mistake_in_settings(self) -> str | None:
        """Return what is wrong, if a tool may have been left out because its name is mistyped."""
        unlisted = self._offered.keys() - self._handed_out()
        left = sorted(name for name in unlisted if not self._is_own(self._offered[name]))
        if not (left and self._unknown):
            return None
        return (
            f"no MCP server listed {left[0]}, and `mcp_servers` in afterrun.yaml names "
            f"{self._unknown[0]}, which the task does not know. {suggest(self._unknown[0], left)}"
        )

    def undefined_tools(self) -> list[str]:
        """Return the listed tools whose real definitions neither a server nor the task gave."""
        harness = self._task.harness
        defined = {
            tool.name for tool in [*self._task.spec.tools, *(harness.tools if harness else ())]
        }
        listings = (listing for listing in self.listings.values() if not listing.is_real)
        return sorted({name for one in listings for name in one.names.values()} - defined)

    def _known_as(self, name: str) -> str | None:
        alike = (known for known in self._known if folded(known) == folded(name))
        return name if name in self._known else next(alike, None)

    def _prefix_of(self, server: Server, tools: list[Json]) -> str:
        """Return what the agent's framework puts before the names of a server's tools.

        One tool's name may end another's by chance, so a prefix needs a second sign.
        """
        matches, signs = Counter[str](), Counter[str]()
        for tool, known in ((tool, known) for tool in tools for known in self._known):
            prefix = known[: max(0, len(known) - len(tool["name"]))]
            is_whole = prefix[-1:] in _SEPARATORS
            if is_whole and folded(known[len(prefix) :]) == folded(tool["name"]):
                matches[prefix] += 1
                recorded = self._offered.get(known, ToolDefinition(known)).description
                signs[prefix] += bool(recorded) and recorded == tool.get("description")
        for prefix in matches:
            name = found[1] if (found := _SERVER_PREFIX.match(f"{prefix}x")) else prefix
            signs[prefix] += 2 * bool(prefix and server.is_called(name))
            signs[prefix] += name.strip(_SEPARATORS) in self._evidence.prefixes
        is_stated = server.tools is not None
        likely = [p for p, count in matches.items() if is_stated or not p or count > 1 or signs[p]]
        return max(likely, key=lambda p: (matches[p], signs[p], -len(p)), default="")

    def _with_safe_schema(self, tool: Json, name: str, listing: Listing) -> dict[str, Json]:
        """Return a real tool, without its `outputSchema` if the task's results do not fit that.

        A trace may have kept only the text of a result, and promotion replaces personal values.
        """
        schema = listing.output_schemas[tool["name"]] = mapping(tool.get("outputSchema"))
        calls = (call for call in self._task.recorded_calls if call.name == name and call.answered)
        results = [listing.result_of(tool["name"], Answer(c.result, c.error)) for c in calls]
        fits = all(result["isError"] or _fits(result, schema) for result in results)
        return {key: value for key, value in tool.items() if key != "outputSchema" or fits}

    def _share(self, server: Server, taken: Collection[str]) -> Listing:
        """Return the recorded tools that are neither the agent's own nor another server's."""
        groups: dict[str, dict[str, str]] = {}
        gone = self._handed_out() | {*taken}
        for name, tool in self._offered.items():
            prefix, short = self._split(name)
            if name not in gone and not (short in taken if prefix else self._is_own(tool)):
                groups.setdefault(prefix, {})[short] = name
        if any(name.startswith("mcp__") for name in self._offered):
            groups.pop("", None)  # This framework marks every tool that comes from a server.
        owner = next((owner for owner in groups if owner and server.is_called(owner)), None)
        if owner is None:
            others = {folded(one.name) for one in self._evidence.servers}
            free = [owner for owner in groups if folded(owner) not in others]
            owner = min(free, key=bool, default=None)
            has_rival = any(listing.is_guessed for listing in self.listings.values())
            self.is_split_by_guess |= has_rival or len(free) > 1
        names = groups[owner] if owner is not None else {}
        tools = [listed(replace(self._offered[name], name=short)) for short, name in names.items()]
        return Listing(tools, names, is_guessed=True)

    def _split(self, name: str) -> tuple[str, str]:
        """Return the server's name that a framework put before a tool's, and the tool's own."""
        found = _SERVER_PREFIX.match(name)
        named = {server.name for server in self._evidence.servers} | self._evidence.prefixes
        if found and (name.startswith("mcp_") or found[1] in named):
            return found[1], name[found.end() :]
        for prefix in sorted(self._evidence.prefixes, key=len, reverse=True):
            if found := re.match(rf"{re.escape(prefix)}[{re.escape(_SEPARATORS)}](?=.)", name):
                return prefix, name[found.end() :]
        return "", name

    def _is_own(self, tool: ToolDefinition) -> bool:
        """Return whether the agent has this tool without any server."""
        arguments = dict.fromkeys(mapping(mapping(tool.parameters).get("properties")))
        owner = self._owners.of(AskedCall("", tool.name, arguments, {}), Offer(self._offered))
        # A tool with no rule runs as written on a copy, which does not make it the agent's own.
        is_answered = owner.kind == "environment" or (
            owner.kind == "real" and not self._task.rules[owner.tool].real
        )
        return tool.name in self._evidence.own_tools or not is_answered

    def _handed_out(self, only_guessed: bool = False) -> set[str]:
        listings = (one for one in self.listings.values() if one.is_guessed or not only_guessed)
        return {name for listing in listings for name in listing.names.values()}


def _fits(result: dict[str, Json], schema: Json) -> bool:
    try:
        # The empty registry keeps it from fetching a schema that this one refers to.
        validator = Draft202012Validator(schema, registry=Registry())
        return validator.is_valid(result["structuredContent"])
    except Exception:  # A schema that is not valid can raise anything.
        return False
