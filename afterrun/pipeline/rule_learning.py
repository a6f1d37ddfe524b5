"""Learns the missing tool rules of a busy service in the background.

Otherwise each conversation's rules are learned from it alone, which takes several times as long as
the rest of its grading. The rules are kept in memory only, and only for the tools whose outcomes
they leave as they were.
"""

import time
from collections import Counter
from copy import deepcopy
from typing import TYPE_CHECKING

from afterrun.model.diffs import OutcomeSummary
from afterrun.model.transcript import Transcript
from afterrun.pipeline.live_setup import LiveSetup
from afterrun.replay.environment.recorded import (
    ServiceRules,
    live_episode,
    needs_learning,
    tools_called,
    with_evident_rules,
)
from afterrun.replay.simulators.records.learning.evidence import Conversation
from afterrun.replay.simulators.records.rules import Rules

if TYPE_CHECKING:  # Workers import this module, and have no use for DuckDB.
    from afterrun.store.transcripts import TranscriptStore

_BUSY_RUNS, _LATEST_RUNS = 200, 5000
_HOUR = 3600
_RUNS_A_TOOL, _FEWEST_RUNS_A_TOOL = 30, 5
# Together these keep a worker for a few seconds.
_MOST_RUNS, _MOST_CALLS_A_RUN = 150, 40


class RuleLearner:
    """Keeps the setup's `learned_rules` up to date, if a live grader reads the outcome."""

    def __init__(self, transcripts: "TranscriptStore", setup: LiveSetup) -> None:
        self._transcripts, self._setup = transcripts, setup
        self._learned_at: dict[str | None, float] = {}

    def keep_up(self) -> None:
        setup = self._setup.last_good()
        if not any(grader.reads_outcome for grader in setup.graders):
            return
        # `forget` replaces this dictionary, so what is being learned meanwhile is dropped too.
        learned = setup.learned_rules
        for service in list(learned):
            if time.monotonic() - self._learned_at[service] > _HOUR:
                del learned[service]
        for service, tools in self._transcripts.busy_services(_BUSY_RUNS, _LATEST_RUNS).items():
            if service not in learned and any(setup.rules[tool].is_empty for tool in tools):
                self._learned_at[service] = time.monotonic()
                learned[service] = None  # After an error, it is not tried again at once.
                if runs := self._sample(service, tools, setup.rules):
                    job = _learn, runs, setup.rules
                    learned[service] = setup.pool.run(setup.config_file, "live", *job)

    def _sample(self, service: str | None, tools: list[str], saved: Rules) -> list[Transcript]:
        return [
            run
            for run in self._transcripts.latest_using_each_tool(service, _RUNS_A_TOOL, tools)
            if run.service == service and needs_learning(run, saved)
            if len(run.history_calls + run.tool_calls) <= _MOST_CALLS_A_RUN
        ][-_MOST_RUNS:]


def _learn(graders: object, runs: list[Transcript], saved: Rules) -> ServiceRules:
    """Learn from the runs together, and find the tools for which that changes no outcome.

    A table may get another name than it has in a single conversation, and graders go by names.
    """
    uses = Counter(tool for run in runs for tool in tools_called(run))
    rules = with_evident_rules(list(map(Conversation.of, deepcopy(runs))), saved)
    tools = {tool for tool, count in uses.items() if count >= _FEWEST_RUNS_A_TOOL}
    for run in runs:
        alone = live_episode(run, saved).outcome
        together = live_episode(run, saved, ServiceRules(rules, frozenset(uses))).outcome
        summary = OutcomeSummary.of(alone)
        if not summary.unknown and (
            summary != OutcomeSummary.of(together) or alone._seed.keys() - together._seed.keys()
        ):
            tools -= tools_called(run)
    return ServiceRules(rules, frozenset(tools))
