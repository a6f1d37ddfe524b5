"""Learning tool rules from the store, and checking them against it."""

import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from afterrun.client import connect
from afterrun.errors import AfterrunError, suggest
from afterrun.model.transcript import Transcript
from afterrun.project.settings import Project, make_data_dir
from afterrun.replay.promote.rule_privacy import without_personal_data
from afterrun.replay.promote.tool_check import ToolCheck, check_rules, likely_mistakes
from afterrun.replay.simulators.records.learning.evidence import Conversation
from afterrun.replay.simulators.records.learning.learn import learn
from afterrun.replay.simulators.records.rules import Rule, Rules
from afterrun.replay.simulators.records.rules_file import (
    as_data,
    edited_part,
    is_edited,
    load_rules,
    save_rules,
)
from afterrun.workflows.common import Progress


@dataclass
class LearnedTool:
    tool: str
    change: Literal["added", "changed", "same", "kept as edited"]
    rule: Rule


def learn_tools(project: Project, only: str | None) -> list[LearnedTool]:
    """Learns again every rule that no person has edited."""
    known = load_rules(project.rules_path)
    rules, learned_from = _learn(project, only, known, edited_part(known), ())
    _save(project, rules, learned_from)

    def change(tool: str, rule: Rule) -> Literal["added", "changed", "same", "kept as edited"]:
        if tool not in known.tools or (known[tool].is_empty and not rule.is_empty):
            return "added"
        if is_edited(known[tool]):
            return "kept as edited"
        return (
            "same"
            if as_data(known[tool]) | {"learned": 0} == as_data(rule) | {"learned": 0}
            else "changed"
        )

    return [LearnedTool(tool, change(tool, rule), rule) for tool, rule in rules.tools.items()]


def with_missing_rules(
    project: Project, known: Rules, service: str | None, besides: Sequence[Transcript], save: bool
) -> Rules:
    """Other tasks depend on the rules that there are, so those stay."""
    rules, learned_from = _learn(project, service, known, known, besides)
    if not save:
        return rules
    _save(project, rules, learned_from)
    return load_rules(project.rules_path)


def check_tools(project: Project, only: str | None, progress: Progress) -> list[ToolCheck]:
    rules = load_rules(project.rules_path)
    if not rules.tools and not rules.code:
        raise AfterrunError("there are no tool rules to check. Run `afterrun tools learn` first.")
    evidence, declared = _evidence(project, only)
    if not evidence:
        raise AfterrunError("no stored transcript has a tool call. See `afterrun status`.")
    called = {call.name for transcript in evidence for call in transcript.tool_calls}
    for mistake in likely_mistakes(rules, {*declared, *called}):
        logging.getLogger(__name__).warning(mistake)
    return check_rules(rules, evidence, _learned_from(project), progress)


def _learn(
    project: Project, only: str | None, known: Rules, kept: Rules, besides: Sequence[Transcript]
) -> tuple[Rules, set[str] | None]:
    """With all the transcripts that they were learned from, if that is new and known."""
    evidence, declared = _evidence(project, only, kept)
    evidence = list({found.id: found for found in [*evidence, *besides]}.values())
    called = {call.name for transcript in evidence for call in transcript.tool_calls}
    has_news = any(kept[tool].is_empty for tool in called)
    learned = learn(map(Conversation.of, evidence), kept, known) if has_news else kept
    new = {t: without_personal_data(r) for t, r in learned.tools.items() if r is not kept[t]}
    learned = replace(learned, tools=learned.tools | new)
    tools = {tool: Rule() for tool in declared} | known.tools | learned.tools
    rules = replace(
        known, tools=known.tools | learned.tools | tools, tables=known.tables | learned.tables
    )
    if any(not rules[tool].is_empty and rules[tool] is not known[tool] for tool in called):
        earlier = _learned_from(project)
        if earlier is not None or not any(
            not rule.is_empty and not is_edited(rule) for rule in kept.tools.values()
        ):
            return rules, {transcript.id for transcript in evidence} | (earlier or set())
    return rules, None


def _save(project: Project, rules: Rules, learned_from: set[str] | None) -> None:
    if learned_from is not None:
        make_data_dir(project)
        _list_path(project).write_text(json.dumps(sorted(learned_from)))
    save_rules(project.rules_path, rules)


def _evidence(
    project: Project, only: str | None, kept: Rules | None = None
) -> tuple[list[Transcript], list[str]]:
    """With the names of the tools that were declared. None is needed if each has a `kept` rule."""
    with connect(project) as service:
        by_service = service.tools_by_service()
        declared = [tool for name, tools in by_service if only in (None, name) for tool in tools]
        if kept and declared and not any(kept[tool].is_empty for tool in declared):
            return [], declared
        evidence = service.evidence(only)
        if only and not evidence:
            names = [found.service for found in service.status().services if found.service]
            if only not in names:
                hint = suggest(only, names) or "None names its service, so leave out --service."
                raise AfterrunError(f"no trace is from the service {only}. {hint}")
    return evidence, declared


def _list_path(project: Project) -> Path:
    return project.data_dir / "learned-from.json"


def _learned_from(project: Project) -> set[str] | None:
    """None if the rules were learned on another machine."""
    try:
        return set(json.loads(_list_path(project).read_text()))
    except (OSError, ValueError, TypeError):
        return None
