"""Other transcripts, as sources of records for a task."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from afterrun.model.outcome import RecordId
from afterrun.model.transcript import Transcript
from afterrun.model.values import Json
from afterrun.replay.simulators.records.learning.evidence import Conversation
from afterrun.replay.simulators.records.rules import Rules
from afterrun.replay.simulators.records.scope import Setting
from afterrun.replay.simulators.records.seed import final_records, recover_seed
from afterrun.replay.simulators.records.state import Seed
from afterrun.replay.simulators.records.statuses import mark_statuses


@dataclass
class Lender:
    transcript: Transcript
    rules: Rules

    @cached_property
    def conversation(self) -> Conversation:
        conversation = Conversation.of(self.transcript)
        mark_statuses([conversation.calls], self.rules)
        return conversation

    @cached_property
    def at_its_start(self) -> Seed:
        return recover_seed([], self.conversation.calls, self.rules, self.conversation.setting)

    @cached_property
    def _at_its_end(self) -> tuple[Seed, set[RecordId]]:
        return final_records(self.conversation.calls, self.rules, self.conversation.setting)

    def as_seen_from(self, source: Transcript) -> tuple[Seed, set[RecordId]]:
        """Its records at whichever end of it is nearer, and those known to be deleted."""
        return self._at_its_end if self.is_before(source) else (self.at_its_start, set())

    def seconds_after(self, source: Transcript) -> float | None:
        own, other = self.transcript.started_at, source.started_at
        return (own - other).total_seconds() if own and other else None

    def is_before(self, source: Transcript) -> bool:
        return (self.seconds_after(source) or 0) < 0

    def has_user_of(self, source: Transcript) -> bool:
        return bool(source.user_id) and self.transcript.user_id == source.user_id


def nearest_first(lenders: Iterable[Lender], source: Transcript) -> list[Lender]:
    """Without those of another tenant."""

    def distance(lender: Lender) -> tuple[float, str]:
        seconds = lender.seconds_after(source)
        return math.inf if seconds is None else abs(seconds), lender.transcript.id

    tenant = _tenant(Setting.of(source))
    return sorted(
        (one for one in lenders if _tenant(one.conversation.setting) == tenant), key=distance
    )


def _tenant(setting: Setting) -> dict[str, Json]:
    return {name: value for name, value in setting.context.items() if name != "user_id"}
