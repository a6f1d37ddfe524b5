"""Decides which tools run as written on a task's copy, and joins the copy to the simulators."""

import os
import re
from collections.abc import Callable, Collection, Mapping
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache

from afterrun.errors import AfterrunError, Unknown
from afterrun.model.outcome import Outcome, Record, is_known, known_part
from afterrun.model.transcript import ToolCall, ToolDefinition
from afterrun.model.values import Json, as_text, named_leaves
from afterrun.project.copy_settings import CopySettings
from afterrun.project.settings import Project
from afterrun.replay.copies.copy import Copy, Snapshot
from afterrun.replay.copies.parts import Changes
from afterrun.replay.copies.workspace import FILES
from afterrun.replay.environment.environment import Environment
from afterrun.replay.sandbox.policy import Policy
from afterrun.replay.simulators.protocol import Answer, Simulator
from afterrun.replay.simulators.records.gaps import Gap
from afterrun.replay.simulators.records.rules import Rule, Rules
from afterrun.replay.simulators.records.translation import is_part_of
from afterrun.replay.simulators.registry import tools_in_code

ONLY_IN_THE_AGENT = "it runs as written on the task's copy, which only the agent's own code can do"
_SIMULATOR = "the copy"
_PATH_ARGUMENT = re.compile(r"(path|file|file_?name)s?$", re.IGNORECASE)
_PREFIX_ENDS = ("__", ".", "/", ":")


@dataclass(frozen=True)
class Survey:
    """What a fresh copy holds."""

    digest: str
    tables: frozenset[str]
    """The names of its tables, in lower case."""
    server_tools: list[ToolDefinition]


@dataclass(frozen=True)
class Fixture:
    """A task's `environment`, with the project that its paths start from."""

    settings: CopySettings
    project: Project
    rules: Rules
    task: str
    _covered: dict[str, bool] = field(default_factory=dict, compare=False)

    def copy(self, start: Outcome, by_hand: Collection[str]) -> Copy:
        """Return a fresh copy, with what the simulators know of the start written over it.

        A trace may show fields that are no columns. In the tables `by_hand`, one is a mistake.
        """

        def prepare(copy: Copy) -> None:
            tables = {
                table: {k: known_part(row) for k, row in rows.items() if _has_place(table, k)}
                for table, rows in start._seed.items()
                if self.holds(table)
            }
            # Writing one row may set off a trigger that changes another, which round two undoes.
            for _ in range(2):
                copy.write({t: rows for t, rows in tables.items() if t not in by_hand})
                copy.write({t: rows for t, rows in tables.items() if t in by_hand}, is_strict=True)

        return self._opened(prepare)

    @cached_property
    def survey(self) -> Survey:
        digests: list[str] = []
        with closing(self._opened(lambda copy: digests.append(copy.digest()))) as copy:
            tables = frozenset(map(str.casefold, copy.table_names))
            return Survey(digests[0], tables, copy.server.tools if copy.server else [])

    def covers(self, tool: str) -> bool:
        """Return whether a tool's own code runs, in the agent or in the MCP server.

        By default it does unless something says how to answer it, and that is not about the copy.
        """
        if tool not in self._covered:
            self._covered[tool] = tool not in self.settings.simulated and (
                tool in self.settings.real
                or (
                    not tools_in_code(self.rules, [tool])
                    and (bool(self.served_as(tool)) or self._rules_are_of_the_copy(tool))
                )
            )
        return self._covered[tool]

    def served_as(self, tool: str) -> str | None:
        """Return the MCP server's name for a tool, to which a framework may have added a prefix."""
        names = [one.name for one in self.survey.server_tools] if self.settings.mcp else []
        prefixed = (n for n in names if tool.endswith(tuple(end + n for end in _PREFIX_ENDS)))
        return tool if tool in names else next(prefixed, None)

    def doubt_about(self, call: ToolCall, copy: Copy) -> str | None:
        """Return why a call that the environment answers might have had to run on the copy."""
        rule = self.rules.rule_of(call)
        if self.covers(call.name) or call.name in self.settings.simulated or rule.is_claimed:
            return None
        if rule.learned and self._names_part_of(copy, call):
            sign = "although the call names something in the copy"
        elif rule.touches and has_changed(copy.difference()):
            sign = "after the copy had changed"
        else:
            return None
        return (
            f"{call.name} was answered by its rule {sign}. List it under `environment.real` if it "
            "works on the copy, or else under `environment.simulated`"
        )

    def _names_part_of(self, copy: Copy, call: ToolCall) -> bool:
        tables = copy.untouched._seed.values()
        return any(
            (self.settings.workspace and _PATH_ARGUMENT.search(name))
            or (len(text := as_text(value)) > 2 and any(text in rows for rows in tables))
            for name, value in named_leaves(call.arguments)
        )

    @cached_property
    def other_rules(self) -> Rules:
        """The rules of the tools that the simulators still answer."""
        rules = self.rules
        tools = {n: rule for n, rule in rules.tools.items() if not self.covers(rules.real_tool(n))}
        translations = {n: one for n, one in rules.translations.items() if not self.covers(n)}
        return replace(rules, tools=tools, translations=translations)

    def holds(self, table: str) -> bool:
        if self.settings.workspace and table == FILES:
            return True
        has_database = self.settings.sqlite or self.settings.postgres
        return bool(has_database) and table.casefold() in self.survey.tables

    def _rules_are_of_the_copy(self, tool: str) -> bool:
        tools = self.rules.tools
        rules = [rule for name, rule in tools.items() if name == tool or is_part_of(name, tool)]
        return all(map(self._is_of_the_copy, rules))

    def _is_of_the_copy(self, rule: Rule) -> bool:
        if rule.simulator == "files":
            return bool(self.settings.workspace)
        if rule.simulator == "sql":
            return bool(self.settings.sqlite or self.settings.postgres)
        return rule.is_empty or rule.real or bool(rule.table and self.holds(rule.table))

    def _opened(self, prepare: Callable[[Copy], object]) -> Copy:
        try:
            copy = Copy(self.settings, policy_of(self.project))
            with copy.closed_on_failure():
                prepare(copy)
                copy.begin()
        except AfterrunError as problem:
            raise AfterrunError(f"in the task {self.task}, {problem}") from None
        return copy


def policy_of(project: Project) -> Policy:
    """Return the project's policy. It is slow to make, so it is kept until its sources change."""
    path = project.config_path
    return _policy(project, path.read_bytes() if path.is_file() else b"", *os.environ.items())


@lru_cache(8)
def _policy(project: Project, _config: bytes, *_variables: tuple[str, str]) -> Policy:
    return Policy(project, project.config())


def has_changed(outcome: Outcome) -> bool:
    """Return whether a copy has changed, or may have."""
    return bool(outcome._hidden_by or outcome._effects)


def _has_place(table: str, key: str) -> bool:
    """Return whether a record is no folder, and no file outside the working folder."""
    return not (table == FILES and (key.startswith("/") or key.endswith("/")))


class CopyEnvironment(Environment):
    """The simulators of a task, with a copy beside them.

    The agent runs most tools that the copy covers by itself. If a call of one comes here all the
    same, as those of a reference do, the task's MCP server answers it. With no server, `simulated`
    gives the environment that the task would have without a copy, and what the call changes there
    is written onto the copy.
    """

    def __init__(
        self,
        simulators: Mapping[str, Simulator],
        fixture: Fixture,
        copy: Snapshot,
        simulated: Callable[[], Environment],
    ) -> None:
        super().__init__({**simulators, _SIMULATOR: copy})
        self._fixture, self._make_simulated = fixture, simulated
        self._simulated: Environment | None = None
        self._written: dict[tuple[str, str], Record | None] = {}
        self.servers: dict[str, Callable[[dict[str, Json]], Answer]] = {}
        """By tool, how to ask one of the agent's own MCP servers, which `intercept` stands for."""
        self.copy = copy if isinstance(copy, Copy) else None

    def call(self, name: str, arguments: Mapping[str, Json] | None = None) -> Answer:
        if not (self.copy and self._fixture.covers(name)):
            answer = super().call(name, arguments)
            if answer.source == "gap" and name not in self._fixture.settings.simulated:
                advice = f"To run {name} as written, list it under `environment.real`."
                return replace(answer, error=f"{answer.error}\n{advice}")
            return answer
        call = ToolCall(name, dict(arguments or {}))
        try:
            if self.copy.server and (served := self._fixture.served_as(name)):
                answer = self.copy.server.call(served, call.arguments)
            elif name in self.servers:
                answer = self.servers[name](call.arguments)
            else:
                answer = self._play(self.copy, call)
        except Unknown as problem:
            self.copy.lost = self.copy.lost or Gap(str(problem)).headline(call)
            answer = Answer(None, Gap(str(problem)).headline(call), "gap")
        self.notice(replace(call, result=answer.result, error=answer.error, answered=True))
        return answer

    def notice(self, event: ToolCall | str) -> None:
        if isinstance(event, str) or not self._fixture.covers(event.name):
            return super().notice(event)
        # The copy shows what the call did, so the simulators only need the ids in its result.
        call = self._numbered(event)
        if self.copy and event.error is None:
            self.copy.calls.append(call)
        return super().notice(as_text(event.result))

    def write(self, changes: Changes) -> None:
        """Make a reference's changes on the copy."""
        try:
            if self.copy:
                self.copy.write(changes, is_strict=True)
        except AfterrunError as problem:
            raise AfterrunError(f"in the reference of {self._fixture.task}, {problem}") from None

    def close(self) -> None:
        try:
            super().close()
        finally:
            self._simulators[_SIMULATOR].close()
            if self._simulated:
                self._simulated.close()

    def _play(self, copy: Copy, call: ToolCall) -> Answer:
        if self._fixture.rules.rule_of(call).is_empty:
            raise Unknown(ONLY_IN_THE_AGENT)
        simulated = self._simulated = self._simulated or self._make_simulated()
        answer = simulated.call(call.name, call.arguments)
        try:
            copy.write(self._new_changes(simulated.outcome, copy), is_strict=True)
        except (Unknown, AfterrunError) as problem:
            copy.lost = copy.lost or str(problem)
        if answer.source == "gap":
            return replace(answer, error=f"{Gap(ONLY_IN_THE_AGENT).headline(call)}\n{answer.error}")
        return answer

    def _new_changes(self, outcome: Outcome, copy: Copy) -> Changes:
        """Return what has changed in a simulated outcome since it was last written."""
        changes: dict[str, dict[str, Record | None]] = {}
        held = {table.casefold(): rows for table, rows in copy.untouched._seed.items()}
        for (table, key), effect in outcome._shown().items():
            if effect.in_doubt or not is_known(effect.after):
                raise Unknown(f"what was written to {table}.{key} is not known in full")
            if not self._fixture.holds(table):
                raise Unknown(f"the copy has no table {table} to write to")
            is_row = table != FILES and effect.before is not None
            if is_row and key not in held.get(table.casefold(), {}):
                raise Unknown(f"it is not known which of the copy's rows {table}.{key} is")
            after = effect.after and known_part(effect.after)
            last = self._written.get((table, key), effect.before and known_part(effect.before))
            if _has_place(table, key) and last != after:
                self._written[table, key] = after
                new = after and {
                    f: v for f, v in after.items() if (f, v) not in (last or {}).items()
                }
                changes.setdefault(table, {})[key] = new
        return changes
