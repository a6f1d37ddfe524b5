"""Learns the missing tool rules of a busy service in the background.

Otherwise each conversation's rules are learned from it alone, which takes several times as long as
the rest of its grading. The rules are kept in memory only, and are used only for conversations
like those whose outcomes they left as they were.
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
    Shape,
    evident_outcome,
    live_episode,
    needs_learning,
    shape_of,
    with_evident_rules,
)
from afterrun.replay.simulators.records.learning.evidence import Conversation
from afterrun.replay.simulators.records.rules import Rules

if TYPE_CHECKING:  # Workers import this module, and have no use for DuckDB.
    from afterrun.store.transcripts import TranscriptStore

_BUSY_RUNS, _LATEST_RUNS = 200, 5000
_HOUR = 3600
_RUNS_A_TOOL, _FEWEST_RUNS_A_SHAPE = 50, 3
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
    """Learn from the runs together, and find the shapes for which that changes no outcome.

    A table may get another name than it has in a single conversation, and graders go by names.
    """
    rules = with_evident_rules(list(map(Conversation.of, deepcopy(runs))), saved)
    agreeing, differing = Counter[Shape](), set()
    for run in runs:
        alone = live_episode(run, saved).outcome
        if together := evident_outcome(run, rules):
            is_same = OutcomeSummary.of(alone) == OutcomeSummary.of(together)
            if is_same and alone._seed.keys() <= together._seed.keys():
                agreeing[shape_of(run)] += 1
            else:
                differing.add(shape_of(run))
    common = {shape for shape, count in agreeing.items() if count >= _FEWEST_RUNS_A_SHAPE}
    return ServiceRules(rules, frozenset(common - differing))
